"""Rows of JSON and CSV files as people and spreadsheets save them, each with the line on which it starts."""

import csv
import io
import json
import re
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path
from typing import Any

from execubench.errors import ExecubenchError

DELIMITERS = ",;\t|"
MAX_LINES_BEFORE_HEADER = 50
MAX_HEADER_CHARS = 65536
BETWEEN_VALUES = re.compile(r"[\s\ufeff]*")
QUOTED = re.compile(r'"(?:[^"]|"")*+"')
GROUP_OF_THREE = re.compile(r"[0-9]{3}(?![0-9])")
NUMBER = re.compile(r"-?[0-9][0-9.]*")

Numbered = list[tuple[int, dict[str, Any]]]


@dataclass(frozen=True)
class RowTable:
    delimiter: str
    """Empty for a workbook."""
    header: list[str]
    rows: Numbered
    written: dict[int, str]
    """Each row as the file has it, by its line."""


class UnclearCell(str):
    """A workbook's cell that can't be read as text. It holds the reason, and is refused only if its column is used."""


class _JsonObject(dict[str, Any]):
    """It keeps the keys as they were written, since a dict would hide that one is there twice."""

    def __init__(self, pairs: list[tuple[str, Any]]) -> None:
        super().__init__(pairs)
        self.written_keys = [key for key, _ in pairs]


def field_name(written: str) -> str:
    """Normalise a column's name. `Ground Truth`, `ground-truth` and `groundTruth` are all `ground_truth`."""
    return re.sub(r"[\W_]+", "_", re.sub(r"(?<=[a-z])(?=[A-Z][a-z])", "_", written)).strip("_").casefold()


def json_rows(text: str, path: Path, *, numbers_as_text: bool = False) -> Numbered:
    """Read JSON Lines, or one array of objects. The objects' own keys come back as ``field_name`` spells them."""
    number = str if numbers_as_text else None
    decoder = json.JSONDecoder(parse_int=number, parse_float=number, object_pairs_hook=_JsonObject)
    return [(line, _fields(value, f"{path}:{line}")) for line, value in _json_values(text, path, decoder)]


def _json_values(text: str, path: Path, decoder: json.JSONDecoder) -> Iterator[tuple[int, Any]]:
    at = _skip_space(text, 0)
    in_array = text.startswith("[", at) and text.rstrip().endswith("]")
    if in_array:
        text = text.rstrip()[:-1]
        at += 1
    line = 1
    counted = 0
    while (at := _skip_space(text, at)) < len(text):
        line += text.count("\n", counted, at)
        counted = at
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
    if not isinstance(value, _JsonObject):
        raise ExecubenchError(f"{where}: this is not a JSON object. Each line must hold one.")
    return dict(zip(distinct_names(value.written_keys, where), value.values(), strict=False))


def distinct_names(written: Sequence[str], where: str) -> list[str]:
    names = [field_name(name) for name in written]
    seen = set()
    for name in filter(None, names):
        if name in seen:
            raise ExecubenchError(f"{where}: two fields are named {name!r}. Rename one.")
        seen.add(name)
    return names


def csv_table(text: str, path: Path, is_header: Callable[[Sequence[str]], bool], wanted: str) -> RowTable:
    """Read the rows under the first line that ``is_header`` accepts, which also settles the delimiter.

    Whatever stands above it (a title, Excel's `sep=`) is passed over, as are empty rows and repeats of the header.
    """
    lines = text.split("\n", MAX_LINES_BEFORE_HEADER)
    for skipped, line in enumerate(lines[:MAX_LINES_BEFORE_HEADER]):
        for delimiter in DELIMITERS:
            cells = next(csv.reader([line[:MAX_HEADER_CHARS]], delimiter=delimiter, skipinitialspace=True), [])
            if is_header([field_name(cell) for cell in cells]):
                header = distinct_names(cells, f"{path}:{skipped + 1}")
                body = list(_csv_rows("\n".join(lines[skipped + 1 :]), delimiter, path, skipped + 2))
                rows = list(under_header(header, body, path, delimiter))
                written = _as_written(text, [start for start, _ in body])
                return RowTable(delimiter, header, rows, {start: written[start] for start, _ in rows})
    raise ExecubenchError(f"{path} has no header row in its first {MAX_LINES_BEFORE_HEADER} lines. It needs {wanted}.")


def _as_written(text: str, starts: Sequence[int]) -> dict[int, str]:
    lines = text.split("\n")
    return {start: "\n".join(lines[start - 1 : end - 1]) for start, end in pairwise([*starts, len(lines) + 1])}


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


def under_header(
    header: Sequence[str], body: Iterable[tuple[int, list[str]]], path: Path, delimiter: str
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


def first_shifted_line(table: RowTable, prompts: Collection[str], answers: Collection[str]) -> int | None:
    """Return the line of the first row in which a comma without quotes has probably moved a cell."""
    header = table.header
    last_needed = max(index for index, name in enumerate(header) if name in (*prompts, *answers))
    # An answer that is pushed into `answer 2` is as wrong as one that is pushed into `notes`.
    last_needed = min(last_needed, max(header.index(name) for name in (*prompts, next(iter(answers)))))
    written = {line: QUOTED.sub('""', text).split(table.delimiter) for line, text in table.written.items()}
    is_usually_spaced = sum(map(_is_spaced, written.values())) > len(written) / 2
    numeric = {name for name in header if all(NUMBER.fullmatch(row.get(name, "")) for _, row in table.rows)}
    for line, cells in written.items():
        if not any(cell.strip() for cell in cells[last_needed + 1 :]):
            continue
        if any(map(_starts_like_prose, cells[1:])) and not (is_usually_spaced and _is_spaced(cells)):
            return line
        if table.delimiter == "," and _splits_a_number(dict(enumerate(header)), cells, prompts, answers, numeric):
            return line
    return None


def _starts_like_prose(cell: str) -> bool:
    """A cell with spaces on both sides was only padded."""
    return cell.startswith(" ") and not cell.endswith(" ") and cell.strip() != '""'


def _is_spaced(cells: list[str]) -> bool:
    return all(cell.startswith(" ") for cell in cells[1:] if cell not in ("", '""'))


def _splits_a_number(
    names: Mapping[int, str],
    cells: list[str],
    prompts: Collection[str],
    answers: Collection[str],
    numeric: Collection[str],
) -> bool:
    for index, (before, after) in enumerate(pairwise(cells)):
        if not (re.search(r"(?<![0-9.])[0-9]{1,3}$", before) and GROUP_OF_THREE.match(after)):
            continue
        is_number = NUMBER.fullmatch(after.strip())
        if names.get(index) in prompts and not is_number:
            return True
        next_name = names.get(index + 1)
        if names.get(index) in answers and (next_name not in numeric or next_name in ("notes", "system")):
            return True
    return False
