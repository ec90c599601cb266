"""Tables and sections of plain text, and how a terminal and Markdown show them."""

import sys
from collections.abc import Sequence
from dataclasses import dataclass

from rich import box
from rich.console import Console
from rich.table import Table as RichTable
from rich.text import Text

from execubench.common.text import for_markdown, printable


@dataclass(frozen=True)
class Table:
    title: str
    columns: Sequence[str]
    rows: list[list[str]]


@dataclass(frozen=True)
class Section:
    """One model on one device, runtime and protocol."""

    title: str
    tables: list[Table]
    notes: list[str]


def markdown_table(table: Table) -> str:
    def line(cells: Sequence[str]) -> str:
        return "| " + " | ".join(for_markdown(cell) for cell in cells) + " |"

    return "\n".join([line(table.columns), "|---" * len(table.columns) + "|", *map(line, table.rows)])


def console() -> Console:
    """Make the console. A file or a pipe has no width to wrap at."""
    return Console(highlight=False, soft_wrap=False, width=None if sys.stdout.isatty() else 400)


def print_section(section: Section) -> None:
    out = console()
    out.print(Text(f"\n{printable(section.title)}", style="bold"))
    for table in section.tables:
        print_table(table)
    if section.notes:
        out.print()
    for note in section.notes:
        out.print(Text(f"- {printable(note)}"), soft_wrap=True)


def print_table(table: Table) -> None:
    drawn = RichTable(box=box.SIMPLE_HEAD, pad_edge=False, show_edge=False)
    for column in table.columns:
        drawn.add_column(Text(column), overflow="fold")
    for row in table.rows:
        drawn.add_row(*(Text(printable(text)) for text in row))
    console().print("", drawn)
