"""The questions, answers and function descriptions that the wheel ships."""

import json
from importlib.metadata import version
from pathlib import Path
from typing import Any

import bfcl_eval
from bfcl_eval.constants.executable_backend_config import MULTI_TURN_FUNC_DOC_FILE_MAPPING

from execubench.common.hashing import sha256_files

DATA = Path(bfcl_eval.__file__).with_name("data")


def load(part: str) -> dict[str, Any]:
    """Return a part's rows, each with its ``function`` list and ``ground_truth``, and a hash of the files read."""
    questions = DATA / f"BFCL_v4_{part}.json"
    answers = DATA / "possible_answer" / f"BFCL_v4_{part}.json"
    rows = _lines(questions)
    answer_files = [] if part == "irrelevance" else [answers]
    truths = {line["id"]: line["ground_truth"] for path in answer_files for line in _lines(path)}
    classes = {name for row in rows for name in row.get("involved_classes", [])}
    doc_files = {name: DATA / "multi_turn_func_doc" / MULTI_TURN_FUNC_DOC_FILE_MAPPING[name] for name in classes}
    docs = {name: _lines(path) for name, path in doc_files.items()}
    for row in rows:
        row["ground_truth"] = truths[row["id"]] if answer_files else []
        row.setdefault("function", [function for name in row.get("involved_classes", []) for function in docs[name]])
    sha256 = sha256_files([questions, *answer_files, *doc_files.values()])
    return {"rows": rows, "sha256": sha256, "version": version("bfcl-eval")}


def _lines(path: Path) -> list[dict[str, Any]]:
    with path.open(encoding="utf-8") as file:
        return [json.loads(line) for line in file if line.strip()]
