"""Deletes from AWS what the store no longer needs there."""

from contextlib import suppress
from dataclasses import dataclass, field

from execubench.devicefarm.aws.api import Farm, NotFoundError
from execubench.devicefarm.aws.site import Site
from execubench.devicefarm.budget.ledger import LedgerFile, watched_runs
from execubench.schemas.farm import PaidRun
from execubench.store.base import Store
from execubench.store.seal import seal_problems


@dataclass
class Cleaned:
    runs: list[str] = field(default_factory=list)
    uploads: int = 0
    kept: dict[str, str] = field(default_factory=dict)
    """Runs that stay in AWS, and why."""


def clean(site: Site, store: Store, dry_run: bool = False) -> Cleaned:
    """Delete the runs and uploads that this store's ledger made and no longer needs."""
    farm = Farm(site)
    ledger_file = LedgerFile(store, site.rehearsal)
    cleaned = Cleaned()
    ledger = ledger_file.read()
    watched = watched_runs(ledger)
    runs = [run for run in ledger.runs.values() if not run.cleaned]
    needed = {arn for run in runs if run.is_open or run.name in watched for arn in run.uploads}
    uploads = {arn for run in runs for arn in run.uploads} - needed
    cleaned.uploads = len(uploads)
    for arn in () if dry_run else sorted(uploads):
        with suppress(NotFoundError):
            farm.call("delete_upload", arn=arn)
    for run in (run for run in runs if run.arn):
        if why := _why_keep(run, store):
            cleaned.kept[run.name] = why
            continue
        cleaned.runs.append(run.name)
        if not dry_run:
            with suppress(NotFoundError):
                farm.call("delete_run", arn=run.arn)
            ledger_file.amend(run.name, cleaned=not needed & set(run.uploads))
    return cleaned


def _why_keep(run: PaidRun, store: Store) -> str | None:
    if run.is_open:
        return "It has not been pulled."
    for shard in run.claims:
        if problems := seal_problems(store.folder(shard.folder)):
            return f"Its logs may explain what the store lacks: {problems[0]}"
    return None
