"""What each dataset offers without a model: grading replies made elsewhere, and counting its own figures."""

from collections.abc import Mapping, Sequence
from importlib import import_module
from pathlib import Path
from typing import Any, TypeVar, cast

from execubench.common.files import MIB, read_user_text
from execubench.errors import ExecubenchError, TransientError, UnavailableError, choices_hint
from execubench.workloads.base import OfflineGrader
from execubench.workloads.registry import WORKLOADS, find_workload, names_a_file
from execubench.workloads.rowfiles import json_rows
from execubench.workloads.user_file import grade_reply, read_questions
from execubench.workloads.verdicts import Tally

MAX_REPLIES_BYTES = 256 * MIB

T = TypeVar("T")


def grade_file(dataset: str, path: Path, data_dir: Path | None) -> list[dict[str, Any]]:
    """Grade a file of replies to a dataset, or to a user's own file of questions.

    Return for each line, in order: its ``id``, the official ``verdict``, and any corrected figures under ``extra``.
    """
    name = dataset.strip().lower().replace("_", "-")
    graders = _graders()
    if name not in graders and not names_a_file(dataset):
        raise ExecubenchError(f"There is no dataset {dataset!r}. {choices_hint(name, graders)}")
    lines = _read_replies(path)
    if name in graders:
        results = graders[name].grade_replies(lines, data_dir)
    else:
        results = _grade_against(Path(dataset).expanduser(), lines)
    return [{"id": line["id"], **result} for line, result in zip(lines, results, strict=True)]


def _grade_against(questions: Path, lines: Sequence[Mapping[str, Any]]) -> list[dict[str, Any]]:
    by_id = {question.id: question for question in read_questions(questions)}
    results = []
    for line in lines:
        question = known_row(line, by_id, questions.name)
        scores = grade_reply(response_of(line), question.answers).scores
        verdict = {name: bool(score.hits) if isinstance(score, Tally) else None for name, score in scores.items()}
        results.append({"verdict": verdict, "extra": {"category": question.category or None}})
    return results


def _read_replies(path: Path) -> list[dict[str, Any]]:
    numbered = json_rows(read_user_text(path, MAX_REPLIES_BYTES), path)
    if not numbered:
        raise ExecubenchError(f"{path} is empty. Write one JSON object a line, with 'id' and 'response'.")
    for number, line in numbered:
        if not isinstance(line.get("id"), str | int | float):
            raise ExecubenchError(f"{path}:{number}: 'id' is missing. Give each line the id of its dataset row.")
    return [line for _, line in numbered]


def all_stats(data_dir: Path | None) -> dict[str, dict[str, Any]]:
    """Return each dataset's figures, or only ``unavailable`` or ``error`` with the reason."""
    return {name: _stats(grader, data_dir) for name, grader in _graders().items()}


def _graders() -> dict[str, OfflineGrader]:
    modules = {name: find_workload(name).offline_grader for name in WORKLOADS}
    return {name: cast(OfflineGrader, import_module(module)) for name, module in modules.items() if module}


def _stats(grader: OfflineGrader, data_dir: Path | None) -> dict[str, Any]:
    try:
        return grader.dataset_stats(data_dir)
    except ExecubenchError as error:
        return {"unavailable" if isinstance(error, UnavailableError | TransientError) else "error": str(error)}


def id_text(value: Any) -> str:
    """Return an id as text. 7, "7" and the 7.0 that a data frame makes of it are one id."""
    return str(int(value) if isinstance(value, float) and value.is_integer() else value).strip()


def known_row(line: Mapping[str, Any], rows: Mapping[str, T], dataset: str) -> T:
    if (row_id := id_text(line.get("id"))) not in rows:
        raise ExecubenchError(f"{dataset} has no row with the id {row_id!r}. Its ids look like {next(iter(rows))!r}.")
    return rows[row_id]


def response_of(line: Mapping[str, Any]) -> str:
    """Return a line's reply. Null stands for a generation that failed, which is graded as an empty reply."""
    if "response" not in line or not isinstance(line["response"], str | None):
        raise ExecubenchError(f"The line with the id {line.get('id')!r} needs a 'response' that is text.")
    return line["response"] or ""
