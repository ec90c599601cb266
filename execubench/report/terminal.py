"""Tables for a terminal."""

import sys

from rich import box
from rich.console import Console
from rich.table import Table as RichTable
from rich.text import Text

from execubench.common.text import printable
from execubench.report.overview import legend, sections
from execubench.report.tables import Section, Table
from execubench.schemas.summary import Summary


def console() -> Console:
    """Make the console. A file or a pipe has no width to wrap at."""
    return Console(highlight=False, soft_wrap=False, width=None if sys.stdout.isatty() else 400)


def print_summary(summary: Summary, details: bool = False) -> None:
    found = sections(summary, details)
    for section in found:
        print_section(section)
    console().print(Text(f"\n{legend(found)}".rstrip(), style="dim"), soft_wrap=True)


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
