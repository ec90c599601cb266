"""The steps of a paid run, each as a task. The ledger says where a run stands; Prefect only shows it."""

from typing import Protocol

from prefect.context import TaskRunContext

from execubench.devicefarm.aws.api import Json
from execubench.devicefarm.aws.site import Site
from execubench.devicefarm.runs.farm_run import FarmRun
from execubench.devicefarm.runs.probe import Pool, read_pool
from execubench.devicefarm.runs.reconcile import Adopted, adopt_orphans
from execubench.devicefarm.runs.session import LedgerSession
from execubench.store.base import Store
from execubench.tasks.stage import stage


class Pullable(Protocol):
    """A run of the ledger, or one that is known only by its ARN."""

    @property
    def label(self) -> str: ...

    def pull(self, last_attempt: bool) -> object: ...


@stage("upload_package", "upload {run.label}", remote=True)
def upload_package(run: FarmRun) -> Json:
    return run.upload()


@stage("schedule_run", "schedule {run.label}", remote=True, retries=0)
def schedule_run(run: FarmRun, request: Json) -> None:
    """Schedule the run. It has no retries: ScheduleRun has no client token, so a second try could be paid for too."""
    run.schedule(request)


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
