"""The built-in engine on the stand-in phone: the Arm runner under qemu, over real adb."""

import json
import signal
from pathlib import Path

import psutil
import pytest

from execubench.analysis.sharing import common_fingerprint
from execubench.devices.adb.device import AdbDevice
from execubench.devices.host import Host
from execubench.engines.server import service
from execubench.engines.wire import self_test
from execubench.errors import ExecubenchError
from execubench.harness.acceptance import check_server
from execubench.harness.job import run_job
from execubench.host import local_model
from execubench.plans.assembly import PlanningSteps, assemble
from execubench.plans.load import checked_plan
from execubench.schemas.plan import ModelEntry, Plan
from execubench.store.raw import RawJob
from tests.stand_in.phone import APKS, COOL, attached_phone
from tests.support import EXPORTS, MEDIA, PROGRAMS, TINY, WHISPER, cell_of, recordings, states, wait_for
from tests.support.media import SMOLVLM, expected, resolved

CONVOLUTION = PROGRAMS / "convolution.pte"
SPEED = {"name": "speed", "prompt_tokens": [32], "steps": [16], "rows": 4}
ON_PHONE = "data/local/tmp/execubench"


def planned(store, model=TINY, **settings):
    values = {"models": [str(model)], "devices": "adb", "workloads": [SPEED], "threads": 1, "protocol": {"warmups": 0}}
    return assemble(checked_plan(Plan.model_validate(values | settings)), store, True, None, PlanningSteps()).finish()


def run(store, device=None, **settings):
    _, (job,) = planned(store, **settings)
    folder = store.raw(job.entry.job_id)
    run_job(job.spec, folder, job.files, device or AdbDevice(), job.target.engine)
    return RawJob(folder)


def test_one_command_measures_an_llm_and_a_tensor_model_on_a_bare_phone(phone_cli, phone):
    models = ["--model", TINY, "--model", CONVOLUTION]
    (phone_cli.folder / "plan.yaml").write_text(json.dumps({"models": "none", "workloads": [SPEED | {"rows": 1}]}))
    done = phone_cli("run", "plan.yaml", "--device", "adb", *models, "--json")
    outcome = json.loads(done.stdout)

    assert states(outcome) == ["measured", "measured"]
    assert done.stderr.count("builtin, ExecuTorch 1.5.1 (aar can't be used") == 1
    phone_cli("verify", outcome["results"])
    llm, tensor = (RawJob(Path(job["raw"])) for job in outcome["jobs"])
    assert llm.job.device.kind == "stand-in"
    assert llm.job.runtime.engine == tensor.job.runtime.engine == "builtin"
    assert llm.job.spec.runtime.threads == llm.job.runtime.threads  # Planning counts them, once for the run.
    assert llm.job.runtime.threads == AdbDevice().default_threads(psutil.Process().cpu_affinity())
    assert cell_of(outcome, "speed")["metrics"]["decode_tps"]["n"] == 1
    assert cell_of(outcome, "tensor")["metrics"]["model_memory_mib"]["value"] > 0
    assert "self-test gave the known tokens" in (llm.folder / "server.log").read_text()
    assert "self-test" not in (tensor.folder / "server.log").read_text()
    assert phone.leftovers() == []


def test_the_default_threads_are_the_performance_cores_that_the_runner_may_use(phone):
    device = AdbDevice()
    assert device.default_threads(range(8)) == 4
    assert device.default_threads(range(6)) == 2
    assert device.default_threads(range(3)) == 3


def test_a_model_that_is_served_from_the_phone_passes_every_contract_check(phone, monkeypatch):
    # Filling the whole window takes half a minute under qemu.
    monkeypatch.setattr("execubench.engines.server.service.Service.window", 200)
    with local_model(ModelEntry(model=str(TINY)), None, 1, device_name="adb") as model:
        assert [each.result for each in check_server(model.client)] == ["passed"] * 10
    assert phone.leftovers() == []


@pytest.mark.slow
def test_a_damaged_library_on_the_phone_is_replaced(phone, store):
    run(store, model=CONVOLUTION)
    (library,) = (phone.root / ON_PHONE).glob("programs/*/libexecutorch.so")
    library.write_bytes(b"cut short")
    assert run(store, model=CONVOLUTION).job.state == "complete"


