"""Where the bytes of a .pte or a .ptd lie, and what each of them is for: constants, named data or delegate blobs.

The first bytes tell the two from each other, and from what people get in their place.
"""

import re
import struct
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from itertools import pairwise
from typing import NamedTuple

from execubench.common.files import encoding_of
from execubench.errors import ExecubenchError
from execubench.pte.codes import INVALID_PROGRAM, describe_code
from execubench.pte.flatbuffer import Buffer, ByteSource, FlatTable, MalformedError, pick

HEAD_BYTES = 256
PTE = ".pte"
PTD = ".ptd"
BUNDLE = ".bpte"
IDENTIFIERS = {b"ET12": PTE, b"FT01": PTD, b"BP08": BUNDLE}
BINARY_LOOKALIKES = {
    rb"GGUF": "a GGUF file, for llama.cpp. Export the source model with ExecuTorch",
    rb"PK\x03\x04": "a zip archive, such as a PyTorch checkpoint. Unpack it, or export it with ExecuTorch",
    rb"\x1f\x8b\x08": "a gzip archive. Unpack it",
    rb"....TFL3": "a LiteRT (TensorFlow Lite) model. Export the source model with ExecuTorch",
    rb'....\0\0\0\0\{"': "a safetensors checkpoint. Export it with ExecuTorch",
    rb"....BP\d\d": "a bundled program in another format than BP08. Use the .pte that it was made from",
    rb"....ET\d\d": "a program in another format than ET12. Export it with a supported version of ExecuTorch",
}
TEXT_LOOKALIKES = {
    r"version https://git-lfs": "a Git LFS pointer; fetch the real file with `git lfs pull`",
    r"(<.*)?<(!doctype html|html|head|body)|<!--": "an HTML page, probably a download's error page. Download it again",
    r"<\?xml": "an XML document, probably a download's error page. Download it again",
    r'\{\s*"': "JSON, such as a tokenizer or a download's error message. Check the path, or download it again",
}

IN_SEGMENT = 1

# The header's name, then the start and size of the tables, and of the segments.
DATA_FILE_HEADER = struct.Struct("<8x4s4xQQQQ")

# The length of the header, the size of the tables, where the segments start and, in longer headers, their total size.
PROGRAM_HEADER = struct.Struct("<12xIQQQ")
LONG_HEADER_BYTES = 32


def read_head(source: ByteSource) -> bytes:
    return source.read(0, min(HEAD_BYTES, source.size))


def kind_of(source: ByteSource) -> str | None:
    return IDENTIFIERS.get(read_head(source)[4:8])


def read_head_of(source: ByteSource, wanted: str) -> bytes:
    """Return a file's first bytes. A file of another kind than the wanted one is refused."""
    name = source.name
    head = read_head(source)
    if (kind := IDENTIFIERS.get(head[4:8])) == wanted:
        return head
    if kind:
        raise ExecubenchError(f"{name} is not a {wanted} file but a {kind}. A .pte is the program, a .ptd its weights.")
    if lookalike := _lookalike(head):
        raise ExecubenchError(f"{name} is not a {wanted} file but {lookalike}.")
    raise invalid(name, f"is not a {wanted} file" if head else "is empty", wanted)


def invalid(name: str, problem: str, kind: str) -> ExecubenchError:
    if kind == PTD:
        return ExecubenchError(f"{name} {problem}. Download or export it again.")
    return ExecubenchError(f"{name} {problem}. Loading it would end in {describe_code(INVALID_PROGRAM)}")


def require_bytes(source: ByteSource, needed: int, kind: str) -> None:
    if needed > source.size:
        raise invalid(source.name, f"is truncated: it has {source.size:,} bytes and needs at least {needed:,}", kind)


def _lookalike(head: bytes) -> str | None:
    text = head.decode(encoding_of(head), errors="replace").lstrip().lower()
    found = [kind for start, kind in BINARY_LOOKALIKES.items() if re.match(start, head, re.DOTALL)]
    found += [kind for pattern, kind in TEXT_LOOKALIKES.items() if re.match(pattern, text, re.DOTALL)]
    return next(iter(found), None)


class Extent(NamedTuple):
    start: int
    size: int

    @property
    def end(self) -> int:
        return self.start + self.size


@dataclass(frozen=True)
class ByteAccount:
    """The parts add up to the file's size."""

    program: int
    """Headers and tables, without the data that old files keep among them."""
    constants: int = 0
    mutable_data: int = 0
    """The first values of buffers that the model changes."""
    named_data: int = 0
    delegate_blobs: int = 0
    unreferenced: int = 0
    """Segments that nothing points at."""
    padding: int = 0
    trailing: int = 0
    """After the last segment."""


def _read_segments(source: ByteSource, tables: Iterable[FlatTable], base: int, kind: str) -> list[Extent]:
    segments = [Extent(base + table.scalar(0, "Q"), table.scalar(1, "Q")) for table in tables]
    require_bytes(source, max((segment.end for segment in segments if segment.size), default=0), kind)
    return segments


def account(size: int, tables_end: int, parts: Mapping[str, Iterable[Extent]]) -> ByteAccount:
    """Account for a file's bytes.

    An extent counts once, under the first part that lists it. Parts are named like the account's fields.
    """
    owners: dict[Extent, str] = {}
    for part, extents in parts.items():
        for extent in extents:
            owners.setdefault(extent, part)
    totals = dict.fromkeys([*parts, "padding"], 0) | {"program": tables_end}
    position = 0
    for extent in sorted(extent for extent in owners if extent.size):
        if extent.start < position or extent.start < tables_end < extent.end:
            raise MalformedError(f"two of its parts overlap at offset {extent.start}")
        if extent.start < tables_end:
            totals["program"] -= extent.size
        else:
            totals["padding"] += extent.start - max(position, tables_end)
        totals[owners[extent]] += extent.size
        position = extent.end
    return ByteAccount(**totals, trailing=size - max(position, tables_end))


