"""``execubench budget`` and ``pilot check``"""

from pathlib import Path
from typing import Any

import click

from execubench.cli.common import data_dir_option, debug_option, json_option, print_json, say, store_option
from execubench.cli.run import device_option, engine_options, project_option
from execubench.errors import GateError

COLUMNS = {
    "work minutes": "{work_minutes:,.0f}",
    "jobs": "{jobs:,}",
    "device minutes": "{device_minutes:,}",
    "metered": "${metered_usd:,.0f}",
    "unmetered": "${unmetered_usd:,}",
    "rates": "{rates}",
}


@click.command()
@click.argument("plan_name", metavar="[PLAN]", default="v1")
@device_option
@store_option
@json_option
@debug_option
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
    rows = [[each["name"], *(form.format_map(each) for form in COLUMNS.values())] for each in listed]
    print_table(Table("Budget", ["track", *COLUMNS], rows))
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
@debug_option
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
