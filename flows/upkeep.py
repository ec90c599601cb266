"""Small flows for operators: probe, pull, report and reconcile."""

from pathlib import Path

from prefect import flow
from prefect.artifacts import create_table_artifact

from execubench.analysis.rebuild import merged_grid, rebuild, rejection
from execubench.devicefarm.probe import probe_pool
from execubench.devicefarm.pull import pull_by_hand
from execubench.devicefarm.reconcile import reconcile as settle
from execubench.devicefarm.reconcile import statement
from execubench.devicefarm.site import Site
from execubench.devices.build import keep_record
from execubench.devices.lock import out_of_the_way, using
from execubench.devices.registry import open_device
from execubench.errors import EvidenceError
from execubench.flows.paid import HOOKS, root_run_id
from execubench.flows.parameters import StoreAddress, data_folder
from execubench.report.devices import facts_table
from execubench.report.results import write_grid
from execubench.store.opening import open_store
from execubench.tasks.budget import ask_approval
from execubench.tasks.report import report as write_report
from execubench.text import for_markdown


@flow(name="probe", flow_run_name="probe", persist_result=False, **HOOKS)
def probe(
    store: StoreAddress, device: str = "adb", pool_arn: str | None = None, max_device_minutes: float | None = None
) -> None:
    """Describe a phone at the worker's hand, or every phone of a Device Farm pool.

    Args:
        store: The folder or s3:// address that keeps the device records.
        device: adb, or adb:unit-HASH as `execubench doctor` shows it.
        pool_arn: A Device Farm pool, to probe in place of the device.
        max_device_minutes: The ceiling for a pool. Each phone can use 6.
    """
    place, site, missing = open_store(store), Site.from_environment(), dict[str, str]()
    if pool_arn:
        probed = probe_pool(
            site,
            pool_arn,
            place,
            max_device_minutes,
            None,
            root_run_id(),
            lambda minutes: ask_approval(minutes, site.rehearsal),
        )
        records, missing = probed.records, probed.missing
    else:
        with using(opened := open_device(device)):
            records = [opened.probe()]
        keep_record(records[0], place.root)
    for table in map(facts_table, records):
        _show([dict(zip(table.columns, row, strict=True)) for row in table.rows], "device", table.title)
    _require_nothing(missing)


@flow(name="pull", flow_run_name="pull", persist_result=False)
def pull(store: StoreAddress, run_arn: str) -> None:
    """Bring a finished Device Farm run's evidence into the store.

    Args:
        store: The folder or s3:// address to pull into.
        run_arn: The run.
    """
    with out_of_the_way():
        found = pull_by_hand(Site.from_environment(), run_arn, open_store(store))
    outcomes = dict.fromkeys(found.kept, "kept") | found.missing
    _show([{"what": what, "outcome": why} for what, why in outcomes.items()], "pull", found.run)
    _require_nothing(found.missing)


@flow(name="report", flow_run_name="report", persist_result=False)
def report(store: StoreAddress, runs: list[str] | None = None, data_dir: Path | None = None) -> None:
    """Grade and summarise stored jobs again, with no model loaded.

    Args:
        store: The folder or s3:// address of the raw files.
        runs: Run ids, or `latest`. Without any, every sealed job of the store is taken.
        data_dir: A folder with local dataset files.
    """
    place = open_store(store)
    grid = merged_grid(place, [place.find_results(run) for run in runs or []])
    with out_of_the_way():
        summary = rebuild(grid, place, data_folder(data_dir))
    write_grid(grid, place)
    write_report(summary, place)
    if error := rejection(summary, place):
        raise error


@flow(name="reconcile", flow_run_name="reconcile", persist_result=False)
def reconcile(store: StoreAddress, leave_running: bool = False) -> None:
    """Stop, settle and pull the Device Farm runs that a killed process has left.

    Args:
        store: The folder or s3:// address with the ledger.
        leave_running: Stop nothing, so that running the plan again can attach.
    """
    site, place = Site.from_environment(), open_store(store)
    found = statement(settle(site, place, leave_running), site, place)
    totals = f"{found['used_minutes']:,.2f} minutes used, {found['reserved_minutes']:,g} reserved"
    _show([{key: str(value) for key, value in run.items()} for run in found["runs"]], "ledger", totals)
    _require_nothing({run["name"]: " ".join(run["problems"]) for run in found["runs"] if run["state"] == "settled"})


def _show(rows: list[dict[str, str]], key: str, description: str) -> None:
    create_table_artifact(rows, key=key, description=for_markdown(description))


def _require_nothing(missing: dict[str, str]) -> None:
    if missing:
        raise EvidenceError("\n".join(f"{what}: {why}" for what, why in missing.items()))
