"""An inspection as text for a terminal."""

import json
import textwrap
from collections.abc import Iterable, Iterator, Sequence

from execubench.inspection.facts import Json
from execubench.inspection.gpu import TERMS as GPU_TERMS
from execubench.inspection.npu import TERMS as NPU_TERMS
from execubench.pte.memory import RUNNING, TERMS
from execubench.pte.method import Value

WIDTH = 110
MAX_LISTED = 24
MAX_METADATA_CHARACTERS = 80


def describe(found: Json) -> str:
    sections: list[Iterable[str]] = [_parts(found)]
    if found["kind"] == "ptd":
        sections.append(_paragraph(found["prediction"]["reason"]))
    else:
        sections += [*map(_parts, found["data_files"]), _metadata(found["metadata"]), _kind(found)]
        sections += _methods(found["methods"])
        sections += [_shared(found), _unknown_peak(found) if found["predicted_peak_bytes"] is None else _peak(found)]
        prediction = found["prediction"]
        if npu := prediction["estimate"]:
            sections.append(_estimate("NPU", prediction["estimate_bytes"], npu, NPU_TERMS))
        if gpu := prediction["gpu"]:
            sections.append(_estimate("GPU", gpu["estimate_bytes"], gpu, GPU_TERMS))
        sections += map(_fit, found.get("devices", []))
        sections += [_paragraph(f"Warning: {warning['message']}") for warning in found["warnings"]]
    return "\n\n".join(filter(None, ("\n".join(section) for section in sections)))


def _fit(device: Json) -> list[str]:
    window = device["largest_window"]
    largest = f" Of the windows above, {window:,} is the largest that fits." if window else ""
    return _paragraph(f"{device['name']}: {device['verdict']} (derived). {device['reason']}{largest}")


def _size(count: int) -> str:
    if abs(count) < 2**10:
        return f"{count} B"
    return f"{count / 2**10:.1f} KiB" if abs(count) < 2**20 else f"{count / 2**20:,.1f} MiB"


def _paragraph(text: str, indent: str = "") -> list[str]:
    return textwrap.wrap(text, WIDTH, initial_indent=indent, subsequent_indent="  ", break_on_hyphens=False)


def _field(label: str, text: str) -> list[str]:
    start = f"  {label:<16}"
    return textwrap.wrap(text, WIDTH, initial_indent=start, subsequent_indent=" " * len(start), break_long_words=False)


def _listed(items: Iterable[str]) -> str:
    every = list(items)
    rest = f", and {len(every) - MAX_LISTED} more" if len(every) > MAX_LISTED else ""
    return ", ".join(every[:MAX_LISTED]) + rest or "none"


def _one_line(name: str) -> str:
    return " ".join(name.split())


def _parts(file: Json) -> Iterator[str]:
    entries = f", {file['entries']} entries" if "entries" in file else ""
    yield f"{file['file']}: {_size(file['file_bytes'])} ({file['file_bytes']:,} bytes){entries}"
    yield from (f"  {part.replace('_', ' '):<16}{size:>15,}" for part, size in file["bytes"].items() if size)


def _metadata(metadata: Json) -> Iterator[str]:
    if metadata:
        yield "Metadata"
    for name, values in metadata.items():
        text = ", ".join(json.dumps(value, ensure_ascii=False) for value in values)
        yield f"  {_one_line(name):<23} {text[:MAX_METADATA_CHARACTERS]}{'...' * (len(text) > MAX_METADATA_CHARACTERS)}"


def _kind(found: Json) -> Iterator[str]:
    if bundle := found["bundle"]:
        cases = _listed(f"{count} for {_one_line(method)}" for method, count in bundle["test_cases"].items())
        yield from _paragraph(f"Bundled program of {bundle['file_bytes']:,} bytes, with test cases: {cases}.")
    if found["llm"]:
        yield from _paragraph(f"LLM: {found['llm']['description']}.")
    if qnn := found["qnn"]:
        parts = [f"{qnn['shards']} shard(s) for a method", f"{qnn['contexts']} compiled context(s)"]
        if "chip" in qnn:
            processor = " ".join(filter(None, [qnn["processor"], qnn["htp_architecture"]]))
            parts = [qnn["chip"], processor, f"{qnn['vtcm_mb']} MB of VTCM", qnn["precision"], *parts]
            parts += [name.replace("_", " ") for name in ("weight_sharing", "shared_buffer") if qnn[name]]
        yield from _paragraph(f"QNN: {', '.join(parts)}.")


