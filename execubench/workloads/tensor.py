"""Any methods of any .pte, run on fixed inputs: their latency and memory, and the hashes of their outputs."""

from collections.abc import Sequence

from execubench.common.hashing import sha256_json
from execubench.engines.tensors import request_of
from execubench.errors import NotApplicableError
from execubench.models.tensor_task import TensorTask
from execubench.schemas.plan import WorkloadEntry
from execubench.schemas.workload import Bucket, DatasetIdentity, Row, WorkloadSpec
from execubench.workloads.base import Session, Subject, Workload, require_at_most
from execubench.workloads.selection import Selection, new_bucket, not_applicable

ROWS = 5
EXECUTIONS = 10
TOGETHER = "@together"
MAX_ROWS = 100_000


class Tensor(Workload):
    modality = "tensor"
    settings = frozenset({"executions", "profile"})
    sizes = {"": (ROWS, 1)}

    def check_size(self, entry: WorkloadEntry) -> None:
        require_at_most(entry.rows or 0, MAX_ROWS, "rows of tensor")

    def plan(self, entry: WorkloadEntry, subject: Subject) -> WorkloadSpec:
        """Plan a bucket for each method. With several methods, each has another, for a job that loads them all."""
        tasks = []
        refused = []
        for method in subject.methods:
            try:
                tasks.append(subject.tensor_task(method=method))
            except NotApplicableError as error:
                if len(subject.methods) < 2:
                    raise
                refused.append(not_applicable(new_bucket(method, 1, None, kind="tensor"), str(error)))
        selections = [_select(task.method, task, entry) for task in tasks]
        if len(tasks) > 1:
            unprofiled = entry.model_copy(update={"profile": False})
            together = [task.method for task in tasks]
            selections += [_select(task.method + TOGETHER, task, unprofiled, together) for task in tasks]
        return _spec([*selections, *refused])

    def split(self, work: WorkloadSpec) -> list[WorkloadSpec]:
        """Give each method a job, so that its memory is its own, and give one more to all of them together."""
        jobs: dict[str, list[Selection]] = {}
        for bucket in work.buckets:
            rows = [row for row in work.rows if row.bucket == bucket.name]
            job = TOGETHER if bucket.name.endswith(TOGETHER) else bucket.name
            jobs.setdefault(job, []).append(Selection(bucket, rows))
        return list(map(_spec, jobs.values()))

    def converse(self, row: Row, bucket: Bucket, session: Session) -> None:
        session.ask(request_of(row, session.warmups))


def _select(name: str, task: TensorTask, entry: WorkloadEntry, together: Sequence[str] = ()) -> Selection:
    executions = entry.executions or EXECUTIONS
    data = task.as_row_data(executions) | {"profile": bool(entry.profile)}
    dataset = DatasetIdentity(
        name="inputs", sha256=sha256_json(data["inputs"]), origin=task.origin, licence="none: only hashed"
    )
    bucket = new_bucket(name, 1, [executions, *together] if together else executions, dataset, kind="tensor")
    rows = [Row(id=str(number), bucket=name, data=data, cool_first=number > 0) for number in range(entry.rows or ROWS)]
    return Selection(bucket, rows)


def _spec(selections: Sequence[Selection]) -> WorkloadSpec:
    buckets = [each.bucket for each in selections]
    rows = [row for each in selections for row in each.rows]
    return WorkloadSpec(name="tensor", uses_chat_template=False, buckets=buckets, rows=rows)
