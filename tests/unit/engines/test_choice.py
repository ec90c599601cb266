"""Which engine a plan gets, and what of it counts in a job's key."""

import logging

import psutil
import pytest

from execubench.compare.arms import arm_plan, parse_arm
from execubench.compare.planning import plan_sweep
from execubench.devices.host import Host
from execubench.engines.base import Platform
from execubench.engines.builtin.build import runner_pins
from execubench.engines.python import LINUX_BACKENDS
from execubench.engines.registry import ENGINES, choose_engines, find_engine
from execubench.errors import ExecubenchError
from execubench.harness.job import LaunchSetup
from execubench.models.resolve import resolve_model
from execubench.pipeline.measuring import measure
from execubench.plans.assembly import PlanningSteps, assemble
from execubench.plans.load import checked_plan, load_plan
from execubench.plans.targets import find_targets
from execubench.pte.program import read_program
from execubench.schemas.comparison import ComparePlan
from execubench.schemas.plan import Plan
from execubench.store.raw import RawJob
from tests.stand_in.phone import APKS, RUNNERS
from tests.support import PROGRAMS, TINY, skip
from tests.support.runner_forms import sanitized_build, why_missing

CONVOLUTION = PROGRAMS / "convolution.pte"
LINUX = Platform("linux", "x86_64")
MAC = Platform("darwin", "arm64")
FARM = Platform("android", "aarch64")
WEIGHT_CACHE = "XnnpackBackend.weight_cache_enabled"


def plan_of(model=CONVOLUTION, **settings):
    values = {"models": [str(model)], "workloads": [{"name": "tensor", "rows": 1}], "threads": 1}
    return checked_plan(Plan.model_validate(values | settings))


def grid_of(store, **settings):
    return assemble(plan_of(**settings), store, False, None, PlanningSteps()).finish()


def job_of(store, **settings):
    (job,) = grid_of(store, **settings)[1]
    return job


def measured(store, **settings):
    job = job_of(store, **settings)
    return RawJob(store.folder(measure(job, job.new_folder(), store)))


@pytest.mark.integration
@pytest.mark.parametrize(
    ("settings", "platform", "engine", "reason"),
    [
        ({}, LINUX, "builtin", "the default"),
        ({}, FARM, "builtin", "aar can't be used: Can't fetch"),
        ({}, MAC, "python", "builtin can't be used: it runs on Android and Linux"),
        ({"engine": "Python"}, LINUX, "python", "as asked"),
        ({"apk": str(APKS / "released.apk"), "devices": "adb"}, FARM, "execuserve", "as asked"),
        ({"runner": str(RUNNERS)}, FARM, "llama_main", "as asked"),
        ({"runner": str(RUNNERS), "engine": "executor_runner"}, FARM, "executor_runner", "as asked"),
    ],
)
def test_each_engine_is_chosen_with_a_reason_and_travels_to_a_test_host(settings, platform, engine, reason, tiny):
    (choice,) = choose_engines(plan_of(**settings), platform)
    assert choice.engine.name == engine
    assert choice.reason.startswith(reason)
    setup = LaunchSetup(files=tiny.files, engine=choice.engine)
    assert LaunchSetup.model_validate_json(setup.model_dump_json()).engine == choice.engine


def test_every_engine_has_its_registered_name_and_only_keys_that_plans_have():
    for name in ENGINES:
        assert find_engine(name).name == name
        assert find_engine(name).plan_keys <= Plan.model_fields.keys()


@pytest.mark.parametrize(
    ("settings", "platform", "message"),
    [
        ({"engine": "biultin"}, LINUX, "Did you mean 'builtin'"),
        ({"engine": "builtin", "runtimes": "1.4.1"}, LINUX, "has ExecuTorch 1.5.1 and 1.6.0, and not 1.4.1"),
        ({"engine": "builtin", "apk": "app.apk", "devices": "adb"}, FARM, "builtin has no use for apk"),
        ({"engine": "builtin", "runner": str(RUNNERS / "llama_main")}, LINUX, "no build of execubench's own"),
        ({"engine": "python"}, FARM, "only on this machine"),
        ({"engine": "llama_main", "backend_options": {WEIGHT_CACHE: True}}, LINUX, "no use for backend_options"),
        ({"apk": "app.apk", "runner_env": {"A": "1"}, "devices": "adb"}, FARM, "no use for runner_env"),
        ({"engine": "builtin", "reinstall": True, "devices": "adb"}, FARM, "no use for reinstall"),
        ({"reinstall": True, "devices": "adb"}, FARM, "needs the APK to install"),
        ({"runner": str(RUNNERS), "threads": "App"}, FARM, "no use for threads: app"),
        ({"engine": "execuserve"}, LINUX, "only on a phone"),
        ({"engine": "llama_main"}, FARM, "Pass its path with --runner"),
        pytest.param({"runtimes": "1.4.1"}, FARM, "not 1.4.1. Pass an APK", marks=pytest.mark.integration),
    ],
)
def test_an_engine_that_can_not_be_used_is_refused_with_the_cause(settings, platform, message):
    with pytest.raises(ExecubenchError, match=message):
        choose_engines(plan_of(**settings), platform)


def test_a_backend_that_only_the_binding_has_goes_to_the_python_worker(runtime):
    (choice,) = choose_engines(plan_of(), LINUX)
    assert set(runtime.backends) <= set(LINUX_BACKENDS)
    assert choice.for_model(["XnnpackBackend"], ["aten::add.out"]) is choice
    fallback = choice.for_model(["OpenvinoBackend"], [])
    assert fallback.engine.name == "python"
    assert fallback.reason == "builtin lacks OpenvinoBackend"


