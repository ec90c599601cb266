"""All that `execubench inspect` says of a file, as JSON values, and which devices it fits.

The file is named by a path, a Hub address or an inventory name. Only the last two load the Hub client.
"""

import math
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import asdict, dataclass
from pathlib import Path, PurePosixPath
from typing import Any

from execubench.errors import ExecubenchError, UnavailableError, choices_hint
from execubench.hub.files import HubFile, parse_hf_url, resolve_revision
from execubench.inspection.gpu import gpu_facts
from execubench.inspection.npu import estimate_facts, target_facts
from execubench.inspection.traps import find_traps
from execubench.models.files import TOKENIZERS, companion
from execubench.pte import memory
from execubench.pte.flatbuffer import ByteSource, open_file
from execubench.pte.llm import UnknownConventionError, find_convention, is_llm, variants
from execubench.pte.memory import Prediction, predict_peak
from execubench.pte.method import Constant, Method, Value
from execubench.pte.program import Program, parse_program
from execubench.pte.storage import PTD, PTE, DataFile, Extent, bundled_program, kind_of, parse_data_file

TOKENIZER = "tokenizer.json"

Json = dict[str, Any]

FORMAT_VERSION = 1
USUAL_WINDOWS = (2048, 4096, 8192, 16384, 32768)
HOW_TO_MEASURE = (
    "To measure the rest, read the process's PSS on the device (`adb shell dumpsys meminfo PID`, or Instruments on "
    "Apple's systems) before loading and while running. GPU and NPU buffers may lie outside PSS, so also note how far "
    "the system's free memory falls."
)


@dataclass(frozen=True)
class Opened:
    address: str
    source: ByteSource
    tokenizer_bytes: Callable[[], int | None]
    """Looks for the tokenizer that a run would take."""
    path: Path | None = None
    """None for a file on the Hub."""


@contextmanager
def open_address(spelling: str, store: Path | None = None) -> Iterator[Opened]:
    path = Path(spelling).expanduser()
    if spelling.lower().startswith("hf://"):
        yield _on_hub(f"hf://{spelling[5:]}")
    elif path.exists():
        with open_file(path) as source:
            tokenizer = companion(path.absolute(), *TOKENIZERS)
            yield Opened(str(path), source, lambda: tokenizer.stat().st_size if tokenizer else None, path)
    elif "://" in spelling:
        raise ExecubenchError("Web addresses can't be inspected. Write it as hf://owner/repo@revision/file.pte.")
    elif path.suffix.lower() in (".pte", ".bpte", ".ptd") or "/" in spelling:
        raise ExecubenchError(f"{spelling} does not exist. Give the path of a file, or hf://owner/repo@revision/file.")
    else:
        yield _in_inventory(spelling, store)


def _on_hub(url: str) -> Opened:
    file = parse_hf_url(url)
    if not file.path:
        raise ExecubenchError(f"{url} names no file. Write it as hf://owner/repo@revision/file.pte.")
    return _remote(resolve_revision(file), [str(PurePosixPath(file.path).with_name(TOKENIZER)), TOKENIZER])


def _in_inventory(name: str, store: Path | None) -> Opened:
    from execubench.models.inventory.pins import known_entries, pin_named

    if not (pin := pin_named(name, store)):
        hint = choices_hint(name, {entry.name for entry in known_entries(store)})
        raise ExecubenchError(f"{name!r} is neither a file nor a name in the inventory. {hint}")
    opened = _remote(HubFile(pin.repo, pin.revision, pin.file), [pin.tokenizer])
    if opened.source.size != pin.bytes:
        sizes = f"{opened.source.size:,} bytes, not the pinned {pin.bytes:,}"
        raise ExecubenchError(f"{opened.address} has {sizes}. Check the pin with `execubench models pins`.")
    return opened


def _remote(file: HubFile, tokenizers: list[str]) -> Opened:
    from execubench.hub.client import RemoteFile

    def tokenizer_bytes() -> int | None:
        for path in dict.fromkeys(tokenizers):
            with suppress(UnavailableError):
                return RemoteFile(file.sibling(path)).size
        return None

    return Opened(str(file), RemoteFile(file), tokenizer_bytes)


