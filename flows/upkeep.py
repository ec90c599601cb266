"""Small flows for operators: probe, pull, report and reconcile. Only paid work imports `devicefarm`."""

from pathlib import Path

from prefect.artifacts import create_table_artifact

from execubench.analysis.merging import merged_grid
from execubench.analysis.summarise import rejection
from execubench.common.text import for_markdown
from execubench.compare.rows import comparison_among, judged_again
from execubench.errors import EvidenceError, ExecubenchError
from execubench.flows.parameters import StoreAddress, data_folder, run_name
from execubench.flows.resilient import resilient_flow
from execubench.flows.units import HOOKS, analyse, measure_all
from execubench.plans.units import PlannedProbe
from execubench.report.listings import facts_table
from execubench.report.results import write_grid
from execubench.schemas.device import DeviceRecord
from execubench.store.base import Store
from execubench.store.opening import open_store
from execubench.tasks.inventory import record_device
from execubench.tasks.prefect_api import if_reachable
from execubench.tasks.report import report as report_task
from execubench.tasks.report import report_comparison
from execubench.tasks.run import Progress


@resilient_flow(name="probe", flow_run_name=lambda: run_name("probe"), **HOOKS)
def probe(
    store: StoreAddress, device: str = "adb", pool_arn: str | None = None, max_device_minutes: float | None = None
) -> None:
    """Describe a phone that is attached to the worker, or every phone of a Device Farm pool.

    Args:
        store: The folder or s3:// address that keeps the device records.
        device: adb, or adb:unit-HASH as `execubench doctor` shows it.
        pool_arn: A Device Farm pool, to probe in place of the device.
        max_device_minutes: The ceiling for a pool. Each phone can use 6.
    """
    missing: dict[str, str] = {}
    if pool_arn:
        from execubench.devicefarm.aws.site import Site
        from execubench.flows.paid import probe_pool

        probed = probe_pool(Site.from_environment(), pool_arn, open_store(store), max_device_minutes)
        records = probed.records
        missing = probed.missing
    else:
        records = [_probe_local_device(device, open_store(store))]
    for table in map(facts_table, records):
        _show([dict(zip(table.columns, row, strict=True)) for row in table.rows], "device", table.title)
    _require_nothing(missing)


@resilient_flow(name="pull", flow_run_name=lambda: run_name("pull"))
def pull(store: StoreAddress, run_arn: str) -> None:
    """Bring a finished Device Farm run's evidence into the store.

    Args:
        store: The folder or s3:// address to pull into.
        run_arn: The run, as the artifact `paid-runs` of its flow run shows it.
    """
    from execubench.devicefarm.aws.site import Site
    from execubench.flows.paid import pull_by_hand

    found = pull_by_hand(Site.from_environment(), run_arn, open_store(store))
    outcomes = dict.fromkeys(found.kept, "kept") | found.missing
    _show([{"what": what, "outcome": why} for what, why in outcomes.items()], "pull", found.run)
    _require_nothing(found.missing)


@resilient_flow(name="report", flow_run_name=lambda: run_name("report"))
def report(
    store: StoreAddress,
    runs: list[str] | None = None,
    data_dir: Path | None = None,
    without_devices: list[str] | None = None,
) -> None:
    """Grade and summarise stored jobs again, with no model loaded.

    Args:
        store: The folder or s3:// address of the raw files.
        runs: Run ids, or `latest`. Without any, every sealed job of the store is taken.
        data_dir: A folder with local dataset files.
        without_devices: Devices of those runs to leave out.
    """
    opened = open_store(store)
    folders = [opened.find_results(run) for run in runs or []]
    if comparison := comparison_among(folders, opened):
        report_comparison(judged_again(comparison, opened, data_folder(data_dir)), opened)
        return
    grid = merged_grid(opened, folders, without_devices or ())
    write_grid(grid, opened)
    summary = analyse(grid, opened, {}, data_folder(data_dir))
    report_task(summary, opened)
    if error := rejection(summary, opened):
        raise error


@resilient_flow(name="reconcile", flow_run_name=lambda: run_name("reconcile"))
def reconcile(store: StoreAddress, leave_running: bool = False, left_by: str = "") -> None:
    """Stop, settle and pull the Device Farm runs that a killed process has left.

    Args:
        store: The folder or s3:// address with the ledger.
        leave_running: Stop nothing, so that running the plan again can attach.
        left_by: A flow run's id. Only the runs that it left are stopped.
    """
    from execubench.devicefarm.aws.site import Site
    from execubench.devicefarm.runs.reconcile import statement
    from execubench.flows.paid import reconcile_flow_run, reconcile_ledger

    site = Site.from_environment()
    opened = open_store(store)
    if left_by and leave_running:
        raise ExecubenchError("left_by stops runs, and leave_running stops none. Keep one.")
    runs = reconcile_flow_run(site, opened, left_by) if left_by else reconcile_ledger(site, opened, leave_running)
    found = statement(runs, site, opened)
    totals = f"{found['used_minutes']:,.2f} minutes used, {found['reserved_minutes']:,g} reserved"
    _show([{key: str(value) for key, value in run.items()} for run in found["runs"]], "ledger", totals)
    _require_nothing({run["name"]: " ".join(run["problems"]) for run in found["runs"] if run["state"] == "settled"})


def _probe_local_device(name: str, store: Store) -> DeviceRecord:
    ((_, result),) = measure_all([PlannedProbe.of_local_device(name)], store, Progress(1))
    if result.failure:
        raise result.failure
    return record_device(result.require_folder(), store)


def _show(rows: list[dict[str, str]], key: str, description: str) -> None:
    if_reachable(create_table_artifact, rows, key=key, description=for_markdown(description))


def _require_nothing(missing: dict[str, str]) -> None:
    if missing:
        raise EvidenceError("\n".join(f"{what}: {why}" for what, why in missing.items()))
