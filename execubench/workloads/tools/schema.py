"""Functions as JSON Schema, and whether calls fit them."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from execubench.workloads.base import Tally, Unscored
from execubench.workloads.tools.calls import Call, ParsedCalls, read_reply

Function = Mapping[str, Any]
"""A ``name``, a ``description``, and ``parameters`` in JSON Schema."""

PYTHON_TYPES: dict[str, tuple[type, ...]] = {
    "string": (str,),
    "integer": (int,),
    "number": (int, float),
    "boolean": (bool,),
    "array": (list, tuple),
    "object": (dict,),
}


def names_of(functions: Sequence[Function]) -> list[str]:
    return [function["name"] for function in functions]


def read_calls(reply: str, functions: Sequence[Function]) -> ParsedCalls:
    """Read the calls in a reply. Where its syntax leaves that open, an argument is a string if its function says so."""
    reading = read_reply(reply, names_of(functions))
    properties = {function["name"]: function["parameters"].get("properties", {}) for function in functions}
    calls = []
    for call in reading.calls:
        types = {name: each.get("type") for name, each in properties.get(call.name, {}).items()}
        strings = {name: text for name, text in call.written.items() if types.get(name) == "string"}
        calls.append(replace(call, arguments={**call.arguments, **strings}))
    return replace(reading, calls=tuple(calls))


def validity(readings: Sequence[ParsedCalls], functions: Sequence[Function]) -> Tally | Unscored:
    """Tally, of the replies that try a call, those in which every call can be read and fits its function."""
    attempts = [reading for reading in readings if reading.attempted]
    if not attempts:
        return Unscored("No reply tried a call.")
    valid = [not each.broken and not any(misfit(call, functions) for call in each.calls) for each in attempts]
    return Tally(sum(valid), len(valid))


def misfit(call: Call, functions: Sequence[Function]) -> str | None:
    """Say why the call is not valid, if it is not."""
    schema = next((function["parameters"] for function in functions if function["name"] == call.name), None)
    if schema is None:
        return "there is no such function"
    if call.positional or not call.literal:
        return "each argument must be a literal with a name"
    properties = schema.get("properties", {})
    if missing := [name for name in schema.get("required", []) if name not in call.arguments]:
        return f"{missing[0]} is missing"
    for name, value in call.arguments.items():
        if name not in properties:
            return f"there is no parameter {name}"
        if not _fits(value, properties[name]):
            return f"{name} has the wrong type"
    return None


def _fits(value: Any, schema: Mapping[str, Any]) -> bool:
    """Say whether a value has exactly a schema's type: 10.0 and True are no integers.

    A schema with no type takes anything.
    """
    if "type" not in schema:
        return True
    if type(value) not in PYTHON_TYPES[schema["type"]]:
        return False
    if isinstance(value, dict):
        return all(_fits(part, schema.get("properties", {}).get(key, {})) for key, part in value.items())
    return not isinstance(value, list | tuple) or all(_fits(item, schema.get("items", {})) for item in value)