def inspect_file(
    address: str,
    data: Sequence[str] = (),
    window: int | None = None,
    store: Path | None = None,
    with_tokenizer: bool = False,
    qnn_library: Path | None = None,
) -> Json:
    """Describe a .pte, .bpte or .ptd. ``with_tokenizer`` predicts for an engine that holds the tokenizer."""
    with open_address(address, store) as opened:
        if kind_of(opened.source) != PTD:
            bundle = bundled_program(opened.source)
            program = parse_program(bundle or opened.source)
            data_files = []
            for name in data:
                with open_address(name) as file:
                    data_files.append(parse_data_file(file.source))
            found = _of_program(opened, program, data_files, window, with_tokenizer)
            found["prediction"] |= estimate_facts(program, None if bundle else opened.path, qnn_library)
            found["prediction"]["gpu"] = gpu_facts(program, bundle or opened.source)
            found["bundle"] = bundle and {"file_bytes": opened.source.size, "test_cases": bundle.test_cases}
            return found
        if data or window:
            raise ExecubenchError(f"{opened.source.name} is a .ptd file. Inspect its .pte, and pass it with --data.")
        return _of_data_file(opened.address, parse_data_file(opened.source))


def _of_program(
    opened: Opened, program: Program, data_files: list[DataFile], window: int | None, with_tokenizer: bool
) -> Json:
    methods = list(program.methods.values())
    tokenizer_bytes = opened.tokenizer_bytes() if is_llm(program) else None
    held_bytes = tokenizer_bytes if with_tokenizer else None
    prediction = predict_peak(program, held_bytes)
    return {
        **_of_file(opened.address, PTE, program),
        "metadata": {name: list(map(_literal, values)) for name, values in program.metadata.items()},
        "llm": _of_llm(program) if is_llm(program) else None,
        "qnn": target_facts(program),
        "methods": [_of_method(program, method, predict_peak(program, held_bytes, [method])) for method in methods],
        "shared": _shared(program),
        "external_data_bytes": sum(program.external_data.values()),
        "data_files": [_of_file(file.name, PTD, file) | {"entries": len(file.entries)} for file in data_files],
        "predicted_peak_bytes": prediction.peak_bytes,
        "prediction": {
            "provenance": "unknown" if prediction.peak_bytes is None else "derived",
            "formula": prediction.formula,
            "terms": prediction.terms,
            "running": prediction.running,
            "tokenizer_bytes": tokenizer_bytes,
            "lower_bound_bytes": prediction.lower_bound_bytes,
            "caller_cache_bytes": memory.caller_cache_bytes(methods),
            "reason": prediction.reason,
            "how_to_measure": HOW_TO_MEASURE if memory.opaque_backends(methods) else None,
            "other_windows": _other_windows(opened.source.name, program, prediction, window),
        },
        "warnings": [asdict(trap) for trap in find_traps(program, data_files, prediction)],
    }


def _of_data_file(address: str, file: DataFile) -> Json:
    return {
        **_of_file(address, PTD, file),
        "entries": len(file.entries),
        "methods": [],
        "predicted_peak_bytes": None,
        "prediction": {
            "provenance": "unknown",
            "formula": memory.FORMULA,
            "lower_bound_bytes": file.account.named_data,
            "reason": "A .ptd file holds only weights. Inspect its .pte, and pass this file with --data.",
        },
        "warnings": [],
    }


def _of_file(address: str, kind: str, file: Program | DataFile) -> Json:
    identity = {"format_version": FORMAT_VERSION, "file": address, "kind": kind.lstrip(".")}
    return {**identity, "file_bytes": file.size, "bytes": asdict(file.account)}


