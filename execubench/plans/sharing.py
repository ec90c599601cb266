"""Which device of a class runs its quality rows, and which only repeat a few.

Everything is decided from the store, each time anew, so a run that was cut short goes on as it would have.
"""

import logging
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from execubench.analysis.grade import finished_rows
from execubench.analysis.sharing import Member, audit_of, common_fingerprint, member_of
from execubench.analysis.stages import run_stages
from execubench.analysis.tables import TableRow, read_table
from execubench.plans.jobs import JobPlan
from execubench.schemas.grid import Gap
from execubench.schemas.job import AuditOf
from execubench.store.base import Store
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
    plans: list[JobPlan] = field(default_factory=list)
    """The work that can be done with what is known, finished or not."""
    waiting: list[Gap] = field(default_factory=list)
    """The work that has no scores until some of that is done."""

    def wait(self, plan: JobPlan, reason: str) -> None:
        self.waiting.append(Gap(**dict(plan.position), state="not_run", reason=reason))


def first_round(shareable: Sequence[JobPlan], fingerprints: Sequence[JobPlan]) -> list[JobPlan]:
    """Return the work that depends on no class: the fingerprints, and the rows of a device that is alone."""
    shared = _with_company(shareable)
    by_member = _fingerprint_plans(fingerprints)
    # A local device's costs nothing, and shows how it stands to the others.
    members = dict.fromkeys(
        member_of(plan.spec) for plan in shareable if plan in shared or not plan.target.relative_cost
    )
    return [*(by_member[member] for member in members), *(plan for plan in shareable if plan not in shared)]


class QualitySharing:
    def __init__(
        self, shareable: Sequence[JobPlan], fingerprints: Sequence[JobPlan], store: Store, data_dir: Path | None
    ) -> None:
        self.plans = _with_company(shareable)
        """All the rows, as each device would run them if no class held."""
        self._fingerprints = _fingerprint_plans(fingerprints)
        self._store = store
        self._data_dir = data_dir
        self._splits_told = set[frozenset[Member]]()

    def keys(self) -> frozenset[str]:
        """Return the keys of the work that earlier runs of the plan may have paid for in later rounds."""
        return frozenset(plan.key for plan in (*self.plans, *self.decide().plans))

    def decide(self, hopefully: bool = False) -> NextRound:
        """Say what can run now. With ``hopefully``, say what would if every class held that is not known to differ."""
        decision = NextRound()
        classes = defaultdict[tuple[str, object], list[JobPlan]](list)
        known = {member: self._fingerprint(member) for member in {member_of(plan.spec) for plan in self.plans}}
        for plan in self.plans:
            member = member_of(plan.spec)
            found = known[member]
            if found is None and hopefully:
                alike = (each for other, each in known.items() if other.build == member.build and isinstance(each, str))
                found = min(alike, default="")
            if found is None:
                decision.wait(plan, NO_FINGERPRINT)
            else:
                classes[member.build, found].append(plan)
        for plans in classes.values():
            self._decide_class(plans, decision, hopefully)
        return decision

    def _decide_class(self, plans: list[JobPlan], decision: NextRound, hopefully: bool) -> None:
        finished = {plan: self._finished(plan) for plan in plans}
        # A device that has begun the rows stays their source, so that none is paid for twice.
        ordered = sorted(plans, key=lambda plan: (not finished[plan], plan.target.relative_cost, -len(plan.work.rows)))
        apart = set[frozenset[Member]]()
        while True:
            sources = _sources(ordered, apart)
            audits = {plan: _audit_plan(plan, source) for plan, source in sources.items() if source is not plan}
            failed = [plan for plan, audit in audits.items() if self._fails(audit, sources[plan])]
            if not failed:
                break
            for plan in failed:
                decision.plans.append(audits[plan])  # It is the evidence of the split.
                apart.add(_pair(plan, sources[plan]))
                self._tell_of_split(plan, sources[plan])
        for plan, source in sources.items():
            if source is plan or finished[plan] == _row_names(plan):
                decision.plans.append(plan)
            elif hopefully or _row_names(audits[plan]) <= finished[source]:
                decision.plans.append(audits[plan])
                if not self._finished(audits[plan]):
                    decision.wait(plan, NO_AUDIT.format(source=source.position.device))
            else:
                decision.wait(plan, NO_SOURCE.format(source=source.position.device))

    def _fingerprint(self, member: Member) -> str | Member | None:
        """Return a member's fingerprint, or the member itself if its results vary. None if it is not measured."""
        jobs = [raw for raw in self._stored(self._fingerprints[member]) if raw.job.state == "complete"]
        return (common_fingerprint(jobs) or member) if jobs else None

    def _fails(self, audit: JobPlan, source: JobPlan) -> bool:
        """Say whether an audit has a differing reply, or is over with none that could be compared."""
        finished = self._finished(audit)
        if not finished or not finished <= self._finished(source):
            return False
        found = audit_of(self._scores(audit), self._scores(source))
        return bool(found.differing) or (finished == _row_names(audit) and not found.passed)

    def _tell_of_split(self, plan: JobPlan, source: JobPlan) -> None:
        if _pair(plan, source) not in self._splits_told:
            self._splits_told.add(_pair(plan, source))
            names = (plan.position.device, source.position.device, plan.position.model)
            log.warning("%s has the fingerprint of %s for %s, and failed its audit. The two share no score.", *names)

    def _stored(self, plan: JobPlan) -> list[RawJob]:
        jobs = (RawJob(folder, plan.spec.protocol.thresholds) for folder in self._store.sound_folders("raw", plan.key))
        return [raw for raw in jobs if raw.job.whole_key == plan.key and raw.job.job_id == raw.folder.name]

    def _usable(self, plan: JobPlan) -> list[RawJob]:
        """Return the stored jobs that a grid would take. Of those cut short, only a paid one counts."""
        return [raw for raw in self._stored(plan) if raw.job.spec.part or raw.job.state == "complete"]

    def _finished(self, plan: JobPlan) -> set[RowName]:
        return {(row.bucket, row.id) for raw in self._usable(plan) for _, row in finished_rows(raw)}

    def _scores(self, plan: JobPlan) -> list[TableRow]:
        scores = []
        for raw in self._usable(plan):
            tables = self._store.tables(raw.job.job_id)
            run_stages(raw, tables, self._data_dir)
            scores += read_table(tables, "scores")
        return scores


