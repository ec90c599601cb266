"""Qualcomm's NPU: what a phone is given, and the simulator. The simulator's tests need its licence accepted."""

import os

import pytest

from execubench.engines.aar.libraries import CORE, CXX, FBJNI
from execubench.engines.qnn import LICENCE_VARIABLE
from execubench.pipeline.benchmark import planned_run
from execubench.schemas.plan import ModelEntry, Plan
from tests.support import FIXTURES, skip
from tests.support.local_runs import cells_of, outcome_of_run, planned_jobs
from tests.support.maven import publish, publish_executorch
from tests.support.runner_forms import why_missing

pytestmark = pytest.mark.slow

CONVOLUTION = FIXTURES / "qnn/convolution.pte"
AGAINST_PYTORCH = {
    "model": str(CONVOLUTION),
    "inputs": str(CONVOLUTION.with_name("input.npy")),
    "reference": str(CONVOLUTION.with_name("output.npy")),
}
with_simulator = pytest.mark.skipif(not os.environ.get(LICENCE_VARIABLE), reason="Qualcomm's licence is opt-in")


@pytest.fixture
def qualcomm(maven):
    if reason := why_missing("aar"):
        skip(reason)
    for flavour in ("", "-qnn"):
        publish_executorch(maven, flavour)
    names = ["System", "Htp", "HtpPrepare", "Gpu", *(f"HtpV{n}{part}" for n in (75, 79) for part in ("Stub", "Skel"))]
    members = {f"jni/arm64-v8a/libQnn{name}.so": CONVOLUTION for name in names}
    publish(maven, "com.qualcomm.qti:qnn-runtime:2.37.0", members)


def on_paid_phones(store, *devices):
    plan = Plan(models=[str(CONVOLUTION)], workloads=["tensor"], devices=list(devices))
    with planned_run(plan, store, dry_run=True) as planned:
        return planned.first.paid_jobs, planned.preview().grid.gaps


@pytest.mark.usefixtures("qualcomm")
def test_a_phone_gets_its_chips_libraries_and_another_chip_is_refused(store, monkeypatch):
    monkeypatch.setenv(LICENCE_VARIABLE, "1")
    (job,), gaps = on_paid_phones(store, "farm:s24-ultra", "farm:s25-ultra", "farm:pixel-10")
    engine = job.target.engine
    assert {each for each in engine.libraries if "Qnn" in each} == {
        f"libQnn{name}.so" for name in ("System", "Htp", "HtpPrepare", "HtpV75Stub", "HtpV75Skel")
    }
    assert {CORE, FBJNI, CXX} <= set(engine.libraries)
    assert [gap.state for gap in gaps] == ["not_applicable"] * 2
    assert "for the NPU of SM8650, and the phone has SM8750" in gaps[0].reason


@pytest.mark.usefixtures("qualcomm")
def test_nothing_of_qualcomms_is_fetched_until_its_licence_is_accepted(store, monkeypatch, tmp_path):
    monkeypatch.delenv(LICENCE_VARIABLE, raising=False)
    jobs, (paid,) = on_paid_phones(store, "farm:s24-ultra")
    (here,) = planned_jobs(store, AGAINST_PYTORCH, ["fidelity"])[0].gaps
    assert jobs == []
    assert LICENCE_VARIABLE in paid.reason
    assert here.reason == paid.reason
    assert not list(tmp_path.glob("environments/maven/*qnn*"))


@with_simulator
def test_the_simulator_gives_fidelity_and_never_a_speed(store):
    outcome = outcome_of_run(store, AGAINST_PYTORCH, [{"name": "fidelity", "min_cosine": 0.999}, "tensor"])
    fidelity, speed = outcome.summary.cells
    assert outcome.error() is None
    assert (fidelity.executorch, fidelity.key.runtime.engine) == ("1.6.0", "builtin")
    assert 0.999 < fidelity.metrics["cosine"].value < 1
    assert not {each.unit for each in fidelity.metrics.values()} & {"ms", "MiB", "tok/s"}
    assert (speed.state, "its speed means nothing" in speed.reason) == ("not_applicable", True)
    (old,) = cells_of(store, AGAINST_PYTORCH, ["fidelity"], runtimes="1.5.1")
    assert "needs ExecuTorch 1.6.0" in old.reason


@with_simulator
def test_the_simulator_runs_qualcomms_static_llm(third_party_data, tmp_path):
    """The tokens are those of "Once upon a time" and ", there was a little girl named Lily."."""
    from execubench.devices.host import Host
    from execubench.engines.server.decoder import Decoder, Sampling
    from execubench.models.resolve import resolve_model
    from execubench.plans.targets import host_engines
    from execubench.schemas.protocol import Protocol

    model = resolve_model(ModelEntry(model=str(third_party_data / "third-party/pte/stories260k_qnn.pte")), None)
    engine = host_engines(Plan(models=["none"], workloads=["speed"]))[0].for_model(["QnnBackend"], []).engine
    metadata = model.files.llm
    launch = (Host(), model.files, model.identity, engine.identity(1, Protocol()), tmp_path / "log")
    with engine.load(*launch, metadata.convention.methods) as loaded:
        batches = Decoder(loaded.process.runner, metadata).generate([1, 403, 407, 261, 378], 11, Sampling())
        tokens = [each.token for batch in batches for each in batch.sampled]
    assert tokens == [432, 383, 286, 261, 376, 298, 315, 421, 395, 317, 426]