def assert_refused(phone, store, cause):
    failure = run(store, model=CONVOLUTION).job.failure
    assert "The built-in engine can't run on the Stand-in for Acme One" in failure
    assert cause in failure
    assert "--apk" in failure
    assert "convolution" not in phone.shell(f"ls -R /{ON_PHONE}"), "the model is pushed only after the self-test"


def test_a_phone_that_forbids_programs_is_told_why(lab, store):
    with attached_phone(lab, noexec=True) as phone:
        assert_refused(phone, store, "/data/local/tmp is mounted noexec")


@pytest.mark.slow
def test_a_phone_on_which_the_runner_can_not_work_is_told_why(phone, store, monkeypatch, tmp_path):
    phone.set("signal", "ILL")
    assert_refused(phone, store, "an instruction that this processor lacks (SIGILL)")

    phone.set("denied", "yes")
    phone.set("selinux", "Enforcing")
    assert_refused(phone, store, "SELinux policy")

    phone.shell("rm /data/stand-in/signal /data/stand-in/denied")
    (wrong := tmp_path / "tokens.json").write_text(self_test.EXPECTED.read_text().replace("[454, ", "[455, "))
    monkeypatch.setattr(self_test, "EXPECTED", wrong)
    assert_refused(phone, store, "computes wrongly")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("fault", "reason"),
    [
        (lambda phone: phone.unplug(), "The phone was disconnected in mid-request. Check its cable"),
        (lambda phone: phone.shell("kill -KILL $(pidof qemu-aarch64-static)"), "for lack of memory"),
        (lambda phone: phone.shell("kill -SEGV $(pidof qemu-aarch64-static)"), "crashed (SIGSEGV)"),
    ],
    ids=["unplugged", "killed", "crashed"],
)
def test_a_job_that_is_cut_short_says_why_and_keeps_its_rows(phone, store, monkeypatch, fault, reason):
    tokens_read = []

    def read_then_fail(batch, *rest):
        tokens_read.extend(batch)
        if 2 * 17 < len(tokens_read) <= 2 * 17 + len(batch):  # In the third request.
            fault(phone)
        read_tokens(batch, *rest)

    read_tokens = service._read_tokens
    monkeypatch.setattr(service, "_read_tokens", read_then_fail)
    raw = run(store)

    assert raw.job.state == "failed"
    assert reason in raw.job.failure
    assert [request.status for request in raw.requests][:2] == ["ok", "ok"]
    assert raw.requests[-1].status == "error"
    phone.plug_in()
    wait_for(lambda: phone.leftovers() == [], 30)


def test_the_runner_ends_when_execubench_is_killed(phone_cli, phone):
    with phone_cli.start("host", "serve", TINY, "--device", "adb", "--port", 0, "--json") as process:
        assert json.loads(process.stdout.readline())["model"] == "tiny"
        assert phone.shell("pidof qemu-aarch64-static")
        process.send_signal(signal.SIGKILL)
    wait_for(lambda: not phone.shell("pidof qemu-aarch64-static"), 30)
    phone.lab.adb("forward", "--remove-all")


def test_a_model_for_another_backend_goes_to_the_installed_app(phone, store):
    vulkan = {"model": PROGRAMS / "vulkan.pte", "workloads": ["tensor"]}
    (gap,) = planned(store, **vulkan)[0].gaps
    assert gap.state == "failed"
    assert "builtin lacks VulkanBackend" in gap.reason
    assert "ExecuServe is not installed" in gap.reason

    phone.lab.adb("-s", phone.serial, "push", APKS / "released.apk", "/data/local/tmp/app.apk")
    phone.shell("pm install /data/local/tmp/app.apk")
    assert "ExecuServe runs only LLM workloads" in planned(store, **vulkan)[0].gaps[0].reason
    assert planned(store)[1][0].spec.runtime.engine == "builtin"
    assert planned(store, engine="execuserve")[1][0].spec.runtime.engine == "execuserve"


def test_a_32_bit_phone_is_refused_while_planning(lab, store):
    with (
        attached_phone(lab, dumps=COOL | {"getprop": COOL["getprop"].replace("arm64-v8a,", "")}),
        pytest.raises(ExecubenchError, match=r"32-bit system.*every engine needs a 64-bit one"),
    ):
        planned(store)


