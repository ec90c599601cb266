"""What `inspect` says of a file for Qualcomm's NPU."""

import json
import subprocess
import sys
from dataclasses import asdict
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from execubench.common.child import child, describe_exit
from execubench.errors import ExecubenchError
from execubench.pte.backends.qnn import QNN
from execubench.pte.backends.qnn_memory import (
    FORMULA,
    GraphSizes,
    distinct_contexts,
    estimate_npu_memory,
    why_no_estimate,
)
from execubench.pte.program import Program

LIBRARY_TIMEOUT_S = 120
UNCONFIRMED = "The estimate is unconfirmed on hardware. It leaves out libraries and the tokenizer."


def target_facts(program: Program) -> dict[str, Any] | None:
    """Return the chip that a program was compiled for, and how it is split. None if it does not use QNN."""
    if QNN not in program.backends:
        return None
    contexts = distinct_contexts(program)
    target = next((context.target for context in contexts if context.target), None)
    shards = max(sum(part.backend == QNN for part in method.partitions) for method in program.methods.values())
    return {**(asdict(target) if target else {}), "shards": shards, "contexts": len(contexts)}


def estimate_facts(program: Program, file: Path | None, library: Path | None) -> dict[str, Any]:
    """Return a prediction's keys for the estimate. ``file`` is None unless it is a .pte on this machine."""
    if QNN not in program.backends:
        return {"estimate_bytes": None, "estimate": None}
    if reason := why_no_estimate(program):
        return {"estimate_bytes": None, "estimate": {"note": reason}}
    graphs, note = _exact_sizes(program, file, library or _installed_library())
    found = estimate_npu_memory(program, graphs)
    return {
        "estimate_bytes": [found.low_bytes, found.high_bytes],
        "estimate": {
            "formula": FORMULA,
            "terms": found.terms,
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
    extents = [f"{each.binary.start}:{each.binary.size}" for each in distinct_contexts(program)]
    module = "execubench.isolated.qnn_system"
    arguments = [str(library.absolute()), str(file), *extents]
    with child(Path(sys.executable), module, arguments, stdout=subprocess.PIPE) as process:
        try:
            said = process.communicate(timeout=LIBRARY_TIMEOUT_S)[0].decode(errors="replace").strip()
        except subprocess.TimeoutExpired:
            raise ExecubenchError(f"It took over {LIBRARY_TIMEOUT_S} s.") from None
    last_line = said.rpartition("\n")[2]
    if process.returncode:
        raise ExecubenchError(last_line if process.returncode == 1 else f"It {describe_exit(process.returncode)}.")
    return [[GraphSizes(**graph) for graph in context] for context in json.loads(last_line)]
