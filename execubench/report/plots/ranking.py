"""A run's ranking as a plot, for Prefect's UI: a panel for each column."""

from execubench.analysis.ranking import ranking_of
from execubench.common.text import printable
from execubench.report.answer import column_label, entry_settings
from execubench.report.plots.svg import BLUE, INK, as_svg, new_figure
from execubench.schemas.summary import Summary

MAX_ENTRIES = 20
MAX_COLUMNS = 6
MAX_LABEL = 60


def ranking_svg(summary: Summary) -> str:
    ranking = ranking_of(summary)
    entries = ranking.entries[:MAX_ENTRIES]
    columns = list(ranking.columns)[-MAX_COLUMNS:]
    names = [
        printable(", ".join(filter(None, [f"{entry.first.model} on {entry.first.device}", setting])))[:MAX_LABEL]
        for entry, setting in zip(entries, entry_settings(ranking), strict=False)
    ]
    with new_figure(7, (0.7 + 0.25 * len(entries)) * max(len(columns), 1)) as figure:
        for number, column in enumerate(columns, 1):
            axes = figure.add_subplot(len(columns), 1, number, ylim=(len(entries) - 0.5, -0.5))
            scale = 100 if ranking.columns[column].metric.unit in ("share", "rate") else 1
            axes.set_title(printable(column_label(column, ranking)) + (", %" if scale > 1 else ""), loc="left")
            axes.set_yticks(range(len(entries)), names)
            for place, entry in enumerate(entries):
                if found := entry.figures.get(column):
                    axes.barh(place, scale * found.value, 0.6, color=BLUE)
                if found and (interval := found.metric.interval):
                    axes.plot([scale * interval.low, scale * interval.high], [place] * 2, color=INK)
        return as_svg(figure)
