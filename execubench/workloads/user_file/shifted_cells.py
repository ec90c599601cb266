"""Finds a row of a CSV file in which a comma without quotes has pushed a cell into an optional column."""

import re
from collections.abc import Collection, Mapping
from itertools import pairwise

from execubench.workloads.rowfiles import RowTable

QUOTED = re.compile(r'"(?:[^"]|"")*+"')
GROUP_OF_THREE = re.compile(r"[0-9]{3}(?![0-9])")
NUMBER = re.compile(r"-?[0-9][0-9.]*")


def first_shifted_line(table: RowTable, prompts: Collection[str], answers: Collection[str]) -> int | None:
    """Return the line of the first row whose cells have probably moved."""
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
