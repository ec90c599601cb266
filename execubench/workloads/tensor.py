"""Any method of any .pte, run on fixed inputs: its latency, and the hashes of its outputs."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass
from pathlib import Path

from execubench.engines.base import Ask
from execubench.hashing import sha256_json
from execubench.schemas.plan import WorkloadEntry
from execubench.schemas.workload import Bucket, DatasetIdentity, Row, WorkloadSpec
from execubench.workloads.base import Conversation, NotApplicableError, Session, Subject, Verdict, Workload
from execubench.workloads.selection import new_bucket

TENSOR = "tensor"
ROWS, EXECUTIONS = 5, 10


@dataclass(frozen=True)
class Signature:
    dtype: str
    shape: tuple[int, ...]
    sha256: str | None = None
    """Of an input's bytes."""


@dataclass(frozen=True)
class TensorTask:
    method: str
    inputs: Sequence[Signature]
    outputs: Sequence[Signature | None]
    """None for one that is no tensor."""
    origin: str


class Tensor(Workload):
    settings = frozenset({"executions", "profile"})
    sizes = {"": (ROWS, 1)}

    def plan(self, entry: WorkloadEntry, subject: Subject) -> WorkloadSpec:
        raise NotApplicableError("The tensor workload is planned from a method's signature, by `tensor_spec`.")

    def converse(self, row: Row, bucket: Bucket, session: Session) -> None:
        session.ask(Ask("", 1, executions=row.data["executions"]))

    def grade(self, conversations: Sequence[Conversation], data_dir: Path | None) -> list[Verdict]:
        return [Verdict({}) for _ in conversations]


def tensor_spec(entry: WorkloadEntry, task: TensorTask) -> WorkloadSpec:
    executions = entry.executions or EXECUTIONS
    inputs = [asdict(each) | {"shape": list(each.shape)} for each in task.inputs]
    outputs = [{"dtype": each.dtype, "shape": list(each.shape)} if each else None for each in task.outputs]
    dataset = DatasetIdentity(
        name="inputs", sha256=sha256_json(inputs), origin=task.origin, licence="none: only hashed"
    )
    bucket = new_bucket(task.method, 1, executions, dataset, kind="tensor")
    data = {
        "method": task.method,
        "executions": executions,
        "inputs": inputs,
        "outputs": outputs,
        "profile": bool(entry.profile),
    }
    rows = [
        Row(id=str(number), bucket=bucket.name, data=data, cool_first=number > 0)
        for number in range(entry.rows or ROWS)
    ]
    return WorkloadSpec(name=TENSOR, uses_chat_template=False, buckets=[bucket], rows=rows)
