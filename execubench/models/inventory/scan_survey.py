"""Reads an organisation's repositories into a new inventory, and notes all that makes it unfit to keep."""

import logging
from collections.abc import Callable, Collection
from dataclasses import dataclass, field
from datetime import UTC, datetime

from execubench.errors import EvidenceError, ExecubenchError, TransientError, UnavailableError, choices_hint
from execubench.hub.listing import RateLimitedError, list_repos, snapshot
from execubench.models.inventory.scan_repository import RepoScan, scan_repo
from execubench.schemas.inventory import Inventory, ModelPin, ScannedRepo

log = logging.getLogger(__name__)

Listing = dict[str, str | None]


@dataclass
class Survey:
    organisation: str
    repos: dict[str, ScannedRepo] = field(default_factory=dict)
    pins: list[ModelPin] = field(default_factory=list)
    problems: list[str] = field(default_factory=list)

    def add(self, repo: str, scan: RepoScan) -> None:
        self.repos[repo] = scan.repo
        self.pins += scan.pins
        self.problems += [f"{repo}: {problem}" for problem in dict.fromkeys(scan.problems)]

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
            survey.pins += [pin for pin in previous.files if pin.repo == repo]
            survey.repos |= {repo: known} if known else {}
            continue
        log.info("[%d/%d] Reading %s", position, len(repos), repo)
        try:
            survey.add(repo, scanner(repo, listing[repo]))
        except (TransientError, RateLimitedError) as error:
            # A Hub that is still busy after every retry is left in peace.
            survey.problems.append(f"{repo}: {error} The scan stopped at repository {position} of {len(repos)}.")
            break
        except (UnavailableError, EvidenceError) as error:
            survey.problems.append(f"{repo}: {error}")
    if not survey.pins and not survey.problems:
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
