"""Compares what results state with what was derived today.

The code that results name decides only what a difference means. It never excuses one. What an earlier release
wrote is checked by facts about that release, in `data/releases.yaml`. None of its code is kept.
"""

import csv
import json
import re
import shlex
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator
from dataclasses import asdict, dataclass, field
from functools import cache, cached_property, reduce
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, Literal

import pyarrow as pa
import pyarrow.parquet as pq

from execubench import __version__
from execubench.analysis.stages import analysis_sha256, require_none, same
from execubench.analysis.tables import CELL_COLUMNS, FLOAT
from execubench.common.hashing import sha256_file, sha256_json
from execubench.common.locations import packaged_yaml
from execubench.errors import EvidenceError, ExecubenchError, UndecidedError
from execubench.report.results import pages_sha256
from execubench.schemas.base import Model
from execubench.schemas.comparison import ComparisonResults
from execubench.schemas.manifest import Publication
from execubench.schemas.summary import Summary
from execubench.store.records import file_names_in, read_bytes
from execubench.workloads.base import GRADING_VERSION

# Each pair of marks encloses a part of a run's page that depends on the results. The last is its data.
MARKS = ("<title>", "</title>", "<noscript>", "</noscript>", '<script id="data" type="application/json">', "</script>")
GLOSSARIES = ("labels", "terms")
"""Parts of a page's data that are the same in every page."""

Kind = Literal["value", "length", "absent", "extra"]
Outcome = Literal["verified", "broken", "differs", "not_checked"]
CONCLUSIONS: dict[Outcome, tuple[str, int]] = {
    "verified": ("Verified {}.", 0),
    "broken": ("{} is incomplete or was altered.", EvidenceError.exit_code),
    "differs": ("{} names other rules than today's, and differs from what today's give.", UndecidedError.exit_code),
    "not_checked": ("The figures of {} agree, but not all of it could be checked.", UndecidedError.exit_code),
}


@dataclass(frozen=True)
class Difference:
    file: str
    field: str
    kind: Kind
    stated: Any = None
    derived: Any = None

    def __str__(self) -> str:
        stated = "absent" if self.kind == "absent" else f"{self.stated!r:.80}"
        derived = "absent" if self.kind == "extra" else f"{self.derived!r:.80}"
        verb = "has the length" if self.kind == "length" else "is"
        return f"{self.file}: {self.field or 'the table'} {verb} {stated}, but should be {derived}"


def differences(file: Path, stated: Any, derived: Any, path: str = "") -> Iterator[Difference]:
    """Yield each difference between two JSON values."""
    if isinstance(stated, dict) and isinstance(derived, dict):
        for key in stated | derived:
            inner = f"{path}.{key}".lstrip(".")
            if key in stated and key in derived:
                yield from differences(file, stated[key], derived[key], inner)
            else:
                kind: Kind = "extra" if key in stated else "absent"
                yield Difference(str(file), inner, kind, stated.get(key), derived.get(key))
    elif isinstance(stated, list) and isinstance(derived, list):
        if len(stated) != len(derived):
            yield Difference(str(file), path, "length", len(stated), len(derived))
            return
        for index, (left, right) in enumerate(zip(stated, derived, strict=True)):
            label = right.get("id", index) if isinstance(right, dict) else index
            yield from differences(file, left, right, f"{path}[{label}]")
    elif not same(stated, derived):
        yield Difference(str(file), path, "value", stated, derived)


