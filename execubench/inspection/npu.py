"""Estimates the memory of a program on Qualcomm's NPU. No estimate has been compared with a phone."""

import json
import math
import sys
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from execubench.common.child import describe_exit, run_child
from execubench.errors import ExecubenchError
from execubench.pte.delegates import QNN, QnnContext
from execubench.pte.memory import caller_cache_bytes, opaque_backends
from execubench.pte.method import Method
from execubench.pte.program import Program

# QNN's figures for a graph's inputs and outputs are those of tensors that are each rounded up to this.
IO_ALIGNMENT = 8192
# Two published measurements of other models on this NPU were this much above the same sum.
OVERHEAD_SHARE = 0.06
LOW_TERMS = ("program", "planned", "contexts", "spill_fill", "runner_cache", "runner_io")
FORMULA = f"low = {' + '.join(LOW_TERMS)}; high = low + qnn_io + loading + overhead"
TERMS = {
    "program": "the tables, and weights outside QNN",
    "planned": "planned memory",
    "contexts": "weights, operator data and tensors of each context, counted once",
    "spill_fill": "where a graph puts what does not fit the chip's own memory",
    "runner_cache": "the KV cache that the runner holds, with each call's new entries",
    "runner_io": "the methods' other inputs and outputs",
    "qnn_io": "QNN's own copies of inputs and outputs, unless it shares the runner's",
    "loading": "the largest context, while it is still mapped from the file",
    "overhead": f"{OVERHEAD_SHARE:.0%} of QNN's share, for its driver",
}

LIBRARY_TIMEOUT_S = 120
UNCONFIRMED = "The estimate is unconfirmed on hardware. It leaves out libraries and the tokenizer."


@dataclass(frozen=True)
class GraphSizes:
    """What Qualcomm's library says that one graph of a context needs."""

    constants: int
    op_data: int
    ddr_tensors: int
    io_tensors: int
    spill_fill: int
    shared_weights: int


def _distinct_contexts(program: Program) -> list[QnnContext]:
    return list({context.signature: context for context in program.qnn_contexts.values()}.values())


def _why_no_estimate(program: Program) -> str | None:
    methods = list(program.methods.values())
    if opaque_backends(methods) != [QNN]:
        return "It also uses another backend whose memory the file does not record."
    if any(
        part.backend == QNN and part.blob not in program.qnn_contexts for each in methods for part in each.partitions
    ):
        return "It holds no compiled QNN context: QNN would compile it on the device, or it is damaged."
    return None


def memory_terms(program: Program, graphs: Sequence[Sequence[GraphSizes]] | None) -> dict[str, int]:
    """Return the ``TERMS`` with all methods loaded. ``graphs`` has the exact sizes in each distinct context."""
    methods = list(program.methods.values())
    contexts = _distinct_contexts(program)
    shared_spill_fill = max((each.target.spill_fill_bytes for each in contexts if each.target), default=0)
    if graphs is None:
        held = sum(context.binary.size for context in contexts)
        spill_fill = shared_spill_fill
        values = (value for each in methods for value in (*each.inputs, *each.outputs))
        qnn_io = IO_ALIGNMENT * sum(math.ceil(value.bytes / IO_ALIGNMENT) for value in values)
    else:
        held = sum(graph.constants + graph.op_data + graph.ddr_tensors for context in graphs for graph in context)
        held += sum(max(graph.shared_weights for graph in context) for context in graphs)
        spill_fill = shared_spill_fill or sum(graph.spill_fill for context in graphs for graph in context)
        qnn_io = sum(graph.io_tensors for context in graphs for graph in context)
    account = program.account
    return {
        "program": account.program + account.constants + account.named_data,
        "planned": sum(method.planned_bytes for method in methods),
        "contexts": held,
        "spill_fill": spill_fill,
        "runner_cache": _runner_cache_bytes(methods),
        "runner_io": sum(map(_other_io_bytes, methods)),
        "qnn_io": qnn_io,
        "loading": max(context.binary.size for context in contexts),
        "overhead": round(OVERHEAD_SHARE * (held + spill_fill + qnn_io)),
    }


