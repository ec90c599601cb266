"""Reads an organisation's repositories into a new inventory, and saves it if the scan is complete and consistent."""

import logging
from collections.abc import Callable, Collection
from dataclasses import dataclass, field, replace
from datetime import UTC, datetime
from pathlib import Path
from typing import Literal, get_args

from execubench.common.files import exclusive
from execubench.common.hashing import sha256_text
from execubench.common.locations import cache_dir
from execubench.errors import EvidenceError, ExecubenchError, GateError, TransientError, UnavailableError, choices_hint
from execubench.hub.client import RateLimitedError, list_repos, snapshot
from execubench.models.inventory.pins import read_inventory
from execubench.models.inventory.repository import RepoScan, scan_repo
from execubench.options import Option
from execubench.schemas.inventory import Inventory, ModelPin, ScannedRepo
from execubench.store.records import write_record

log = logging.getLogger(__name__)

Listing = dict[str, str | None]

Kind = Literal["added", "replaced", "removed", "repinned", "unchanged"]
KINDS: tuple[Kind, ...] = get_args(Kind)
LOCK_TIMEOUT_S = 60


@dataclass
class Survey:
    organisation: str
    repos: dict[str, ScannedRepo] = field(default_factory=dict)
    pins: list[ModelPin] = field(default_factory=list)
    problems: list[str] = field(default_factory=list)
    """Those of the scan as a whole."""
    broken: dict[str, list[str]] = field(default_factory=dict)
    """The problems of single repositories. Their earlier pins stand in for them."""

    def keep(self, repo: str, previous: Inventory) -> None:
        self.pins += [pin for pin in previous.files if pin.repo == repo]
        self.repos |= {repo: previous.repos[repo]} if repo in previous.repos else {}

    def inventory(self) -> Inventory:
        pins = sorted(self.pins, key=lambda pin: (pin.repo, pin.backend, pin.target or "", pin.window, pin.file))
        return Inventory(scanned_utc=datetime.now(UTC).replace(microsecond=0), repos=self.repos, files=pins)


def list_organisation(organisation: str, pinned_repos: Collection[str]) -> Listing:
    """List an organisation's repositories.

    A pinned repository that the listing lacks is asked for by name, so that a short listing removes nothing.
    """
    listing = list_repos(organisation)
    for repo in sorted(set(pinned_repos) - set(listing)):
        if repo.casefold().startswith(f"{organisation.casefold()}/") and _exists(repo):
            raise EvidenceError(f"The Hub's listing leaves out {repo}, which still exists.")
    return listing


def survey_organisation(
    organisation: str,
    previous: Inventory,
    skip: Collection[str] = (),
    fresh: bool = False,
    *,
    lister: Callable[[str, list[str]], Listing] = list_organisation,
    scanner: Callable[[str, str | None], RepoScan] = scan_repo,
) -> Survey:
    """Scan every repository of an organisation. A flow passes its tasks as ``lister`` and ``scanner``."""
    survey = Survey(organisation)
    try:
        listing = lister(organisation, sorted({pin.repo for pin in previous.files}))
    except (EvidenceError, TransientError, RateLimitedError) as error:
        return Survey(organisation, problems=[str(error)])
    skipped = _named(skip, {*listing, *(pin.repo for pin in previous.files)})
    for position, repo in enumerate(repos := sorted({*listing, *skipped}), 1):
        known = previous.repos.get(repo)
        if repo in skipped or (known and known.revision == listing[repo] and not fresh):
            survey.keep(repo, previous)
            continue
        log.info("[%d/%d] Reading %s", position, len(repos), repo)
        try:
            scan = scanner(repo, listing[repo])
        except (TransientError, RateLimitedError) as error:
            # The Hub is still busy after every retry, so no further repository is asked for.
            survey.problems.append(f"{repo}: {error} The scan stopped at repository {position} of {len(repos)}.")
            break
        except ExecubenchError as error:
            survey.broken[repo] = [str(error)]
        else:
            survey.broken |= {repo: list(dict.fromkeys(scan.problems))} if scan.problems else {}
        if repo in survey.broken:
            survey.keep(repo, previous)
        else:
            survey.repos[repo] = scan.repo
            survey.pins += scan.pins
    if not survey.pins and not survey.problems and not survey.broken:
        survey.problems.append(f"{organisation} has no export with an export report (repositories: {len(listing)}).")
    return survey