@dataclass
class Verification:
    results: Path
    remake: list[str] = field(default_factory=list)
    """The command that makes them again, where that is not `report` of their folder."""
    problems: list[str] = field(default_factory=list)
    """Broken evidence, and what differs in results that name today's rules."""
    differences: list[Difference] = field(default_factory=list)
    """In results that name other rules. A changed rule can't be told from an alteration."""
    not_checked: dict[str, str] = field(default_factory=dict)
    """By file, the reason."""
    derived: list[str] = field(default_factory=list)
    """What was computed again, and compared whole."""
    only_hashed: list[str] = field(default_factory=list)
    """What is as it was sealed, and follows from nothing else."""
    signer: str | None = None
    """The fingerprint of the key that signed it, if that was checked."""

    def add(self, file: Path, problems: Iterable[str]) -> None:
        self.problems += [f"{file}: {problem}" for problem in problems]

    @property
    def outcome(self) -> Outcome:
        if self.problems:
            return "broken"
        if self.differences:
            return "differs"
        return "not_checked" if self.not_checked else "verified"

    def conclusion(self) -> tuple[str, int]:
        """Return the first line and the exit code."""
        line, exit_code = CONCLUSIONS[self.outcome]
        return line.format(self.results.name), exit_code

    def as_json(self) -> dict[str, Any]:
        headline, exit_code = self.conclusion()
        ending = {"verified": not exit_code, "outcome": self.outcome, "headline": headline, "exit_code": exit_code}
        return asdict(self) | ending | {"results": str(self.results)}

    def require_verified(self, if_broken: str) -> None:
        """Raise the error that has the conclusion's exit code, unless that is 0. ``if_broken`` is the next step."""
        headline, exit_code = self.conclusion()
        if self.problems:
            require_none([headline, *self.problems], if_broken)
        if exit_code:
            command = shlex.join(["execubench", *(self.remake or ["report", str(self.results)])])
            advice = f"For new results by today's rules, run `{command}` on the store that they come from."
            raise UndecidedError("\n".join([headline, *self._details(), advice]))

    def _details(self) -> Iterator[str]:
        # Older results lack the same few fields in every cell and row.
        absent: dict[str, dict[str, None]] = defaultdict(dict)
        for each in self.differences:
            if each.kind == "absent":
                absent[each.file][re.sub(r"\[[^]]*]", "", each.field).lstrip(".")] = None
            else:
                yield str(each)
        yield from (f"{file}: lacks {', '.join(fields)}" for file, fields in absent.items())
        yield from (f"{file}: was not checked, since {reason}" for file, reason in self.not_checked.items())


class Checker:
    """Checks the files that were written with one record, and adds what it finds to a verification."""

    def __init__(self, record: Summary | ComparisonResults | Publication, found: Verification) -> None:
        if _minor_version(record.execubench) > _minor_version(__version__):
            raise ExecubenchError(
                f"execubench {record.execubench} made these results, and this is {__version__}. Upgrade."
            )
        self.record = record
        self.found = found
        self._analysis = record.analysis_sha256 if isinstance(record, Summary) else None
        # The hash of the pages' code covers the version and the analysis too.
        self._names_todays_pages = record.pages_sha256 == pages_sha256()
        is_todays_analysis = (record.execubench, self._analysis) == (__version__, analysis_sha256())
        self._names_todays_rules = self._names_todays_pages or is_todays_analysis
        self._release = None if self._names_todays_rules else releases().get(record.execubench)

    def add(self, found: Iterable[Difference]) -> None:
        if self._names_todays_rules:
            self.found.problems += map(str, found)
        else:
            self.found.differences += found

    def check_newest(self, file: Path, versions: Iterable[str]) -> None:
        """Check that the record names no older version than those that wrote its sources."""
        if newer := [each for each in versions if _minor_version(each) > _minor_version(self.record.execubench)]:
            self.found.add(file, [f"it names execubench {self.record.execubench}, but {max(newer)} wrote a source"])

    def compare(self, file: Path, stated: Any, derived: Any) -> None:
        self.add(differences(file, stated, self._release.without_later_fields(derived) if self._release else derived))

    def compare_record(self, file: Path, derived: Model) -> None:
        """Compare a JSON file whole. The fields that name its code follow from no raw file, but must fit together."""
        is_today = self._names_todays_rules
        code = {
            "execubench": __version__ if is_today else self.record.execubench,
            "analysis_sha256": (not is_today and self._analysis) or analysis_sha256(),
            "pages_sha256": self.record.pages_sha256 or pages_sha256(),
            "grading": self._release.grading if self._release else GRADING_VERSION,
        }
        values = {name: code.get(name, value) for name, value in derived.model_dump(mode="json").items()}
        self.compare(file, json.loads(read_bytes(file)), values)

    def compare_table(self, file: Path, derived: Path) -> None:
        """Compare two CSV or Parquet files by their rows, since another library may write other bytes."""
        if read_bytes(file) != read_bytes(derived):
            self.compare(file, _rows(file), _rows(derived))

    def check_pages(self, folder: Path, pages: Collection[str], draw: Callable[[Path], object]) -> None:
        """Draw pages again. ``pages`` are the files that are there, and ``draw`` takes a folder."""
        if self.found.problems or self.found.differences:
            self.found.not_checked |= {str(folder / page): "the figures differ" for page in _top_level(pages)}
            return
        equal = []
        with TemporaryDirectory(prefix="execubench-verify-") as name:
            draw(Path(name))
            drawn = set(file_names_in(Path(name))) - set(self._release.lacks if self._release else ())
            for page in sorted({*pages, *drawn}):
                if page not in pages or page not in drawn:
                    self._add_page(folder / page, "is missing" if page in drawn else "is no part of such results")
                elif is_same_page(folder / page, Path(name, page), self._release):
                    equal.append(page)
                else:
                    self._add_page(folder / page, "is not what the results give when it is drawn again")
        self.found.derived += _top_level(equal)

    def _add_page(self, page: Path, problem: str) -> None:
        if self._names_todays_pages:
            self.found.add(page, [problem])
        else:
            self.found.not_checked[str(page)] = "other code drew it, and today's does not draw the same"