def _runner_cache_bytes(methods: Sequence[Method]) -> int:
    """The methods share one cache, and one buffer for its new entries."""
    updates = [sum(value.bytes for value in method.outputs[1:]) for method in methods if method.caller_cache]
    return caller_cache_bytes(methods) + max(updates, default=0)


def _other_io_bytes(method: Method) -> int:
    cache = method.caller_cache
    values = [*method.inputs[: -cache.tensors], method.outputs[0]] if cache else [*method.inputs, *method.outputs]
    return sum(value.bytes for value in values if not value.planned)


def target_facts(program: Program) -> dict[str, Any] | None:
    """Return the chip that a program was compiled for, and how it is split. None if it does not use QNN."""
    if QNN not in program.backends:
        return None
    contexts = _distinct_contexts(program)
    target = next((context.target for context in contexts if context.target), None)
    shards = max(sum(part.backend == QNN for part in method.partitions) for method in program.methods.values())
    return {**(asdict(target) if target else {}), "shards": shards, "contexts": len(contexts)}


def estimate_facts(program: Program, file: Path | None, library: Path | None) -> dict[str, Any]:
    """Return a prediction's keys for the estimate. ``file`` is None unless it is a .pte on this machine."""
    if QNN not in program.backends:
        return {"estimate_bytes": None, "estimate": None}
    if reason := _why_no_estimate(program):
        return {"estimate_bytes": None, "estimate": {"note": reason}}
    graphs, note = _exact_sizes(program, file, library or _installed_library())
    terms = memory_terms(program, graphs)
    return {
        "estimate_bytes": [sum(terms[name] for name in LOW_TERMS), sum(terms.values())],
        "estimate": {
            "formula": FORMULA,
            "terms": terms,
            "source": "file" if graphs is None else "library",
            "confirmed_on_hardware": False,
            "note": f"{note} {UNCONFIRMED}",
        },
    }


def _installed_library() -> Path | None:
    """Find the library of a user who has installed Qualcomm's package, and so accepted its licence."""
    spec = find_spec("onnxruntime_qnn")
    return Path(spec.origin).with_name("libQnnSystem.so") if spec and spec.origin else None


def _exact_sizes(
    program: Program, file: Path | None, library: Path | None
) -> tuple[list[list[GraphSizes]] | None, str]:
    """Return each context's graphs if the library can give them, and a sentence on where the sizes come from."""
    from_file = "A context's size in the file stands for its memory"
    if library is None:
        return None, f"{from_file}; --qnn-library gives the exact terms."
    if file is None:
        return None, f"{from_file}, since Qualcomm's library reads only a .pte on this machine."
    try:
        return _ask_library(program, file, library), "The contexts' sizes are those that Qualcomm's library gives."
    except ExecubenchError as error:
        return None, f"{from_file}, since Qualcomm's library failed. {error}"


def _ask_library(program: Program, file: Path, library: Path) -> list[list[GraphSizes]]:
    """Call the library in a child, since it may crash on a damaged context."""
    extents = [f"{each.binary.start}:{each.binary.size}" for each in _distinct_contexts(program)]
    arguments = [str(library.absolute()), str(file), *extents]
    code, output = run_child(Path(sys.executable), "execubench.isolated.qnn_system", arguments, LIBRARY_TIMEOUT_S)
    if code is None:
        raise ExecubenchError(f"It took over {LIBRARY_TIMEOUT_S} s.")
    last_line = output.rpartition("\n")[2]
    if code:
        raise ExecubenchError(last_line if code == 1 else f"It {describe_exit(code)}.")
    return [[GraphSizes(**graph) for graph in context] for context in json.loads(last_line)]