def _with_company(plans: Sequence[JobPlan]) -> list[JobPlan]:
    """Return the plans whose model, runtime and engine are on more than one device."""
    members = defaultdict(set)
    for plan in plans:
        member = member_of(plan.spec)
        members[member.build].add(member)
    return [plan for plan in plans if len(members[member_of(plan.spec).build]) > 1]


def _fingerprint_plans(plans: Sequence[JobPlan]) -> dict[Member, JobPlan]:
    """Return one for each member. Of several tracks', the first counts."""
    return {member_of(plan.spec): plan for plan in reversed(plans)}


def _sources(ordered: Sequence[JobPlan], apart: set[frozenset[Member]]) -> dict[JobPlan, JobPlan]:
    """Give each plan the first source on another device that has all its rows. One with none is a source."""
    found: dict[JobPlan, JobPlan] = {}
    for plan in ordered:
        sources = (each for each, source in found.items() if source is each)
        usable = (each for each in sources if len(_pair(plan, each)) == 2 and _pair(plan, each) not in apart)
        found[plan] = next((each for each in usable if _covers(each, plan)), plan)
    return found


def _covers(source: JobPlan, plan: JobPlan) -> bool:
    """Say whether a source asks every row of a plan, in the same way."""
    if _way_of_asking(source) != _way_of_asking(plan):
        return False
    methods = {bucket.name: (bucket.method_sha256, bucket.dataset) for bucket in source.work.buckets}
    if any(methods.get(bucket.name) != (bucket.method_sha256, bucket.dataset) for bucket in plan.work.buckets):
        return False
    rows = {(row.bucket, row.id): row for row in source.work.rows}
    return all(rows.get((row.bucket, row.id)) == row for row in plan.work.rows)


def _way_of_asking(plan: JobPlan) -> tuple[object, ...]:
    return plan.work.name, plan.spec.protocol_sha256, plan.spec.model.chat_template_sha256


def _audit_plan(plan: JobPlan, source: JobPlan) -> JobPlan:
    seed = plan.spec.protocol.seed
    rows = sorted(plan.work.rows, key=lambda row: row_rank(f"audit {row.bucket} {row.id}", seed))[:AUDIT_ROWS]
    used = {row.bucket for row in rows}
    buckets = [each.model_copy(update={"ineligible": []}) for each in plan.work.buckets if each.name in used]
    work = plan.work.model_copy(update={"rows": rows, "buckets": buckets})
    audit = AuditOf(of=source.key, buckets=[each.name for each in plan.work.buckets if not each.not_applicable])
    spec = plan.spec.model_copy(update={"workloads": [work], "audit": audit})
    return replace(plan, position=plan.position.model_copy(update={"workload": spec.workload_label}), spec=spec)


def _pair(a: JobPlan, b: JobPlan) -> frozenset[Member]:
    return frozenset([member_of(a.spec), member_of(b.spec)])


def _row_names(plan: JobPlan) -> set[RowName]:
    return {(row.bucket, row.id) for row in plan.work.rows}
