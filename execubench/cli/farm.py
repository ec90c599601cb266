"""``execubench devicefarm``, ``budget`` and ``pilot check``"""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import click

from execubench.cli.common import FILE, data_dir_option, json_option, print_json, say, store_option
from execubench.cli.run import device_option, engine_options, project_option, run
from execubench.errors import EvidenceError, ExecubenchError, GateError

ON_HELP = "The device that plays every phone: host, adb or adb:SERIAL. [default: host]"

COLUMNS = {
    "work minutes": "{work_minutes:,.0f}",
    "jobs": "{jobs:,}",
    "device minutes": "{device_minutes:,}",
    "metered": "${metered_usd:,.0f}",
    "unmetered": "${unmetered_usd:,}",
    "rates": "{rates}",
}


@click.group()
def devicefarm() -> None:
    """Rehearse, probe, pull and tidy up AWS Device Farm. `run --device farm:NAME` measures there."""


@devicefarm.command(params=[each for each in run.params if each.name != "project_arn"])
@click.option("--on", metavar="DEVICE", help=ON_HELP)
def rehearse(on: str | None, device: tuple[str, ...], **flags: Any) -> None:
    """Run a plan against a Device Farm on loopback, which really executes its package. It costs nothing.

    It takes the flags of `run`. A plan that names no phone in Device Farm is given one.
    """
    from execubench.devices.registry import kind_of

    players = [*filter(None, [on]), *(name for name in device if kind_of(name) != "farm")]
    if len(players) > 1 or (on and kind_of(on) == "farm"):
        raise ExecubenchError("A rehearsal has one local device. Name it with --on host or --on adb.")
    paid = tuple(name for name in device if kind_of(name) == "farm")
    click.get_current_context().invoke(
        run, device=paid, rehearse_on=next(iter(players), "host"), project_arn=None, **flags
    )


@devicefarm.command()
@click.option("--on", metavar="DEVICE", default="host", help=ON_HELP)
def serve(on: str) -> None:
    """Keep a rehearsal going, and print the variables that point other commands and workers at it."""
    from execubench.devicefarm.rehearsal.server import rehearsal

    with rehearsal(on, [], Path("execubench-store")) as (site, service):
        for name, value in (site.as_environment() | {"POOL_ARN": service.pool_arn}).items():
            say(f"export {name}={value}")
        while True:
            time.sleep(3600)


@devicefarm.command()
@click.argument("project_arn")
@click.argument("pool_arn")
@click.option("--carrier-apk", type=FILE, help="An app to send in place of the shipped one.")
@click.option("--max-device-minutes", type=float, help="The ceiling. Each phone can use 6.")
@store_option
@json_option
def probe(
    project_arn: str,
    pool_arn: str,
    carrier_apk: Path | None,
    max_device_minutes: float | None,
    store: Path,
    as_json: bool,
) -> None:
    """Probe every phone of a pool, and keep a dated snapshot of the catalogue."""
    from execubench.devicefarm.aws.site import Site
    from execubench.store.opening import open_store

    site = Site.from_environment(project_arn)
    with _as_flow("probe") as run_flow:
        from execubench.flows.paid import probe_pool

        probed = run_flow(lambda: probe_pool(site, pool_arn, open_store(store), max_device_minutes, carrier_apk))
    if as_json:
        print_json(probed.as_json())
    else:
        say("\n".join([*(record.id for record in probed.records), f"Catalogue: {probed.catalogue}"]))
        say(f"Paid device minutes: {probed.device_minutes:.2f}")
    _require_nothing(probed.missing)


@devicefarm.command()
@click.argument("run_arn")
@click.argument("folder", metavar="DIR")
@json_option
def pull(run_arn: str, folder: str, as_json: bool) -> None:
    """Bring a run's evidence into the store DIR. Exits 2, with a report in DIR/pulls, if anything is missing."""
    from execubench.devicefarm.aws.site import Site
    from execubench.devicefarm.pull import report_path
    from execubench.store.opening import open_store

    store = open_store(folder)
    with _as_flow("pull") as run_flow:
        from execubench.flows.paid import pull_by_hand

        report = run_flow(lambda: pull_by_hand(Site.from_environment(), run_arn, store))
    if as_json:
        print_json(report.model_dump(mode="json"))
    else:
        say(
            "\n".join([*(f"Kept {each}" for each in report.kept), f"Device Farm's own result: {report.service_result}"])
        )
        say(f"Report: {report_path(store, report.run)}")
    _require_nothing(report.missing)


