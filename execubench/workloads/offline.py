"""What each dataset offers without a model: grading replies made elsewhere, and counting its own figures."""

from importlib import import_module
from pathlib import Path
from typing import Any

from execubench.errors import ExecubenchError, TransientError, UnavailableError, choices_hint
from execubench.files import MIB
from execubench.workloads.rowfiles import json_rows, read_text

# Each module has grade_replies(lines, data_dir) and dataset_stats(data_dir).
DATASETS = {
    "gsm8k": "execubench.workloads.gsm8k",
    "ifeval": "execubench.workloads.ifeval",
    "multi-if": "execubench.workloads.multi_if",
    "bfcl": "execubench.workloads.bfcl_offline",
    "retrievalqa": "execubench.workloads.retrieval_offline",
}
MAX_REPLIES_BYTES = 256 * MIB


def grade_file(dataset: str, path: Path, data_dir: Path | None) -> list[dict[str, Any]]:
    """For each line, in order: its ``id``, the official ``verdict``, and any corrected figures under ``extra``."""
    name = dataset.strip().lower().replace("_", "-")
    if name not in DATASETS:
        raise ExecubenchError(f"There is no dataset {dataset!r}. {choices_hint(name, DATASETS)}")
    lines = _read_replies(path)
    results = import_module(DATASETS[name]).grade_replies(lines, data_dir)
    return [{"id": line["id"], **result} for line, result in zip(lines, results, strict=True)]


def _read_replies(path: Path) -> list[dict[str, Any]]:
    numbered = json_rows(read_text(path, MAX_REPLIES_BYTES), path)
    if not numbered:
        raise ExecubenchError(f"{path} is empty. Write one JSON object a line, with 'id' and 'response'.")
    for number, line in numbered:
        if not isinstance(line.get("id"), str | int | float):
            raise ExecubenchError(f"{path}:{number}: 'id' is missing. Give each line the id of its dataset row.")
    return [line for _, line in numbered]


def all_stats(data_dir: Path | None) -> dict[str, dict[str, Any]]:
    """Each dataset's figures, or only ``unavailable`` or ``error`` with the reason."""
    return {name: _stats(module, data_dir) for name, module in DATASETS.items()}


def _stats(module: str, data_dir: Path | None) -> dict[str, Any]:
    try:
        return dict(import_module(module).dataset_stats(data_dir))
    except ExecubenchError as error:
        return {"unavailable" if isinstance(error, UnavailableError | TransientError) else "error": str(error)}
