"""Rows of JSON and CSV files as people and spreadsheets save them, each with the line on which it starts."""

import csv
import io
import json
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from execubench.errors import ExecubenchError
from execubench.files import read_user_text

DELIMITERS = ",;\t|"
MAX_LINES_BEFORE_HEADER = 50
MAX_HEADER_CHARS = 65536
BETWEEN_VALUES = re.compile(r"[\s\ufeff]*")

Numbered = list[tuple[int, dict[str, Any]]]


@dataclass(frozen=True)
class Table:
    delimiter: str
    rows: Numbered


def read_text(path: Path, limit_bytes: int) -> str:
    # Ctrl-Z is how old Windows tools end a file.
    text = read_user_text(path, limit_bytes).rstrip("\x1a")
    if "\0" in text:
        raise ExecubenchError(f"{path} holds NUL bytes, so it is not UTF-8 text. Save the file as UTF-8.")
    return text


def field_name(written: str) -> str:
    """`Ground Truth`, `ground-truth` and `groundTruth` are all `ground_truth`."""
    return re.sub(r"[\W_]+", "_", re.sub(r"(?<=[a-z])(?=[A-Z][a-z])", "_", written)).strip("_").casefold()


def json_rows(text: str, path: Path, *, numbers_as_text: bool = False) -> Numbered:
    """JSON Lines, or one array of objects. The objects' own keys come back as ``field_name`` spells them."""
    number = str if numbers_as_text else None
    decoder = json.JSONDecoder(parse_int=number, parse_float=number)
    return [(line, _fields(value, f"{path}:{line}")) for line, value in _json_values(text, path, decoder)]


def _json_values(text: str, path: Path, decoder: json.JSONDecoder) -> Iterator[tuple[int, Any]]:
    at = _skip_space(text, 0)
    in_array = text.startswith("[", at) and text.rstrip().endswith("]")
    if in_array:
        text, at = text.rstrip()[:-1], at + 1
    line, counted = 1, 0
    while (at := _skip_space(text, at)) < len(text):
        line, counted = line + text.count("\n", counted, at), at
        try:
            value, at = decoder.raw_decode(text, at)
        except (ValueError, RecursionError) as error:
            cause = (
                error.msg if isinstance(error, json.JSONDecodeError) else "it nests too deep or a number is too long"
            )
            raise ExecubenchError(f"{path}:{line}: not JSON ({cause}). Each line must hold one object.") from None
        yield line, value
        at = _skip_space(text, at)
        at += text.startswith(",", at)


def _skip_space(text: str, at: int) -> int:
    match = BETWEEN_VALUES.match(text, at)
    return match.end() if match else at


def _fields(value: Any, where: str) -> dict[str, Any]:
    if not isinstance(value, dict):
        raise ExecubenchError(f"{where}: this is not a JSON object. Each line must hold one.")
    return dict(zip(_distinct(list(value), where), value.values(), strict=True))


def _distinct(written: Sequence[str], where: str) -> list[str]:
    names, seen = [field_name(name) for name in written], set()
    for name in filter(None, names):
        if name in seen:
            raise ExecubenchError(f"{where}: two fields are named {name!r}. Rename one.")
        seen.add(name)
    return names


def csv_table(text: str, path: Path, is_header: Callable[[Sequence[str]], bool], wanted: str) -> Table:
    """The rows under the first line that ``is_header`` accepts, which also settles the delimiter.

    Whatever stands above it (a title, Excel's `sep=`) is passed over, as are empty rows and repeats of the header.
    """
    lines = text.split("\n", MAX_LINES_BEFORE_HEADER)
    for skipped, line in enumerate(lines[:MAX_LINES_BEFORE_HEADER]):
        for delimiter in DELIMITERS:
            cells = next(csv.reader([line[:MAX_HEADER_CHARS]], delimiter=delimiter, skipinitialspace=True), [])
            if is_header([field_name(cell) for cell in cells]):
                header = _distinct(cells, f"{path}:{skipped + 1}")
                body = _csv_rows("\n".join(lines[skipped + 1 :]), delimiter, path, skipped + 2)
                return Table(delimiter, list(_under_header(header, body, path, delimiter)))
    raise ExecubenchError(f"{path} has no header row in its first {MAX_LINES_BEFORE_HEADER} lines. It needs {wanted}.")


def _csv_rows(body: str, delimiter: str, path: Path, first_line: int) -> Iterator[tuple[int, list[str]]]:
    csv.field_size_limit(max(csv.field_size_limit(), len(body)))
    reader = csv.reader(io.StringIO(body), delimiter=delimiter, skipinitialspace=True, strict=True)
    line = first_line
    try:
        for cells in reader:
            yield line, [cell.strip() for cell in cells]
            line = first_line + reader.line_num
    except csv.Error as error:
        raise ExecubenchError(
            f'{path}:{line}: the quotes of this row do not pair up ({error}). Quote the whole cell, and write " as "".'
        ) from None


def _under_header(
    header: Sequence[str], body: Iterator[tuple[int, list[str]]], path: Path, delimiter: str
) -> Iterator[tuple[int, dict[str, Any]]]:
    width = max(index for index, name in enumerate(header, 1) if name)
    for line, cells in body:
        if not any(cells) or all(
            field_name(cell) == name for cell, name in zip(cells + [""] * width, header, strict=False)
        ):
            continue
        if any(cells[width:]):
            raise ExecubenchError(
                f"{path}:{line}: this row has more cells than the header has names. "
                f"Put quotes around text that holds {delimiter!r}."
            )
        yield line, {name: cell for name, cell in zip(header, cells + [""] * width, strict=False) if name}
