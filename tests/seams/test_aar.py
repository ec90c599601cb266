"""The aar engine: where its libraries come from, how its runner is built, and Vulkan on a software renderer."""

import hashlib
import shutil
import subprocess
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
from elftools.elf.elffile import ELFFile

from execubench.analysis.parse import request_rows
from execubench.devices.host import Host
from execubench.engines.aar import libraries
from execubench.engines.aar.build import WITNESS, allowed_imports, ensure_bionic, ensure_runner
from execubench.engines.aar.engine import Aar
from execubench.engines.aar.libraries import CORE, CXX, FBJNI, libraries_of, official_aar
from execubench.engines.base import Platform
from execubench.engines.registry import NoSuchVersionError
from execubench.engines.tensors import execute, tensor_input
from execubench.engines.wire.gpu import GpuWatch
from execubench.engines.wire.runner import RunnerError, launch_runner
from execubench.engines.wire.self_test import ON_VULKAN, require_self_test
from execubench.errors import ExecubenchError, UnavailableError
from execubench.inspection.facts import inspect_file
from execubench.pipeline.measuring import measure
from execubench.plans.assembly import PlanningSteps, assemble
from execubench.plans.load import checked_plan
from execubench.pte.program import read_program
from execubench.schemas.plan import Plan
from execubench.schemas.protocol import Protocol
from execubench.store.raw import RawJob
from scripts.check_exporters import try_export
from tests.stand_in.phone import COOL, attached_phone
from tests.support import EXTERNAL, FIXTURES, PROGRAMS, SMALL, TINY, VULKAN, WHISPER, cell_of, recordings, skip, states
from tests.support.local_runs import cells_of, planned_jobs
from tests.support.maven import X86, packed
from tests.support.runner_forms import ANDROID_RUNTIME, PLAN, aar_engine, why_missing

pytestmark = pytest.mark.integration

DYNAMIC = FIXTURES / "vulkan/dynamic.pte"
LLM = DYNAMIC.with_name("export_llm-llama-vulkan.pte")
INPUT, OUTPUT = (DYNAMIC.with_name(name) for name in ("input.npy", "output.npy"))
AGAINST_PYTORCH = ("--model", ON_VULKAN, "--input", INPUT, "--reference", OUTPUT, "--workload", "fidelity")
LINUX = Platform("linux", "x86_64")


@pytest.fixture(autouse=True, scope="module")
def engine():
    """Built before a test enters a namespace with no network."""
    if reason := why_missing("aar"):
        skip(reason)
    return aar_engine()


@pytest.fixture
def lavapipe():
    if not list(Path("/usr/share/vulkan/icd.d").glob("lvp_*")):
        skip("install mesa-vulkan-drivers and libvulkan1")


@contextmanager
def running(engine, folder, pte, **configured):
    with launch_runner(Host(), engine.launch_command(Host()), folder / "log") as process:
        process.runner.call("configure", threads=1, **configured)
        described = engine.load_fields(read_program(pte), ["forward"])
        process.runner.call("load", 120, program=str(pte), method="forward", profile=0, **described)
        yield process.runner


def image_in(folder):
    (image := np.load(INPUT)).tofile(folder / "image.bin")
    return tensor_input(image.shape, str(folder / "image.bin"))


@pytest.mark.usefixtures("lavapipe")
def test_the_gpu_runs_a_vulkan_model_as_pytorch_does_and_a_time_holds_the_wait_for_it(engine, tmp_path):
    with running(engine, tmp_path, ON_VULKAN, vulkan=1) as runner:
        execute(runner, [image_in(tmp_path)], 1, 120)
        before = runner.call("status").values
        times_ns, (output,), _ = execute(runner, [image_in(tmp_path)], 20, 120)
        after = runner.call("status").values
    assert np.frombuffer(output.payload, np.float32) == pytest.approx(np.load(OUTPUT).ravel(), abs=1e-5)
    assert (after["gpu_name"].split()[0], after["gpu_is_software"]) == ("llvmpipe", 1)
    assert after["gpu_submits"] - before["gpu_submits"] >= 20
    assert after["gpu_pipelines"] == before["gpu_pipelines"] > 0
    assert after["gpu_peak_bytes"] > 0
    assert sum(times_ns) > after["gpu_wait_ns"] - before["gpu_wait_ns"] > 0


@pytest.mark.usefixtures("lavapipe")
@pytest.mark.parametrize("warmups", [0, 1])
def test_only_shaders_that_a_timed_execution_compiled_are_flagged(engine, tmp_path, warmups):
    np.zeros((1, 3, 4, 4), np.float32).tofile(tmp_path / "small.bin")
    three_timed = SimpleNamespace(execution=SimpleNamespace(executions=3))
    flags = []
    with running(engine, tmp_path, DYNAMIC, vulkan=1) as runner:
        watch = GpuWatch(runner)
        for _ in range(2):
            execute(runner, [tensor_input((1, 3, 4, 4), str(tmp_path / "small.bin"))], warmups + 3, 120)
            flags.append(watch.use_in(three_timed).compiled_shaders)
    assert flags == [not warmups, False]


