"""``execubench report``, ``verify``, ``trace``, ``validate``, ``history`` and ``publish``: what raw folders give."""

from pathlib import Path
from typing import TYPE_CHECKING

import click

from execubench.cli.common import (
    FILE,
    FOLDER,
    data_dir_option,
    details_option,
    json_option,
    print_json,
    say,
    store_option,
)
from execubench.errors import ExecubenchError, choices_hint

if TYPE_CHECKING:
    from execubench.schemas.comparison import ComparisonResults
    from execubench.store.base import Store


@click.command()
@click.argument("runs", metavar="[RUN]...", nargs=-1)
@click.option("--without-device", multiple=True, metavar="NAME", help="Leave this device out. May be repeated.")
@store_option
@data_dir_option
@details_option
@json_option
def report(
    runs: tuple[str, ...],
    without_device: tuple[str, ...],
    store: Path,
    data_dir: Path | None,
    details: bool,
    as_json: bool,
) -> None:
    """Grade and summarise stored runs again, or judge a comparison again, with no model loaded.

    A RUN is a results folder, a run id or `latest`. Without any, every sealed job of the store is taken.
    """
    from execubench.analysis.merging import merged_grid
    from execubench.analysis.summarise import rebuild, rejection
    from execubench.compare.rows import comparison_among
    from execubench.report.names import as_shown
    from execubench.report.overview import print_summary
    from execubench.report.results import HTML, write_grid, write_results
    from execubench.store.base import PUBLICATION
    from execubench.store.opening import open_store, store_of

    folders = [open_store(store).find_results(run) for run in runs]
    opened, *others = dict.fromkeys(map(store_of, folders)) or [open_store(store)]
    if others:
        raise ExecubenchError("These runs lie in different stores. Copy their raw and results folders into one.")
    if (opened.root / PUBLICATION).exists():
        raise ExecubenchError("A published folder must not change. Copy its other folders into a store, and name that.")
    if comparison := comparison_among(folders, opened):
        if without_device:
            raise ExecubenchError("A comparison's verdicts hold together, so none can be left out. Compare again.")
        _report_comparison(comparison, opened, data_dir, as_json)
        return
    grid = merged_grid(opened, folders, without_device)
    summary = rebuild(grid, opened, data_dir)
    write_grid(grid, opened)
    results = write_results(summary, opened)
    if as_json:
        print_json({"results": str(results), "rejected": summary.rejected})
    else:
        print_summary(as_shown(summary, opened.file_names()), details)
        say(f"Report: {results / HTML}")
    if error := rejection(summary, opened):
        raise error


def _report_comparison(stated: "ComparisonResults", store: "Store", data_dir: Path | None, as_json: bool) -> None:
    from execubench.compare.markdown import comparison_markdown
    from execubench.compare.pages import store_comparison
    from execubench.compare.rows import judged_again
    from execubench.report.results import HTML

    judged = judged_again(stated, store, data_dir)
    results = store_comparison(judged, store)
    if as_json:
        print_json({"results": str(results), "rejected": {}})
    else:
        say(f"{comparison_markdown(judged)}\nReport: {results / HTML}")


@click.command()
@click.argument("results")
@click.option("--signer", "signers", type=FILE, metavar="KEYS", help="Require a signature by an SSH key in this file.")
@store_option
@data_dir_option
@json_option
def verify(results: str, signers: Path | None, store: Path, data_dir: Path | None, as_json: bool) -> None:
    """Derive all that results state again from their raw bytes, and say what could only be hashed.

    RESULTS is a results folder, a run id, `latest` or a published folder. Exits 2 if anything is missing or altered,
    and 4 if they name other rules than today's and differ from what those give.
    """
    from execubench.publish.checking import verify_publication
    from execubench.store.base import PUBLICATION
    from execubench.store.opening import open_store
    from execubench.verification.results import verify_results

    if (Path(results) / PUBLICATION).exists():
        found = verify_publication(Path(results), data_dir, signers)
    elif signers:
        raise ExecubenchError("Only a published folder can be signed. Name one, or leave out --signer.")
    else:
        opened = open_store(store)
        found = verify_results(opened.find_results(results), data_dir, opened)
    if as_json:
        print_json(found.as_json())
    found.require_verified("Don't cite these results. Restore the files, or run the plan again.")
    if not as_json:
        say(found.conclusion()[0] + (f" It is signed by the key {found.signer}." if found.signer else ""))
        say("\n- ".join(["Derived again from the raw files, and equal:", *found.derived]))
        say("\n- ".join(["Only checked by hash:", *found.only_hashed]))


