"""Quality scores that devices share, with the evidence that they compute alike: equal fingerprints and replies."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from execubench.analysis.metrics import PER_JOB, PER_REQUEST, PER_SOME_JOBS
from execubench.analysis.pooling import CellPart, cell_id
from execubench.analysis.tables import TableRow
from execubench.common.hashing import sha256_json
from execubench.schemas.job import JobSpec
from execubench.schemas.summary import Cell, SharedFrom
from execubench.store.base import Store
from execubench.store.raw import RawJob
from execubench.workloads.fingerprint import fingerprint_of

OF_THE_DEVICE = {*PER_REQUEST, *PER_JOB, *PER_SOME_JOBS}
"""The metrics of speed, memory and heat, which are never shared."""
OF_THE_MEMBER = {"device_id", "runtime"}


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


@dataclass(frozen=True)
class _Claim:
    """One audit, with the cell parts of the work that it repeats."""

    own: Sequence[CellPart]
    source: Sequence[CellPart]

    @property
    def members(self) -> tuple[Member, Member]:
        return member_of(self.own[0].job.spec), member_of(self.source[0].job.spec)

    @property
    def audit(self) -> Audit:
        own, source = ([score for part in parts for score in part.scores] for parts in (self.own, self.source))
        return audit_of(own, source)


def shared_cells(
    audit_parts: Sequence[CellPart], measured_parts: Sequence[CellPart], cells: Sequence[Cell], store: Store
) -> Iterator[Cell]:
    """Yield a cell for each score that an audit vouches for, unless its device has measured that itself.

    The class is worked out from the jobs alone: nothing that a plan or a grid says of it is trusted.
    """
    claims = [(claim, claim.audit) for claim in _claims(audit_parts, measured_parts)]
    fingerprints = _fingerprints(measured_parts, store) if claims else {}
    split = {frozenset(claim.members) for claim, audit in claims if audit.differing}
    by_id = {cell.id: cell for cell in cells}
    answered = {_question(part, member_of(part.job.spec)) for part in measured_parts}
    # Of two audits that vouch for the same cell, the one of more rows counts.
    for claim, audit in sorted(claims, key=lambda each: -max(part.rows_planned for part in each[0].source)):
        member, source = claim.members
        fingerprint = fingerprints.get(member)
        is_one_class = fingerprint and fingerprint == fingerprints.get(source) and member.build == source.build
        if not (fingerprint and is_one_class and audit.passed) or frozenset(claim.members) in split:
            continue
        buckets = claim.own[0].job.spec.audit.buckets if claim.own[0].job.spec.audit else []
        wanted = [part for part in claim.source if part.bucket.name in buckets]
        parts = {part.key: part for part in wanted if _question(part, member) not in answered}
        answered |= {_question(part, member) for part in wanted}
        shared = (_shared(by_id[cell_id(key)], claim, fingerprint, audit) for key in parts)
        # A phone on a desk and one in Device Farm can have the same id. Their cell is then one.
        yield from (cell for cell in shared if cell.metrics and cell.id not in by_id)


def _claims(audit_parts: Sequence[CellPart], measured_parts: Sequence[CellPart]) -> Iterator[_Claim]:
    sources = _by_work(measured_parts)
    for own in _by_work(audit_parts).values():
        audit = own[0].job.spec.audit
        if audit and audit.of in sources:
            yield _Claim(own, sources[audit.of])


def _by_work(parts: Sequence[CellPart]) -> Mapping[str, list[CellPart]]:
    grouped = defaultdict(list)
    for part in parts:
        grouped[part.job.whole_key].append(part)
    return dict(grouped)


def _fingerprints(parts: Sequence[CellPart], store: Store) -> dict[Member, str | None]:
    jobs = defaultdict(list)
    for part in parts:
        if part.bucket.kind == "fingerprint":
            jobs[member_of(part.job.spec)].append(RawJob(store.raw(part.job.job_id)))
    return {member: common_fingerprint(raws) for member, raws in jobs.items()}


def _question(part: CellPart, member: Member) -> tuple[Member, str]:
    return member, part.key.model_dump_json(exclude=OF_THE_MEMBER)


def _shared(source: Cell, claim: _Claim, fingerprint: str, audit: Audit) -> Cell:
    """Return a source's cell as the auditing device's, with nothing in it but its scores."""
    assert source.key
    own = claim.own[0]
    key = source.key.model_copy(update={"device_id": own.key.device_id, "runtime": own.key.runtime})
    shared_from = SharedFrom(
        cell=source.id,
        device=source.device,
        fingerprint=fingerprint,
        audit_jobs=list(dict.fromkeys(part.job.job_id for part in claim.own)),
        audited_rows=audit.compared,
    )
    reason = (
        f"The scores were measured on {source.device}, which has the same fingerprint. "
        f"This device repeated {audit.compared} of the rows, with the same replies. {source.reason or ''}"
    )
    scores = {
        name: metric.model_copy(update={"provenance": "derived", "unflagged": None})
        for name, metric in source.metrics.items()
        if name not in OF_THE_DEVICE
    }
    of_its_device = {caveat for part in claim.source for caveat in part.caveats}
    changed = {
        "id": cell_id(key),
        "key": key,
        "device": own.entry.device,
        "state": "derived" if source.state == "measured" else source.state,
        "reason": reason.strip(),
        "metrics": scores,
        "flags": {},
        "caveats": [each for each in source.caveats if each not in of_its_device],
        "shared_from": shared_from,
    }
    return source.model_copy(update=changed)
