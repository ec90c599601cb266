"""The engine seam. Every registered engine passes every test. Running them is for test_runner.py and phone/."""

import pytest

from execubench.analysis.metrics import definition
from execubench.engines.base import Platform
from execubench.engines.choice import named_engine
from execubench.engines.registry import ENGINES, find_engine
from execubench.engines.timing import find_timing
from execubench.harness.job import LaunchSetup
from execubench.schemas.plan import Plan
from execubench.schemas.protocol import Protocol
from tests.stand_in.phone import APKS, RUNNERS
from tests.support.scripted_engine import planned

HERE = Platform("linux", "x86_64", default_threads=1)
PHONE = Platform("android", "aarch64")
# What each engine needs to be opened. One that is not listed needs only its name.
NEEDS = {
    "execuserve": ({"apk": str(APKS / "released.apk")}, PHONE),
    "llama_main": ({"runner": str(RUNNERS / "llama_main")}, PHONE),
    "executor_runner": ({"runner": str(RUNNERS / "executor_runner")}, PHONE),
}


@pytest.fixture(scope="module", params=ENGINES)
def engine(request):
    settings, platform = NEEDS.get(request.param, ({}, HERE))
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
