"""What needs no flow run: a refusal, a dry run, and an answer that is wholly in the store."""

import subprocess
import sys

import pytest

from execubench.errors import GateError, TransientError
from execubench.flows.serving.settings import NO_ANALYTICS
from execubench.pipeline import steps
from execubench.pipeline.benchmark import planned_run
from execubench.pipeline.measuring import measure
from execubench.schemas.plan import Plan
from tests.support import SMALL, TINY
from tests.support.alterations import results_problems
from tests.support.scripted_farm import PLAN as PAID_PLAN
from tests.support.scripted_farm import campaign_for, carry_out, fail, ledger_of

PLAN = {"models": [str(SMALL)], "workloads": ["tensor"], "threads": 1, "protocol": {"warmups": 0, "cooldown": "never"}}


def stored_outcome(store, plan=PLAN, **options):
    with planned_run(Plan.model_validate(plan), store, **options) as planned:
        return planned.stored_outcome()


def fill(store, plan=PLAN):
    with planned_run(Plan.model_validate(plan), store) as planned:
        for job in planned.first.finish()[1]:
            measure(job, job.new_folder(), store)


def test_the_store_answers_only_once_it_has_all_that_the_plan_asks(store, runners):
    assert stored_outcome(store) is None
    fill(store)
    assert stored_outcome(store, fresh=True) is None
    assert stored_outcome(store, PLAN | {"replicates": 2}) is None
    assert store.folders("results") == [], "a look that finds work to do leaves no run behind"

    outcome = stored_outcome(store)
    assert [job["state"] for job in outcome.jobs] == ["cached"]
    assert outcome.error() is None
    assert results_problems(outcome.results) == []


def test_stored_jobs_that_are_not_yet_precise_enough_are_no_answer(store, runners):
    plan = PLAN | {"precision": 1e-6}
    fill(store, plan)
    assert stored_outcome(store, plan) is None
    assert stored_outcome(store, plan | {"max_replicates": len(store.job_ids())}).summary


def test_a_plan_of_which_nothing_can_be_measured_ends_with_its_reason(store, runners):
    outcome = stored_outcome(store, PLAN | {"models": ["mistyped.pte", __file__]})
    assert "mistyped.pte" in str(outcome.error())


@pytest.fixture
def paid(farm, monkeypatch):
    for name, value in farm.site.as_environment().items():
        monkeypatch.setenv(name, value)
    return PAID_PLAN


def test_the_gate_refuses_before_any_flow(store, farm, paid):
    with pytest.raises(GateError, match="The ceiling is 1"):
        stored_outcome(store, paid | {"max_device_minutes": 1})
    assert stored_outcome(store, paid) is None
    assert farm.calls == []


def test_paid_work_is_answered_from_the_store_unless_a_lost_run_may_still_show_up(store, farm, paid, prefect_here):
    carry_out(campaign_for(farm.site, store))
    assert [job["state"] for job in stored_outcome(store, paid).jobs] == ["cached"]

    farm.on("ScheduleRun", fail(ConnectionError()))
    carry_out(campaign_for(farm.site, store, fresh=True))
    assert [run.state for run in ledger_of(store)] == ["pulled", "void"]
    assert stored_outcome(store, paid) is None


def test_a_step_is_retried_for_transient_errors_alone(monkeypatch):
    monkeypatch.setattr(steps, "RETRY_DELAYS_S", [0, 0])
    faults = [TransientError("busy"), TransientError("busy")]

    def stage():
        if faults:
            raise faults.pop()
        return "done"

    assert steps.step(stage)() == "done"
    faults += [TransientError("busy")] * 3
    with pytest.raises(TransientError):
        steps.step(stage)()
    faults += [GateError("no")]
    with pytest.raises(GateError):
        steps.step(stage)()


def test_a_local_run_never_enters_device_farms_code(cli):
    script = f"""if True:
        import sys
        from execubench.flows.benchmark import benchmark
        from execubench.flows.compare import compare
        from execubench.schemas.plan import Plan

        plan = Plan.model_validate({PLAN | {"models": [str(TINY)], "workloads": [{"name": "smoke", "rows": 1}]}!r})
        assert [job["state"] for job in benchmark(plan, "store").jobs] == ["measured"]
        print(sorted(name for name in sys.modules if "devicefarm" in name or name == "boto3"))
    """
    env = cli.env | NO_ANALYTICS | {"PREFECT_HOME": str(cli.folder / "prefect")}
    printed = subprocess.check_output([sys.executable, "-c", script], cwd=cli.folder, env=env, text=True, timeout=300)
    assert printed.splitlines()[-1] == "[]"
