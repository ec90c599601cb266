"""Phones and device records as tables."""

import re
from collections.abc import Sequence
from pathlib import Path

from execubench.common.files import MIB, read_user_text, write_text
from execubench.common.text import for_markdown, printable
from execubench.devices.phones import Phone
from execubench.devices.specs import GIB
from execubench.errors import ExecubenchError
from execubench.report.tables import Table
from execubench.schemas.device import DeviceRecord, Fact

COLUMNS = (
    "Tier",
    "Device",
    "Id",
    "Android",
    "Chip (reported)",
    "Chip (published)",
    "Clock domains (derived)",
    "Top MHz (reported)",
    "MemTotal GiB (reported)",
    "Marketed GB (published)",
)
TABLE = re.compile(r"^\| *Tier *\| *Device *\|.*\n?(?:\|.*\n?)*", re.MULTILINE)
MAX_PAGE_BYTES = 4 * MIB


def phones_markdown(phones: Sequence[Phone]) -> str:
    rows = [_row(COLUMNS), "|---" * len(COLUMNS) + "|", *(_row(_cells(phone)) for phone in phones)]
    return "\n".join(rows) + "\n"


def write_table(path: Path, table: str) -> None:
    """Write a new file, or replace the table in a page and keep the rest."""
    if path.exists() and not path.is_file():
        raise ExecubenchError(f"{path} is no regular file. Leave out --out to print the table.")
    page = read_user_text(path, MAX_PAGE_BYTES) if path.exists() else ""
    if page.strip() and not TABLE.search(page):
        raise ExecubenchError(f"{path} has no table of phones to replace. Name a new file, or delete this one.")
    path.parent.mkdir(parents=True, exist_ok=True)
    write_text(path.resolve(), TABLE.sub(lambda _: table, page, count=1) if page.strip() else table)


def facts_table(record: DeviceRecord) -> Table:
    rows = [[name, _in_words(fact), fact.provenance, fact.source] for name, fact in record.facts.items()]
    return Table(record.id, ["fact", "value", "provenance", "source"], rows)


def _cells(phone: Phone) -> list[str | None]:
    origin = "" if phone.marketed_provenance == "published" else f" ({phone.marketed_provenance})"
    return [
        phone.tier or "built",
        phone.name,
        phone.id,
        phone.android,
        phone.soc,
        phone.soc_name,
        phone.topology,
        f"{phone.max_mhz:g}" if phone.max_mhz else None,
        f"{phone.mem_total_bytes / GIB:.2f}" if phone.mem_total_bytes else None,
        f"{phone.marketed_gb}{origin}" if phone.marketed_gb else None,
    ]


def _row(cells: Sequence[str | None]) -> str:
    return "| " + " | ".join(for_markdown(printable(cell or "unknown")) for cell in cells) + " |"


def _in_words(fact: Fact) -> str:
    if isinstance(fact.value, bool):
        return "yes" if fact.value else "no"
    return "-" if fact.value is None else str(fact.value)
