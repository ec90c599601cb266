"""Runs a job, and seals its raw folder."""

from dataclasses import dataclass
from typing import Any

from prefect.cache_policies import CachePolicy
from prefect.context import TaskRunContext

from execubench.hashing import sha256_json
from execubench.plans.grid import PlannedJob
from execubench.plans.measuring import measure
from execubench.store.local import Store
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
        # A job that was passed over, because another worker had it, is asked for again with `wait`.
        return sha256_json([job.spec.cache_key(), str(store.raw(job.entry.job_id)), inputs.get("wait", True)])


@stage(
    "run_harness",
    "{job.entry.workload} of {job.entry.model} on {job.entry.device}, replicate {job.entry.replicate}",
    measures=True,
    cache_policy=RawFolderPolicy(),
    persist_result=True,
    result_serializer="json",
)
def run_harness(job: PlannedJob, store: Store, wait: bool = True) -> str | None:
    """Returns the id of the job that answers for it, which another worker may have measured."""
    return measure(job, store, wait)


@stage("seal", "seal {job_id}")
def seal_raw(job_id: str, store: Store) -> None:
    store.keep(store.raw(job_id))
