"""Which rows run."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass

from execubench.common.hashing import sha256_json, sha256_text
from execubench.engines.requests import Generate
from execubench.schemas.workload import Bucket, BucketKind, DatasetIdentity, Ineligible, Row, WorkloadSpec
from execubench.workloads.base import Subject


@dataclass(frozen=True)
class Selection:
    bucket: Bucket
    rows: list[Row]


def new_bucket(
    name: str, max_tokens: int, method: object, dataset: DatasetIdentity | None = None, kind: BucketKind = "quality"
) -> Bucket:
    """Make a bucket.

    ``method`` is any JSON value that changes whenever the requests would: the prompt's wording, say.
    """
    method_sha256 = sha256_json([method, max_tokens])
    return Bucket(name=name, kind=kind, max_tokens=max_tokens, method_sha256=method_sha256, dataset=dataset)


def not_applicable(bucket: Bucket, reason: str) -> Selection:
    return Selection(bucket.model_copy(update={"not_applicable": reason}), [])


def first_rows(rows: Iterable[Row], count: int | None, seed: int) -> list[Row]:
    """Return the first rows of one seeded shuffle, so that a larger suite extends a smaller.

    Sorting by hash gives the same order in every Python version, and for every mode of a dataset.
    """
    return sorted(rows, key=lambda row: row_rank(row.id, seed))[:count]


def row_rank(row_id: str, seed: int) -> str:
    return sha256_text(f"{seed}:{row_id}")


def eligible(
    bucket: Bucket, rows: Sequence[Row], opening: Callable[[Row, Bucket], Generate], subject: Subject
) -> Selection:
    """Set aside the rows whose first request can't fit the window. They are listed, not replaced."""
    kept = []
    ineligible = []
    for row in rows:
        tokens = subject.prompt_tokens(opening(row, bucket))
        if tokens + bucket.max_tokens <= subject.window:
            kept.append(row.model_copy(update={"prompt_tokens": tokens}))
        else:
            ineligible.append(Ineligible(row=row.id, prompt_tokens=tokens))
    bucket = bucket.model_copy(update={"ineligible": ineligible})
    if kept:
        return Selection(bucket, kept)
    return not_applicable(
        bucket,
        f"No row fits the window of {subject.window} with a cap of {bucket.max_tokens} tokens. "
        "Use a larger window, or set max_tokens in a plan.",
    )


def workload_spec(name: str, selections: Sequence[Selection], *, chat: bool = True) -> WorkloadSpec:
    """Make the spec of a workload that runs bucket after bucket."""
    rows = [row for selection in selections for row in selection.rows]
    return WorkloadSpec(name=name, uses_chat_template=chat, buckets=[each.bucket for each in selections], rows=rows)
