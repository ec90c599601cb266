"""What a delegate's blob says without its backend's library: XNNPACK's graph, and QNN's wrapper and compile spec."""

import struct
from collections import Counter
from collections.abc import Collection, Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property

from execubench.pte import xnnpack
from execubench.pte.flatbuffer import Buffer, ByteSource, FlatTable, MalformedError
from execubench.pte.method import Method, element_count
from execubench.pte.storage import Extent

XNNPACK = "XnnpackBackend"
QUANTIZED_VALUE = 2
EXTERNAL_INPUT_OR_OUTPUT = 3
# By XNNDatatype. The others take one byte or less.
XNNPACK_WIDTHS = {1: 4, 2: 2, 5: 4, 7: 4, 12: 4, 13: 4, 14: 2}
PRECISIONS = {
    1: "float32",
    2: "float16",
    3: "int8",
    4: "uint8",
    5: "int32",
    6: "int8 per channel",
    7: "int32",
    8: "int4 per channel",
    10: "int4",
    12: "int32",
    14: "bfloat16",
}
IN_GROUPS = 4
# By XNodeUnion: how the names of its profile's events start, and the slot of its filter.
LAYER_NODES = {2: ("Fully Connected", 1), 7: ("Convolution", 16), 13: ("Convolution", 16), 39: ("Deconvolution", 16)}

VULKAN = "VulkanBackend"

QNN = "QnnBackend"
COMPILE_SPEC = "qnn_compile_spec"
# A magic number, a signature, and the size of the context binary that follows the wrapper.
WRAPPER = struct.Struct("<IqQ")
MAGIC = 0x5678ABCD
WRAPPER_BYTES = 256
PROCESSORS = {1: "GPU", 2: "HTP", 3: "DSP", 4: "LPAI"}
FLOAT16 = 1
CHIPS = {
    30: "SM8350", 36: "SM8450", 39: "SA8295", 42: "SM8475", 43: "SM8550", 45: "SXR1230P", 46: "SSG2115P", 52: "SA8255",
    53: "SXR2230P", 57: "SM8650", 58: "SSG2125P", 60: "SC8380XP", 69: "SM8750", 72: "SA8797", 75: "SXR2330P",
    77: "QCS9100", 87: "SM8850", 93: "QCM6490", 95: "SAR2230P", 96: "SW6100", 97: "SM8845",
}  # fmt: skip


@dataclass(frozen=True)
class XnnpackGraph:
    named_weights: dict[str, int]
    """Bytes by key. They lie in the file's named data, or in a .ptd."""
    own_weight_bytes: int
    """Weights inside the blob, as old files have them."""
    padding_bytes: int
    """What packing adds to the weights."""
    workspace_bytes: int
    indirection_bytes: int
    weight_elements: dict[str, int]
    """By precision."""

    @cached_property
    def weight_bytes(self) -> int:
        return self.own_weight_bytes + sum(self.named_weights.values())


def read_graphs(source: ByteSource, blobs: Collection[Extent]) -> dict[Extent, XnnpackGraph]:
    """Read XNNPACK's graphs.

    A blob that can't be read is left out. It may be newer than this reader, and the rest of the file is still valid.
    """
    graphs: dict[Extent, XnnpackGraph] = {}
    if blobs := sorted(blob for blob in blobs if blob.size):
        # Blobs lie side by side, so that one page of a common buffer holds dozens.
        buffer = Buffer(source, blobs[0].start, max(blob.end for blob in blobs))
        for blob in blobs:
            with suppress(MalformedError):
                graphs[blob] = _graph(buffer, blob)
    return graphs


def read_layers(source: ByteSource, blob: Extent) -> list[tuple[str, list[int]]]:
    """Return the kind and the weights' shape of each linear layer and convolution. Empty for an unreadable blob."""
    try:
        root = _root(Buffer(source, blob.start, blob.end), blob)
        shapes = {tensor.scalar(6, "I"): tensor.scalars(2, "I") for tensor, _ in _tensors(root)}
        layers = []
        for node in root.tables(1):
            kind, filter_slot = LAYER_NODES.get(node.scalar(0, "B"), (None, 0))
            if kind and (fields := node.table(1)):
                layers.append((kind, list(shapes.get(fields.scalar(filter_slot, "I"), ()))))
    except MalformedError:
        return []
    return layers


def _root(buffer: Buffer, blob: Extent) -> FlatTable:
    if buffer.scalars("s", blob.start + 4, 4) != (b"XH00",):
        raise MalformedError("its header is unknown")
    return buffer.root(blob.start + buffer.scalar("I", blob.start + 10))


