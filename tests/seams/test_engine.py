"""The engine seam. Every registered engine passes every test, on this machine or on the stand-in phone."""

import psutil
import pytest

from execubench.analysis.metrics import definition
from execubench.analysis.stages import raw_problems
from execubench.engines.base import Platform
from execubench.engines.registry import ENGINES, find_engine, named_engine
from execubench.engines.timing import find_timing
from execubench.harness.job import LaunchSetup
from execubench.models.tokenizer import Tokenizer
from execubench.schemas.plan import Plan
from execubench.schemas.protocol import Protocol
from execubench.store.opening import LocalStore
from tests.stand_in.phone import APKS, RUNNERS
from tests.support import SMALL, TINY, copy_of_tiny, skip
from tests.support.local_runs import cells_of, planned_jobs
from tests.support.other_models import that_does_not_load
from tests.support.runner_forms import ANDROID_RUNTIME, why_missing
from tests.support.scripted_engine import planned

pytestmark = pytest.mark.integration

HERE = Platform("linux", "x86_64", default_threads=1)
PHONE = Platform("android", "aarch64")
# What each engine needs to be opened. One that is not listed needs only its name.
NEEDS = {
    "aar": ({"aar": str(ANDROID_RUNTIME)}, HERE),
    "execuserve": ({"apk": str(APKS / "released.apk")}, PHONE),
    "llama_main": ({"runner": str(RUNNERS / "llama_main")}, PHONE),
    "executor_runner": ({"runner": str(RUNNERS / "executor_runner")}, PHONE),
}
# Each engine with the work that it takes. It must refuse the rest.
TAKES = [(name, "text") for name in ENGINES if name != "executor_runner"]
TAKES += [(name, "tensors") for name in ENGINES if name not in ("execuserve", "llama_main")]


def needs_of(name):
    if reason := why_missing(name):
        skip(reason)
    return NEEDS.get(name, ({}, HERE))


@pytest.fixture(scope="module", params=ENGINES)
def engine(request):
    settings, platform = needs_of(request.param)
    plan = Plan(models=["none"], workloads=["speed"], engine=request.param, **settings)
    kind = named_engine(plan)
    assert kind.obstacle(plan, platform, None) is None
    return kind.open(plan, platform, None)


def test_its_records_bear_the_name_that_finds_it(engine):
    assert find_engine(engine.identity(1, Protocol()).engine) is type(engine)


def test_its_plan_keys_exist(engine):
    assert engine.plan_keys <= Plan.model_fields.keys()


def test_its_clock_has_formulas_for_the_speeds(engine):
    source = engine.identity(1, Protocol()).timing_source
    assert find_timing(source) in engine.timings
    generates = engine.refusal(planned("smoke", rows=1)) is None
    for metric in ("ttft_ms", "prefill_tps", "decode_tps") if generates else ["latency_ms"]:
        assert "{" not in definition("speed", metric, source).formula


def test_it_travels_to_a_test_host_unchanged(engine, tiny):
    setup = LaunchSetup(files=tiny.files, engine=engine)
    arrived = LaunchSetup.model_validate_json(setup.model_dump_json()).engine
    assert arrived.identity(2, Protocol()) == engine.identity(2, Protocol())


def test_a_request_costs_at_least_its_computing(engine):
    assert engine.request_seconds(planned("smoke", rows=1), compute_s=3, load_s=1) >= 3


def test_it_refuses_the_work_that_it_does_not_take(engine, store):
    (tensors,) = planned_jobs(store, SMALL, ["tensor"])[1][0].spec.workloads
    for work, spec in (("text", planned("smoke", rows=1)), ("tensors", tensors)):
        assert (engine.refusal(spec) is None) == ((engine.name, work) in TAKES)


@pytest.fixture
def run_with(request, store):
    """Run one job with an engine, check that the engine has ended, and return the job's cell and raw folder."""

    def run(name, model, workload):
        settings, platform = needs_of(name)
        phone = request.getfixturevalue("phone") if platform.is_phone else None
        before = set(psutil.Process().children())
        (cell,) = cells_of(store, model, [workload], engine=name, devices="adb" if phone else "host", **settings)
        if phone:
            assert phone.leftovers() == []
        else:
            assert set(psutil.Process().children()) <= before
        (job_id,) = store.job_ids()
        raw = store.raw_job(job_id)
        assert raw_problems(raw) == []
        return cell, raw

    return run


def takers_of(work):
    return [name for name, taken in TAKES if taken == work]


@pytest.mark.parametrize("name", takers_of("text"))
def test_it_answers_a_question(run_with, name, tmp_path):
    (tmp_path / "rows.jsonl").write_text('{"prompt": "What is the capital of France?", "answer": "Paris"}\n')
    cell, raw = run_with(name, TINY, str(tmp_path / "rows.jsonl"))
    answer = raw.requests[-1]
    assert cell.state == "measured"
    assert raw.job.runtime.engine == name
    assert (answer.status, answer.finish_reason) == ("ok", "stop")
    assert "Paris" in answer.reply
    assert answer.prompt_tokens == len(Tokenizer(TINY.with_name("tokenizer.json")).encode(answer.prompt))


@pytest.mark.parametrize("name", takers_of("tensors"))
def test_it_executes_a_method_and_gives_the_same_outputs_as_the_default_engine(run_with, name, tmp_path):
    work = {"name": "tensor", "rows": 1, "executions": 3}
    (expected,) = cells_of(other := LocalStore(tmp_path / "other"), SMALL, [work])
    cell, raw = run_with(name, SMALL, work)
    execution = raw.requests[-1].execution
    assert raw.job.runtime.engine == name
    assert execution.executions == 3
    assert execution.outputs == other.raw_job(expected.jobs[0]).requests[-1].execution.outputs != []
    assert execution.total_ms > 0
    assert cell.state == "measured"


@pytest.mark.parametrize("name", takers_of("text"))
def test_a_model_that_does_not_load_fails_its_job_in_words(run_with, name, tmp_path):
    cell, raw = run_with(name, copy_of_tiny(tmp_path, change=that_does_not_load), {"name": "smoke", "rows": 1})
    assert (cell.state, raw.job.state) == ("failed", "failed")
    assert raw.job.failure in cell.reason
    assert "Unexpected" not in cell.reason
