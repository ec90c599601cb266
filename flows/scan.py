"""The inventory scan: from a Hub organisation to pins."""

from pathlib import Path

from execubench.flows.parameters import StoreAddress
from execubench.flows.resilient import resilient_flow
from execubench.models.inventory.pins import DEFAULT_ORGANISATION, checked_organisation, inventory_path
from execubench.models.inventory.scan import ScanOutcome, ScanRefusedError, previous_inventory, survey_organisation
from execubench.store.opening import open_store
from execubench.tasks.scan import list_repositories, save_inventory, scan_repository, show_difference


@resilient_flow(name="scan", flow_run_name="scan {organisation}")
def scan(
    store: StoreAddress,
    organisation: str = DEFAULT_ORGANISATION,
    out: Path | None = None,
    allow_removed: bool = False,
    skip: list[str] | None = None,
    fresh: bool = False,
    keep_going: bool = False,
) -> ScanOutcome:
    """Pin every export of a Hub organisation, and show what changed.

    Args:
        store: The folder or s3:// address whose inventory is brought up to date.
        organisation: The Hub organisation or user.
        out: A file to bring up to date in place of the store's.
        allow_removed: Drop the pins of exports that are no longer published.
        skip: Repositories that are not read, and whose pins stay as they are.
        fresh: Also read the repositories that have not changed.
        keep_going: Leave a broken repository, or an export that is gone, as it is pinned, and write the rest.
    """
    organisation = checked_organisation(organisation)
    opened = open_store(store)
    path = Path(out or inventory_path(opened.root, organisation)).expanduser().absolute()
    survey = survey_organisation(
        organisation, previous_inventory(path), skip or (), fresh, lister=list_repositories, scanner=scan_repository
    )
    outcome = save_inventory(survey, path, allow_removed, keep_going)
    if outcome.written:
        opened.share(path)
    show_difference(outcome)
    if not outcome.written:
        raise ScanRefusedError(outcome)
    return outcome
