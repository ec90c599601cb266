"""The server contract's acceptance checks, as a workload: a cell for each check."""

from collections.abc import Sequence
from pathlib import Path

from execubench.schemas.plan import WorkloadEntry
from execubench.schemas.workload import Bucket, Row, WorkloadSpec
from execubench.workloads.base import (
    Conversation,
    ScoreDefinition,
    Session,
    Subject,
    Tally,
    Unscored,
    Verdict,
    Workload,
)
from execubench.workloads.contract.checks import CHECKS, LONG_CAP, CheckFailedError, UndecidableError
from execubench.workloads.selection import Selection, new_bucket, workload_spec


class Contract(Workload):
    scores = {"passed": ScoreDefinition("times that the check held / times that it could be decided")}
    settings = frozenset()
    sizes = {"": (1, 20)}
    nominal_tokens = (128, LONG_CAP)
    scores_answers = False

    def generations(self, row: Row) -> int:
        return 4

    def plan(self, entry: WorkloadEntry, subject: Subject) -> WorkloadSpec:
        subject.require_template()
        return contract_spec()

    def converse(self, row: Row, bucket: Bucket, session: Session) -> None:
        CHECKS[row.bucket].send(session)

    def grade(self, conversations: Sequence[Conversation], data_dir: Path | None) -> list[Verdict]:
        return [_judge(conversation) for conversation in conversations]


def contract_spec() -> WorkloadSpec:
    buckets = [new_bucket(name, LONG_CAP, "as written", kind="check") for name in CHECKS]
    return workload_spec("contract", [Selection(each, [Row(id="0", bucket=each.name, data={})]) for each in buckets])


def _judge(conversation: Conversation) -> Verdict:
    try:
        CHECKS[conversation.row.bucket].judge(conversation.exchanges)
    except CheckFailedError as failure:
        return Verdict({"passed": Tally(False)}, str(failure))
    except UndecidableError as reason:
        return Verdict({"passed": Unscored(str(reason))}, str(reason))
    return Verdict({"passed": Tally(True)})