class Storage:
    """The data that a program's methods point at."""

    def __init__(self, source: ByteSource, root: FlatTable, segment_base: int) -> None:
        self.source = source
        self._segments = _read_segments(source, root.tables(4), segment_base, PTE)
        self.inline_constants = [Extent(*buffer.vector(0)) for buffer in root.tables(2)]
        self._inline_blobs = [Extent(*blob.vector(0)) for blob in root.tables(3)]
        self._mutable = [self._segment(table.scalar(0, "I")) for table in root.tables(6) if table.length(1)]
        self.named = {entry.string(0): self._segment(entry.scalar(1, "I")) for entry in root.tables(7)}
        self._blobs: set[Extent] = set()
        self._constant_segment = Extent(0, 0)
        self.constants = self.inline_constants
        # Entry 0 only stands for "no data", and a file without constants need not have the segment.
        table = root.table(5)
        offsets = table.scalars(1, "Q") if table else ()
        self.has_old_layout = not offsets
        if table and len(offsets) > 1:
            self._constant_segment = self._segment(table.scalar(0, "I"))
            self.constants = _cut(self._constant_segment, offsets)

    @property
    def holds_only_empty_constants(self) -> bool:
        return self.constants is not self.inline_constants and not self._constant_segment.size

    def blob(self, reference: FlatTable | None) -> Extent:
        if reference is None:
            raise MalformedError("a delegate has no data")
        places = self._segments if reference.scalar(0, "b") == IN_SEGMENT else self._inline_blobs
        blob = pick(places, reference.scalar(1, "I"), "delegate blob")
        self._blobs.add(blob)
        return blob

    def account(self, tables_end: int) -> ByteAccount:
        """Account for the file's bytes. Call it once the methods have named their blobs."""
        parts = {
            "constants": [self._constant_segment, *self.inline_constants],
            "mutable_data": self._mutable,
            "delegate_blobs": [*self._blobs, *self._inline_blobs],
            "named_data": list(self.named.values()),
            "unreferenced": self._segments,
        }
        return account(self.source.size, tables_end, parts)

    def _segment(self, index: int) -> Extent:
        return pick(self._segments, index, "segment")


def _cut(segment: Extent, offsets: tuple[int, ...]) -> list[Extent]:
    """Return each tensor of a segment, with the padding that follows it."""
    if max(offsets) > segment.size:
        raise MalformedError("a constant lies outside its segment")
    ends = dict(pairwise([*sorted(set(offsets)), segment.size]))
    return [Extent(segment.start + offset, ends[offset] - offset) for offset in offsets]


@dataclass(frozen=True)
class DataFile:
    """A .ptd: weights that a program keeps outside itself."""

    name: str
    size: int
    account: ByteAccount
    entries: dict[str, int]
    """Bytes by key."""


def parse_data_file(source: ByteSource) -> DataFile:
    head = read_head_of(source, PTD)
    require_bytes(source, DATA_FILE_HEADER.size, PTD)
    magic, tables_start, tables_bytes, segment_base, _ = DATA_FILE_HEADER.unpack_from(head)
    try:
        if magic != b"FH01":
            raise MalformedError("its header is unknown")
        require_bytes(source, tables_end := tables_start + tables_bytes, PTD)
        root = Buffer(source, 0, tables_end).root(0)
        segments = _read_segments(source, root.tables(1), segment_base, PTD)
        named = {entry.string(0): pick(segments, entry.scalar(1, "I"), "segment") for entry in root.tables(2)}
        parts = account(source.size, tables_end, {"named_data": named.values(), "unreferenced": segments})
    except MalformedError as error:
        raise invalid(source.name, f"is cut short or damaged: {error}", PTD) from None
    return DataFile(source.name, source.size, parts, {key: extent.size for key, extent in named.items()})


def read_header(source: ByteSource) -> tuple[int, int]:
    """Return where a .pte's tables end and its segments start. Without segments it has no header, only tables."""
    head = read_head_of(source, PTE)
    if head[8:10] != b"eh":
        return source.size, 0
    require_bytes(source, PROGRAM_HEADER.size, PTE)
    length, tables_end, segment_base, segment_bytes = PROGRAM_HEADER.unpack_from(head)
    has_total = length >= LONG_HEADER_BYTES and segment_bytes
    require_bytes(source, max(tables_end, segment_base + segment_bytes if has_total else 0), PTE)
    return tables_end, segment_base


@dataclass(frozen=True)
class BundledProgram:
    """The program inside a .bpte, which bundles it with test inputs and their expected outputs."""

    bundle: ByteSource
    start: int
    size: int
    test_cases: dict[str, int]
    """By method."""

    @property
    def name(self) -> str:
        return self.bundle.name

    def read(self, offset: int, length: int) -> bytes:
        return self.bundle.read(self.start + offset, length)


def bundled_program(source: ByteSource) -> BundledProgram | None:
    """Return the program inside a bundle. None if the file is no bundle."""
    if kind_of(source) != BUNDLE:
        return None
    try:
        root = Buffer(source, 0, source.size).root(0)
        test_cases = {suite.string(0): suite.length(1) for suite in root.tables(1)}
        return BundledProgram(source, *root.vector(2), test_cases)
    except MalformedError as error:
        raise invalid(source.name, f"is a bundled program that is cut short or damaged: {error}", PTE) from None
