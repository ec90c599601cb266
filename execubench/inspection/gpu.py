"""Estimates what a program allocates through Vulkan."""

from typing import Any

from execubench.pte.delegates import VULKAN
from execubench.pte.flatbuffer import ByteSource, MalformedError
from execubench.pte.program import Program
from execubench.pte.vulkan import read_graph

TERMS = {
    "weights": "as the file holds them",
    "tensors": "those of each partition, which share memory as the export planned",
    "staging": "buffers for each partition's inputs and outputs",
    "loading": "weights that wait in a buffer until they are packed",
    "blocks": "what the allocator's blocks leave unused",
}
LOW_TERMS = ("weights", "tensors", "staging")
FORMULA = f"low = {' + '.join(LOW_TERMS)}; high = low + loading + blocks"
NOTE = "It leaves out an operator's own scratch tensors, and the driver's memory. `run` measures gpu_memory_mib."
BLOCK_BYTES = 4 * 2**20


def gpu_facts(program: Program, source: ByteSource) -> dict[str, Any] | None:
    """Return the estimate with all methods loaded. None if the program does not use Vulkan."""
    if VULKAN not in program.backends:
        return None
    blobs = [part.blob for each in program.methods.values() for part in each.partitions if part.backend == VULKAN]
    try:
        by_blob = {blob: read_graph(source, blob) for blob in set(blobs)}
    except MalformedError as error:
        return {"estimate_bytes": None, "note": f"A Vulkan partition is damaged, or in a newer format: {error}."}
    graphs = [by_blob[blob] for blob in blobs]
    terms = {
        "weights": sum(each.weight_bytes for each in graphs),
        "tensors": sum(each.tensor_bytes for each in graphs),
        "staging": sum(each.staging_bytes for each in graphs),
        "loading": max(each.weight_bytes for each in graphs),
        "blocks": 2 * BLOCK_BYTES,
    }
    sizes = [sum(terms[name] for name in LOW_TERMS), sum(terms.values())]
    return {"estimate_bytes": sizes, "formula": FORMULA, "terms": terms, "note": NOTE}
