"""The pins of one repository at one commit: reading them, and checking that they still lead to their bytes.

They come from the export reports and folder indexes that are published beside the exports. All that those say of a
file is checked against the Hub's hashes. Keys that aren't needed are ignored, and no weights are downloaded.
"""

import json
import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import PurePosixPath
from typing import Annotated, Any, Literal, TypeVar

from pydantic import BaseModel, BeforeValidator, Field, ValidationError

from execubench.common.files import MIB
from execubench.errors import EvidenceError, ExecubenchError, TransientError, UndecidedError
from execubench.hub.client import RateLimitedError, Snapshot, snapshot
from execubench.hub.files import NotInRepoError
from execubench.models.inventory.pins import Entry
from execubench.schemas.base import AnyCase, Count, Positive, Sha256, Text, first_problem
from execubench.schemas.inventory import CHUNK, Commit, ModelPin, PinnedPart, PinnedRecipe, ScannedRepo

D = TypeVar("D", bound=BaseModel)

StatedHash = Annotated[Sha256, AnyCase]

REPORT = re.compile(r"export-report(-[^/]+)?\.json", re.IGNORECASE)
WINDOW_IN_NAME = re.compile(r"-(\d+)k$")
WEIGHTS = (".pte", ".ptd", ".bin")
DOCUMENT_LIMIT = 8 * MIB
TOKENIZER_LIMIT = 64 * MIB

State = Literal["ok", "missing", "mismatch", "unknown"]


def _readable_recipe(stated: Any) -> dict[str, Any]:
    """Keep the parts of a recipe that have the expected form.

    A recipe only describes, and its form differs by backend. A value of another form is left unknown.
    """

    def fits(key: str) -> bool:
        try:
            PinnedRecipe.model_validate({key: stated[key]})
        except ValidationError:
            return False
        return True

    return {key: stated[key] for key in PinnedRecipe.model_fields if key in stated and fits(key)}


class StatedFile(BaseModel):
    path: Text
    bytes: Count
    sha256: StatedHash


class _Source(BaseModel):
    id: Text | None = None
    sha: Annotated[Commit | None, AnyCase] = None


class _Toolchain(BaseModel):
    executorch: Text | None = None


class _Window(BaseModel):
    context: Positive


class _Metadata(BaseModel):
    get_max_context_len: int | None = None


class PublishedReport(BaseModel):
    backend: Annotated[Text, AnyCase]
    target: Text | None = None
    tokenizer: Text
    source: _Source = _Source()
    toolchain: _Toolchain = _Toolchain()
    recipe: Annotated[
        PinnedRecipe, BeforeValidator(lambda stated: _readable_recipe(stated) if isinstance(stated, dict) else {})
    ] = PinnedRecipe()
    window: _Window
    files: Annotated[list[StatedFile], Field(min_length=1)]
    metadata: _Metadata | None = None


class Variant(BaseModel):
    file: Text | None = None
    files: list[Text] = []
    sha256: StatedHash | dict[str, StatedHash] | None = None
    size_bytes: Count | None = None
    context: Positive | None = None

    @property
    def hashes(self) -> dict[str, str | None]:
        """Each file that it names, without a folder, and its hash if one is stated."""
        names = [self.file] if self.file else self.files
        if isinstance(self.sha256, dict):
            return {**dict.fromkeys(names), **self.sha256}
        return dict.fromkeys(names, self.sha256)


class FolderIndex(BaseModel):
    """A folder's config.json. Its `runtime_version` is true only of the widest window, so it is not read."""

    variants: list[Variant] = []


def parse_document(kind: type[D], data: bytes, path: str) -> D:
    try:
        return kind.model_validate(json.loads(data))
    except ValidationError as error:
        raise EvidenceError(f"{path}: {first_problem(error)}") from None
    except (ValueError, RecursionError):
        raise EvidenceError(f"{path} is not JSON") from None


@dataclass(frozen=True)
class RepoScan:
    repo: ScannedRepo
    pins: list[ModelPin]
    problems: list[str] = field(default_factory=list)