@pytest.mark.integration
def test_a_local_file_is_planned_and_refused_without_torch(store, monkeypatch, caplog):
    monkeypatch.setattr("execubench.engines.python.ensure_runtime", pytest.fail)
    monkeypatch.setattr(logging.getLogger("execubench"), "propagate", True)
    with caplog.at_level(logging.INFO, "execubench"):
        grid_of(store, model=TINY, workloads=["speed", "smoke"])
    assert [line for line in caplog.messages if "Engine" in line] == [
        "Engine on host: builtin, ExecuTorch 1.5.1 (the default)"
    ]
    (gap,) = grid_of(store, model=PROGRAMS / "vulkan.pte")[0].gaps
    assert "needs VulkanBackend" in gap.reason


@pytest.mark.integration
@pytest.mark.parametrize("platform", [LINUX, FARM], ids=lambda each: each.architecture)
def test_a_missing_operator_is_named_before_any_run(platform):
    (choice,) = choose_engines(plan_of(engine="builtin"), platform)
    for pte in (TINY, PROGRAMS / "methods.pte", PROGRAMS / "ring.pte"):
        for method in read_program(pte).methods.values():
            assert choice.engine.missing_kernels(method.kernel_calls) == []
    with pytest.raises(ExecubenchError, match=r"calls vendor::fused\.out"):
        choice.for_model([], read_program(PROGRAMS / "vendor.pte").methods["forward"].kernel_calls)


def test_engines_variables_and_options_each_make_other_work(store, runtime):
    variants = [{}, {"engine": "python"}, {"runner_env": {"A": "1"}}, {"backend_options": {WEIGHT_CACHE: "true"}}]
    specs = [job_of(store, **each).spec for each in variants]
    assert len({spec.work_key() for spec in specs}) == len({spec.runtime for spec in specs}) == len(variants)


@pytest.mark.integration
def test_the_runner_gets_only_the_plans_variables(store, monkeypatch, tmp_path):
    monkeypatch.setenv("MALLOC_ARENA_MAX", "1")
    job = job_of(store, runner_env={"MALLOC_TOP_PAD_": "it's 1"})
    with job.target.engine.start(Host(), job.files, job.spec, tmp_path / "log") as running:
        assert psutil.Process(running.process.pid()).environ() == {"MALLOC_TOP_PAD_": "it's 1"}


@pytest.mark.integration
def test_a_backend_option_is_read_from_a_plan_file_and_one_that_is_not_taken_fails_the_job(store, tmp_path):
    (tmp_path / "plan.yaml").write_text(f"models: a\nworkloads: speed\nbackend_options:\n  {WEIGHT_CACHE}: TRUE\n")
    options = load_plan(str(tmp_path / "plan.yaml")).backend_options
    assert measured(store, backend_options=options).job.runtime.backend_options == {WEIGHT_CACHE: True}
    for wrong in ({"XnnpackBackend.weight_cash": True}, {WEIGHT_CACHE: 7}, {"NoBackend.size": "large"}):
        with pytest.raises(ExecubenchError, match="does not take this value of the option"):
            measured(store, backend_options=wrong)


@pytest.mark.slow
def test_a_users_own_build_of_the_runner_is_recognised_and_runs(store):
    if reason := why_missing("sanitized"):
        skip(reason)
    own = measured(store, runner=str(sanitized_build()))
    ours = measured(store)
    assert own.job.runtime.engine == "builtin"
    assert own.job.runtime.executorch == "unknown"
    assert own.job.runtime.engine_sha256 != ours.job.runtime.engine_sha256
    assert own.requests[0].execution.outputs == ours.requests[0].execution.outputs
    with pytest.raises(ExecubenchError, match=r"OperatorMissing.*vendor::fused\.out"):
        measured(store, runner=str(sanitized_build()), model=PROGRAMS / "vendor.pte")


def test_the_python_worker_measures_what_builtin_does(store, runtime):
    python = measured(store, engine="python")
    builtin = measured(store)
    assert python.job.runtime.torch == runtime.torch
    assert builtin.job.runtime.torch is None
    assert python.requests[0].execution.outputs == builtin.requests[0].execution.outputs


def test_both_arms_of_a_comparison_leave_builtin_if_one_must(runtime, monkeypatch):
    """1.6.0 plays a version that builtin lacks, since the tests have no environment for 1.4.1."""
    monkeypatch.delitem(runner_pins().wheels, "1.6.0")

    def engines(a, b):
        plan = ComparePlan(a=parse_arm(a), b=parse_arm(b), models=[str(CONVOLUTION)])
        pair = tuple(find_targets("host", arm_plan(plan, arm))[0] for arm in (plan.a, plan.b))
        (planned,) = plan_sweep(plan, [pair], lambda entry: resolve_model(entry, None), None)
        return [arm.launch.runtime.engine for arm in planned.spec.arms]

    assert engines("threads=1", "threads=2") == ["builtin", "builtin"]
    assert engines("1.5.1", "1.6.0") == ["python", "python"]
    assert engines("engine=builtin", "engine=python") == ["builtin", "python"]


def test_reinstall_is_for_the_arm_with_an_apk_and_is_refused_without_one():
    plan = ComparePlan(a=parse_arm("default"), b=parse_arm("default"), models=[str(CONVOLUTION)], reinstall=True)
    with pytest.raises(ExecubenchError, match="Neither arm is an APK"):
        arm_plan(plan, plan.a)
    plan = plan.model_copy(update={"b": parse_arm(str(APKS / "released.apk")), "devices": ["adb"]})
    assert [arm_plan(plan, arm).reinstall for arm in (plan.a, plan.b)] == [False, True]
