"""Any .pte through `run`."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest

from execubench.engines.runners.programs import read_times
from execubench.errors import ExecubenchError
from execubench.models.resolve import resolve_model
from execubench.pipeline.measuring import measure
from execubench.plans.assembly import PlanningSteps, assemble
from execubench.plans.load import checked_plan
from execubench.plans.rows import choose_rows
from execubench.schemas.plan import ModelEntry, Plan, WorkloadEntry
from execubench.store.raw import RawJob
from tests.support import EXTERNAL, PROGRAMS, SMALL, WHISPER, cell_of, recordings, states


def test_a_model_that_is_no_llm_gets_latency_memory_hashes_and_a_profile(cli):
    outcome = cli.json("run", "--model", EXTERNAL, "--workload", "speed", "--workload", "smoke", "--threads", 1)
    assert states(outcome) == ["measured", "not_applicable"]
    cell = cell_of(outcome, "tensor")
    assert cell["headline"] == "latency_ms"
    assert cell["metrics"]["latency_ms"]["n"] == 5
    assert len(cell["outputs"]) == 1
    assert all(cell["metrics"][name]["value"] > 0 for name in ("latency_ms", "peak_rss_mib"))
    assert "decode_tps" not in cell["metrics"]
    cli("verify", outcome["results"])
    assert "latencies_ms" in cli("trace", outcome["results"], "tensor", "latency_ms").stdout

    profiled = cli.json("run", "--model", SMALL, "--profile", "--rows", 1)
    names = [each["name"] for each in cli.json("host", "profile", profiled["jobs"][0]["raw"])["events"]]
    assert "Method::execute" in names
    assert any("Fully Connected" in name for name in names)


def test_the_users_inputs_are_what_runs(cli):
    maker = resolve_model(ModelEntry(model=str(EXTERNAL)), None).input_maker()
    (signature,) = maker.seeded(0).inputs
    hashes = []
    for name, value in (("a.npy", 1), ("b.bin", 1), ("c.npy", 2)):
        array = np.full(signature.shape, value, signature.dtype)
        np.save(cli.folder / name, array) if name.endswith("npy") else array.tofile(cli.folder / name)
        hashes.append(maker.from_files([cli.folder / name]).inputs[0].sha256)
    assert hashes[0] == hashes[1] != hashes[2] != signature.sha256
    outcome = cli.json("run", "--model", EXTERNAL, "--workload", "tensor", "--rows", 1, "--input", "a.npy")
    assert (
        RawJob(Path(outcome["jobs"][0]["raw"])).job.spec.workloads[0].rows[0].data["inputs"][0]["sha256"] == hashes[0]
    )


@pytest.mark.parametrize(
    ("write", "message"),
    [
        (lambda path: np.save(path, np.zeros((3, 3))), r"holds float64\[3, 3\], and the input is float32"),
        (lambda path: np.save(path, np.array([{}]), allow_pickle=True), "no array"),
        (lambda path: path.write_text("1,2,3"), "no array"),
    ],
)
def test_an_input_that_does_not_fit_is_named(tmp_path, write, message):
    write(path := tmp_path / "x.npy")
    with pytest.raises(ExecubenchError, match=message):
        resolve_model(ModelEntry(model=str(EXTERNAL)), None).input_maker().from_files([path])


def test_a_runners_log_is_read_from_logcat_or_stderr_and_a_short_one_is_refused():
    lines = [f"I 00:00:00.1 executorch:executor_runner.cpp:1] Iteration {n} of 3: {n}.5 ms" for n in (1, 2, 3)]
    total = "12-25 10:00:00.000 1 1 I ExecuTorch: Model executed successfully 3 time(s) in 7.500000 ms."
    assert read_times("\n".join([*lines, total]), 1, 2)["latencies_ms"] == [1.5, 2.5, 3.5]
    assert read_times(total, 1, 2) == {"warmups": 1, "executions": 2, "latencies_ms": [], "total_ms": 7.5}
    for said, message in (("\n".join([lines[2], total]), "was lost"), ("", "EXECUTORCH_ENABLE_LOGGING")):
        with pytest.raises(ExecubenchError, match=message):
            read_times(said, 1, 2)


@pytest.fixture
def external_job(tmp_path, store, runtime):
    for suffix in (".pte", ".ptd"):
        shutil.copy(EXTERNAL.with_suffix(suffix), tmp_path)

    def job(**protocol):
        plan = {"models": [str(tmp_path / EXTERNAL.name)], "workloads": ["tensor"], "protocol": protocol}
        return assemble(checked_plan(Plan.model_validate(plan)), store, False, None, PlanningSteps()).finish()[1][0]

    return job


def test_weights_that_changed_after_planning_are_not_measured(external_job, store, tmp_path):
    job = external_job()
    (data := tmp_path / "external.ptd").write_bytes(data.read_bytes() + b"0")
    with pytest.raises(ExecubenchError, match=r"external\.ptd has changed"):
        measure(job, job.new_folder(), store)


def test_a_request_that_runs_out_of_time_is_a_timeout(external_job, store):
    job = external_job(request_timeout_s=1e-6)
    with pytest.raises(ExecubenchError, match="ran out of time"):
        measure(job, job.new_folder(), store)
    assert RawJob(store.raw(job.entry.job_id)).requests[0].status == "timeout"


def labelled_arrays(folder, labels):
    """Write one-hot arrays. The classifier returns its input, so it is right where the label is the hot index."""
    for number, (hot, label) in enumerate(labels):
        (class_folder := folder / "classify" / str(label)).mkdir(parents=True, exist_ok=True)
        np.save(class_folder / f"{number}.npy", np.eye(4, dtype=np.float32)[[hot]])
    return folder


def test_a_classifier_is_scored_on_the_inputs_of_each_row(cli):
    data = labelled_arrays(cli.folder / "data", [(0, 0), (1, 1), (2, 2), (3, 1), (3, 3)])
    (data / "classify/0/._0.npy").write_text("macOS's notes on a file")
    arguments = ["--model", PROGRAMS / "classifier.pte", "--workload", "classify", "--data-dir", data]
    for command in (["run"], ["devicefarm", "rehearse"]):
        outcome = cli.json(*command, *arguments)
        metrics = cell_of(outcome, "classify")["metrics"]
        assert metrics["accuracy"]["value"] == 0.8
        assert metrics["latency_ms"]["n"] == 5
        assert "decode_tps" not in metrics
        cli("verify", outcome["results"])
    assert "class 3, labelled 1" in cli("trace", "latest", "classify", "accuracy", "--json").stdout


@pytest.mark.parametrize(
    ("model", "labels", "message"),
    [
        ("classifier", [], "no labelled inputs"),
        ("classifier", [(0, "cat")], "'cat' is not named by a class's index"),
        ("classifier", [(0, 4)], "classes 0 to 3"),
        ("convolution", [(0, 0)], "is no classifier"),
    ],
)
def test_what_can_not_be_classified_is_named(tmp_path, model, labels, message):
    resolved = resolve_model(ModelEntry(model=str(PROGRAMS / f"{model}.pte")), None)
    with pytest.raises(ExecubenchError, match=message):
        choose_rows(WorkloadEntry(name="classify"), resolved, 0, labelled_arrays(tmp_path, labels))


def test_speech_is_transcribed_on_a_test_host_and_its_words_are_not_published(cli):
    texts = recordings(cli.folder / "data")
    plan = {"models": str(WHISPER), "workloads": [{"name": "transcribe", "max_tokens": 12}]}
    (cli.folder / "plan.yaml").write_text(json.dumps(plan))
    outcome = cli.json("devicefarm", "rehearse", "plan.yaml", "--data-dir", "data")
    assert cell_of(outcome, "transcribe")["metrics"]["wer"]["value"] == 0
    cli("verify", "latest")

    cli("run", "plan.yaml", "--data-dir", "data")
    cli("publish", "latest", "--out", "public")
    cli("verify", "public")
    published = b"".join(file.read_bytes() for file in (cli.folder / "public").rglob("*") if file.is_file())
    assert texts["1.wav"].encode() not in published
