"""BFCL's parts as rows."""

from collections.abc import Mapping
from contextlib import AbstractContextManager
from dataclasses import dataclass
from functools import cache
from typing import Any

from execubench.common.child import Channel
from execubench.environments import grader_process
from execubench.schemas.workload import DatasetIdentity, Row
from execubench.workloads.tools.functions import Function

IRRELEVANCE = "irrelevance"
MULTI_TURN = "multi_turn_base"
PARTS = ("simple_python", "multiple", "parallel", "parallel_multiple", IRRELEVANCE, MULTI_TURN)
# The grader limits processor time itself. This only ends the wait for one that is stuck.
GRADER_TIMEOUT_S = 600
JSON_TYPES = {"dict": "object", "float": "number", "tuple": "array", "any": "string"}


@dataclass(frozen=True)
class Category:
    identity: DatasetIdentity
    rows: list[Row]


def bfcl_process() -> AbstractContextManager[Channel]:
    return grader_process("execubench.isolated.graders.bfcl")


@cache
def load_part(part: str) -> Category:
    with bfcl_process() as grader:
        loaded = grader.call({"operation": "load", "part": part}, GRADER_TIMEOUT_S)
    origin = f"the bfcl-eval {loaded['version']} wheel, BFCL_v4_{part}"
    identity = DatasetIdentity(name=f"bfcl:{part}", sha256=loaded["sha256"], origin=origin, licence="Apache-2.0")
    return Category(identity, [_row(part, record) for record in loaded["rows"]])


def _row(part: str, record: Mapping[str, Any]) -> Row:
    data = {
        "part": part,
        "turns": [message["content"] for (message,) in record["question"]],
        # A multi-turn function also describes its response, which would nearly double the prompt.
        "functions": [{key: each[key] for key in ("name", "description", "parameters")} for each in record["function"]],
        "answers": record["ground_truth"],
    }
    if part == MULTI_TURN:
        data["scenario"] = {key: record[key] for key in ("id", "initial_config", "involved_classes")}
    return Row(id=record["id"], bucket=part, data=data)


def offered_functions(row: Row) -> list[Function]:
    """Return a row's functions as a model is offered them.

    A row keeps BFCL's own type names for the checker. Models are trained on JSON Schema's.
    """
    return [{**function, "parameters": _json_schema(function["parameters"])} for function in row.data["functions"]]


def _json_schema(schema: Mapping[str, Any]) -> dict[str, Any]:
    converted = dict(schema)
    if "type" in schema:
        converted["type"] = JSON_TYPES.get(schema["type"], schema["type"])
    if "properties" in schema:
        converted["properties"] = {name: _json_schema(each) for name, each in schema["properties"].items()}
    if "items" in schema:
        converted["items"] = _json_schema(schema["items"])
    return converted