def scan_repo(repo: str, revision: str | None) -> RepoScan:
    """Scan one repository. All is read at one commit, so a push in the meantime can't mix two states."""
    reader = _Reader(snapshot(repo, revision or "main"))
    paths = sorted(reader.files.blobs)
    reports = [path for path in paths if REPORT.fullmatch(PurePosixPath(path).name)]
    programs = [path for path in paths if _is_pte(path)]
    for path in reports:
        reader.read_report(path)
    for index in sorted({_beside(path, "config.json") for path in reports + programs} & set(paths)):
        reader.check_index(index)
    counts = Counter(pin.file for pin in reader.pins)
    reader.problems += [f"{file} is described by {count} export reports" for file, count in counts.items() if count > 1]
    unreported = [path for path in programs if path not in reader.stated]
    return RepoScan(ScannedRepo(revision=reader.files.revision, unreported=unreported), reader.pins, reader.problems)


@dataclass
class _Reader:
    files: Snapshot
    pins: list[ModelPin] = field(default_factory=list)
    problems: list[str] = field(default_factory=list)
    stated: dict[str, tuple[StatedFile, int]] = field(default_factory=dict)
    """What the reports say of each file, and their window."""

    def read_report(self, path: str) -> None:
        try:
            report = parse_document(PublishedReport, self.files.read(path, DOCUMENT_LIMIT), path)
            self.stated |= {file.path: (file, report.window.context) for file in report.files}
            has_tokenizer = report.tokenizer in self.files.blobs
            found = [None if has_tokenizer else f"its tokenizer {report.tokenizer} is not in the repository"]
            found += [*(self._file_problem(file, report) for file in report.files), *_self_contradictions(report)]
            problems = [f"{path}: {problem}" for problem in found if problem]
            self.problems += problems
            self.pins += [] if problems else [self._pin(report, export) for export in _exports(report)]
        except EvidenceError as error:
            self.problems.append(str(error))

    def check_index(self, path: str) -> None:
        try:
            index = parse_document(FolderIndex, self.files.read(path, DOCUMENT_LIMIT), path)
        except EvidenceError as error:
            self.problems.append(str(error))
            return
        self.problems += [f"{path}: {each}" for variant in index.variants for each in self._differences(variant, path)]

    def _file_problem(self, file: StatedFile, report: PublishedReport) -> str | None:
        if (blob := self.files.blobs.get(file.path)) is None:
            return f"{file.path} is not in the repository"
        if blob.size != file.bytes:
            return f"{file.path} has {blob.size} bytes on the Hub, not the reported {file.bytes}"
        if _is_weights(file.path) and not (blob.lfs and blob.size):
            return f"{file.path} is empty or not in LFS, so the Hub has no sha256 to check it against"
        is_hashed = blob.lfs or file.path == report.tokenizer
        found = self.files.sha256(file.path, TOKENIZER_LIMIT) if is_hashed else None
        if found not in (None, file.sha256):
            return f"{file.path} has sha256 {found} on the Hub, not the reported {file.sha256}"
        return None

    def _differences(self, variant: Variant, index: str) -> Iterator[str]:
        for name, sha256 in variant.hashes.items():
            if (stated := self.stated.get(_beside(index, name))) is None:
                yield f"it lists {name}, which no readable export report describes"
                continue
            file, window = stated
            if sha256 not in (None, file.sha256):
                yield f"it gives {name} the sha256 {sha256}, and the export report {file.sha256}"
            if name == variant.file and variant.size_bytes not in (None, file.bytes):
                yield f"it gives {name} {variant.size_bytes} bytes, and the export report {file.bytes}"
            # An embedding table serves every window.
            if _is_pte(name) and variant.context not in (None, window):
                yield f"it gives {name} a window of {variant.context}, and the export report {window}"

    def _pin(self, report: PublishedReport, export: list[StatedFile]) -> ModelPin:
        first, *others = (PinnedPart(file=file.path, bytes=file.bytes, sha256=file.sha256) for file in export)
        return ModelPin(
            repo=self.files.repo,
            revision=self.files.revision,
            **first.model_dump(),
            parts=others,
            tokenizer=report.tokenizer,
            tokenizer_sha256=self.files.sha256(report.tokenizer, TOKENIZER_LIMIT),
            window=report.window.context,
            backend=report.backend,
            target=report.target,
            executorch=report.toolchain.executorch,
            recipe=report.recipe,
            source_model=report.source.id,
            source_revision=report.source.sha,
            verified=True,
        )


