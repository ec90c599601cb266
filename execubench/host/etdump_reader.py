"""Sums an ETDump's events by name. Runs in an ExecuTorch environment."""

from collections import defaultdict
from statistics import median
from typing import Any

from executorch.devtools import Inspector

from execubench.graders.serve import serve


def events(path: str) -> list[dict[str, Any]]:
    times = defaultdict(list)
    for block in Inspector(etdump_path=path).event_blocks:
        for event in block.events if block.name == "Execute" else ():
            if event.perf_data:
                times[event.name].append(median(event.perf_data.raw))
    rows = [{"name": name, "calls": len(each), "ms": float(sum(each))} for name, each in times.items()]
    return sorted(rows, key=lambda row: -row["ms"])


if __name__ == "__main__":
    serve(events)
