"""Rows of JSON, CSV and Excel files as people and spreadsheets save them, each with the line on which it starts."""

import csv
import datetime
import io
import json
import math
import re
import warnings
import zipfile
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass
from itertools import islice, pairwise
from pathlib import Path
from typing import Any

from execubench.common.files import MIB, read_user_text
from execubench.errors import ExecubenchError

WORKBOOKS = (".xlsx", ".xlsm")
OTHER_SPREADSHEETS = (".xls", ".xlsb", ".ods", ".numbers", ".parquet")
DELIMITERS = ",;\t|"
MAX_LINES_BEFORE_HEADER = 50
MAX_HEADER_CHARS = 65536
BETWEEN_VALUES = re.compile(r"[\s\ufeff]*")
QUOTED = re.compile(r'"(?:[^"]|"")*+"')
GROUP_OF_THREE = re.compile(r"[0-9]{3}(?![0-9])")
NUMBER = re.compile(r"-?[0-9][0-9.]*")

IsHeader = Callable[[Sequence[str]], bool]
Numbered = list[tuple[int, dict[str, Any]]]

MAX_UNPACKED_BYTES = 256 * MIB
MAX_COLUMNS = 256
# Excel's own.
MAX_SHEET_ROWS = 2**20
SIGNIFICANT_DIGITS = 15
FIXED_FORMAT = re.compile(r"(?:#,##)?(?P<whole>0+)(?:\.(?P<decimals>0+))?(?P<percent>%?)")
ISO_DATE_FORMAT = re.compile(r"yyyy\\?-mm\\?-dd", re.IGNORECASE)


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


def field_text(value: Any, role: str) -> str:
    """Return a field as text, or raise a ValueError with the reason and the next step."""
    if isinstance(value, UnclearCell):
        raise ValueError(value)
    if isinstance(value, list | dict):
        raise ValueError(f"the {role} must be text or a number")
    # Python writes a missing value as NaN.
    if value is None or (isinstance(value, float) and math.isnan(value)):
        return ""
    text = json.dumps(value) if isinstance(value, bool) else str(value)
    if re.search("[\ud800-\udfff]", text):
        raise ValueError(f"the {role} holds half of a Unicode character. Remove the stray \\u escape")
    return text.strip()


def read_rows(path: Path, limit_bytes: int, is_header: IsHeader, wanted: str) -> RowTable | Numbered:
    """Read a user's file of any of these kinds, with every number as the text that it is written as."""
    suffix = path.suffix.lower()
    if suffix in OTHER_SPREADSHEETS:
        raise ExecubenchError(f"execubench does not read {suffix} files. Save it as .xlsx, CSV UTF-8 or JSON Lines.")
    if suffix in WORKBOOKS:
        return workbook_table(path, is_header, wanted)
    text = read_user_text(path, limit_bytes)
    if suffix in (".jsonl", ".ndjson", ".json") or text.lstrip().startswith("{"):
        return json_rows(text, path, numbers_as_text=True)
    return csv_table(text, path, is_header, wanted)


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


def csv_table(text: str, path: Path, is_header: IsHeader, wanted: str) -> RowTable:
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


def workbook_table(path: Path, is_header: IsHeader, wanted: str) -> RowTable:
    """Read the one visible sheet that has a row that ``is_header`` accepts. A cell is the text that Excel shows."""
    from openpyxl import load_workbook  # A test host lacks it.

    try:
        with path.open("rb") as file, warnings.catch_warnings(action="ignore"):  # It warns of styles that it drops.
            _require_small(zipfile.ZipFile(file), path)
            with closing(load_workbook(file, read_only=True, data_only=True)) as workbook:
                visible = [sheet for sheet in workbook.worksheets if sheet.sheet_state == "visible"]
                tables = {sheet.title: table for sheet in visible if (table := _sheet_table(sheet, path, is_header))}
    except ExecubenchError:
        raise
    except OSError as error:
        raise ExecubenchError(f"Can't read {path}: {error.strerror or error}. Check the path.") from error
    except Exception as error:  # The library raises whatever it runs into.
        raise ExecubenchError(
            f"{path} is not a workbook that can be read. Save it again as .xlsx without a password, or as CSV UTF-8."
        ) from error
    if len(tables) > 1:
        raise ExecubenchError(f"{path} has questions on the sheets {' and '.join(tables)}. Hide all but one.")
    if not tables:
        raise ExecubenchError(
            f"{path} has no header row in its first {MAX_LINES_BEFORE_HEADER} rows. It needs {wanted}."
        )
    return next(iter(tables.values()))


def _require_small(archive: zipfile.ZipFile, path: Path) -> None:
    if sum(member.file_size for member in archive.infolist()) > MAX_UNPACKED_BYTES:
        raise ExecubenchError(f"{path} unpacks to over the limit of {MAX_UNPACKED_BYTES // MIB} MiB. Save it as CSV.")


def _sheet_table(sheet: Any, path: Path, is_header: IsHeader) -> RowTable | None:
    rows = _sheet_rows(sheet)
    for number, cells in islice(rows, MAX_LINES_BEFORE_HEADER):
        if is_header([field_name(cell) for cell in cells]):
            header = distinct_names(cells, f"{path}:{number}")
            width = max(index for index, name in enumerate(header, 1) if name)
            # Unlike in a CSV file, a cell beside the table has not slipped there.
            body = ((line, row[:width]) for line, row in rows)
            return RowTable("", header, list(under_header(header, body, path, "")), {})
    return None


def _sheet_rows(sheet: Any) -> Iterator[tuple[int, list[str]]]:
    sheet.reset_dimensions()  # Some programs state the wrong size.
    for number, cells in enumerate(islice(sheet.iter_rows(), MAX_SHEET_ROWS), 1):
        yield number, [_cell_text(cell) for cell in cells[:MAX_COLUMNS]]


def _cell_text(cell: Any) -> str:
    from openpyxl.utils.escape import unescape

    value = cell.value
    if cell.data_type == "e":
        return UnclearCell(f"a formula has the error {value}. Fix it")
    if value is None:
        return ""
    if isinstance(value, str):
        return str(unescape(value)).replace("\r\n", "\n").replace("\r", "\n").strip()
    if isinstance(value, bool):
        return str(value).upper()
    if isinstance(value, int | float):
        return _number(value, cell.number_format)
    is_day = isinstance(value, datetime.datetime) and value.time() == datetime.time()
    if is_day and ISO_DATE_FORMAT.match(cell.number_format):
        return str(value.date())
    return UnclearCell(f"Excel holds a cell as a date or a time ({value}). Format it as text, and type it again")


def _number(value: float, number_format: str) -> str:
    fixed = FIXED_FORMAT.fullmatch(number_format or "")
    if not fixed:
        return str(value) if isinstance(value, int) else f"{value:.{SIGNIFICANT_DIGITS}g}"
    decimals = len(fixed["decimals"] or "")
    width = len(fixed["whole"]) + (decimals and decimals + 1)
    return f"{value * 100 if fixed['percent'] else value:0{width}.{decimals}f}{fixed['percent']}"
