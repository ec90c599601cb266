"""Rows that stand in for a workload's own, so that a dry run can give its minutes without its files."""

from execubench.schemas.plan import WorkloadEntry
from execubench.schemas.workload import BucketKind, Row, WorkloadSpec
from execubench.workloads.registry import find_workload, recorded_name
from execubench.workloads.selection import new_bucket


def outline_of(entry: WorkloadEntry, window: int) -> WorkloadSpec:
    """Return a row of the likely size for each generation. They can be costed, and never run."""
    workload = find_workload(entry.name)
    shapes = workload.outline(entry, window)
    kind: BucketKind = "quality" if workload.scores_answers and workload.modality == "text" else "speed"
    caps = dict.fromkeys(cap for _, cap in shapes)
    buckets = [new_bucket(f"cap-{cap}", cap, "outline", kind=kind) for cap in caps]
    rows = [
        Row(id=str(number), bucket=f"cap-{cap}", data={}, prompt_tokens=prompt)
        for number, (prompt, cap) in enumerate(shapes)
    ]
    name = recorded_name(entry.name).partition(":")[0]
    return WorkloadSpec(name=name, uses_chat_template=False, buckets=buckets, rows=rows, is_outline=True)
