"""The overview as Markdown, for Prefect's UI."""

from collections.abc import Sequence

from execubench.common.text import for_markdown
from execubench.report.overview import legend, sections
from execubench.report.tables import Table
from execubench.schemas.summary import Summary

MAX_CELLS_IN_DETAIL = 200


def markdown(summary: Summary) -> str:
    found = sections(summary, details=len(summary.cells) <= MAX_CELLS_IN_DETAIL)
    blocks = []
    for section in found:
        blocks.append(f"## {for_markdown(section.title)}")
        blocks += map(markdown_table, section.tables)
        blocks += [f"- {for_markdown(note)}" for note in section.notes]
    return "\n\n".join([*blocks, for_markdown(legend(found))])


def markdown_table(table: Table) -> str:
    return "\n".join([_row(table.columns), "|---" * len(table.columns) + "|", *map(_row, table.rows)])


def _row(cells: Sequence[str]) -> str:
    return "| " + " | ".join(map(for_markdown, cells)) + " |"