def _tensors(root: FlatTable) -> Iterator[tuple[FlatTable, FlatTable | None]]:
    """Yield each tensor of a graph, with its quantization if it has one."""
    for value in root.tables(2):
        quantized = value.table(1) if value.scalar(0, "B") == QUANTIZED_VALUE else None
        if tensor := quantized.table(0) if quantized else value.table(1):
            yield tensor, quantized


def _graph(buffer: Buffer, blob: Extent) -> XnnpackGraph:
    root = _root(buffer, blob)
    named = {key: entry.scalar(1, "Q") for entry in root.tables(8) if (key := entry.string(2))}
    tensors = {}
    weights = Counter[str]()
    for tensor, quantized in _tensors(root):
        shape = tensor.scalars(2, "I")
        elements = element_count(shape)
        if is_constant := tensor.scalar(3, "I"):
            weights[_precision(tensor, quantized)] += elements
        is_internal = not (is_constant or tensor.scalar(5, "I") & EXTERNAL_INPUT_OR_OUTPUT)
        width = XNNPACK_WIDTHS.get(tensor.scalar(0, "h"), 1)
        tensors[tensor.scalar(6, "I")] = xnnpack.Tensor(shape, width, is_internal)
    nodes = xnnpack.read_nodes(root, tensors)
    return XnnpackGraph(
        named_weights=named,
        own_weight_bytes=min(buffer.scalar("Q", blob.start + 22), blob.size),
        padding_bytes=xnnpack.padding_bytes(nodes, tensors),
        workspace_bytes=xnnpack.workspace_bytes(nodes, tensors),
        indirection_bytes=xnnpack.indirection_bytes(nodes, tensors),
        weight_elements=dict(weights),
    )


def _precision(tensor: FlatTable, quantized: FlatTable | None) -> str:
    code = tensor.scalar(0, "h")
    name = PRECISIONS.get(code, f"XNNPACK type {code}")
    if quantized and quantized.scalar(1, "B") == IN_GROUPS and (parameters := quantized.table(2)):
        return f"{name} in groups of {parameters.scalar(2, 'i')}"
    return name


@dataclass(frozen=True)
class QnnTarget:
    chip: str
    processor: str
    htp_architecture: str | None
    vtcm_mb: int
    """Memory on the chip, which is no part of the RAM."""
    precision: str
    weight_sharing: bool
    shared_buffer: bool
    multi_contexts: bool
    spill_fill_bytes: int
    """Of the one buffer that shards share. Without ``multi_contexts`` it is 0, which says nothing."""


@dataclass(frozen=True)
class QnnContext:
    signature: int
    """Contexts with the same signature are loaded once."""
    binary: Extent
    target: QnnTarget | None


def read_contexts(source: ByteSource, methods: Iterable[Method]) -> dict[Extent, QnnContext]:
    """Read the contexts by blob. One without the wrapper is compiled on the device, and is left out."""
    partitions = {part.blob: part for method in methods for part in method.partitions if part.backend == QNN}
    contexts = {}
    for blob, partition in partitions.items():
        if blob.size <= WRAPPER_BYTES:
            continue
        magic, signature, size = WRAPPER.unpack(source.read(blob.start, WRAPPER.size))
        if magic == MAGIC and 0 < size <= blob.size - WRAPPER_BYTES:
            target = None
            if spec := partition.compile_specs.get(COMPILE_SPEC):
                with suppress(MalformedError):
                    target = _read_spec(Buffer(source, spec.start, spec.end).root(spec.start))
            contexts[blob] = QnnContext(signature, Extent(blob.start + WRAPPER_BYTES, size), target)
    return contexts


def _read_spec(root: FlatTable) -> QnnTarget:
    chip = root.table(0)
    backend = root.table(1)
    htp = chip and chip.table(1)
    options = backend and backend.table(1)
    model = _field(chip, 0, "i")
    architecture = _field(htp, 0, "i")
    return QnnTarget(
        chip=CHIPS.get(model, f"chip {model}"),
        processor=PROCESSORS.get(_field(backend, 0, "i"), "unknown"),
        htp_architecture=f"V{architecture}" if architecture else None,
        vtcm_mb=_field(htp, 1, "I"),
        precision="float16" if _field(options, 2, "i") == FLOAT16 else "quantized",
        weight_sharing=bool(_field(options, 8, "?")),
        shared_buffer=bool(_field(root, 7, "?")),
        multi_contexts=bool(_field(options, 7, "?")),
        spill_fill_bytes=max(_field(options, 0, "i"), 0),
    )


def _field(table: FlatTable | None, slot: int, code: str) -> int:
    return int(table.scalar(slot, code)) if table else 0
