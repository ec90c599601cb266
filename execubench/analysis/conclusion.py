"""What gates and limits come to: the first line and the exit code, for a run and a comparison alike."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Literal

from execubench.errors import ExecubenchError, GateError, UndecidedError
from execubench.options import Option

State = Literal["passed", "failed", "undecided", "not_checked"]

OPEN: dict[State, str] = {"not_checked": "Not checked", "undecided": "Undecided"}


@dataclass(frozen=True)
class Check:
    """One gate or limit, for one model on one device."""

    subject: str
    gate: str
    state: State
    finding: str
    next_step: str | None = None
    is_skipped: bool = False


def by_subject(checks: Iterable[Check]) -> list[str]:
    """Name each subject once, with its gates and their findings."""
    found: dict[str, dict[str, None]] = {}
    for each in checks:
        found.setdefault(each.subject, {})[f"{each.gate} ({each.finding.removesuffix('.')})"] = None
    return [f"{subject}: {', '.join(gates)}" for subject, gates in found.items()]


@dataclass(frozen=True)
class Wording:
    failed: str
    passed: str
    can_skip: bool = False
    phrases: Callable[[Iterable[Check]], list[str]] = by_subject


@dataclass(frozen=True)
class Conclusion:
    state: State
    headline: str
    error: ExecubenchError | None

    @property
    def exit_code(self) -> int:
        return self.error.exit_code if self.error else 0


def conclude(checks: Sequence[Check], wording: Wording, lost_work: ExecubenchError | None = None) -> Conclusion:
    """A failed check comes before work that gave no result, and that before an open check. Only a skip waives one."""
    counted = [each for each in checks if not each.is_skipped]
    failed = [each for each in counted if each.state == "failed"]
    still_open = [each for each in counted if each.state in OPEN]
    said = [f"{wording.failed}: {'; '.join(wording.phrases(failed))}."] if failed else []
    said += [f"No result: {lost_work}"] if lost_work else []
    for state, title in OPEN.items():
        if found := [each for each in still_open if each.state == state]:
            said.append(f"{title}: {'; '.join(wording.phrases(found))}.")
    if still_open and not failed:
        said += dict.fromkeys(each.next_step for each in still_open if each.next_step)
        if wording.can_skip:
            names = dict.fromkeys(each.gate.replace(" ", "-") for each in still_open)
            said.append(f"Or waive that with {' '.join(map(Option.SKIP_GATE.set_to, names))}.")
    headline = " ".join(" ".join([*(said or [wording.passed]), *_skipped(checks)]).split())
    if failed:
        return Conclusion("failed", headline, GateError(headline))
    if lost_work:
        return Conclusion("not_checked", headline, lost_work)
    if still_open:
        is_unchecked = any(each.state == "not_checked" for each in still_open)
        return Conclusion("not_checked" if is_unchecked else "undecided", headline, UndecidedError(headline))
    return Conclusion("passed", headline, None)


def _skipped(checks: Sequence[Check]) -> list[str]:
    """Name the waived gates, each with what it would have come to."""
    states: dict[str, dict[str, None]] = {}
    for each in (each for each in checks if each.is_skipped):
        states.setdefault(each.gate, {})
        if each.state != "passed":
            states[each.gate][each.state.replace("_", " ")] = None
    named = [f"{gate} ({', '.join(found)})" if found else gate for gate, found in states.items()]
    return [f"Skipped: {', '.join(named)}."] if named else []