def _exists(repo: str) -> bool:
    try:
        return snapshot(repo).repo == repo
    except RateLimitedError:
        raise
    except UnavailableError:
        return False


def _named(names: Collection[str], repos: set[str]) -> set[str]:
    spellings = {spelling.casefold(): repo for repo in repos for spelling in (repo, repo.partition("/")[2])}
    for name in names:
        if repos and name.casefold() not in spellings:
            raise ExecubenchError(f"There is no repository {name!r} to skip. {choices_hint(name, repos)}")
    return {spellings[name.casefold()] for name in names if repos}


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
    kept: list[str] = field(default_factory=list)
    """What a scan that kept going left as it was, and why."""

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
            "kept": self.kept,
        }


class ScanRefusedError(ExecubenchError):
    """The inventory stays as it was."""

    def __init__(self, outcome: ScanOutcome) -> None:
        if outcome.problems:
            listed = "".join(f"\n- {problem}" for problem in outcome.problems)
            reason = (
                f"The scan is incomplete or contradicts itself:{listed}\nScan again later, run `hf auth login` if a "
                f"repository is gated, or leave one out with {Option.SKIP}."
            )
        else:
            names = ", ".join(change.pin.name for change in outcome.of("removed"))
            reason = f"The scan would remove {names}. Pass {Option.ALLOW_REMOVED} if that is right."
        super().__init__(f"{reason} Nothing was written to {outcome.path}.")
        self.outcome = outcome
        self.exit_code = EvidenceError.exit_code if outcome.problems else GateError.exit_code


def previous_inventory(path: Path) -> Inventory:
    """Read the last inventory. A file that holds something else raises, and so is never overwritten."""
    return read_inventory(path) if path.exists() and path.stat().st_size else Inventory(files=[])


def save_survey(survey: Survey, path: Path, allow_removed: bool = False, keep_going: bool = False) -> ScanOutcome:
    """Write the inventory, unless the scan has problems or would remove a pin.

    With ``keep_going``, a broken repository and an export that is gone keep their pins, and the rest is written.
    """
    unreported = [f"{repo}/{file}" for repo, scanned in survey.repos.items() for file in scanned.unreported]
    broken = [f"{repo}: {problem}" for repo, problems in survey.broken.items() for problem in problems]
    if survey.problems or (broken and not (keep_going and survey.pins)):
        return ScanOutcome(survey.organisation, path, False, [], unreported, [*broken, *survey.problems])
    target = path.resolve()
    with exclusive(cache_dir("locks") / f"{sha256_text(str(target))}.lock", f"writing {path}", LOCK_TIMEOUT_S):
        previous = previous_inventory(target)
        changes = compare(previous, survey.inventory())
        gone = [] if allow_removed else [change.pin for change in changes if change.kind == "removed"]
        if gone and not keep_going:
            return ScanOutcome(survey.organisation, path, False, changes, unreported)
        # Their repositories are read again next time, so that a scan with --allow-removed sees them go.
        repos = {repo: each for repo, each in survey.repos.items() if all(pin.repo != repo for pin in gone)}
        inventory = replace(survey, repos=repos, pins=survey.pins + gone).inventory()
        target.parent.mkdir(parents=True, exist_ok=True)
        write_record(target, inventory)
    kept = broken + [f"{pin.name} is no longer published. A scan with {Option.ALLOW_REMOVED} drops it." for pin in gone]
    return ScanOutcome(survey.organisation, path, True, compare(previous, inventory), unreported, kept=kept)


def compare(old: Inventory, new: Inventory) -> list[Change]:
    """Pair pins by their path. A new path that takes the role of one that is gone has replaced it."""
    paths = {(pin.repo, pin.file) for pin in new.files}
    by_path = {(pin.repo, pin.file): pin for pin in old.files}
    gone = [pin for path, pin in by_path.items() if path not in paths]
    changes = []
    for pin in new.files:
        before = by_path.get((pin.repo, pin.file))
        if before is None and (before := next((each for each in gone if each.role == pin.role), None)):
            gone.remove(before)
        changes.append(_change(before, pin))
    return changes + [Change("removed", pin) for pin in gone]


def _change(before: ModelPin | None, pin: ModelPin) -> Change:
    if before is None:
        return Change("added", pin)
    if (before.content, before.file) != (pin.content, pin.file):
        return Change("replaced", pin, before)
    return Change("unchanged" if before == pin else "repinned", pin, before)
