"""An ETDump's events by name, for a file that comes without its job."""

from collections import defaultdict
from pathlib import Path
from statistics import median
from typing import Any

from execubench.engines.timing import NS_PER_MS
from execubench.errors import ExecubenchError
from execubench.pte.etdump import read_runs
from execubench.store.raw import ETDUMP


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
