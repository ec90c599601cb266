"""Workloads by name. A new one is one module and one line here."""

from functools import cache
from pkgutil import resolve_name
from typing import cast

from execubench.errors import ExecubenchError, choices_hint
from execubench.schemas.plan import WorkloadEntry
from execubench.schemas.workload import BucketKind, Pace, Row, WorkloadSpec
from execubench.workloads.base import Workload
from execubench.workloads.selection import new_bucket

# Imported when used, so that a job loads only the workload that it runs.
WORKLOADS = {
    "speed": "execubench.workloads.speed:Speed",
    "tensor": "execubench.workloads.tensors.latency:Tensor",
    "sustained": "execubench.workloads.sustained:Sustained",
    "classify": "execubench.workloads.tensors.classify:Classify",
    "smoke": "execubench.workloads.smoke:Smoke",
    "fidelity": "execubench.workloads.fidelity:Fidelity",
    "tensor-fidelity": "execubench.workloads.tensors.fidelity:TensorFidelity",
    "transcribe": "execubench.workloads.transcribe.workload:Transcribe",
    "long-context": "execubench.workloads.long_context:LongContext",
    "gsm8k": "execubench.workloads.gsm8k:Gsm8k",
    "ifeval": "execubench.workloads.ifeval:IfEval",
    "multi-if": "execubench.workloads.multi_if:MultiIf",
    "bfcl": "execubench.workloads.bfcl.workload:Bfcl",
    "retrievalqa": "execubench.workloads.retrievalqa:RetrievalQa",
    "fingerprint": "execubench.workloads.fingerprint:Fingerprint",
    "contract": "execubench.workloads.contract:Contract",
}
COMMON_SETTINGS = frozenset({"name", "rows", "replicates"})
# What records call every workload that came from a user's file, so that they hold no path.
USER_FILE = "file"


def names_a_file(name: str) -> bool:
    """Say whether a workload's name is a path. No workload's own name has a dot or a slash."""
    return "." in name or "/" in name


def recorded_name(name: str) -> str:
    return USER_FILE if names_a_file(name) else name


@cache
def find_workload(name: str) -> Workload:
    """Find a workload by ``name`` or ``name:part``, or by the path of a user's file, which need not exist."""
    if recorded_name(name) == USER_FILE:
        return cast(Workload, resolve_name("execubench.workloads.user_file:UserFile")())
    base, colon, part = name.partition(":")
    if base not in WORKLOADS:
        raise ExecubenchError(f"There is no workload {base!r}. {choices_hint(base, WORKLOADS)}")
    workload: Workload = resolve_name(WORKLOADS[base])()
    if colon and part not in workload.parts:
        hint = choices_hint(part, workload.parts) if workload.parts else "It has no parts."
        raise ExecubenchError(f"The workload {base} has no part {part!r}. {hint}")
    return workload


def checked_entry(entry: WorkloadEntry) -> WorkloadEntry:
    """Return the entry with its name in the one spelling that records use. A path is left as it is."""
    base, colon, part = entry.name.strip().lower().partition(":")
    name = entry.name if names_a_file(entry.name) else base.replace("_", "-") + colon + part
    allowed = find_workload(name).settings | COMMON_SETTINGS
    if stray := sorted(entry.model_dump(exclude_none=True).keys() - allowed):
        raise ExecubenchError(f"The workload {name} takes no {stray[0]!r}. It takes: {', '.join(sorted(allowed))}.")
    find_workload(name).check_size(entry)
    return entry.model_copy(update={"name": name})


def outline_of(entry: WorkloadEntry, window: int) -> WorkloadSpec:
    """Return a row of the likely size for each generation, so that a dry run can give its minutes without its files.

    These rows can be costed, and never run.
    """
    workload = find_workload(entry.name)
    if seconds := workload.fixed_seconds(entry):
        bucket = new_bucket("outline", 1, None, kind="sustained").model_copy(
            update={"pace": Pace(minutes=seconds / 60)}
        )
        row = Row(id="0", bucket=bucket.name, data={})
        return WorkloadSpec(name=entry.name, uses_chat_template=False, buckets=[bucket], rows=[row], is_outline=True)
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
