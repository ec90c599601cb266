"""What an XNNPACK delegate will hold once it is loaded, read from the graph in its blob."""

import heapq
from collections.abc import Collection
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property

from execubench.pte.flatbuffer import Buffer, MalformedError, Table
from execubench.pte.layout import Extent
from execubench.pte.source import Source
from execubench.pte.values import element_count

XNNPACK = "XnnpackBackend"
QUANTIZED_VALUE = 2
EXTERNAL_INPUT_OR_OUTPUT = 3
# By XNNDatatype. The others take one byte or less.
WIDTHS = {1: 4, 2: 2, 5: 4, 7: 4, 12: 4, 13: 4, 14: 2}
# XNNPACK reuses its workspace. At the widest point it holds a layer's input, its output and a skip connection.
LIVE_TENSORS = 3


@dataclass(frozen=True)
class XnnpackGraph:
    named_weights: dict[str, int]
    """Bytes by key. They lie in the file's named data, or in a .ptd."""
    own_weight_bytes: int
    """Weights inside the blob, as old files have them."""
    workspace_bytes: int

    @cached_property
    def weight_bytes(self) -> int:
        return self.own_weight_bytes + sum(self.named_weights.values())


def read_graphs(source: Source, blobs: Collection[Extent]) -> dict[Extent, XnnpackGraph]:
    """A blob that can't be read is left out. It may be newer than this reader, and the rest of the file still holds."""
    graphs: dict[Extent, XnnpackGraph] = {}
    if blobs := sorted(blob for blob in blobs if blob.size):
        # Blobs lie side by side, so that one page of a common buffer holds dozens.
        buffer = Buffer(source, blobs[0].start, max(blob.end for blob in blobs))
        for blob in blobs:
            with suppress(MalformedError):
                graphs[blob] = _graph(buffer, blob)
    return graphs


def _graph(buffer: Buffer, blob: Extent) -> XnnpackGraph:
    if buffer.scalars("s", blob.start + 4, 4) != (b"XH00",):
        raise MalformedError("its header is unknown")
    root = buffer.root(blob.start + buffer.scalar("I", blob.start + 10))
    named = {key: entry.scalar(1, "Q") for entry in root.tables(8) if (key := entry.string(2))}
    workspace = sum(heapq.nlargest(LIVE_TENSORS, map(_workspace_bytes, root.tables(2))))
    return XnnpackGraph(named, min(buffer.scalar("Q", blob.start + 22), blob.size), workspace)


def _workspace_bytes(value: Table) -> int:
    tensor = value.table(1)
    if tensor and value.scalar(0, "B") == QUANTIZED_VALUE:
        tensor = tensor.table(0)
    if not tensor or tensor.scalar(3, "I") or tensor.scalar(5, "I") & EXTERNAL_INPUT_OR_OUTPUT:
        return 0
    return WIDTHS.get(tensor.scalar(0, "h"), 1) * element_count(tensor.scalars(2, "I"))