@pytest.mark.usefixtures("lavapipe")
def test_an_llm_on_the_gpu_gives_transformers_tokens(engine, tmp_path):
    with running(engine, tmp_path, LLM, vulkan=1) as runner:
        agreed, _ = try_export(runner, LLM, **engine.load_fields(read_program(LLM), ["forward"]))
        status = runner.call("status").values
    assert agreed == [True] * 3
    assert status["gpu_submits"] > 36
    low, high = inspect_file(str(LLM))["prediction"]["gpu"]["estimate_bytes"]
    assert 200_000 < low < status["gpu_peak_bytes"] < high


@pytest.mark.usefixtures("lavapipe")
def test_each_shape_of_an_llm_is_warmed_up_on_the_gpu(store):
    model = {"model": str(LLM), "tokenizer": str(TINY.with_name("tokenizer.json"))}
    speed = {"name": "speed", "prompt_tokens": [7, 45], "steps": [3], "rows": 2}
    (job,) = planned_jobs(store, model, [speed], aar=str(ANDROID_RUNTIME))[1]
    raw = RawJob(store.folder(measure(job, job.new_folder(), store)))
    assert [each.prompt_tokens for each in raw.requests if each.phase == "warmup"][-2:] == [7, 45]
    assert [row["flags"] for row in request_rows(raw) if {*row["flags"]} - {"contended"}] == []
    assert raw.job.load.first_run_ms > 0


@pytest.mark.usefixtures("lavapipe")
def test_a_gpu_that_is_wrong_fails_its_self_test(engine, tmp_path, monkeypatch):
    wrong = shutil.copytree(ON_VULKAN.parent, tmp_path / "self_test")
    (np.load(OUTPUT) * 1.1).tofile(wrong / "vulkan-output.bin")
    monkeypatch.setattr("execubench.engines.wire.self_test.ON_VULKAN", wrong / "vulkan.pte")
    with pytest.raises(ExecubenchError, match=r"Vulkan does not work.*computes wrongly"):
        replace(engine, environment={"A": "1"}).prepare_backends(Host(), tmp_path / "log", ["VulkanBackend"])


@pytest.mark.usefixtures("lavapipe")
def test_a_missing_shader_is_named(store, tmp_path):
    (newer := tmp_path / "newer.pte").write_bytes(ON_VULKAN.read_bytes().replace(b"aten.convol", b"aten.revolv"))
    (cell,) = cells_of(store, newer, [{"name": "tensor", "rows": 1}], aar=str(ANDROID_RUNTIME))
    assert "for want of the Vulkan operator aten.revolvution.default" in cell.reason


def test_speech_gives_builtins_text(store, tmp_path):
    texts = []
    for settings in ({}, {"aar": str(ANDROID_RUNTIME)}):
        plan = checked_plan(Plan(models=[str(WHISPER)], workloads=["transcribe"], **settings))
        data = tmp_path / str(len(texts))
        recordings(data / "transcribe")
        (job,) = assemble(plan, store, False, data, PlanningSteps()).finish()[1]
        texts.append([each.reply for each in RawJob(store.folder(measure(job, job.new_folder(), store))).requests])
    assert texts[0] == texts[1]
    assert len(set(texts[0])) == 3


def test_a_missing_driver_is_named(tmp_path):
    plan = PLAN.model_copy(update={"aar": str(ANDROID_RUNTIME), "runner_env": {"VK_ICD_FILENAMES": "/none.json"}})
    with (
        pytest.raises(RunnerError, match="no driver here offers a GPU"),
        running(Aar.open(plan, LINUX, None), tmp_path, ON_VULKAN, vulkan=1),
    ):
        pass


def test_ten_thousand_executions_leave_the_memory_flat(engine, tmp_path):
    with running(engine, tmp_path, PROGRAMS / "convolution.pte") as runner:

        def anonymous_kib_after(requests):
            for _ in range(requests):
                execute(runner, [image_in(tmp_path)], 100, 120)
            return runner.call("status").values["RssAnon"]

        assert abs(anonymous_kib_after(5) - anonymous_kib_after(100)) <= 64


def test_a_path_of_any_characters_loads(engine, tmp_path):
    with running(
        engine, tmp_path, Path(shutil.copy(PROGRAMS / "convolution.pte", tmp_path / "é 模型 🙂.pte"))
    ) as runner:
        assert execute(runner, [image_in(tmp_path)], 1, 60)[1][0].payload