@devicefarm.command()
@click.option("--leave-running", is_flag=True, help="Stop nothing, so that running the plan again can attach.")
@click.option("--give-up", multiple=True, metavar="RUN", help="Close a run that can't be pulled, freeing its work.")
@store_option
@json_option
def reconcile(leave_running: bool, give_up: tuple[str, ...], store: Path, as_json: bool) -> None:
    """Stop, settle and pull the runs that a killed process has left."""
    from execubench.devicefarm.aws.site import Site
    from execubench.devicefarm.runs.reconcile import statement
    from execubench.store.opening import open_store

    site = Site.from_environment()
    opened = open_store(store)
    with _as_flow("reconcile") as run_flow:
        from execubench.flows.paid import reconcile_ledger

        touched = run_flow(lambda: reconcile_ledger(site, opened, leave_running, give_up))
    found = statement(touched, site, opened)
    if as_json:
        print_json(found)
    else:
        for each in found["runs"]:
            say(f"{each['name']}: {each['state']}, {each['minutes']:.2f} minutes. {' '.join(each['problems'])}".strip())
        say(f"In the ledger: {found['used_minutes']:,.2f} minutes used, {found['reserved_minutes']:,g} reserved")
    _require_nothing({each["name"]: " ".join(each["problems"]) for each in found["runs"] if each["state"] == "settled"})


@devicefarm.command()
@click.option("--dry-run", is_flag=True, help="Only say what would be deleted.")
@store_option
@json_option
def clean(dry_run: bool, store: Path, as_json: bool) -> None:
    """Delete from AWS the runs whose evidence verifies in the store, and the uploads that no open run needs."""
    from dataclasses import asdict

    from execubench.devicefarm.aws.site import Site
    from execubench.devicefarm.runs.reconcile import clean as delete
    from execubench.store.opening import open_store

    cleaned = delete(Site.from_environment(), open_store(store), dry_run)
    if as_json:
        print_json(asdict(cleaned))
    else:
        say(f"{'Would delete' if dry_run else 'Deleted'} {len(cleaned.runs)} runs and {cleaned.uploads} uploads")
        for name, why in cleaned.kept.items():
            say(f"Keeping {name}. {why}")


@contextmanager
def _as_flow(name: str) -> Iterator[Callable[[Callable[[], Any]], Any]]:
    """Start Prefect, and yield a function that runs a chain of tasks as a flow of this name."""
    from execubench.flows.serving.server import prefect_server

    with prefect_server(preload="execubench.flows.paid"):
        from execubench.flows.resilient import run_as_flow

        yield partial(run_as_flow, name)


def _require_nothing(missing: dict[str, str]) -> None:
    if missing:
        raise EvidenceError("\n".join(f"{what}: {why}" for what, why in missing.items()))


@click.command()
@click.argument("plan_name", metavar="[PLAN]", default="v1")
@device_option
@store_option
@json_option
def budget(plan_name: str, device: tuple[str, ...], store: Path, as_json: bool) -> None:
    """Estimate a plan's minutes, jobs and cost in Device Farm. PLAN is v1 unless you name one."""
    from execubench.devicefarm.budget.estimate import estimate
    from execubench.plans.load import plan_from_flags
    from execubench.report.tables import Table, print_table
    from execubench.store.opening import open_store

    found = estimate(plan_from_flags(plan_name, devices=device), open_store(store))
    if as_json:
        print_json(found)
        return
    totals = [found | {"name": "total"}]
    if unshared := found.get("if_no_class_holds"):
        totals = [found | {"name": "total, with shared scores"}, unshared | {"name": "total, with none shared"}]
    listed = [*found["tracks"], *totals]
    columns = {name: form for name, form in COLUMNS.items() if name != "metered" or found["metered_usd"] is not None}
    rows = [[each["name"], *(form.format_map(each) for form in columns.values())] for each in listed]
    print_table(Table("Budget", ["track", *columns], rows))
    say(
        f"\n{found['assumptions']}"
        if found["jobs"]
        else "\nThe plan names no phone in Device Farm, so it costs nothing."
    )


@click.group()
def pilot() -> None:
    """Prepare a paid run."""


@pilot.command()
@click.argument("plan_name", metavar="[PLAN]", default="p1")
@engine_options
@project_option
@click.option("--max-device-minutes", type=float, help="The ceiling, in place of the plan's.")
@store_option
@data_dir_option
@json_option
def check(
    plan_name: str, project_arn: str | None, store: Path, data_dir: Path | None, as_json: bool, **flags: Any
) -> None:
    """List everything that blocks a paid run of PLAN, p1 unless you name one. Exits 3 if anything does."""
    from execubench.devicefarm.aws.site import Site
    from execubench.devicefarm.budget.estimate import estimate
    from execubench.pipeline.pilot import blockers
    from execubench.plans.load import plan_from_flags
    from execubench.store.opening import open_store

    plan = plan_from_flags(plan_name, runtimes=flags.pop("runtime"), **flags)
    found = blockers(plan, Site.from_environment(project_arn), opened := open_store(store), data_dir)
    expected = estimate(plan, opened)
    if as_json:
        print_json({"blockers": found, **{key: expected[key] for key in ("device_minutes", "jobs", "ceiling")}})
    else:
        say("\n".join(f"- {each}" for each in found) or "Nothing blocks it. `execubench devicefarm rehearse` is next.")
        say(f"Estimate: {expected['device_minutes']:,} device minutes in {expected['jobs']:,} jobs")
    if found:
        raise GateError(f"{len(found)} {'things block' if len(found) > 1 else 'thing blocks'} a paid run.")


COMMANDS = (devicefarm, budget, pilot)
