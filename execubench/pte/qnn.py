"""What a QNN delegate says of itself without Qualcomm's SDK: its wrapper and its compile spec."""

import struct
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass

from execubench.pte.flatbuffer import Buffer, FlatTable, MalformedError
from execubench.pte.method import Method, Partition
from execubench.pte.source import ByteSource
from execubench.pte.storage import Extent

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
            contexts[blob] = QnnContext(signature, Extent(blob.start + WRAPPER_BYTES, size), _target(source, partition))
    return contexts


def _target(source: ByteSource, partition: Partition) -> QnnTarget | None:
    if spec := partition.compile_specs.get(COMPILE_SPEC):
        with suppress(MalformedError):
            return _read_spec(Buffer(source, spec.start, spec.end).root(spec.start))
    return None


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
