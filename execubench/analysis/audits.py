"""The evidence that two devices compute alike: equal fingerprints, and equal replies to a few rows."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

from execubench.analysis.tables import TableRow
from execubench.common.hashing import sha256_json
from execubench.schemas.job import JobSpec
from execubench.store.raw import RawJob
from execubench.workloads.fingerprint import fingerprint_of


class Member(NamedTuple):
    """A device that runs one model in one way."""

    build: str
    """A hash of the model, the runtime and the engine. Only members with the same can form a class."""
    device_id: str
    threads: int | None


class Audit(NamedTuple):
    compared: int
    differing: list[str]
    """Rows whose replies differ."""

    @property
    def passed(self) -> bool:
        return self.compared > 0 and not self.differing


def member_of(spec: JobSpec) -> Member:
    runtime = spec.runtime.model_dump(mode="json", exclude={"threads"}, exclude_defaults=True)
    build = sha256_json([spec.model.hashes, spec.model.tokenizer_sha256, runtime])
    return Member(build, spec.device_id, spec.runtime.threads)


def common_fingerprint(jobs: Iterable[RawJob]) -> str | None:
    """Return the fingerprint that all of a member's complete jobs have. None if there is none, or they differ."""
    complete = (raw for raw in jobs if raw.job.state == "complete")
    found = {fingerprint_of([each for each in raw.requests if each.phase == "measure"]) for raw in complete}
    return found.pop() if len(found) == 1 else None


def audit_of(own_scores: Sequence[TableRow], source_scores: Sequence[TableRow]) -> Audit:
    """Compare the replies of the rows that both devices answered. A request that failed on either says nothing."""
    own = _replies(own_scores)
    source = _replies(source_scores)
    shared = [row for row in own if row in source]
    return Audit(len(shared), [" ".join(row) for row in shared if len(own[row] | source[row]) > 1])


def _replies(scores: Sequence[TableRow]) -> dict[tuple[str, str], set[str]]:
    """Return the hashes of each row's replies, over all replicates."""
    found: dict[tuple[str, str], set[str]] = {}
    for score in scores:
        if score["metric"] == "errors" and not score["hits"]:
            found.setdefault((score["bucket"], score["row"]), set()).add(score["text_sha256"])
    return found
