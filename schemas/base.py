"""What all records share."""

import hashlib
import json
import re
from typing import Annotated, Any, Literal

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, ValidationError, model_validator
from pydantic_core import ErrorDetails

FORMAT_VERSION = 1
FIRST_VERSION = "0.1.0"
"""Of execubench. Its results do not name it."""

Sha256 = Annotated[str, Field(pattern=r"^[0-9a-f]{64}$")]
Text = Annotated[str, Field(min_length=1)]
# Bounded so that every count fits a 64-bit column.
Count = Annotated[int, Field(ge=0, lt=2**63)]
Positive = Annotated[int, Field(gt=0, lt=2**63)]
Duration = Annotated[float, Field(ge=0)]
Rate = Annotated[float, Field(gt=0)]
Celsius = Annotated[float, Field(ge=-40, le=150)]
AnyCase = BeforeValidator(lambda value: value.strip().lower() if isinstance(value, str) else value)
Version = Annotated[str, Field(pattern=r"^[0-9]{1,4}\.[0-9]{1,4}\.[0-9]{1,4}\S{0,40}$")]
Provenance = Literal["measured", "reported", "published", "derived", "unknown"]
# How pydantic names a member of a union, or a dictionary's key, in an error's location.
UNION_MEMBER = re.compile(r"(constrained-)?(bool|int|float|str)|[a-z-]*\[.*]")


class Model(BaseModel):
    """Immutable, with no unknown keys, NaN or infinity."""

    model_config = ConfigDict(
        frozen=True, extra="forbid", allow_inf_nan=False, use_attribute_docstrings=True, defer_build=True
    )


class Record(Model):
    """A document or line that is stored by itself."""

    format_version: Literal[1] = 1

    @model_validator(mode="before")
    @classmethod
    def _refuse_newer_formats(cls, data: Any) -> Any:
        version = data.get("format_version") if isinstance(data, dict) else None
        if isinstance(version, int) and version > FORMAT_VERSION:
            raise ValueError(
                f"format_version {version} is newer than this execubench reads ({FORMAT_VERSION}). Upgrade execubench"
            )
        return data


def require(condition: object, problem: str) -> None:
    """Fail a validator unless the condition holds. pydantic turns the error into one that names the record's field."""
    if not condition:
        raise ValueError(problem)


def digest(values: dict[str, Any]) -> str:
    """Return the sha256 of a model's values, as JSON has them."""
    return hashlib.sha256(json.dumps(values, sort_keys=True, separators=(",", ":")).encode()).hexdigest()


def first_error(error: ValidationError) -> ErrorDetails:
    """Return the error to name, at the keys and indexes that the user wrote."""
    # A misspelt key also leaves the right one missing, and the misspelling is the one to name.
    errors = sorted(error.errors(), key=lambda each: each["type"] != "extra_forbidden")
    if errors[0]["type"] == "extra_forbidden":
        return errors[0]
    for each in errors:
        each["loc"] = tuple(part for part in each["loc"] if not UNION_MEMBER.fullmatch(str(part)))
    # Each member of a union has its say. The one that got furthest is the one that was meant.
    field = errors[0]["loc"]
    alike = (each for each in errors if each["loc"][: len(field)] == field)
    return min(alike, key=lambda each: (each["type"].endswith("_type"), -len(each["loc"])))


def first_problem(error: ValidationError) -> str:
    first = first_error(error)
    return ": ".join(filter(None, [".".join(map(str, first["loc"])), first["msg"].removeprefix("Value error, ")]))
