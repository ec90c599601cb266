"""An inventory as a table."""

from execubench.common.files import MIB
from execubench.models.inventory.pins import SHIPPED, Entry
from execubench.report.tables import Table

SHORT = 12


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