def _estimate(where: str, sizes: Sequence[int] | None, estimate: Json, terms: dict[str, str]) -> Iterator[str]:
    if not sizes:
        yield from _paragraph(f"No estimate for the {where}. {estimate['note']}")
        return
    low, high = sizes
    yield f"Estimate for the {where}: {_size(low)} to {_size(high)} (derived)"
    yield from _paragraph(estimate["formula"], "  ")
    yield from (f"  {term:<16}{_size(size):>12}  {terms[term]}" for term, size in estimate["terms"].items())
    yield from _paragraph(estimate["note"], "  ")


def _methods(methods: Sequence[Json]) -> list[Iterable[str]]:
    """Describe the methods. Methods that differ in nothing but their names are shown once."""
    alike: dict[tuple[str, ...], list[str]] = {}
    for method in methods:
        alike.setdefault(tuple(_method(method, len(methods) > 1)), []).append(method["name"])
    return [[*_paragraph(f"Method{'s' * (len(names) > 1)} {_listed(names)}"), *body] for body, names in alike.items()]


def _method(method: Json, one_of_many: bool) -> Iterator[str]:
    for side in ("inputs", "outputs"):
        yield from _field(side, _listed(str(Value(**value)) for value in method[side]))
    yield from _field("planned memory", f"{_size(method['planned_bytes'])} (buffers {method['planned_buffers']})")
    if cache := method["kv_cache"]:
        share = f", {cache['share_of_planned']:.0%} of planned memory" if cache["share_of_planned"] else ""
        extent = f"{cache['tokens']:,} tokens at {cache['bytes_per_token']:,} bytes each"
        yield from _field("KV cache", f"{_size(cache['bytes'])}{share}: {extent}")
    if cache := method["caller_cache"]:
        yield from _field("KV cache", f"{_size(cache['bytes'])}, held by the caller: {cache['tokens']:,} tokens")
    total = method["instructions"]
    left = method["undelegated"]
    calls = f" ({method['delegate_calls']:,} of {total:,} instructions)" if method["delegates"] else ""
    yield from _field("delegates", _listed(method["delegates"]) + calls)
    if weights := method["delegated_weights"]:
        shares = (f"{precision} ({count / (sum(weights.values()) or 1):.1%})" for precision, count in weights.items())
        yield from _field("their weights", _listed(shares))
    yield from _field("undelegated", _listed(f"{operator}({count})" for operator, count in left.items()))
    if one_of_many and method["predicted_peak_bytes"] is not None:
        yield from _field("peak, alone", f"{_size(method['predicted_peak_bytes'])} (derived)")


def _shared(found: Json) -> Iterator[str]:
    if not (shared := found["shared"]):
        return
    named = shared["named_data_bytes"]
    pool = f"one pool of {_size(found['bytes']['named_data'])} for all; only the backend knows who uses what"
    yield f"Shared among the {len(found['methods'])} methods"
    yield from _field("constants", _size(shared["constants_bytes"]))
    yield from _field("named data", pool if named is None else _size(named))
    yield from _field("delegate blobs", _size(shared["delegate_blobs_bytes"]))
    yield from _field("used by all", _listed(shared["delegates"] + shared["operators"]))


def _peak(found: Json) -> Iterator[str]:
    prediction = found["prediction"]
    scope = ", with all methods loaded" if found["shared"] else ""
    yield f"Predicted peak memory: {_size(found['predicted_peak_bytes'])} (derived{scope})"
    yield f"  = {prediction['formula']}"
    for term, size in prediction["terms"].items():
        missing = term == "tokenizer" and not size
        yield f"  {term:<16}{_size(size):>12}  {'none in the process that runs the model' if missing else TERMS[term]}"
    for part, size in prediction["running"].items():
        yield f"    {part:<14}{_size(size):>12}  {RUNNING[part]}"
    yield from _windows(prediction, "predicted_peak_bytes", "")


def _unknown_peak(found: Json) -> Iterator[str]:
    prediction = found["prediction"]
    yield "Predicted peak memory: unknown"
    yield from _paragraph(prediction["reason"], "  ")
    if prediction["how_to_measure"]:
        yield "  Planned buffers of [0, 0] are expected where a backend runs it all. They mean unknown, not zero."
    held = " + the caller's KV cache" if prediction["caller_cache_bytes"] else ""
    yield f"  Lower bound: {_size(prediction['lower_bound_bytes'])} (derived: the file's data + planned memory{held})"
    yield from _windows(prediction, "lower_bound_bytes", "at least ")
    yield from _paragraph(prediction["how_to_measure"] or "", "  ")


def _windows(prediction: Json, figure: str, qualifier: str) -> Iterator[str]:
    others = prediction["other_windows"]
    if reason := next(filter(None, (other["reason"] for other in others)), None):
        yield from _paragraph(f"No figure for another window. {reason}", "  ")
        return
    for other in others:
        yield f"  Exported with a window of {other['window']:,}: {qualifier}{_size(other[figure])}"
