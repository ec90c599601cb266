"""Runs a job, and seals its raw folder."""

from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from prefect.cache_policies import CachePolicy
from prefect.context import TaskRunContext

from execubench.devices.lock import using
from execubench.devices.registry import open_device
from execubench.errors import ExecubenchError
from execubench.harness.job import run_job
from execubench.hashing import sha256_json
from execubench.plans.grid import PlannedJob
from execubench.store.local import Store
from execubench.store.seal import seal
from execubench.tasks.stage import stage


@dataclass
class RawFolderPolicy(CachePolicy):
    """Caches a job under its cache key and its raw folder.

    The grid gives a job an old folder only if that folder is complete and still verifies. Any other job gets a folder
    that nobody has had, so it can't hit, whatever Prefect remembers.
    """

    def compute_key(
        self, task_ctx: TaskRunContext, inputs: dict[str, Any], flow_parameters: dict[str, Any], **kwargs: Any
    ) -> str:
        job, store = inputs["job"], inputs["store"]
        return sha256_json([job.spec.cache_key(), str(store.raw(job.entry.job_id))])


@stage(
    "run_harness",
    "{job.entry.workload} of {job.entry.model} on {job.entry.device}, replicate {job.entry.replicate}",
    cache_policy=RawFolderPolicy(),
    persist_result=True,
    result_serializer="json",
)
def run_harness(job: PlannedJob, store: Store) -> str:
    """Returns the job's id."""
    folder = store.raw(job.entry.job_id)
    if job.entry.origin != "new":  # The store has it, though this Prefect has not seen it.
        return folder.name
    with using(job.target.device):
        device = open_device(job.target.name)
        try:
            record = run_job(job.spec, folder, job.files, device, job.target.engine)
        except BaseException:
            with suppress(OSError):  # After Ctrl-C no further task will run.
                seal(folder)
            raise
    if record.failure:
        raise ExecubenchError(record.failure)
    return folder.name


@stage("seal", "seal {job_id}")
def seal_raw(job_id: str, store: Store) -> None:
    seal(store.raw(job_id))
