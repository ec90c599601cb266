"""`models.csv`: the ranking with a row for each model and device, for pandas and spreadsheets."""

import csv
import io
from pathlib import Path
from typing import Any

from execubench.analysis.cells import run_columns
from execubench.analysis.ranking import Figure, ranking_of, shape_of
from execubench.common.files import write_text
from execubench.common.text import for_csv
from execubench.report.answer import entry_settings, limits_text
from execubench.schemas.summary import Summary

WIDE_TABLE = "models.csv"
BYTE_ORDER_MARK = "\ufeff"


def wide_rows(summary: Summary) -> list[dict[str, Any]]:
    ranking = ranking_of(summary)
    rows = []
    for entry, setting in zip(ranking.entries, entry_settings(ranking), strict=True):
        decode = entry.figures.get("decode_tps")
        prompt_tokens, steps = (decode and shape_of(decode.cell)) or (None, None)
        row: dict[str, Any] = run_columns(summary) | entry.first.model_dump(include={"model", "device", "executorch"})
        row |= {"setting": setting or None, "state": entry.state}
        row |= {"threads": entry.threads, "prompt_tokens": prompt_tokens, "steps": steps}
        for name in ranking.columns:
            row |= _columns(name, entry.figures.get(name))
        rows.append(row | {"meets_limits": entry.meets_limits, "limits": limits_text(entry) if entry.checks else None})
    return rows


def write_wide_table(path: Path, summary: Summary) -> None:
    rows = wide_rows(summary)
    text = io.StringIO()
    writer = csv.writer(text, lineterminator="\n")
    for line in [*map(list, rows[:1]), *(row.values() for row in rows)]:
        writer.writerow(for_csv(value) if isinstance(value, str) else value for value in line)
    table = text.getvalue()
    # Without the mark, Excel does not take a file for UTF-8.
    write_text(path, table if table.isascii() else BYTE_ORDER_MARK + table)


def _columns(name: str, figure: Figure | None) -> dict[str, float | None]:
    interval = figure.metric.interval if figure else None
    return {
        name: figure.value if figure else None,
        f"{name}_low": interval.low if interval else None,
        f"{name}_high": interval.high if interval else None,
        f"{name}_n": figure.metric.n if figure else None,
    }
