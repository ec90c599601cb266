"""What XNNPACK allocates for a graph besides its weights: their padding, a workspace, and indirection buffers.

The rules are those of XNNPACK's runtime.c, memory-planner.c, subgraph.c and operators/.
"""

import math
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import accumulate
from typing import NamedTuple

from execubench.pte.flatbuffer import FlatTable, MalformedError

# Nodes are known by their number in XNodeUnion, of ExecuTorch's backends/xnnpack/serialization/schema.fbs.
FULLY_CONNECTED = 2
CLAMP = 6
CONVOLUTION = 7
RESIZE = 9
PAD = 10
AVERAGE_POOL = 11
DEPTHWISE = 13
MAX_POOL = 14
RESHAPE = 20
BATCH_PRODUCT = 37
TRANSPOSED = 39
COPY = 46
CONVOLUTIONS = (CONVOLUTION, DEPTHWISE, TRANSPOSED)
UNARY = (3, 4, CLAMP, 17, 18, 22, 23, 24, 27, 28, 30, 40, 41, 42, 43, 44, 45, COPY, 47)
UNARY_WITH_FACTOR = (25, 29)
BINARY = (1, 8, 12, 15, 16, 26, 31)
IN_PLACE = {*UNARY, *UNARY_WITH_FACTOR, *BINARY, RESHAPE}
# The slots of a node's inputs, and then that of its output. Biases are constants, and are left out.
SLOTS: dict[int, tuple[int, ...]] = {
    **dict.fromkeys((*UNARY, 19), (0, 1)),
    **dict.fromkeys(UNARY_WITH_FACTOR, (1, 2)),
    **dict.fromkeys((*BINARY, BATCH_PRODUCT), (0, 1, 2)),
    **dict.fromkeys(CONVOLUTIONS, (15, 16, 18)),
    **dict.fromkeys((AVERAGE_POOL, MAX_POOL), (10, 11)),
    **dict.fromkeys((5, RESIZE, RESHAPE), (2, 3)),  # 5 transposes.
    **dict.fromkeys((PAD, 35), (3, 4)),  # 35 slices.
    FULLY_CONNECTED: (0, 1, 3),  # Its filter may be computed.
    21: (6, 7),  # Max pooling with indices
    32: (1, 2, 5),  # Concatenations
    33: (1, 2, 3, 5),
    34: (1, 2, 3, 4, 5),
    38: (1, 2, 3, 4, 7, 5),
    36: (0, 1, 2, 3, 4, 5),  # Attention
}
POINTER_BYTES = 8
LARGEST_DEPTHWISE_KERNEL = 25
# A convolution's kernels take so many channels of a group at a time. These are AVX-512's; others take as many or fewer.
OUTPUT_TILE = 16
INT8_INPUT_TILE = 8
# Placing takes time with the square of their number. The smaller ones are taken to fill gaps.
MAX_PLACED = 200


class Tensor(NamedTuple):
    shape: tuple[int, ...]
    """Upper bounds, where it is dynamic. Images are channels last."""
    width: int
    is_internal: bool
    """Neither a constant, nor an input or output of the graph."""

    @property
    def bytes(self) -> int:
        return self.width * math.prod(self.shape)


@dataclass(frozen=True)
class Node:
    kind: int
    inputs: tuple[int, ...]
    output: int
    fields: FlatTable

    def numbers(self, *slots: int) -> list[int]:
        return [self.fields.scalar(slot, "I") for slot in slots]


class Block(NamedTuple):
    """Workspace that is in use from one node to another, both included."""

    bytes: int
    first: int
    last: int


def read_nodes(root: FlatTable, tensors: Mapping[int, Tensor]) -> list[Node]:
    """Read a graph's nodes in the order in which they run. A kind that is newer than SLOTS is left out."""
    nodes = []
    for node in root.tables(1):
        if (kind := node.scalar(0, "B")) in SLOTS and (fields := node.table(1)):
            *inputs, output = ids = [fields.scalar(slot, "I") for slot in SLOTS[kind]]
            if not all(each in tensors for each in ids):
                raise MalformedError("a node refers to a tensor that its graph lacks")
            nodes.append(Node(kind, tuple(inputs), output, fields))
    return nodes


def workspace_bytes(nodes: Sequence[Node], tensors: Mapping[int, Tensor]) -> int:
    blocks = _blocks(_fused(nodes, tensors), tensors)
    return max(_alive_together(blocks), _placed(sorted(blocks, key=lambda block: -block.bytes)[:MAX_PLACED]))


def _fused(nodes: Sequence[Node], tensors: Mapping[int, Tensor]) -> list[Node]:
    """Take out the nodes that XNNPACK folds into a neighbour, where nothing else reads the tensor between the two."""
    readers = Counter(each for node in nodes for each in node.inputs)
    kept: dict[int, Node] = {}  # By output
    for node in nodes:
        between = node.inputs[0]
        if (before := kept.get(between)) and readers[between] == 1 and tensors[between].is_internal:
            if node.kind in (CLAMP, COPY):
                node = replace(kept.pop(between), output=node.output)
            elif before.kind == PAD and node.kind in (CONVOLUTION, DEPTHWISE) and _pads_edges_with_zeros(before):
                node = replace(node, inputs=(*kept.pop(between).inputs, *node.inputs[1:]))
        kept[node.output] = node
    return list(kept.values())


