"""Rows of an Excel workbook, with each cell as the text that Excel shows for it."""

import datetime
import re
import warnings
import zipfile
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing
from itertools import islice
from pathlib import Path
from typing import Any

from openpyxl import load_workbook
from openpyxl.utils.escape import unescape

from execubench.common.files import MIB
from execubench.errors import ExecubenchError
from execubench.workloads.rowfiles import (
    MAX_LINES_BEFORE_HEADER,
    RowTable,
    UnclearCell,
    distinct_names,
    field_name,
    under_header,
)

MAX_UNPACKED_BYTES = 256 * MIB
MAX_COLUMNS = 256
# Excel's own.
MAX_SHEET_ROWS = 2**20
SIGNIFICANT_DIGITS = 15
FIXED_FORMAT = re.compile(r"(?:#,##)?(?P<whole>0+)(?:\.(?P<decimals>0+))?(?P<percent>%?)")
ISO_DATE_FORMAT = re.compile(r"yyyy\\?-mm\\?-dd", re.IGNORECASE)


def workbook_table(path: Path, is_header: Callable[[Sequence[str]], bool], wanted: str) -> RowTable:
    """Read the one visible sheet that has a row that ``is_header`` accepts."""
    try:
        with path.open("rb") as file, warnings.catch_warnings(action="ignore"):  # It warns of styles that it drops.
            _require_small(zipfile.ZipFile(file), path)
            with closing(load_workbook(file, read_only=True, data_only=True)) as workbook:
                visible = [sheet for sheet in workbook.worksheets if sheet.sheet_state == "visible"]
                tables = {sheet.title: table for sheet in visible if (table := _table(sheet, path, is_header))}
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


def _table(sheet: Any, path: Path, is_header: Callable[[Sequence[str]], bool]) -> RowTable | None:
    rows = _rows(sheet)
    for number, cells in islice(rows, MAX_LINES_BEFORE_HEADER):
        if is_header([field_name(cell) for cell in cells]):
            header = distinct_names(cells, f"{path}:{number}")
            width = max(index for index, name in enumerate(header, 1) if name)
            # Unlike in a CSV file, a cell beside the table has not slipped there.
            body = ((line, row[:width]) for line, row in rows)
            return RowTable("", header, list(under_header(header, body, path, "")), {})
    return None


def _rows(sheet: Any) -> Iterator[tuple[int, list[str]]]:
    sheet.reset_dimensions()  # Some programs state the wrong size.
    for number, cells in enumerate(islice(sheet.iter_rows(), MAX_SHEET_ROWS), 1):
        yield number, [_text(cell) for cell in cells[:MAX_COLUMNS]]


def _text(cell: Any) -> str:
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
