"""Which device of a class runs its quality rows, and which only repeat a few.

Everything is decided from the store, each time anew, so a run that was cut short goes on as it would have.
"""

import logging
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from execubench.analysis.sharing import Member, audit_of, common_fingerprint, member_of
from execubench.analysis.stages import run_stages
from execubench.analysis.tables import TableRow, read_table
from execubench.plans.jobs import JobGroup
from execubench.schemas.grid import Gap
from execubench.schemas.job import AuditOf
from execubench.store.base import Store, one_listing
from execubench.store.raw import RawJob
from execubench.workloads.selection import row_rank

log = logging.getLogger(__name__)

AUDIT_ROWS = 3
NO_FINGERPRINT = "Its fingerprint was not measured, so its class is unknown. Run again."
NO_AUDIT = "Its audit did not run, so it takes no score from {source}. Run again."
NO_SOURCE = "It is to take its scores from {source}, which has not run the rows yet. Run again."

RowName = tuple[str, str]
"""A row's bucket and id."""


@dataclass
class NextRound:
    groups: list[JobGroup] = field(default_factory=list)
    """The work that can be done with what is known, finished or not."""
    waiting: list[Gap] = field(default_factory=list)
    """The work that has no scores until some of that is done."""

    def wait(self, group: JobGroup, reason: str) -> None:
        self.waiting.append(Gap(**dict(group.position), state="not_run", reason=reason))


def first_round(shareable: Sequence[JobGroup], fingerprints: Sequence[JobGroup]) -> list[JobGroup]:
    """Return the work that depends on no class: the fingerprints, and the rows of a device that is alone."""
    shared = _with_company(shareable)
    by_member = _fingerprint_groups(fingerprints)
    # A local device's costs nothing, and shows how it stands to the others.
    members = dict.fromkeys(
        member_of(group.spec) for group in shareable if group in shared or not group.target.relative_cost
    )
    return [*(by_member[member] for member in members), *(group for group in shareable if group not in shared)]


class QualitySharing:
    def __init__(
        self, shareable: Sequence[JobGroup], fingerprints: Sequence[JobGroup], store: Store, data_dir: Path | None
    ) -> None:
        self.groups = _with_company(shareable)
        """All the rows, as each device would run them if no two could share."""
        self._fingerprints = _fingerprint_groups(fingerprints)
        self._store = store
        self._data_dir = data_dir
        self._splits_told = set[frozenset[Member]]()

    def keys(self) -> frozenset[str]:
        """Return the keys of the work that earlier runs of the plan may have paid for in later rounds."""
        return frozenset(group.key for group in (*self.groups, *self.decide().groups))

    @one_listing()
    def decide(self, assume_agreement: bool = False) -> NextRound:
        """Say what can run now, or with ``assume_agreement``, what would if devices not known to differ were alike."""
        decision = NextRound()
        classes = defaultdict[tuple[str, object], list[JobGroup]](list)
        known = {member: self._fingerprint(member) for member in {member_of(group.spec) for group in self.groups}}
        for group in self.groups:
            member = member_of(group.spec)
            found = known[member]
            if found is None and assume_agreement:
                alike = (each for other, each in known.items() if other.build == member.build and isinstance(each, str))
                found = min(alike, default="")
            if found is None:
                decision.wait(group, NO_FINGERPRINT)
            else:
                classes[member.build, found].append(group)
        for groups in classes.values():
            self._decide_class(groups, decision, assume_agreement)
        return decision

    def _decide_class(self, groups: list[JobGroup], decision: NextRound, assume_agreement: bool) -> None:
        finished = {group: self._finished(group) for group in groups}
        # A device that has begun the rows stays their source, so that none is paid for twice.
        ordered = sorted(
            groups, key=lambda group: (not finished[group], group.target.relative_cost, -len(group.work.rows))
        )
        apart = set[frozenset[Member]]()
        while True:
            sources = _sources(ordered, apart)
            audits = {group: _audit_group(group, source) for group, source in sources.items() if source is not group}
            failed = [group for group, audit in audits.items() if self._fails(audit, sources[group])]
            if not failed:
                break
            for group in failed:
                decision.groups.append(audits[group])  # It is the evidence of the split.
                apart.add(_pair(group, sources[group]))
                self._tell_of_split(group, sources[group])
        for group, source in sources.items():
            if source is group or finished[group] == _row_names(group):
                decision.groups.append(group)
            elif assume_agreement or _row_names(audits[group]) <= finished[source]:
                decision.groups.append(audits[group])
                if not self._finished(audits[group]):
                    decision.wait(group, NO_AUDIT.format(source=source.position.device))
            else:
                decision.wait(group, NO_SOURCE.format(source=source.position.device))

    def _fingerprint(self, member: Member) -> str | Member | None:
        """Return a member's fingerprint, or the member itself if its results vary. None if it is not measured."""
        jobs = [raw for raw in self._stored(self._fingerprints[member]) if raw.job.state == "complete"]
        return (common_fingerprint(jobs) or member) if jobs else None

    def _fails(self, audit: JobGroup, source: JobGroup) -> bool:
        """Say whether an audit has a differing reply, or is over with none that could be compared."""
        finished = self._finished(audit)
        if not finished or not finished <= self._finished(source):
            return False
        found = audit_of(self._scores(audit), self._scores(source))
        return bool(found.differing) or (finished == _row_names(audit) and not found.passed)

    def _tell_of_split(self, group: JobGroup, source: JobGroup) -> None:
        if _pair(group, source) not in self._splits_told:
            self._splits_told.add(_pair(group, source))
            names = (group.position.device, source.position.device, group.position.model)
            log.warning("%s has the fingerprint of %s for %s, and failed its audit. The two share no score.", *names)

    def _stored(self, group: JobGroup) -> list[RawJob]:
        jobs = (
            RawJob(folder, group.spec.protocol.thresholds) for folder in self._store.sound_folders("raw", group.key)
        )
        return [raw for raw in jobs if raw.job.whole_key == group.key and raw.job.job_id == raw.folder.name]

    def _usable(self, group: JobGroup) -> list[RawJob]:
        """Return the stored jobs that a grid would take. Of those cut short, only a paid one counts."""
        return [raw for raw in self._stored(group) if raw.job.spec.part or raw.job.state == "complete"]

    def _finished(self, group: JobGroup) -> set[RowName]:
        return {(row.bucket, row.id) for raw in self._usable(group) for _, row in raw.finished_rows}

    def _scores(self, group: JobGroup) -> list[TableRow]:
        scores = []
        for raw in self._usable(group):
            tables = self._store.tables(raw.job.job_id)
            run_stages(raw, tables, self._data_dir)
            scores += read_table(tables, "scores")
        return scores


