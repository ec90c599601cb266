"""What a Vulkan partition's graph says of the memory that it takes on the GPU."""

import math
from collections import defaultdict
from dataclasses import dataclass

from execubench.pte.flatbuffer import Buffer, ByteSource, FlatTable, MalformedError, pick
from execubench.pte.method import element_count
from execubench.pte.storage import Extent

TENSOR = 5
# By VkDataType. The GPU holds the 64-bit types in 32 bits.
WIDTHS = {0: 1, 1: 1, 2: 1, 3: 4, 4: 2, 5: 4, 6: 4, 7: 4}
BUFFER = 0
# By VkMemoryLayout, the axis from the end whose elements a texel holds four of. Channels are the default.
PACKED_AXES = {0: 1, 1: 2}
CHANNELS = 3
TEXEL = 4


@dataclass(frozen=True)
class VulkanGraph:
    weight_bytes: int
    tensor_bytes: int
    staging_bytes: int


def read_graph(source: ByteSource, blob: Extent) -> VulkanGraph:
    buffer = Buffer(source, blob.start, blob.end)
    if buffer.scalars("s", blob.start + 4, 4) != (b"VH00",):
        raise MalformedError("its header is unknown")
    root = buffer.root(blob.start + buffer.scalar("I", blob.start + 10))
    values = [value.table(1) if value.scalar(0, "B") == TENSOR else None for value in root.tables(2)]
    weights = 0
    shared = defaultdict[object, int](int)
    for place, tensor in enumerate(values):
        if tensor and tensor.scalar(2, "i") >= 0:
            weights += _bytes(tensor)
        elif tensor:
            memory = tensor.scalar(3, "i")
            key = memory if memory >= 0 else ("own", place)
            shared[key] = max(shared[key], _padded_bytes(tensor))
    passed = (pick(values, index, "value") for slot in (3, 4) for index in root.scalars(slot, "I"))
    return VulkanGraph(weights, sum(shared.values()), sum(_bytes(each) for each in passed if each))


def _bytes(tensor: FlatTable) -> int:
    return element_count(tensor.scalars(1, "I")) * WIDTHS.get(tensor.scalar(0, "b"), 4)


def _padded_bytes(tensor: FlatTable) -> int:
    if tensor.has(4) and tensor.scalar(4, "B") == BUFFER:
        return _bytes(tensor)
    shape = (1,) * CHANNELS + tensor.scalars(1, "I")
    size = max(shape[-PACKED_AXES.get(tensor.scalar(5, "B"), CHANNELS) if tensor.has(5) else -CHANNELS], 1)
    return _bytes(tensor) // size * math.ceil(size / TEXEL) * TEXEL
