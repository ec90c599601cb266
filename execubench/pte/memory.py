"""How far a process's memory grows when it loads and runs a program, derived from the file alone."""

from collections.abc import Sequence
from dataclasses import dataclass

from execubench.pte.delegates import XNNPACK, XnnpackGraph
from execubench.pte.method import Method
from execubench.pte.program import Program

# The fitted figures. docs/memory.md says to which files.
FIRST_RUN_MIB = 1
OWN_KERNELS_MIB = 2
TOKENIZER_FACTOR = 8

FORMULA = "tables + constants + planned + packed_weights + tokenizer + max(loading, running)"
TERMS = {
    "tables": "the program's own tables",
    "constants": "weights that no delegate took; less if they are mapped and can't be locked (ulimit -l)",
    "planned": "planned memory, with the KV cache",
    "packed_weights": "XNNPACK's packed copy of its weights",
    "tokenizer": f"{TOKENIZER_FACTOR} x the size of tokenizer.json (fitted)",
    "loading": "weights held twice while they are packed",
    "running": "what an execution adds:",
}
RUNNING = {
    "workspace": "the tensors that are alive together inside an XNNPACK partition",
    "indirection": "XNNPACK's pointers from each layer's output pixels to its input",
    "inputs_outputs": "the caller's inputs, and outputs that are not planned",
    "first_run": "kernel code and scratch (fitted)",
}
BACKEND_NAMES = {
    "QnnBackend": "QNN",
    "VulkanBackend": "Vulkan",
    "NeuropilotBackend": "MediaTek NeuroPilot",
    "CoreMLBackend": "Core ML",
    "MLXBackend": "MLX",
    "EthosUBackend": "Arm Ethos-U",
    "OpenvinoBackend": "OpenVINO",
}

# These read the cache where it lies. Other attention makes scores, masks and copies that are as long as the window.
IN_PLACE_ATTENTION = {"llama::custom_sdpa", "llama::custom_quantized_sdpa", "llama::sdpa_with_kv_cache"}
CACHE_COPIERS = {"quantized_decomposed::dequantize_per_token"}
EXPORT_AGAIN = "Export it with that window, and inspect that."


@dataclass(frozen=True)
class Prediction:
    peak_bytes: int | None
    lower_bound_bytes: int
    """The file's data, the planned memory, and a KV cache that the caller holds."""
    formula: str
    reason: str | None
    """Why there is no peak."""
    terms: dict[str, int]
    """The formula's terms in bytes. Empty where there is no peak."""
    running: dict[str, int]
    """The parts of that term."""


def predict_peak(
    program: Program, tokenizer_bytes: int | None = None, methods: Sequence[Method] | None = None
) -> Prediction:
    """Predict the growth of peak RSS over a process that has the runtime imported.

    Args:
        program: The file.
        tokenizer_bytes: The size of the tokenizer.json that the process also loads, if any.
        methods: Those that are loaded, each with planned memory of its own. By default, all.
    """
    loaded = list(program.methods.values()) if methods is None else methods
    planned = sum(method.planned_bytes for method in loaded)
    least = _stored_bytes(program, loaded) + planned
    cache = caller_cache_bytes(loaded)
    if reason := _why_unknown(program, loaded):
        return Prediction(None, least + cache, FORMULA, reason, {}, {})
    graphs = [graph for method in loaded for graph in program.graphs_of(method)]
    held = {
        "tables": program.account.program,
        "constants": program.account.constants + sum(sum(method.external_tensors.values()) for method in loaded),
        "planned": planned,
        "packed_weights": sum(graph.weight_bytes + graph.padding_bytes for graph in graphs),
    }
    lower_bound = min(least, sum(held.values())) + cache
    held["tokenizer"] = TOKENIZER_FACTOR * (tokenizer_bytes or 0)
    running = _running(graphs, loaded)
    temporary = {"loading": _loading_bytes(graphs), "running": sum(running.values())}
    peak = sum(held.values()) + max(temporary.values())
    return Prediction(peak, lower_bound, FORMULA, None, held | temporary, running)


def caller_cache_bytes(methods: Sequence[Method]) -> int:
    """Return the size of a KV cache that the caller holds. The methods share it."""
    return max((cache.bytes for method in methods if (cache := method.caller_cache)), default=0)


def opaque_backends(methods: Sequence[Method]) -> list[str]:
    """List the backends that allocate memory of which the file says nothing."""
    return sorted({backend for method in methods for backend in method.delegates} - {XNNPACK})


