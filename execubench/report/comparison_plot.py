"""A sweep's ratios and intervals, against its margin."""

from pathlib import Path
from typing import Any

import matplotlib as mpl
from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter, LogLocator, MaxNLocator, NullLocator

from execubench.common.files import replacing
from execubench.common.text import printable
from execubench.schemas.comparison import ComparisonResults

COLOURS = {
    "faster": "#0072b2",
    "slower": "#d55e00",
    "unchanged": "#333333",
    "undecided": "#999999",
    "failed": "#999999",
}
STYLE: Any = {"text.parse_math": False, "svg.fonttype": "none", "svg.hashsalt": "execubench", "font.size": 9}


def draw(results: ComparisonResults, path: Path) -> None:
    rows = results.models
    band = (1 / (1 + results.margin), 1 + results.margin)
    with mpl.rc_context(STYLE):
        figure = Figure(figsize=(9, 1.5 + 0.32 * len(rows)), layout="constrained")
        axes = figure.add_subplot(xscale="log", ylim=(len(rows) - 0.5, -0.5))
        axes.axvspan(*band, color="#e8e8e8")
        axes.axvline(1, color="#666666", linewidth=0.8)
        for place, row in enumerate(rows):
            if row.ratio:
                axes.plot([row.ratio.low, row.ratio.high], [place] * 2, color=COLOURS[row.verdict], linewidth=2)
                axes.plot(row.ratio.value, place, "o", color=COLOURS[row.verdict])
        axes.set_yticks(range(len(rows)), [printable(f"{row.model} on {row.device}")[:70] for row in rows])
        axes.secondary_yaxis("right").set_yticks(range(len(rows)), [row.verdict for row in rows])
        low, high = axes.get_xlim()
        axes.xaxis.set_major_locator(MaxNLocator(7) if high < 5 * low else LogLocator(subs=(1, 2, 5)))
        axes.xaxis.set_major_formatter(FuncFormatter(lambda value, _: f"{value:g}"))
        axes.xaxis.set_minor_locator(NullLocator())
        axes.set_xlabel(f"B's time over A's{'' if results.paired else ', unpaired'}; the band is the margin")
        axes.set_title(printable(f"A: {results.a}    B: {results.b}")[:110], loc="left")
        with replacing(path) as draft:
            figure.savefig(draft, format="svg", metadata={"Date": None})
