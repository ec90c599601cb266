"""A sweep's ratios and intervals, against its margin."""

from matplotlib.ticker import FuncFormatter, LogLocator, MaxNLocator, NullLocator

from execubench.common.text import printable
from execubench.report.plots.svg import BAND, BLUE, INK, ORANGE, QUIET, as_svg, new_figure
from execubench.schemas.comparison import ComparisonResults

COLOURS = {"faster": BLUE, "slower": ORANGE, "unchanged": INK, "undecided": QUIET, "failed": QUIET}
MAX_LABEL = 48


def comparison_svg(results: ComparisonResults) -> str:
    rows = results.models
    with new_figure(5.2, 1.1 + 0.5 * len(rows)) as figure:
        axes = figure.add_subplot(xscale="log", ylim=(len(rows) - 0.6, -0.8), yticks=[])
        axes.axvspan(1 / (1 + results.margin), 1 + results.margin, color=BAND)
        axes.axvline(1, color=QUIET, linewidth=0.8)
        for place, row in enumerate(rows):
            name = printable(f"{row.model} on {row.device}")[:MAX_LABEL]
            axes.text(0.01, place - 0.25, f"{name}: {row.verdict}", transform=axes.get_yaxis_transform(), clip_on=True)
            if row.ratio:
                axes.plot([row.ratio.low, row.ratio.high], [place] * 2, color=COLOURS[row.verdict], linewidth=2)
                axes.plot(row.ratio.value, place, "o", color=COLOURS[row.verdict])
        low, high = axes.get_xlim()
        axes.xaxis.set_major_locator(MaxNLocator(6) if high < 5 * low else LogLocator(subs=(1, 2, 5)))
        axes.xaxis.set_major_formatter(FuncFormatter(lambda value, _: f"{value:g}"))
        axes.xaxis.set_minor_locator(NullLocator())
        axes.set_xlabel(f"B's time over A's{'' if results.paired else ', unpaired'}. The band is the margin.")
        return as_svg(figure)