def _pads_edges_with_zeros(pad: Node) -> bool:
    batch_and_channels = [*pad.fields.scalars(0, "I")[::3], *pad.fields.scalars(1, "I")[::3]]
    return not any(batch_and_channels) and pad.fields.scalar(2, "f") == 0


def _blocks(nodes: Sequence[Node], tensors: Mapping[int, Tensor]) -> list[Block]:
    """Return a block for each tensor. An elementwise node writes over its input, if both tensors have one reader."""
    readers = Counter(each for node in nodes for each in node.inputs)
    last_read = {each: step for step, node in enumerate(nodes) for each in node.inputs}
    blocks: dict[int, Block] = {}
    scratch = []
    for step, node in enumerate(nodes):
        if node.kind == BATCH_PRODUCT:  # It packs its second operand each time.
            scratch.append(Block(tensors[node.inputs[1]].bytes, step, step))
        if not tensors[node.output].is_internal:
            continue
        size = tensors[node.output].bytes
        first = step
        if node.kind in IN_PLACE and readers[node.output] == 1:
            reusable = [each for each in node.inputs if each in blocks and readers[each] == 1]
            if reused := [each for each in reusable if blocks[each].bytes == size]:
                first = blocks.pop(reused[0]).first
        blocks[node.output] = Block(size, first, max(last_read.get(node.output, step), step))
    return [*blocks.values(), *scratch]


def _alive_together(blocks: Sequence[Block]) -> int:
    changes = [(block.first, block.bytes) for block in blocks] + [(block.last + 1, -block.bytes) for block in blocks]
    return max(accumulate(change for _, change in sorted(changes)), default=0)


def _placed(largest_first: Sequence[Block]) -> int:
    """Put each block in the smallest gap that is free for all its life, or else on top. Return the height."""
    placed: list[tuple[int, Block]] = []
    for block in largest_first:
        gaps = []
        top = 0
        for start, other in sorted(placed):
            if other.last < block.first or block.last < other.first:
                continue
            if start - top >= block.bytes:
                gaps.append((start - top, top))
            top = max(top, start + other.bytes)
        placed.append((min(gaps)[1] if gaps else top, block))
    return max((start + block.bytes for start, block in placed), default=0)


def indirection_bytes(nodes: Sequence[Node], tensors: Mapping[int, Tensor]) -> int:
    """Return the size of the pointers from output pixels to their inputs. Each node keeps its own, for one image."""
    size = 0
    for node in nodes:
        output = tensors[node.output]
        pixels = math.prod(output.shape[1:3])
        if node.kind == RESIZE:  # Four neighbours, and two weights
            size += pixels * (4 * POINTER_BYTES + 2 * max(output.width, 2))
        elif node.kind in (*CONVOLUTIONS, MAX_POOL):
            size += pixels * POINTER_BYTES * _pointers_per_pixel(node)
    return size


def _pointers_per_pixel(node: Node) -> int:
    height, width, stride_height, stride_width, _, dilation = node.numbers(4, 5, 6, 7, 8, 9)
    if node.kind == TRANSPOSED:  # It runs as a smaller kernel for each offset within a stride.
        is_split = dilation == 1 and stride_height <= height and stride_width <= width
        return height * width // (max(stride_height * stride_width, 1) if is_split else 1)
    if node.kind == MAX_POOL or _has_depthwise_kernel(node):  # Windows that overlap in a row share their columns.
        return height * (min(stride_width, width) if dilation <= 1 else width)
    is_matrix_product = node.numbers(0, 1, 2, 3, 4, 5, 6, 7, 12) == [0, 0, 0, 0, 1, 1, 1, 1, 1]
    return 0 if is_matrix_product else height * width


def padding_bytes(nodes: Sequence[Node], tensors: Mapping[int, Tensor]) -> int:
    """Return what packing adds to the convolutions' weights. It is much where a group has few channels."""
    size = 0
    for node in nodes:
        if node.kind in CONVOLUTIONS and (node.kind == TRANSPOSED or not _has_depthwise_kernel(node)):
            height, width, inputs, outputs, groups = node.numbers(4, 5, 10, 11, 12)
            element = tensors[node.inputs[1]].width
            packed = _rounded_up(inputs, INT8_INPUT_TILE if element == 1 else 1) * _rounded_up(outputs, OUTPUT_TILE)
            size += groups * height * width * (packed - inputs * outputs) * element
    return size


def _rounded_up(count: int, tile: int) -> int:
    return count + -count % tile


def _has_depthwise_kernel(node: Node) -> bool:
    height, width, inputs, outputs = node.numbers(4, 5, 10, 11)
    return inputs == outputs == 1 and height * width <= LARGEST_DEPTHWISE_KERNEL