def _minor_version(version: str) -> tuple[int, ...]:
    return tuple(map(int, re.findall("[0-9]+", version)[:2]))


def _top_level(pages: Iterable[str]) -> list[str]:
    return sorted({"".join(page.partition("/")[:2]) for page in pages})


def _rows(file: Path) -> list[dict[str, Any]]:
    try:
        if file.suffix == ".parquet":
            with pq.ParquetFile(file) as table:
                columns, rows = table.schema_arrow.names, table.read().to_pylist()
        else:
            with file.open(newline="", encoding="utf-8") as text:
                reader = csv.DictReader(text)
                columns = reader.fieldnames or []
                rows = [
                    {
                        name: float(value) if value and CELL_COLUMNS.get(name) == FLOAT else value
                        for name, value in row.items()
                    }
                    for row in reader
                ]
    except (OSError, ValueError, csv.Error, pa.ArrowException) as error:
        raise EvidenceError(f"{file}: can't be read ({error})") from error
    if len(set(columns)) < len(columns):  # A row keeps the last of them, and other readers take the first.
        raise EvidenceError(f"{file}: has two columns of one name")
    return list(rows)


@dataclass(frozen=True)
class Release:
    """An entry of `data/releases.yaml`."""

    grading: int
    page: str
    fields: dict[str, str]
    wording: dict[str, str]
    lacks: list[str]

    @cached_property
    def _shapes(self) -> list[set[str]]:
        return sorted((set(names.split()) for names in self.fields.values()), key=len, reverse=True)

    def without_later_fields(self, value: Any) -> Any:
        """Cut each object of a JSON value down to the fields that this release wrote for its kind, in its words."""
        if isinstance(value, str):
            return reduce(lambda text, words: text.replace(*words), self.wording.items(), value)
        if isinstance(value, list):
            return list(map(self.without_later_fields, value))
        if not isinstance(value, dict):
            return value
        kept = next((shape for shape in self._shapes if shape <= value.keys()), value)
        return {name: self.without_later_fields(each) for name, each in value.items() if name in kept}


@cache
def releases() -> dict[str, Release]:
    entries = packaged_yaml("releases.yaml")
    return {version: Release(**entry) for version, entry in entries.items()}


def is_same_page(stated: Path, drawn: Path, release: Release | None) -> bool:
    """Say whether a page is the one drawn today, or shows the same between a release's fixed parts, known by hash."""
    if sha256_file(stated) == sha256_file(drawn):
        return True
    try:
        fixed_sha256, shown = page_parts(stated)
        derived = page_parts(drawn)[1]
    except (ValueError, RecursionError):
        return False
    if not release or fixed_sha256 != release.page:
        return False
    return not any(differences(stated, shown, release.without_later_fields(derived)))


def page_parts(page: Path) -> tuple[str, list[Any]]:
    """Return the hash of the fixed parts of a run's page, and its other parts. Any other file is a ValueError."""
    rest = read_bytes(page).decode()
    parts: list[Any] = []
    for mark in MARKS:
        part, rest = rest.split(mark, 1)
        parts.append(part)
    # A browser could take a bare "<" for markup, and so read other data than these.
    if "<" in parts[-1] or not isinstance(data := json.loads(parts[-1]), dict):
        raise ValueError(f"{page} has no data")
    fixed = [*parts[::2], rest, *(data.pop(name, None) for name in GLOSSARIES)]
    return sha256_json(fixed), [*parts[1:-1:2], data]
