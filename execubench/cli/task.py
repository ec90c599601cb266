"""``execubench task``: one stage alone, on files, with no Prefect."""

from pathlib import Path
from typing import TYPE_CHECKING

import click

from execubench.cli.common import FOLDER, data_dir_option, log, print_json, say, store_option
from execubench.errors import ExecubenchError

if TYPE_CHECKING:
    from execubench.store.raw import RawJob

raw_argument = click.argument("folder", metavar="RAW_FOLDER", type=FOLDER)
out_option = click.option(
    "--out", type=click.Path(file_okay=False, path_type=Path), help="[default: the store's tables]"
)


@click.group(context_settings={"token_normalize_func": lambda name: name.replace("_", "-")})
def task() -> None:
    """Run one stage by itself, on files.

    In order: inventory, budget-gate, run-harness, seal, parse, validate, grade, summarise, report.
    """


@task.command()
@click.argument("model")
@store_option
def inventory(model: str, store: Path) -> None:
    """Find, hash and check a model, and print its identity."""
    from execubench.models.resolve import resolve_model
    from execubench.schemas.plan import ModelEntry

    print_json(resolve_model(ModelEntry(model=model), None, store).identity.model_dump(mode="json"))


@task.command("budget-gate")
@click.argument("plan_name", metavar="PLAN")
@store_option
@data_dir_option
def budget_gate(plan_name: str, store: Path, data_dir: Path | None) -> None:
    """Print a plan's worst case, over all its rounds. Exits 3 if its ceiling does not cover that."""
    from execubench.pipeline.benchmark import planned_run
    from execubench.plans.load import load_plan
    from execubench.store.opening import open_store

    with planned_run(load_plan(plan_name), open_store(store), data_dir, dry_run=True) as planned:
        preview = planned.preview()
        worst = planned.worst_case()
    ceiling = planned.plan.max_device_minutes
    print_json(
        {
            "device_minutes": preview.device_minutes,
            "device_minutes_if_no_class_holds": preview.unshared_minutes,
            "runs": len(worst.new) if worst else 0,
            "ceiling": ceiling,
            "blockers": preview.blockers,
        }
    )
    if worst:
        from execubench.devicefarm.budget.reservation import require_within

        require_within(worst, ceiling)
        if preview.unshared_minutes and preview.unshared_minutes + worst.committed_minutes > (ceiling or 0):
            log.warning("The ceiling covers the plan only if its phones can share their scores")


@task.command("run-harness")
@click.argument("plan_name", metavar="PLAN")
@store_option
@data_dir_option
def run_harness(plan_name: str, store: Path, data_dir: Path | None) -> None:
    """Measure a plan's jobs on local devices, and print their raw folders."""
    from execubench.pipeline.benchmark import planned_run
    from execubench.pipeline.measuring import measure
    from execubench.plans.load import load_plan
    from execubench.store.opening import open_store

    with planned_run(load_plan(plan_name), open_store(store), data_dir) as planned:
        grid, jobs = planned.first.finish()
    if planned.plan.share_quality:
        raise ExecubenchError("A plan with share_quality takes several rounds, so it needs `execubench run`.")
    if planned.first.paid_jobs or not jobs:
        raise ExecubenchError(" ".join(gap.reason for gap in grid.gaps) or "Paid jobs need `execubench run`.")
    for job in jobs:
        folder = measure(job, job.new_folder(), planned.store)
        say(str(planned.store.folder(str(folder))))


@task.command()
@raw_argument
def seal(folder: Path) -> None:
    """Seal a raw folder. That of a killed job is closed first, as partial: don't use it on one that runs."""
    from execubench.store import records
    from execubench.store.raw import salvage

    raw, _ = _job(folder, None)
    (salvage if raw.job.state == "running" and not records.is_sealed(raw.folder) else records.seal)(raw.folder)
    say(str(raw.folder / records.MANIFEST))


@task.command()
@raw_argument
@out_option
def parse(folder: Path, out: Path | None) -> None:
    """Write requests.parquet and samples.parquet."""
    from execubench.analysis.stages import parse_stage

    raw, tables = _job(folder, out)
    parse_stage(raw, tables)
    say(str(tables))


@task.command()
@raw_argument
def validate(folder: Path) -> None:
    """Check a raw folder's hashes and records. Exits 2 if any is wrong."""
    from execubench.analysis.stages import raw_problems, require_none

    require_none(raw_problems(_job(folder, None)[0]), "Restore those files, or measure again.")
    say("Valid.")


@task.command()
@raw_argument
@out_option
@data_dir_option
def grade(folder: Path, out: Path | None, data_dir: Path | None) -> None:
    """Write scores.parquet."""
    from execubench.analysis.stages import grade_stage

    raw, tables = _job(folder, out)
    grade_stage(raw, tables, data_dir)
    say(str(tables))


@task.command()
@store_option
@data_dir_option
def summarise(store: Path, data_dir: Path | None) -> None:
    """Write summary.json for the store's sealed jobs into a new results folder. Tables that are missing are made."""
    from execubench.analysis.merging import merged_grid
    from execubench.analysis.summarise import rebuild
    from execubench.report.results import write_grid
    from execubench.store.base import SUMMARY
    from execubench.store.opening import open_store
    from execubench.store.records import write_record

    grid = merged_grid(opened := open_store(store), [])
    summary = rebuild(grid, opened, data_dir)
    write_grid(grid, opened)
    write_record(opened.results(grid.run_id) / SUMMARY, summary)
    say(str(opened.results(grid.run_id)))


@task.command()
@click.argument("results")
@store_option
def report(results: str, store: Path) -> None:
    """Write the tables and the report beside a summary, and seal its folder."""
    from execubench.report.results import HTML, write_results
    from execubench.schemas.summary import Summary
    from execubench.store.base import SUMMARY
    from execubench.store.opening import open_store, store_of
    from execubench.store.records import is_sealed, read_record

    if is_sealed(folder := open_store(store).find_results(results)):
        raise ExecubenchError(
            f"{folder.name} is sealed. `execubench report {results}` makes new results from its jobs."
        )
    say(str(write_results(read_record(folder / SUMMARY, Summary), store_of(folder)) / HTML))


def _job(folder: Path, out: Path | None) -> tuple["RawJob", Path]:
    from execubench.store.opening import LocalStore
    from execubench.store.raw import JOB, RawJob

    folder = folder.resolve()
    if not (folder / JOB).exists():
        raise ExecubenchError(f"{folder} has no {JOB}. Give one job's folder, from a store's raw/.")
    return RawJob(folder), out or LocalStore(folder.parents[1]).tables(folder.name)


COMMANDS = (task,)
