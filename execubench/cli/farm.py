"""``execubench devicefarm``"""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import click

from execubench.cli.common import FILE, debug_option, json_option, print_json, say, store_option
from execubench.cli.run import run
from execubench.errors import EvidenceError, ExecubenchError

ON_HELP = "The device that plays every phone: host, adb or adb:SERIAL. [default: host]"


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
@debug_option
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
@debug_option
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
@debug_option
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
@debug_option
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
@debug_option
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
