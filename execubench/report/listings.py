"""Pinned models, phones and device records as tables."""

import re
from collections.abc import Sequence
from pathlib import Path

from execubench.common.files import MIB, read_user_text, write_text
from execubench.devices.phones import Phone
from execubench.devices.specs import GIB
from execubench.errors import ExecubenchError
from execubench.models.inventory.pins import SHIPPED, Entry
from execubench.report.tables import Table, markdown_table
from execubench.schemas.device import DeviceRecord, Fact

SHORT = 12

PHONE_COLUMNS = (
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


def entries_table(entries: list[Entry]) -> Table:
    columns = ["name", "backend", "window", "MiB", "executorch", "sha256", "from", "verified"]
    rows = [
        [
            entry.name,
            entry.pin.backend + (f" ({len(entry.pin.all_parts)} files)" if entry.pin.parts else ""),
            str(entry.pin.window),
            f"{sum(part.bytes for part in entry.pin.all_parts) / MIB:.0f}",
            entry.pin.executorch or "unknown",
            entry.pin.sha256[:SHORT],
            SHIPPED if entry.inventory == SHIPPED else entry.pin.repo.partition("/")[0],
            "yes" if entry.pin.verified else "not yet",
        ]
        for entry in entries
    ]
    return Table("Models", columns, rows)


def phones_markdown(phones: Sequence[Phone]) -> str:
    rows = [[cell or "unknown" for cell in _cells(phone)] for phone in phones]
    return markdown_table(Table("Phones", PHONE_COLUMNS, rows)) + "\n"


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


def _in_words(fact: Fact) -> str:
    if isinstance(fact.value, bool):
        return "yes" if fact.value else "no"
    return "-" if fact.value is None else str(fact.value)
