"""Profiles as tables, and the events of an ETDump that comes without its job."""

from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from statistics import median
from typing import Any

from execubench.engines.timing import NS_PER_MS
from execubench.errors import ExecubenchError
from execubench.pte.etdump import read_runs
from execubench.report.figures import number
from execubench.report.tables import Section, Table
from execubench.schemas.profile import Profile, ProfileRow
from execubench.store.raw import ETDUMP

SHOWN_ROWS = 8
TRACED = "Tracing slows a model, so take shares from a profile, and times from the timed launches."


def profile_section(title: str, profile: Profile, shown: int | None = SHOWN_ROWS) -> Section:
    """Return a stage's tables. Each has its largest rows, and the rest as one."""
    groups = {"operator": profile.operators, "shape": profile.shapes, "delegate call": profile.delegate_calls}
    tables = [
        Table(f"By {name}", [name, "calls", "ms", "share"], _rows(rows, shown)) for name, rows in groups.items() if rows
    ]
    whole = (
        f"It took {number(profile.total_ms, 'ms')} ms, of which {profile.undelegated_share:.1%} was in kernels that no "
        f"delegate took. {TRACED}"
    )
    return Section(title, tables, [whole])


def _rows(rows: Sequence[ProfileRow], shown: int | None) -> list[list[str]]:
    listed = list(rows[:shown])
    if rest := rows[len(listed) :]:
        sums = {name: sum(getattr(row, name) for row in rest) for name in ("calls", "ms", "share")}
        listed.append(ProfileRow(name=f"{len(rest)} more", **sums))
    return [[row.name, str(row.calls), number(row.ms, "ms"), number(row.share, "share")] for row in listed]


def read_events(path: Path) -> list[dict[str, Any]]:
    """Sum the events of each name in one execution, taking each event's median over the executions."""
    file = path / ETDUMP if path.is_dir() else path
    if not file.is_file():
        raise ExecubenchError(f"{path} holds no {ETDUMP}. Run the model with --profile.")
    by_event = defaultdict(list)
    for run in read_runs(file):
        for event in run:
            by_event[event.name, event.instruction].append(event.ns / NS_PER_MS)
    by_name = defaultdict(list)
    for (name, _), times in by_event.items():
        by_name[name].append(median(times))
    rows = [(sum(times), name, len(times)) for name, times in by_name.items()]
    return [{"name": name, "calls": calls, "ms": ms} for ms, name, calls in sorted(rows, reverse=True)]
