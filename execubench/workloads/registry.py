"""Workloads by name. A new one is one module and one line here."""

from functools import cache
from pkgutil import resolve_name

from execubench.errors import ExecubenchError, choices_hint
from execubench.schemas.plan import WorkloadEntry
from execubench.workloads.base import Workload

# Imported when used, so that a job loads only the workload that it runs.
WORKLOADS = {
    "speed": "execubench.workloads.speed:Speed",
    "smoke": "execubench.workloads.smoke:Smoke",
    "long-context": "execubench.workloads.long_context:LongContext",
    "gsm8k": "execubench.workloads.gsm8k:Gsm8k",
    "bfcl": "execubench.workloads.bfcl:Bfcl",
    "retrievalqa": "execubench.workloads.retrievalqa:RetrievalQa",
    "contract": "execubench.workloads.contract:Contract",
}
COMMON_SETTINGS = frozenset({"name", "rows", "replicates"})


@cache
def find_workload(name: str) -> Workload:
    """By ``name`` or ``name:part``."""
    base, colon, part = name.partition(":")
    if base not in WORKLOADS:
        raise ExecubenchError(f"There is no workload {base!r}. {choices_hint(base, WORKLOADS)}")
    workload: Workload = resolve_name(WORKLOADS[base])()
    if colon and part not in workload.parts:
        hint = choices_hint(part, workload.parts) if workload.parts else "It has no parts."
        raise ExecubenchError(f"The workload {base} has no part {part!r}. {hint}")
    return workload


def checked_entry(entry: WorkloadEntry) -> WorkloadEntry:
    """The entry with its name in the one spelling that records use."""
    base, colon, part = entry.name.strip().lower().partition(":")
    name = base.replace("_", "-") + colon + part
    allowed = find_workload(name).settings | COMMON_SETTINGS
    if stray := sorted(entry.model_dump(exclude_none=True).keys() - allowed):
        raise ExecubenchError(f"The workload {name} takes no {stray[0]!r}. It takes: {', '.join(sorted(allowed))}.")
    return entry.model_copy(update={"name": name})
