"""The lines of a file of replies that were made elsewhere."""

from collections.abc import Mapping
from typing import Any, TypeVar

from execubench.errors import ExecubenchError

T = TypeVar("T")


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
