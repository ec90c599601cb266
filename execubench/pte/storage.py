"""The data that a program's methods point at: constants, named data and delegate blobs."""

from itertools import pairwise

from execubench.pte.flatbuffer import FlatTable, MalformedError, pick
from execubench.pte.identify import PTE, require_bytes
from execubench.pte.layout import ByteAccount, Extent, account, last_byte, read_segments
from execubench.pte.source import ByteSource

IN_SEGMENT = 1


class Storage:
    def __init__(self, source: ByteSource, root: FlatTable, segment_base: int) -> None:
        self.source = source
        self._segments = read_segments(root.tables(4), segment_base)
        require_bytes(source, last_byte(self._segments), PTE)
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
