"""All that `execubench inspect` says of a file, as JSON values."""

import math
from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

from execubench.errors import ExecubenchError
from execubench.pte.address import Opened, open_address
from execubench.pte.data_file import DataFile, parse_data_file
from execubench.pte.identify import PTD, PTE, kind_of, read_head
from execubench.pte.memory import FORMULA, Prediction, opaque_backends, predict_peak, window_change_bytes
from execubench.pte.metadata import Constant
from execubench.pte.method import Method
from execubench.pte.program import Program, parse_program
from execubench.pte.sharing import find_sharing
from execubench.pte.traps import find_traps

Json = dict[str, Any]

FORMAT_VERSION = 1
USUAL_WINDOWS = (2048, 4096, 8192, 16384, 32768)
HOW_TO_MEASURE = (
    "To measure the rest, read the process's PSS on the device (`adb shell dumpsys meminfo PID`, or Instruments on "
    "Apple's systems) before loading and while running. GPU and NPU buffers may lie outside PSS, so also note how far "
    "the system's free memory falls."
)


def inspect_file(address: str, data: Sequence[str] = (), window: int | None = None, store: Path | None = None) -> Json:
    with open_address(address, store) as opened:
        if kind_of(read_head(opened.source)) != PTD:
            return _of_program(opened, parse_program(opened.source), list(map(_read_data, data)), window)
        if data or window:
            raise ExecubenchError(f"{opened.source.name} is a .ptd file. Inspect its .pte, and pass it with --data.")
        return _of_data_file(opened.address, parse_data_file(opened.source))


def _read_data(address: str) -> DataFile:
    with open_address(address) as opened:
        return parse_data_file(opened.source)


def _of_program(opened: Opened, program: Program, data_files: list[DataFile], window: int | None) -> Json:
    methods = list(program.methods.values())
    is_llm = "get_max_seq_len" in program.metadata or any(method.kv_cache for method in methods)
    tokenizer_bytes = opened.tokenizer_bytes() if is_llm else None
    prediction, sharing = predict_peak(program, tokenizer_bytes), find_sharing(program)
    return {
        **_of_file(opened.address, PTE, program),
        "metadata": {name: list(map(_literal, values)) for name, values in program.metadata.items()},
        "methods": [_of_method(method, predict_peak(program, tokenizer_bytes, [method])) for method in methods],
        "shared": sharing and asdict(sharing),
        "external_data_bytes": sum(program.external_data.values()),
        "data_files": [_of_file(file.name, PTD, file) | {"entries": len(file.entries)} for file in data_files],
        "predicted_peak_bytes": prediction.peak_bytes,
        "prediction": {
            "provenance": "unknown" if prediction.peak_bytes is None else "derived",
            "formula": prediction.formula,
            "terms": prediction.terms,
            "tokenizer_bytes": tokenizer_bytes,
            "lower_bound_bytes": prediction.lower_bound_bytes,
            "reason": prediction.reason,
            "how_to_measure": HOW_TO_MEASURE if opaque_backends(methods) else None,
            "other_windows": _other_windows(opened.source.name, methods, prediction, window),
        },
        "warnings": [asdict(trap) for trap in find_traps(program, data_files)],
    }


def _of_data_file(address: str, file: DataFile) -> Json:
    return {
        **_of_file(address, PTD, file),
        "entries": len(file.entries),
        "methods": [],
        "predicted_peak_bytes": None,
        "prediction": {
            "provenance": "unknown",
            "formula": FORMULA,
            "lower_bound_bytes": file.account.named_data,
            "reason": "A .ptd file holds only weights. Inspect its .pte, and pass this file with --data.",
        },
        "warnings": [],
    }


def _of_file(address: str, kind: str, file: Program | DataFile) -> Json:
    identity = {"format_version": FORMAT_VERSION, "file": address, "kind": kind.lstrip(".")}
    return {**identity, "file_bytes": file.size, "bytes": asdict(file.account)}


def _of_method(method: Method, alone: Prediction) -> Json:
    cache, planned = method.kv_cache, method.planned_bytes
    return {
        "name": method.name,
        "inputs": [asdict(value) for value in method.inputs],
        "outputs": [asdict(value) for value in method.outputs],
        "planned_bytes": planned,
        "planned_buffers": method.planned_buffers,
        "kv_cache": cache and {**asdict(cache), "share_of_planned": cache.bytes / planned if planned else None},
        "instructions": method.instructions,
        "operators": method.operators,
        "delegates": method.delegates,
        "delegate_calls": method.delegate_calls,
        "undelegated": method.kernel_calls,
        "predicted_peak_bytes": alone.peak_bytes,
    }


def _other_windows(name: str, methods: list[Method], prediction: Prediction, window: int | None) -> list[Json]:
    caches = [method.kv_cache for method in methods if method.kv_cache]
    if window and not caches:
        raise ExecubenchError(f"No KV cache was found in {name}, so its window can't be varied. Leave out --window.")
    own = {cache.tokens for cache in caches}
    windows = [window] if window else [usual for usual in USUAL_WINDOWS if caches and usual not in own]
    changes = {each: window_change_bytes(caches, each) for each in windows}
    return [
        {
            "window": each,
            "predicted_peak_bytes": None if prediction.peak_bytes is None else prediction.peak_bytes + change,
            "lower_bound_bytes": prediction.lower_bound_bytes + change,
        }
        for each, change in changes.items()
    ]


def _literal(value: Constant) -> Constant:
    """JSON has no infinity and no NaN."""
    return str(value) if isinstance(value, float) and not math.isfinite(value) else value