def test_fidelity_is_measured_on_a_phone_against_a_file_on_this_machine(phone_cli, phone):
    pte = EXPORTS / "optimum-gemma3-custom.pte"
    model = ["--model", pte, "--tokenizer", TINY.with_name("tokenizer.json"), "--reference", pte]
    outcome = phone_cli.json("run", "--device", "adb", *model, "--rows", 2, "--threads", 1, "--max-kl", 1e-4)
    assert cell_of(outcome, "fidelity")["metrics"]["top1_agreement"]["value"] == 1
    phone_cli("verify", outcome["results"])


def test_fidelity_and_transcription_run_on_the_phone(phone_cli, phone):
    export = EXPORTS / "optimum-qwen2-default.pte"
    texts = recordings(phone_cli.folder / "data")
    llm = {"model": str(export), "reference": str(export), "tokenizer": str(TINY.with_name("tokenizer.json"))}
    tracks = [
        {"name": "llm", "models": [llm], "workloads": [{"name": "fidelity", "rows": 2}]},
        {"name": "speech", "models": str(WHISPER), "workloads": [{"name": "transcribe", "max_tokens": 12}]},
    ]
    plan = {"models": "none", "workloads": "speed", "threads": 1, "protocol": {"warmups": 1}, "tracks": tracks}
    (phone_cli.folder / "plan.yaml").write_text(json.dumps(plan))
    outcome = phone_cli.json("run", "plan.yaml", "--device", "adb", "--data-dir", "data")

    speech = RawJob(Path(outcome["jobs"][1]["raw"]))
    assert cell_of(outcome, "fidelity")["metrics"]["kl_nats"]["value"] < 1e-4
    assert {each.row: each.reply for each in speech.requests} == texts
    assert speech.job.device.kind == "stand-in"
    phone_cli("verify", outcome["results"])
    assert phone.leftovers() == []


def test_two_arms_take_turns_on_the_phone_and_their_disturbance_is_read(phone_cli, phone):
    arms = ["--a", "threads=1", "--b", "threads=2", "--model", CONVOLUTION, "--looks", 4, "--executions", 2]
    found = phone_cli.json("compare", "run", *arms, "--device", "adb", code=None)
    (row,) = found["models"]
    launch = RawJob(next((phone_cli.store / row["folder"]).glob("000-*")))
    ends = [sample for sample in launch.samples if sample.trigger == "request_end"]
    assert row["design"] == "turns"
    assert row["pairs"] == 4
    assert 0 < ends[0].engine_run_ms <= ends[-1].engine_run_ms
    assert len(ends[-1].raw["own_ticks"].splitlines()) == 5, "adbd, and two shells for each arm"
    phone_cli("verify", found["results"])
    assert phone.leftovers() == []


@pytest.mark.slow
def test_two_arm_cores_have_one_fingerprint_and_x86_has_another(phone, store):
    def fingerprint(**settings):
        return common_fingerprint([run(store, workloads=["fingerprint"], **settings)])

    on_a76 = fingerprint()
    phone.set("cpu", "cortex-a53")
    assert on_a76
    assert fingerprint() == on_a76
    assert fingerprint(device=Host(), devices="host") not in (None, on_a76)


def test_an_llm_is_asked_about_a_picture_on_the_phone(phone_cli, phone):
    (phone_cli.folder / "plan.yaml").write_text(
        json.dumps({"models": str(SMOLVLM), "workloads": [SPEED | {"rows": 1}]})
    )
    outcome = phone_cli.json(
        "run", "plan.yaml", "--device", "adb", "--engine", "builtin", "--image", MEDIA / "wide.png"
    )
    phone_cli("verify", outcome["results"])
    assert RawJob(Path(outcome["jobs"][0]["raw"])).requests[-1].encoder_ms > 0
    asked = ["host", "run", SMOLVLM, "--image", MEDIA / "wide.png", "--prompt", "What is this?", "--max-tokens", 10]
    said = phone_cli.json(*asked, "--ignore-eos", "--device", "adb", "--engine", "builtin")["reply"]
    assert said == resolved("smolvlm").tokenizer.decode(expected("smolvlm")["cases"][1]["reply"])
