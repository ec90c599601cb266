"""Ends the flow runs that lost their process or their server, which Prefect would show as running for ever."""

from collections.abc import Collection, Iterator
from itertools import count
from typing import Any

from prefect.client.orchestration import SyncPrefectClient, get_client
from prefect.client.schemas.filters import FlowFilter, FlowRunFilter, TaskRunFilter
from prefect.client.schemas.objects import FlowRun, State
from prefect.states import Cancelled, Crashed

from execubench.common.locks import is_in_use
from execubench.errors import ExecubenchError
from execubench.flows.units import has_a_ledger, store_of_run

BEGUN = {"state": {"type": {"any_": ["PENDING", "RUNNING", "PAUSED", "CANCELLING"]}}}
PAGE = 200
AWAITED = "`execubench ui` stopped while this run awaited approval. Nothing was scheduled. Retry asks again."
WAS_GOING = (
    "`execubench ui` stopped while this run was going. Each job that had ended is kept in the store, and Retry "
    "measures only the rest."
)
RECONCILED = " The run `{name}` stops and settles what it left in Device Farm."
FROM_A_TERMINAL = "This run's command or its server stopped before the run's end was recorded. The store has its jobs."


def end_stranded_runs(flows: Collection[str]) -> None:
    """End the runs of these flows that have begun, and that no live process has in hand."""
    with get_client(sync_client=True) as client:
        for run in list(_begun_runs(client, flows)):
            if not is_in_use(f"flow-run-{run.id}"):
                _end(client, run)


def _begun_runs(client: SyncPrefectClient, flows: Collection[str]) -> Iterator[FlowRun]:
    ours = FlowFilter.model_validate({"name": {"any_": list(flows)}})
    begun = FlowRunFilter.model_validate(BEGUN)
    for offset in count(step=PAGE):
        if not (page := client.read_flow_runs(flow_filter=ours, flow_run_filter=begun, limit=PAGE, offset=offset)):
            return
        yield from page


def _end(client: SyncPrefectClient, run: FlowRun) -> None:
    assert run.state
    message = AWAITED if run.state.is_paused() else WAS_GOING if run.deployment_id else FROM_A_TERMINAL
    # What a terminal's command left goes on, so that running it again can attach.
    if run.deployment_id and not run.state.is_paused() and _may_have_paid_runs(run):
        # First, so that a stop in between leaves the run to the next start.
        reconcile = client.read_deployment_by_name("reconcile/reconcile")
        parameters = {"store": run.parameters["store"], "left_by": str(run.id)}
        name = f"after {run.name}"
        client.create_flow_run_from_deployment(reconcile.id, parameters=parameters, name=name)
        message += RECONCILED.format(name=name)
    state: State[Any] = Cancelled(message=message) if run.state.is_cancelling() else Crashed(message=message)
    own = FlowRunFilter.model_validate({"id": {"any_": [run.id]}})
    for task in client.read_task_runs(flow_run_filter=own, task_run_filter=TaskRunFilter.model_validate(BEGUN)):
        client.set_task_run_state(task.id, Crashed(), force=True)
    client.set_flow_run_state(run.id, state, force=True)


def _may_have_paid_runs(run: FlowRun) -> bool:
    try:
        store = store_of_run(run)
        if not has_a_ledger(store):
            return False
        from execubench.devicefarm.runs.reconcile import has_open_runs

        return has_open_runs(store)
    except (ExecubenchError, OSError):  # `reconcile` then says what is wrong with the store, and can be retried.
        return True