def _with_company(groups: Sequence[JobGroup]) -> list[JobGroup]:
    """Return the groups whose model, runtime and engine are on more than one device."""
    members = defaultdict(set)
    for group in groups:
        member = member_of(group.spec)
        members[member.build].add(member)
    return [group for group in groups if len(members[member_of(group.spec).build]) > 1]


def _fingerprint_groups(groups: Sequence[JobGroup]) -> dict[Member, JobGroup]:
    """Return one for each member. Of several tracks', the first counts."""
    return {member_of(group.spec): group for group in reversed(groups)}


def _sources(ordered: Sequence[JobGroup], apart: set[frozenset[Member]]) -> dict[JobGroup, JobGroup]:
    """Give each group the first source on another device that has all its rows. One with none is a source."""
    found: dict[JobGroup, JobGroup] = {}
    for group in ordered:
        sources = (each for each, source in found.items() if source is each)
        usable = (each for each in sources if len(_pair(group, each)) == 2 and _pair(group, each) not in apart)
        found[group] = next((each for each in usable if _covers(each, group)), group)
    return found


def _covers(source: JobGroup, group: JobGroup) -> bool:
    """Say whether a source asks every row of a group, in the same way."""
    if _way_of_asking(source) != _way_of_asking(group):
        return False
    methods = {bucket.name: (bucket.method_sha256, bucket.dataset) for bucket in source.work.buckets}
    if any(methods.get(bucket.name) != (bucket.method_sha256, bucket.dataset) for bucket in group.work.buckets):
        return False
    rows = {(row.bucket, row.id): row for row in source.work.rows}
    return all(rows.get((row.bucket, row.id)) == row for row in group.work.rows)


def _way_of_asking(group: JobGroup) -> tuple[object, ...]:
    return group.work.name, group.spec.protocol_sha256, group.spec.model.chat_template_sha256


def _audit_group(group: JobGroup, source: JobGroup) -> JobGroup:
    seed = group.spec.protocol.seed
    rows = sorted(group.work.rows, key=lambda row: row_rank(f"audit {row.bucket} {row.id}", seed))[:AUDIT_ROWS]
    used = {row.bucket for row in rows}
    buckets = [each.model_copy(update={"ineligible": []}) for each in group.work.buckets if each.name in used]
    work = group.work.model_copy(update={"rows": rows, "buckets": buckets})
    audit = AuditOf(of=source.key, buckets=[each.name for each in group.work.buckets if not each.not_applicable])
    spec = group.spec.model_copy(update={"workloads": [work], "audit": audit})
    return replace(group, position=group.position.model_copy(update={"workload": spec.workload_label}), spec=spec)


def _pair(a: JobGroup, b: JobGroup) -> frozenset[Member]:
    return frozenset([member_of(a.spec), member_of(b.spec)])


def _row_names(group: JobGroup) -> set[RowName]:
    return {(row.bucket, row.id) for row in group.work.rows}
