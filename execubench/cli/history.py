"""``execubench history``"""

from pathlib import Path

import click

from execubench.cli.common import debug_option, json_option, print_json, say, store_option
from execubench.errors import ExecubenchError, choices_hint


@click.command()
@click.argument("metric", required=False)
@click.option("--model", default="", help="Only models with this in their name.")
@click.option("--device", default="", help="Only devices with this in their name.")
@click.option("--workload", default="", help="Only this work, as in smoke or speed:p128-d64.")
@store_option
@json_option
@debug_option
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
