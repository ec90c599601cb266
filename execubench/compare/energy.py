"""Both arms' sustained jobs, and the gate on their energy."""

from collections.abc import Sequence
from statistics import median

from execubench.analysis.metrics import ENERGIES
from execubench.analysis.sustained import Found, sustained_figures
from execubench.schemas.comparison import Gate, GateVerdict, Lack, SustainedArm, SustainedChange
from execubench.store.raw import RawJob


def sustained_changes(
    a: Sequence[RawJob], b: Sequence[RawJob], may_blame: bool = True
) -> tuple[list[SustainedChange], list[Lack]]:
    """Pair the jobs by their work. What only one arm has finished is a lack."""
    changes = []
    lacks = []
    for name in dict.fromkeys(map(_work, (*a, *b))):
        asked = [[raw for raw in side if _work(raw) == name] for side in (a, b)]
        ours, theirs = ([raw for raw in side if raw.job.rows_finished] for side in asked)
        if ours and theirs:
            changes.append(SustainedChange(name=name, a=_arm(ours), b=_arm(theirs)))
            continue
        lacking = asked[bool(ours)]
        why = next((raw.job.failure for raw in lacking if raw.job.failure), "It has no such job.")
        is_regression = may_blame and bool(ours) and any(raw.job.state == "failed" for raw in lacking)
        reason = f"{'B' if ours else 'A'} did not finish {name}. {why}"
        lacks.append(Lack(gate="energy", reason=reason, fails_in_b=is_regression))
    return changes, lacks


def _work(raw: RawJob) -> str:
    (work,) = raw.job.spec.workloads
    turns = "" if work.is_tensor else f", in turns of {work.buckets[0].max_tokens} tokens"
    return f"sustained {work.buckets[0].name}{turns}"


def _arm(jobs: Sequence[RawJob]) -> SustainedArm:
    figures = list(map(sustained_figures, jobs))
    shares = [share.value for each in figures if isinstance(share := each["sustained_share"], Found)]
    energies = [each[name] for each in figures for name in ENERGIES if name in each]
    known = [each for each in energies if isinstance(each, Found)]
    scopes = {each.scope for each in known}
    reason = "its jobs measured different scopes" if len(scopes) > 1 else None if known else str(energies[0])
    return SustainedArm(
        share=median(shares) if shares else None,
        energies_mj=[] if reason else [each.value for each in known],
        scope=None if reason else known[0].scope,
        reason=reason,
    )


def energy_gate(change: SustainedChange, margin: float, was_asked_for: bool) -> Gate:
    """Judge the medians. A change also needs every job of one arm to lie beyond every job of the other."""
    a, b = change.a, change.b
    finding = change.name + (f": speed kept {a.share:.0%} → {b.share:.0%}" if a.share and b.share else "")
    verdict: GateVerdict = "undecided"
    if a.reason or b.reason:
        verdict = "not_checked" if was_asked_for or not (a.reason and b.reason) else "not_gated"
        finding += f"; the energy of {'A' if a.reason else 'B'} is unknown, since {a.reason or b.reason}"
    elif a.scope != b.scope:
        verdict = "not_checked"
        finding += f"; the scopes are {a.scope} and {b.scope}"
    else:
        ours, theirs = median(a.energies_mj), median(b.energies_mj)
        finding += f"; {ours:,.4g} → {theirs:,.4g} mJ each ({a.scope})"
        if abs(theirs - ours) <= margin * ours:
            verdict = "unchanged"
        elif min(b.energies_mj) > max(a.energies_mj):
            verdict = "worse"
        elif max(b.energies_mj) < min(a.energies_mj):
            verdict = "better"
    next_step = "The jobs' energies overlap: widen the energy margin." if verdict == "undecided" else None
    return Gate(name="energy", verdict=verdict, margin=margin, finding=finding, next_step=next_step)
