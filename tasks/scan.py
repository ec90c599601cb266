"""Reads a Hub organisation into an inventory, and shows the difference in Prefect."""

from pathlib import Path

from prefect.artifacts import create_markdown_artifact

from execubench.models.inventory.repository import RepoScan, scan_repo
from execubench.models.inventory.scan import Listing, ScanOutcome, Survey, list_organisation, save_survey
from execubench.report.scan import scan_markdown
from execubench.tasks.prefect_api import if_reachable
from execubench.tasks.stage import stage


@stage("list_repositories", "list {organisation}")
def list_repositories(organisation: str, pinned_repos: list[str]) -> Listing:
    return list_organisation(organisation, pinned_repos)


@stage("scan_repository", "scan {repo}")
def scan_repository(repo: str, revision: str | None) -> RepoScan:
    return scan_repo(repo, revision)


@stage("save_inventory")
def save_inventory(survey: Survey, path: Path, allow_removed: bool, keep_going: bool) -> ScanOutcome:
    return save_survey(survey, path, allow_removed, keep_going)


@stage("show_difference")
def show_difference(outcome: ScanOutcome) -> None:
    description = f"Scan of {outcome.organisation}"
    if_reachable(create_markdown_artifact, scan_markdown(outcome), key="inventory-difference", description=description)