@pytest.mark.parametrize("architecture", ["x86_64", pytest.param("aarch64", marks=pytest.mark.slow)])
def test_the_runner_asks_android_only_for_reviewed_names_and_fits_16_kib_pages(architecture):
    allowed = allowed_imports()
    for file in (ensure_runner(architecture) / name for name in ("runner", WITNESS)):
        with file.open("rb") as stream:
            elf = ELFFile(stream)
            symbols = list(elf.get_section_by_name(".dynsym").iter_symbols())
            needed = {tag.needed for tag in elf.get_section_by_name(".dynamic").iter_tags("DT_NEEDED")}
            assert elf["e_machine"] == libraries.MACHINES[architecture]
            assert {segment["p_align"] for segment in elf.iter_segments("PT_LOAD")} == {16384}
            assert not list(elf.iter_segments("PT_TLS"))
        imports = {each.name for each in symbols if each["st_shndx"] == "SHN_UNDEF" and each.name}
        exports = {each.name for each in symbols if each["st_shndx"] != "SHN_UNDEF"}
        assert set() < imports <= {name for library in needed for name in allowed[library]}
        assert all(each.startswith(("__android_log_", "execubench_", "vkGetInstance")) for each in exports)


def test_an_aar_and_its_folders_have_one_identity(engine, maven, tmp_path):
    for source in (packed(tmp_path / "a.aar", CORE, FBJNI, CXX), X86, X86.parent):
        opened = Aar.open(PLAN.model_copy(update={"aar": str(source)}), LINUX, None)
        assert opened.identity(1, Protocol()) == engine.identity(1, Protocol())
    assert not list(tmp_path.rglob("escaped.so"))


@pytest.mark.parametrize("algorithm", ["sha256", "sha1"])
def test_an_official_aar_must_match_its_repositorys_checksum(maven, algorithm):
    (folder := maven / "org/pytorch/executorch-android/1.5.1").mkdir(parents=True)
    (aar := folder / "executorch-android-1.5.1.aar").write_bytes(b"an archive")
    (checksum := Path(f"{aar}.{algorithm}")).write_text(hashlib.new(algorithm, b"another").hexdigest())
    with pytest.raises(ExecubenchError, match=f"does not have the {algorithm}"):
        official_aar("1.5.1")
    checksum.write_text(f"{hashlib.new(algorithm, b'an archive').hexdigest().upper()}  {aar.name}\n")
    assert official_aar("1.5.1").read_bytes() == b"an archive"
    with pytest.raises(UnavailableError, match="Pass an AAR with --aar"):
        official_aar("1.4.0")
    with pytest.raises(NoSuchVersionError):
        official_aar("1.6.0")


def test_an_aar_without_fbjni_gets_the_pinned_one_and_runs_on_it(maven, tmp_path, third_party_data):
    (folder := maven / "com/facebook/fbjni/fbjni/0.7.0").mkdir(parents=True)
    plan = PLAN.model_copy(update={"aar": str(packed(tmp_path / "a.aar", CORE))})
    packed(folder / "fbjni-0.7.0.aar", FBJNI, CXX)
    with pytest.raises(ExecubenchError, match="does not have the sha256"):
        Aar.open(plan, LINUX, None)
    shutil.copyfile(third_party_data / "third-party/android/fbjni-0.7.0.aar", folder / "fbjni-0.7.0.aar")
    opened = Aar.open(plan, LINUX, None)
    require_self_test(opened, Host(), opened.binary.hashes, tmp_path / "log", has_own_kernels=False)
    with running(opened, tmp_path, PROGRAMS / "convolution.pte") as runner:
        assert execute(runner, [image_in(tmp_path)], 1, 60)[1][0].payload


def test_what_holds_no_library_for_the_device_is_named(maven, tmp_path):
    (tmp_path / "page.aar").write_text("<html>")
    (tmp_path / "pointer").mkdir()
    (tmp_path / "pointer" / CORE).write_text("version https://git-lfs")
    for source, architecture, said in (
        (tmp_path / "page.aar", "x86_64", "is no AAR"),
        (tmp_path / "pointer", "x86_64", "is no library"),
        (packed(tmp_path / "a.aar", CORE), "aarch64", "has no libexecutorch.so for arm64-v8a. It has one for x86_64"),
        (X86, "aarch64", "is not built for arm64-v8a"),
    ):
        with pytest.raises(ExecubenchError, match=said):
            libraries_of(source, architecture)


@pytest.mark.parametrize(
    ("flags", "said"),
    [
        (("--model", VULKAN), "leaves the memory of an output to its caller. Do without that"),
        (("--model", EXTERNAL), "takes no .ptd file"),
        (("--model", SMALL, "--profile"), "gives no profile"),
    ],
)
def test_what_the_library_cannot_run_is_refused_while_planning(plain_cli, flags, said):
    (job,) = plain_cli.json("run", "--aar", ANDROID_RUNTIME, "--workload", "tensor", *flags, "--dry-run")["jobs"]
    assert job["state"] == "not_applicable"
    assert said in job["reason"]