def _why_unknown(program: Program, loaded: Sequence[Method]) -> str | None:
    if opaque := opaque_backends(loaded):
        names = " and ".join(BACKEND_NAMES.get(backend, backend) for backend in opaque)
        return f"The file does not record the memory that {names} will allocate for itself."
    if any(partition.blob not in program.graphs for method in loaded for partition in method.partitions):
        return "An XNNPACK blob is damaged, or in a format that execubench does not know."
    if any(method.unbounded_tensors for method in loaded):
        return "Some tensors have no upper bound, so their memory depends on the input."
    return None


def _stored_bytes(program: Program, loaded: Sequence[Method]) -> int:
    parts = program.account
    blobs = sum(blob.size for blob in {partition.blob for method in loaded for partition in method.partitions})
    # Which method uses which named data is known for XNNPACK only, so it counts only if all are loaded.
    named = parts.named_data + sum(program.external_data.values()) if len(loaded) == len(program.methods) else 0
    return parts.program + parts.constants + blobs + named


def _loading_bytes(graphs: Sequence[XnnpackGraph]) -> int:
    """Return the most bytes that are in memory twice during loading.

    A partition's weights are released once all of them are packed. By then the later ones are not yet there.
    """
    excess = later = 0
    for graph in reversed(graphs):
        excess = max(excess, graph.weight_bytes - later)
        later += graph.weight_bytes + graph.padding_bytes
    return excess


def _running(graphs: Sequence[XnnpackGraph], loaded: Sequence[Method]) -> dict[str, int]:
    """Return what an execution adds.

    The caller holds the inputs, and any outputs that are not planned.
    """
    inputs = max((sum(value.bytes for value in method.inputs) for method in loaded), default=0)
    outputs = sum(value.bytes for method in loaded for value in method.outputs if not value.planned)
    own_kernels = OWN_KERNELS_MIB if any(method.kernel_calls for method in loaded) else 0
    return {
        "workspace": _workspace_bytes(graphs),
        "indirection": sum(graph.indirection_bytes for graph in graphs),
        "inputs_outputs": inputs + outputs,
        "first_run": (FIRST_RUN_MIB + own_kernels) * 2**20,
    }


def _workspace_bytes(graphs: Sequence[XnnpackGraph]) -> int:
    """Return the size of the workspace that the partitions share.

    When one needs more, the new workspace is zeroed before the old one is freed. By then the later partitions have no
    indirection buffers yet.
    """
    most = size = 0
    later = sum(graph.indirection_bytes for graph in graphs)
    for graph in graphs:
        later -= graph.indirection_bytes
        if graph.workspace_bytes > size:
            most = max(most, size + graph.workspace_bytes - later)
            size = graph.workspace_bytes
    return max(most, size)


def bounded_bytes(program: Program, method: Method, size: int | None = None) -> int:
    """Return the memory that a method's dynamic tensors take at their bounds, or only those of one size."""
    places = [place for place in method.bounded.places if size in (None, place.bytes)]
    planned = end = buffer = 0
    for place in sorted(places):
        end = end if place.buffer == buffer else 0
        planned += max(place.offset + place.bytes - max(place.offset, end), 0)
        buffer, end = place.buffer, max(end, place.offset + place.bytes)
    held = [*method.inputs, *(value for value in method.outputs if not value.planned)]
    callers = sum(value.bytes for value in held if value.dynamism == "bounded" and size in (None, value.bytes))
    graphs = [program.graphs[blob] for blob in method.bounded.blobs if blob in program.graphs]
    workspace = max((graph.workspace_bytes for graph in graphs), default=0)
    if size:
        return planned + callers + workspace // size * size
    return planned + callers + workspace + sum(graph.indirection_bytes for graph in graphs)


def cache_change_bytes(methods: Sequence[Method], window: int) -> int:
    """Return what another window would add to the KV caches, or take from them."""
    caches = [method.kv_cache for method in methods if method.kv_cache]
    return sum(cache.bytes_per_token * (window - cache.tokens) for cache in caches)


def why_more_than_the_cache_changes(program: Program) -> str | None:
    """Say why the cache alone does not give the memory for another window, if it does not."""
    cached = [method for method in program.methods.values() if method.kv_cache]
    if any(IN_PLACE_ATTENTION.isdisjoint(each.operators) or CACHE_COPIERS & set(each.operators) for each in cached):
        return f"Its attention has tensors besides the cache that grow with the window, or its square. {EXPORT_AGAIN}"
    if "get_max_context_len" not in program.metadata:
        return f"Its exporter ties the prefill chunk to the window, so its other tensors grow too. {EXPORT_AGAIN}"
    return None