def _exports(report: PublishedReport) -> list[list[StatedFile]]:
    """List the files of each export that a report describes, with the first program first. Chunks make one export."""
    programs = [file for file in report.files if _is_pte(file.path)]
    data = [file for file in report.files if _is_weights(file.path) and file not in programs]
    chunks = sorted((int(match["index"]), at) for at, file in enumerate(programs) if (match := _chunk(file.path)))
    whole = [[file, *data] for file in programs if not _chunk(file.path)]
    return whole + ([[*(programs[at] for _, at in chunks), *data]] if chunks else [])


def _self_contradictions(report: PublishedReport) -> Iterator[str]:
    window = report.window.context
    exports = _exports(report)
    if not exports:
        yield "it lists no .pte file"
    if report.metadata and (found := report.metadata.get_max_context_len) not in (None, window):
        yield f"it gives a window of {window}, and the file's own metadata {found}"
    for export in exports:
        path = export[0].path
        if (label := WINDOW_IN_NAME.search(CHUNK.sub("", PurePosixPath(path).stem))) and int(label[1]) * 1024 != window:
            yield f"it gives {path} a window of {window}, against its name"
        count = len({file.path for file in export if _is_pte(file.path)})
        if (chunk := _chunk(path)) and count != int(chunk["count"]):
            yield f"it lists {count} of the {chunk['count']} chunks of {path}"


def _chunk(path: str) -> re.Match[str] | None:
    return CHUNK.search(PurePosixPath(path).stem)


def _beside(path: str, name: str) -> str:
    return str(PurePosixPath(path).parent / name)


def _is_pte(path: str) -> bool:
    return path.lower().endswith(".pte")


def _is_weights(path: str) -> bool:
    return path.lower().endswith(WEIGHTS)


@dataclass(frozen=True)
class PinCheck:
    entry: Entry
    state: State
    reason: str | None = None

    def as_json(self) -> dict[str, object]:
        return self.entry.as_json() | {"state": self.state, "reason": self.reason}


def check_pins(entries: Iterable[Entry]) -> list[PinCheck]:
    by_commit = defaultdict(list)
    for entry in entries:
        by_commit[entry.pin.repo, entry.pin.revision].append(entry)
    checks = []
    busy = False
    for (repo, revision), group in by_commit.items():
        if busy:
            checks += [PinCheck(entry, "unknown", "Not asked, since the Hub is busy.") for entry in group]
            continue
        try:
            files = snapshot(repo, revision)
            if present := next((entry.pin.file for entry in group if entry.pin.file in files.blobs), None):
                files.require_access(present)
            checks += [PinCheck(entry, *next(_faults(entry.pin, files), ("ok", None))) for entry in group]
        except ExecubenchError as error:
            busy = isinstance(error, TransientError | RateLimitedError)
            state: State = "missing" if isinstance(error, NotInRepoError) else "unknown"
            checks += [PinCheck(entry, state, str(error)) for entry in group]
    return checks


def require_resolving(checks: list[PinCheck]) -> None:
    if broken := [check.entry.name for check in checks if check.state in ("missing", "mismatch")]:
        raise EvidenceError(f"These pins no longer resolve: {', '.join(broken)}. Run `execubench models scan`.")
    if unknown := sum(check.state == "unknown" for check in checks):
        raise UndecidedError(
            f"{unknown} of {len(checks)} pins could not be checked. Try again later, or run `hf auth login`."
        )


def _faults(pin: ModelPin, files: Snapshot) -> Iterator[tuple[State, str]]:
    if absent := [path for path in (*(part.file for part in pin.all_parts), pin.tokenizer) if path not in files.blobs]:
        yield "missing", f"The revision has no {', '.join(absent)}."
        return
    for part in pin.all_parts:
        blob = files.blobs[part.file]
        if blob.size != part.bytes:
            yield "mismatch", f"{part.file} has {blob.size} bytes, not the pinned {part.bytes}."
        elif blob.lfs is None:
            yield "unknown", f"{part.file} is not in LFS, so the Hub has no sha256 of it."
        elif blob.lfs.sha256 != part.sha256:
            yield "mismatch", f"{part.file} has sha256 {blob.lfs.sha256}, not the pinned {part.sha256}."
    if (found := files.sha256(pin.tokenizer, TOKENIZER_LIMIT)) != pin.tokenizer_sha256:
        yield "mismatch", f"{pin.tokenizer} has sha256 {found}, not the pinned {pin.tokenizer_sha256}."