def assert_ran_on_the_gpu(cli, outcome):
    assert states(outcome) == ["measured"]
    cell = cell_of(outcome, "tensor-fidelity")
    assert cell["metrics"]["largest_difference"]["value"] < 1e-5
    assert cell["metrics"]["gpu_memory_mib"]["value"] > 0
    assert any("software renderer" in each for each in cell["caveats"])
    job = RawJob(Path(outcome["jobs"][0]["raw"])).job
    assert (job.runtime.engine, job.load.gpu.is_software) == ("aar", True)
    cli("verify", "latest")
    cli("publish", "latest", "--out", "public", code=3)


@pytest.mark.slow
@pytest.mark.usefixtures("lavapipe")
@pytest.mark.parametrize("command", [["run"], ["devicefarm", "rehearse"]], ids=["here", "farm"])
def test_one_command_measures_a_vulkan_model(cli, command):
    assert_ran_on_the_gpu(cli, cli.json(*command, "--aar", ANDROID_RUNTIME, *AGAINST_PYTORCH))


@pytest.mark.slow
@pytest.mark.usefixtures("lavapipe")
def test_a_vulkan_model_on_the_stand_in_phone(engine, phone_cli, lab):
    dumps = {name: text.replace("arm64-v8a,armeabi-v7a", "x86_64") for name, text in COOL.items()}
    with attached_phone(lab, dumps=dumps) as phone:
        own = [file for file in engine.binary.hashes if file.name in (*engine.libraries, "runner", WITNESS)]
        system = shutil.copytree(ensure_bionic(own), phone.root / "system/lib64")
        subprocess.run(["chmod", "-R", "a+rX", system], check=True, timeout=30)
        (system / "libvulkan.so").symlink_to("/usr/lib/x86_64-linux-gnu/libvulkan.so.1")
        assert_ran_on_the_gpu(
            phone_cli, phone_cli.json("run", "--aar", ANDROID_RUNTIME, *AGAINST_PYTORCH, "--device", "adb")
        )
        assert phone.leftovers() == []


@pytest.mark.slow
@pytest.mark.usefixtures("lavapipe")
def test_two_libraries_are_compared_on_a_vulkan_model(cli):
    other = shutil.copytree(X86, cli.folder / "other/jni/x86_64")
    (other / CORE).write_bytes((X86 / CORE).read_bytes() + bytes(16))
    arms = ("--a", ANDROID_RUNTIME, "--b", "other", "--model", ON_VULKAN, "--looks", 4, "--skip-gate", "time,memory")
    (row,) = cli.json("compare", "run", *arms)["models"]
    assert [gate["verdict"] for gate in row["gates"] if gate["on_gpu"]] == ["unchanged"]
    assert row["outputs"]["state"] == "identical"
    assert row["a"]["runtime"] != row["b"]["runtime"]
    assert "software renderer" in cli("report", "latest").stdout
    assert "software renderer" in cli("compare", "run", *arms, "--format", "table").stdout
    assert "software renderer" in cli("publish", "latest", "--out", "public", code=3).stderr


@pytest.mark.slow
@pytest.mark.usefixtures("lavapipe")
def test_a_release_sweep_of_five_vulkan_models_on_two_devices(cli):
    """The old library lacks one operator, so only the new one loads the fifth model."""
    old = shutil.copytree(ANDROID_RUNTIME, cli.folder / "old")
    for core in old.glob(f"jni/*/{CORE}"):
        core.write_bytes(core.read_bytes().replace(b"aten.sigmoid.default", b"aten.sigmoix.default"))
    (zoo := cli.folder / "zoo").mkdir()
    for file in (ON_VULKAN, DYNAMIC, *DYNAMIC.parent.glob("zoo-*.pte")):
        shutil.copy(file, zoo)
    arms = ("--a", "old", "--b", ANDROID_RUNTIME, "--model", "zoo", "--looks", 4, "--skip-gate", "time,memory")
    sweep = (
        "compare",
        "run",
        *arms,
        "--device",
        "farm:pixel-10",
        "--device",
        "farm:s25-ultra",
        "--rehearse-on",
        "host",
    )
    table = cli(*sweep, "--format", "table").stdout
    rows = cli.json(*sweep)["models"]
    assert [row["fails_in"] for row in rows].count("a") == 2
    assert [row["outputs"]["state"] for row in rows if row["outputs"]] == ["identical"] * 8
    assert "Only B runs zoo-gate" in table
    assert len([line for line in table.splitlines() if line.startswith("|")]) == 2 + 5
