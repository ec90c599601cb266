"""Whether a model still finds and counts things when its window is a quarter, half or nearly full."""

from bisect import bisect_right
from collections.abc import Sequence
from pathlib import Path
from random import Random

from execubench.engines.base import Generate
from execubench.schemas.plan import WorkloadEntry
from execubench.schemas.workload import Bucket, Row, WorkloadSpec
from execubench.workloads.base import (
    Conversation,
    Explanation,
    ScoreDefinition,
    Session,
    Subject,
    Tally,
    Verdict,
    Workload,
    require_at_most,
    user,
)
from execubench.workloads.long_context.haystacks import TASKS, Haystack, found
from execubench.workloads.reasoning import answer_of
from execubench.workloads.selection import Selection, new_bucket, not_applicable, workload_spec

PERCENTS = (25, 50, 90)
MAX_TOKENS = {"needle": 128, "keys": 128, "aggregation": 50}
ROWS = 5
MIN_SIZE = 4
MAX_ROWS = 1000


class LongContext(Workload):
    scores = {
        "accuracy": ScoreDefinition(
            "expected strings among the first candidates that the replies name / expected strings"
        )
    }
    parts = tuple(TASKS)

    def check_size(self, entry: WorkloadEntry) -> None:
        require_at_most(entry.rows or 0, MAX_ROWS, "rows of long-context")

    def nominal_rows(self, entry: WorkloadEntry) -> int:
        return len(_shapes(entry)) * (entry.rows or ROWS)

    def nominal_generations(self, entry: WorkloadEntry) -> int:
        return self.nominal_rows(entry)

    def outline(self, entry: WorkloadEntry, window: int) -> list[tuple[int, int]]:
        shapes = [(window * percent // 100, entry.max_tokens or MAX_TOKENS[task]) for task, percent in _shapes(entry)]
        return shapes * (entry.rows or ROWS)

    def plan(self, entry: WorkloadEntry, subject: Subject) -> WorkloadSpec:
        subject.require_template()
        selections = [_select(task, percent, entry, subject) for task, percent in _shapes(entry)]
        return workload_spec("long-context", selections)

    def converse(self, row: Row, bucket: Bucket, session: Session) -> None:
        session.ask(Generate([user(row.data["prompt"])], bucket.max_tokens))

    def explain(self, conversation: Conversation, detail: str | None) -> Explanation:
        return Explanation(conversation.row.data["expected"], "The reply lacks some of what was asked for.")

    def grade(self, conversations: Sequence[Conversation], data_dir: Path | None) -> list[Verdict]:
        return [_grade(Haystack(**each.row.data), answer_of(each.reply() or "")) for each in conversations]


def _shapes(entry: WorkloadEntry) -> list[tuple[str, int]]:
    part = entry.name.partition(":")[2]
    return [(task, percent) for percent in PERCENTS for task in TASKS if part in ("", task)]


def _grade(task: Haystack, answer: str) -> Verdict:
    expected = task.expected
    return Verdict({"accuracy": Tally(found(task, answer), len(expected))}, f"expected {', '.join(expected)}")


def _select(task: str, percent: int, entry: WorkloadEntry, subject: Subject) -> Selection:
    cap = entry.max_tokens or MAX_TOKENS[task]
    budget = min(subject.window * percent // 100, subject.window - cap)
    wording = TASKS[task](Random(0), 64).prompt
    bucket = new_bucket(f"{task}-{percent}", cap, [wording, budget])
    rows = []
    for index in range(entry.rows or ROWS):
        made = _largest(task, f"{subject.seed}:{bucket.name}:{index}", budget, subject)
        if made is None:
            return not_applicable(bucket, f"The task does not fit {percent}% of the window of {subject.window}.")
        rows.append(Row(id=str(index), bucket=bucket.name, data={"prompt": made.prompt, "expected": made.expected}))
    return Selection(bucket, rows)


def _largest(task: str, seed: str, budget: int, subject: Subject) -> Haystack | None:
    """Return the largest haystack whose rendered prompt stays within ``budget`` tokens."""

    def make(size: int) -> Haystack:
        return TASKS[task](Random(seed), size)

    def tokens(size: int) -> int:
        return subject.prompt_tokens(Generate([user(make(size).prompt)], 1))

    too_large = MIN_SIZE
    while tokens(too_large) <= budget:
        too_large *= 2
    sizes = range(max(MIN_SIZE, too_large // 2), too_large)
    return make(sizes[bisect_right(sizes, budget, lo=1, key=tokens) - 1]) if sizes else None
