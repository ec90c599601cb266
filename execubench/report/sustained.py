"""The tables and remarks of sustained work."""

from collections.abc import Iterator, Sequence

from execubench.analysis.metrics import SUSTAINED
from execubench.report.figures import cell_label, figure, marked, metric_label
from execubench.report.tables import Table
from execubench.schemas.summary import Cell

SPEEDS = ("sustained_tps", "sustained_latency_ms", "sustained_share", "seconds_to_throttle", "missed_frames")
ENERGY = tuple(name for name in SUSTAINED if name not in SPEEDS)


def sustained_tables(cells: Sequence[Cell]) -> list[Table]:
    metered = [cell for cell in cells if cell.metrics["power_mw"].value is not None]
    return [_table("Sustained", cells, SPEEDS), _table("Energy", metered, ENERGY)]


def _table(title: str, cells: Sequence[Cell], metrics: Sequence[str]) -> Table:
    shown = [name for name in metrics if any(name in cell.metrics for cell in cells)]
    rows = [
        [
            cell_label(cell),
            *(marked(cell, name, figure(cell.metrics.get(name), SUSTAINED[name].unit)) for name in shown),
            str(len(cell.jobs)),
        ]
        for cell in cells
    ]
    return Table(title, ["work", *map(metric_label, shown), "jobs"], rows)


def sustained_remarks(cell: Cell) -> Iterator[str]:
    share, throttle, power = (cell.metrics[name] for name in ("sustained_share", "seconds_to_throttle", "power_mw"))
    if share.reason or throttle.reason:
        yield str(share.reason or throttle.reason)
    elif throttle.n < share.n:
        yield f"only {throttle.n} of {share.n} jobs slowed"
    if power.reason:
        yield f"the energy is unknown, since {power.reason}"
    else:
        only = f", in {power.n} of {share.n} jobs" if power.n < share.n else ""
        yield f"the energy is from {power.source} (scope {power.scope}){only}"
