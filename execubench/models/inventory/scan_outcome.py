"""What a scan changes in an inventory, and whether it may."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal, get_args

from execubench.common.files import exclusive
from execubench.common.hashing import sha256_text
from execubench.common.locations import cache_dir
from execubench.errors import EvidenceError, ExecubenchError, GateError
from execubench.models.inventory.pins import read_inventory
from execubench.models.inventory.scan_survey import Survey
from execubench.schemas.inventory import Inventory, ModelPin
from execubench.store.records import write_record

Kind = Literal["added", "replaced", "removed", "repinned", "unchanged"]
KINDS: tuple[Kind, ...] = get_args(Kind)
LOCK_TIMEOUT_S = 60


@dataclass(frozen=True)
class Change:
    kind: Kind
    pin: ModelPin
    """The new pin, or the old one if it was removed."""
    before: ModelPin | None = None

    def as_json(self) -> dict[str, object]:
        previous = self.before and self.before.model_dump(mode="json")
        return {"name": self.pin.name, **self.pin.model_dump(mode="json"), "previous": previous}


@dataclass(frozen=True)
class ScanOutcome:
    organisation: str
    path: Path
    written: bool
    changes: list[Change] = field(default_factory=list)
    """Empty if there are problems: half a scan would show the rest as removed."""
    unreported: list[str] = field(default_factory=list)
    problems: list[str] = field(default_factory=list)

    def of(self, kind: Kind) -> list[Change]:
        return [change for change in self.changes if change.kind == kind]

    def as_json(self) -> dict[str, object]:
        return {
            "organisation": self.organisation,
            "inventory": str(self.path),
            "written": self.written,
            **{kind: [change.as_json() for change in self.of(kind)] for kind in KINDS if kind != "unchanged"},
            "unchanged": len(self.of("unchanged")),
            "unreported": self.unreported,
            "problems": self.problems,
        }


class ScanRefusedError(ExecubenchError):
    """The inventory stays as it was."""

    def __init__(self, outcome: ScanOutcome) -> None:
        if outcome.problems:
            listed = "".join(f"\n- {problem}" for problem in outcome.problems)
            reason = (
                f"The scan is incomplete or contradicts itself:{listed}\nScan again later, run `hf auth login` if a "
                "repository is gated, or leave one out with --skip."
            )
        else:
            names = ", ".join(change.pin.name for change in outcome.of("removed"))
            reason = f"The scan would remove {names}. Pass --allow-removed if that is right."
        super().__init__(f"{reason} Nothing was written to {outcome.path}.")
        self.outcome = outcome
        self.exit_code = EvidenceError.exit_code if outcome.problems else GateError.exit_code


def previous_inventory(path: Path) -> Inventory:
    """Read the last inventory. A file that holds something else raises, and so is never overwritten."""
    return read_inventory(path) if path.exists() and path.stat().st_size else Inventory(files=[])


def save_survey(survey: Survey, path: Path, allow_removed: bool = False) -> ScanOutcome:
    unreported = [f"{repo}/{file}" for repo, scanned in survey.repos.items() for file in scanned.unreported]
    if survey.problems:
        return ScanOutcome(survey.organisation, path, False, [], unreported, survey.problems)
    inventory = survey.inventory()
    target = path.resolve()
    with exclusive(cache_dir("locks") / f"{sha256_text(str(target))}.lock", f"writing {path}", LOCK_TIMEOUT_S):
        changes = compare(previous_inventory(target), inventory)
        if allowed := allow_removed or all(change.kind != "removed" for change in changes):
            target.parent.mkdir(parents=True, exist_ok=True)
            write_record(target, inventory)
    return ScanOutcome(survey.organisation, path, allowed, changes, unreported)


def compare(old: Inventory, new: Inventory) -> list[Change]:
    left = {(pin.repo, pin.file): pin for pin in old.files}
    changes = [_change(left.pop((pin.repo, pin.file), None), pin) for pin in new.files]
    return changes + [Change("removed", pin) for pin in left.values()]


def _change(before: ModelPin | None, pin: ModelPin) -> Change:
    if before is None:
        return Change("added", pin)
    if before.content != pin.content:
        return Change("replaced", pin, before)
    return Change("unchanged" if before == pin else "repinned", pin, before)