def _of_llm(program: Program) -> Json:
    named = variants(program)
    try:
        convention = find_convention(program, None if "forward" in named else next(iter(named), None))
    except UnknownConventionError as error:
        return {"convention": None, "description": f"execubench can't generate text with it: it is {error}"}
    choice = f". --method picks one of {', '.join(named)}" if named else ""
    return {"convention": asdict(convention), "description": f"a window of {convention.window:,}, {convention}{choice}"}


def _weights(program: Program, method: Method) -> dict[str, int]:
    """Count the weights in a method's XNNPACK partitions by precision, the commonest first."""
    counts = Counter[str]()
    for graph in program.graphs_of(method):
        counts.update(graph.weight_elements)
    return dict(counts.most_common())


def _of_method(program: Program, method: Method, alone: Prediction) -> Json:
    cache = method.kv_cache
    planned = method.planned_bytes
    return {
        "name": method.name,
        "inputs": list(map(_of_value, method.inputs)),
        "outputs": list(map(_of_value, method.outputs)),
        "planned_bytes": planned,
        "planned_buffers": method.planned_buffers,
        "kv_cache": cache and {**asdict(cache), "share_of_planned": cache.bytes / planned if planned else None},
        "caller_cache": method.caller_cache and asdict(method.caller_cache),
        "delegated_weights": _weights(program, method),
        "instructions": method.instructions,
        "operators": method.operators,
        "delegates": method.delegates,
        "delegate_calls": method.delegate_calls,
        "undelegated": method.kernel_calls,
        "predicted_peak_bytes": alone.peak_bytes,
    }


def _of_value(value: Value) -> Json:
    return asdict(value) | {"scalar": None if value.scalar is None else _literal(value.scalar)}


def _other_windows(name: str, program: Program, prediction: Prediction, window: int | None) -> list[Json]:
    methods = list(program.methods.values())
    own = {method.kv_cache.tokens for method in methods if method.kv_cache}
    if window and not own:
        raise ExecubenchError(
            f"No KV cache was found in the planned memory of {name}, so its window can't be varied. Leave out --window."
        )
    windows = [window] if window else [usual for usual in USUAL_WINDOWS if own and usual not in own]
    found = []
    for each in windows:
        change = memory.cache_change_bytes(methods, each)
        reason = memory.why_more_than_the_cache_changes(program) if change else None
        peak = None if reason or prediction.peak_bytes is None else prediction.peak_bytes + change
        least = prediction.lower_bound_bytes + change
        if reason and change < 0:  # Of its planned memory, only the cache is sure to stay.
            least -= sum(method.planned_bytes - method.kv_cache.bytes for method in methods if method.kv_cache)
        found.append({"window": each, "predicted_peak_bytes": peak, "lower_bound_bytes": least, "reason": reason})
    return found


def _literal(value: Constant) -> Constant:
    """Return a value as JSON can hold it. JSON has no infinity and no NaN."""
    return str(value) if isinstance(value, float) and not math.isfinite(value) else value


def _shared(program: Program) -> Json | None:
    """Return the bytes that several methods use, and the delegates and operators that all of them use."""
    if len(methods := list(program.methods.values())) < 2:
        return None
    is_hidden = program.named_data and memory.opaque_backends(
        methods
    )  # Only such a backend knows which named data it uses.
    return {
        "constants_bytes": _shared_bytes(set(method.constants) for method in methods),
        "delegate_blobs_bytes": _shared_bytes({part.blob for part in method.partitions} for method in methods),
        "named_data_bytes": None if is_hidden else _shared_bytes(_named_data(program, method) for method in methods),
        "delegates": sorted(set.intersection(*(set(method.delegates) for method in methods))),
        "operators": sorted(set.intersection(*(set(method.operators) for method in methods))),
    }


def _named_data(program: Program, method: Method) -> set[Extent]:
    keys = {key for graph in program.graphs_of(method) for key in graph.named_weights}
    return {program.named_data[key] for key in keys if key in program.named_data}


def _shared_bytes(uses: Iterable[set[Extent]]) -> int:
    users = Counter(extent for used in uses for extent in used)
    return sum(extent.size for extent, count in users.items() if count > 1)
