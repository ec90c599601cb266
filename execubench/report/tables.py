"""Tables and sections of plain text. The terminal, the HTML page and Prefect each draw them in their own way."""

from collections.abc import Sequence
from dataclasses import dataclass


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