@click.command()
@click.argument("results")
@click.argument("cell")
@click.argument("metric")
@store_option
@data_dir_option
@json_option
def trace(results: str, cell: str, metric: str, store: Path, data_dir: Path | None, as_json: bool) -> None:
    """Show the files, lines and formula behind one number.

    CELL is a cell's id, or any part of it that no other has, as in: execubench trace latest p128-d64 decode_tps

    In a comparison, CELL is a model, and METRIC is time, prefill or decode.
    """
    from execubench.publish.checking import require_traceable
    from execubench.report.trace_text import comparison_trace_lines, trace_lines
    from execubench.store.base import COMPARISON, PUBLICATION
    from execubench.store.opening import open_store
    from execubench.verification.trace import trace as trace_run
    from execubench.verification.trace import trace_comparison

    folder = open_store(store).find_results(results)
    if (folder / COMPARISON).exists():
        traced = trace_comparison(folder, cell, metric.lower(), data_dir)
        lines = comparison_trace_lines(traced)
    else:
        is_published = (folder.parents[1] / PUBLICATION).exists()
        if is_published:
            require_traceable(folder, cell)
        traced = trace_run(folder, cell, metric.lower(), data_dir, is_checked=is_published)
        lines = trace_lines(traced)
    if as_json:
        print_json(traced)
    else:
        say("\n".join(lines))


@click.command()
@click.option("--runs", type=FOLDER, help="A store, its raw/ folder, or one job's folder.")
@json_option
def validate(runs: Path | None, as_json: bool) -> None:
    """Check the shipped data, or raw folders, against the schemas and each other."""
    from execubench.analysis.stages import raw_problems, require_none
    from execubench.plans.shipped import shipped_problems
    from execubench.store.raw import raw_jobs_under

    checked = {raw.folder.name: raw_problems(raw) for raw in raw_jobs_under(runs)} if runs else shipped_problems()
    problems = [problem for found in checked.values() for problem in found]
    if as_json:
        print_json({"checked": list(checked), "valid": not problems, "problems": problems})
    require_none(problems, "Restore those files, or measure again." if runs else "Install execubench again.")
    if not as_json:
        say(f"Valid: {len(checked)} {'raw folders' if runs else 'shipped items'}.")


