"""Any methods of any .pte, run on fixed inputs: their latency and memory, and the hashes of their outputs."""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from execubench.errors import NotApplicableError
from execubench.models.tensor_task import TensorTask
from execubench.schemas.plan import WorkloadEntry
from execubench.schemas.workload import Row, Tensors, WorkloadSpec
from execubench.workloads.base import Subject, require_at_most
from execubench.workloads.selection import Selection, new_bucket, not_applicable, workload_spec
from execubench.workloads.tensors.rows import MAX_ROWS, OnTensors, described, tensor_bucket

ROWS = 5
EXECUTIONS = 10
TOGETHER = "@together"


class TimedTask(NamedTuple):
    bucket: str
    task: TensorTask
    tensors: Tensors


class Tensor(OnTensors):
    settings = frozenset({"executions", "profile"})
    sizes = {"": (ROWS, 1)}

    def check_size(self, entry: WorkloadEntry) -> None:
        require_at_most(entry.rows or 0, MAX_ROWS, "rows of tensor")

    def plan(self, entry: WorkloadEntry, subject: Subject) -> WorkloadSpec:
        """Plan a bucket for each method or size. Several methods each get another, for a job that loads all."""
        timed = []
        refused = []
        for method in subject.methods:
            try:
                timed += timed_tasks(method, subject)
            except NotApplicableError as error:
                if len(subject.methods) < 2:
                    raise
                refused.append(not_applicable(new_bucket(method, 1, None, kind="tensor"), str(error)))
        selections = [_select(each, entry) for each in timed]
        together = list(dict.fromkeys(each.task.method for each in timed))
        if len(together) > 1:
            unprofiled = entry.model_copy(update={"profile": False})
            selections += [
                _select(each._replace(bucket=each.bucket + TOGETHER), unprofiled, together) for each in timed
            ]
        return workload_spec("tensor", [*selections, *refused], chat=False)

    def split(self, work: WorkloadSpec) -> list[WorkloadSpec]:
        """Give each bucket a job, so that its memory is its own, and give one more to all the methods together."""
        jobs: dict[str, list[Selection]] = {}
        for bucket in work.buckets:
            rows = [row for row in work.rows if row.bucket == bucket.name]
            job = TOGETHER if bucket.name.endswith(TOGETHER) else bucket.name
            jobs.setdefault(job, []).append(Selection(bucket, rows))
        return [workload_spec("tensor", each, chat=False) for each in jobs.values()]


def timed_tasks(method: str, subject: Subject) -> list[TimedTask]:
    maker = subject.input_maker(method)
    if subject.inputs:
        tasks = {method: maker.from_files(subject.inputs)}
    elif subject.sizes:
        seeded = [maker.seeded(subject.seed, size) for size in subject.sizes]
        tasks = {f"{method}@{_size_of(task)}": task for task in seeded}
    else:
        tasks = {method: maker.seeded(subject.seed)}
    if subject.program and subject.program.methods[method].kv_cache:
        # The same inputs write the same entries of a KV cache, and loading again would disturb the peak of memory.
        tasks = {name: replace(task, has_state=False) for name, task in tasks.items()}
    return [TimedTask(name, task, described([task], maker)) for name, task in tasks.items()]


def _size_of(task: TensorTask) -> str:
    """Spell the shape that a size set. At the bounds, it is that of the first tensor."""
    tensors = [each for each in task.inputs if each.sha256]
    return "x".join(map(str, next((each for each in tensors if each.bound), tensors[0]).shape))


def _select(timed: TimedTask, entry: WorkloadEntry, together: Sequence[str] = ()) -> Selection:
    name, task, tensors = timed
    executions = entry.executions or EXECUTIONS
    data = task.as_row_data(executions) | {"profile": bool(entry.profile)}
    method = [executions, *together] if together else executions
    bucket = tensor_bucket(name, "tensor", method, ("inputs", task.source_data, task.origin), tensors)
    rows = [Row(id=str(number), bucket=name, data=data, cool_first=number > 0) for number in range(entry.rows or ROWS)]
    return Selection(bucket, rows)
