"""The steps of a paid run, each as a task. The ledger says where a run stands; Prefect only shows it."""

import threading
from collections.abc import Sequence
from typing import Any, Protocol, Self

from prefect.artifacts import create_markdown_artifact
from prefect.client.orchestration import get_client
from prefect.client.schemas.actions import ArtifactUpdate
from prefect.client.schemas.filters import ArtifactFilter, FlowRunFilter
from prefect.client.schemas.sorting import ArtifactSort
from prefect.context import TaskRunContext

from execubench.devicefarm.aws.site import Site
from execubench.devicefarm.budget.ledger import LedgerFile
from execubench.devicefarm.runs.dispatch import Dispatch
from execubench.devicefarm.runs.farm_run import FarmRun
from execubench.devicefarm.runs.probe import Pool, read_pool
from execubench.devicefarm.runs.reconcile import Adopted, adopt_orphans
from execubench.devicefarm.runs.steps import LedgerSession
from execubench.devices.phones import usual_spelling
from execubench.report.tables import Table, markdown_table
from execubench.schemas.farm import PaidRun
from execubench.store.base import Store
from execubench.tasks.forms import is_from_a_form
from execubench.tasks.prefect_api import if_reachable
from execubench.tasks.stage import stage


class Pullable(Protocol):
    """A run of the ledger, or one that is known only by its ARN."""

    @property
    def label(self) -> str: ...

    def pull(self, last_attempt: bool) -> object: ...


@stage("upload_package", "upload {run.label}", remote=True)
def upload_package(run: FarmRun) -> Dispatch:
    return run.upload()


@stage("schedule_run", "schedule {run.label}", remote=True, retries=0)
def schedule_run(run: FarmRun, dispatch: Dispatch) -> None:
    """Schedule the run. It has no retries: ScheduleRun has no client token, so a second try could be paid for too."""
    run.schedule(dispatch)


@stage("wait_for_run", "wait for {run.label}", remote=True, retries=0)
def wait_for_run(run: FarmRun) -> None:
    run.wait()


@stage("pull_artifacts", "pull {run.label}", remote=True)
def pull_artifacts(run: Pullable) -> object:
    """Pull the run. The last attempt writes what is still missing into the pull's report."""
    context = TaskRunContext.get()
    last_attempt = context is None or context.task_run.run_count > context.task.retries
    return run.pull(last_attempt)


@stage("adopt_runs", remote=True, retries=0)
def adopt_runs(session: LedgerSession, names: list[str], stop: bool) -> Adopted:
    return adopt_orphans(session, names, stop)


@stage("list_pool", remote=True)
def list_pool(site: Site, pool_arn: str, store: Store) -> Pool:
    return read_pool(site, pool_arn, store)


KEY = "paid-runs"
MAX_RUNS_SHOWN = 200
STATES = {
    "reserved": "waits for its turn",
    "sending": "is being scheduled",
    "scheduled": "is in Device Farm",
    "settled": "is not pulled yet",
    "pulled": "was pulled",
    "void": "was never scheduled",
}


class PaidRunsTable:
    """Only a run from a form gets one: an ARN holds the account's number, which a terminal's run keeps from Prefect."""

    def __init__(self, names: Sequence[str], ledger_file: LedgerFile, artifact: Any = None) -> None:
        self._names = names
        self._ledger_file = ledger_file
        self._lock = threading.Lock()
        self._artifact = artifact

    @classmethod
    def of_flow_run(cls, flow_run_id: str, names: Sequence[str], ledger_file: LedgerFile) -> Self:
        """Take over the newest table of another flow run."""
        with get_client(sync_client=True) as client:
            found = client.read_artifacts(
                artifact_filter=ArtifactFilter.model_validate({"key": {"any_": [KEY]}}),
                flow_run_filter=FlowRunFilter.model_validate({"id": {"any_": [flow_run_id]}}),
                sort=ArtifactSort.CREATED_DESC,
            )
        return cls(names, ledger_file, found[0].id if found else None)

    def show(self) -> None:
        if is_from_a_form():
            with self._lock:
                if_reachable(self._send)

    def _send(self) -> None:
        runs = self._ledger_file.read().runs
        # The ledger forgets a run that was never sent.
        text = _markdown([runs[name] for name in self._names if name in runs], self._ledger_file)
        if unsent := sum(name not in runs for name in self._names):
            text += f"\n\n{unsent:,} more were never scheduled."
        if self._artifact is None:
            self._artifact = create_markdown_artifact(text, key=KEY, description="The runs in Device Farm")
            return
        with get_client(sync_client=True) as client:
            client.update_artifact(self._artifact, ArtifactUpdate(data=text))


def _markdown(runs: Sequence[PaidRun], ledger_file: LedgerFile) -> str:
    store, is_rehearsal = ledger_file.store, ledger_file.rehearsal
    used = sum(run.used_minutes or 0 for run in runs)
    total = f"**{used:,.2f} device minutes used**" + (", in a rehearsal, so nothing is paid." if is_rehearsal else ".")
    rows = [
        [run.name, usual_spelling(run.device), _state(run), _minutes(run), _pull(run, store)]
        for run in runs[:MAX_RUNS_SHOWN]
    ]
    table = markdown_table(Table("Paid runs", ["Run", "Phone", "State", "Minutes", "Pull"], rows))
    # A block of code scrolls, where a table's cell would run over the side panel.
    arns = "\n".join(f"{run.name} {run.arn}" for run in runs[:MAX_RUNS_SHOWN] if run.arn)
    table += f"\n\n```\n{arns}\n```" if arns else ""
    more = f"\n\nThe ledger has {len(runs) - MAX_RUNS_SHOWN:,} more." if len(runs) > MAX_RUNS_SHOWN else ""
    return f"{total}\n\n{table}{more}"


def _state(run: PaidRun) -> str:
    if not run.stopped_because:
        return STATES[run.state]
    return "was stopped" if run.state == "scheduled" else f"was stopped, and {STATES[run.state]}"


def _minutes(run: PaidRun) -> str:
    return f"at most {run.timeout_minutes}" if run.used_minutes is None else f"{run.used_minutes:,.2f}"


def _pull(run: PaidRun, store: Store) -> str:
    kept = sum((store.root / shard.folder).exists() for shard in run.claims)
    counts = [f"Kept {kept} of {len(run.claims)} folders."] if run.state == "pulled" else []
    return " ".join([*counts, *run.problems]) or "-"
