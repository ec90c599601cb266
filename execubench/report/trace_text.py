"""A trace for a terminal: of each raw line, the fields that the formula names."""

import re
from collections.abc import Iterator, Mapping
from typing import Any

STATISTICS = {
    "median": "the median of the values below, each:",
    "max": "the highest of the values below, each:",
    "mean": "the hits below over the tries below (a row that several jobs answered counts once):",
}
REPLY_SHOWN = 100


def trace_lines(traced: Mapping[str, Any]) -> Iterator[str]:
    value = f"null ({traced['reason']})" if traced["value"] is None else f"{traced['value']:.6g} {traced['unit']}"
    yield f"{traced['metric']} of {traced['cell']} = {value}  ({traced['provenance']}, n = {traced['n']})"
    if shared := traced.get("shared_from"):
        yield f"It was measured on {shared['device']}, as {shared['cell']}. Fingerprint: {shared['fingerprint']}"
        yield f"{shared['audited_rows']} rows were repeated in {', '.join(shared['audit_jobs'])}, with the same replies"
    if interval := traced["interval"]:
        yield f"95% interval {interval['low']:.6g} to {interval['high']:.6g} ({interval['method']})"
    yield f"It is {STATISTICS[traced['statistic']]}\n  {traced['formula']}"
    is_score = traced["statistic"] == "mean"
    names = ["reply"] if is_score else list(dict.fromkeys(re.findall(r"[a-z_]+", traced["formula"])))
    for source in traced["sources"]:
        yield f"\n{source['file']}\nsha256 {source['sha256']}"
        for observation in source["observations"]:
            yield _heading(observation, is_score)
            for line, record in zip(observation["lines"] or [None], observation["records"], strict=True):
                if fields := " ".join(_fields(record, names)):
                    yield f"    line {line}: {fields}" if line else f"    {fields}"


def _heading(observation: Mapping[str, Any], is_score: bool) -> str:
    value = f"{observation['value']:.6g}" + (f" of {observation['of']:g}" if is_score else "")
    remarks = [observation["row"] and f"row {observation['row']}", observation["detail"], *observation["flags"]]
    return f"  {value}" + (f"  ({'; '.join(filter(None, remarks))})" if any(remarks) else "")


def _fields(record: Mapping[str, Any], names: list[str]) -> Iterator[str]:
    flat: dict[str, Any] = {}
    levels = [record]
    for level in levels:
        for key, value in level.items():
            flat.setdefault(key, value)
            if isinstance(value, dict):
                levels.append(value)
    for name in ["t_ns", *names, *(["clocks"] if "current_khz" in names else [])]:
        if name in flat and not isinstance(value := flat[name], dict):
            cut = isinstance(value, str) and len(value) > REPLY_SHOWN
            yield f"{name}=...{value[-REPLY_SHOWN:]!r}" if cut else f"{name}={value!r}"


def comparison_trace_lines(traced: Mapping[str, Any]) -> Iterator[str]:
    yield f"{traced['metric']} of {traced['model']} on {traced['device']}, B over A = {traced['value']:.6g}"
    yield f"Interval {traced['low']:.6g} to {traced['high']:.6g}"
    yield f"It is {traced['formula']}"
    for number, pair in enumerate(traced["pairs"], 1):
        yield f"\npair {number}: a_ms={pair['a_ms']:.6g} b_ms={pair['b_ms']:.6g}"
        yield from (f"  {pair[side]['file']}\n  sha256 {pair[side]['sha256']}" for side in "ab")