@click.command()
@click.argument("metric", required=False)
@click.option("--model", default="", help="Only models with this in their name.")
@click.option("--device", default="", help="Only devices with this in their name.")
@click.option("--workload", default="", help="Only this work, as in smoke or speed:p128-d64.")
@store_option
@json_option
def history(metric: str | None, model: str, device: str, workload: str, store: Path, as_json: bool) -> None:
    """Show metrics across the store's runs, runtimes and labels, with the points where they changed.

    METRIC is a name such as decode_tps, ttft_ms, peak_memory_mib or accuracy. Without one, the main ones are shown.
    """
    from execubench.analysis.history import history_of, stored_summaries
    from execubench.analysis.metrics import PER_REQUEST
    from execubench.analysis.ranking import MEMORY
    from execubench.report.history import series_section
    from execubench.report.tables import print_section
    from execubench.store.opening import open_store

    opened = open_store(store)
    summaries = stored_summaries(opened)
    if not summaries:
        raise ExecubenchError(f"There is no finished run in {opened.root}. Start with `execubench run`.")
    known = {name.casefold(): name for each in summaries for cell in each.cells for name in (*cell.metrics, MEMORY)}
    if metric and metric.casefold() not in known:
        raise ExecubenchError(f"No run has a metric {metric!r}. {choices_hint(metric, known.values())}")
    found = history_of(summaries, known[metric.casefold()] if metric else None)
    names = opened.file_names()
    series = [
        each
        for each in found.series
        if model.removesuffix(".pte").casefold() in each.model.casefold()
        and device.casefold() in each.device.casefold()
        and workload.casefold() in f"{each.workload}:{each.bucket} {names.get(each.bucket, '')}".casefold()
        # The lengths of a scored workload's replies vary, so its times are no measure of speed.
        and (workload or each.workload in ("speed", "tensor") or each.metric not in PER_REQUEST)
    ]
    if not series:
        raise ExecubenchError("No run has that metric for such a model, device and workload. Leave out a filter.")
    if as_json:
        print_json(found.model_copy(update={"series": series}).model_dump(mode="json"))
        return
    longer = [each for each in series if len(each.points) > 1]
    for each in longer or series:
        print_section(series_section(each, names))
    if 0 < len(longer) < len(series):
        say(f"\n{len(series) - len(longer)} more series have only one point. A filter, or --json, shows them.")


@click.command()
@click.argument("results")
@click.option(
    "--out",
    required=True,
    type=click.Path(file_okay=False, path_type=Path),
    help="A new folder, or a published one to add to.",
)
@click.option("--upload", metavar="OWNER/NAME", help="Also upload it to this dataset. A new one is made private.")
@click.option("--keep-ids", is_flag=True, help="Pass on your row ids, and the names of your inputs' files and folders.")
@click.option("--keep-variable", multiple=True, metavar="NAME", help="Pass on the value of this variable. Repeatable.")
@click.option("--sign", "key", type=FILE, metavar="KEY", help="Sign the folder with this SSH key.")
@store_option
@data_dir_option
@json_option
def publish(
    results: str,
    out: Path,
    upload: str | None,
    keep_ids: bool,
    keep_variable: tuple[str, ...],
    key: Path | None,
    store: Path,
    data_dir: Path | None,
    as_json: bool,
) -> None:
    """Make a run or a comparison into a folder fit to be a Hugging Face dataset. Nothing is uploaded unless you ask."""
    from execubench.publish.build import build_publication
    from execubench.publish.upload import upload_dataset
    from execubench.store.opening import open_store

    built = build_publication(open_store(store).find_results(results), out, data_dir, key, keep_ids, keep_variable)
    publication = built.publication
    if not as_json:
        say(f"Took {publication.run_id}, made on {built.record.created:%Y-%m-%d at %H:%M} UTC.")
        say("\n- ".join(["It passes on:", *built.passed_on]))
        if built.replaced:
            say("\n- ".join(["It replaces:", *built.replaced]))
        if built.originals:
            say(f"{built.originals} leads back to the originals. Keep it private.")
        if publication.scrubbed:
            say(f"Local paths or names were replaced in {len(publication.scrubbed)} logs.")
        say(f"Wrote {len(publication.files)} files to {out}. `execubench verify {out}` checks them.")
    sent = upload_dataset(out, upload) if upload else None
    if as_json:
        folder = {"run_id": publication.run_id, "folder": str(out), "files": len(publication.files)}
        contents = {"passed_on": built.passed_on, "replaced": built.replaced, "withheld": publication.withheld}
        dataset = {"uploaded": sent and sent.address, "public": sent and sent.is_public}
        print_json({**folder, **contents, "originals": built.originals and str(built.originals), **dataset})
    elif sent:
        deleted = f" It took the place of an earlier one, of which {sent.deleted} files were deleted." * bool(
            sent.deleted
        )
        say(f"Uploaded to {sent.address}, which is {'public' if sent.is_public else 'private'}.{deleted}")


COMMANDS = (report, verify, trace, validate, history, publish)
