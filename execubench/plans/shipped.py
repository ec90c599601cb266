"""Checks on the data that ships with execubench."""

import json
import re
from collections.abc import Callable, Iterator
from functools import partial

from pydantic import ValidationError

from execubench.analysis.stages import derived_problems
from execubench.common.locations import packaged
from execubench.devices.phones import registry_problems
from execubench.engines.execuserve.app import releases
from execubench.environments import lock_file, runtime_pins
from execubench.errors import ExecubenchError
from execubench.models.inventory.pins import DEFAULT_MODEL, pin_named
from execubench.plans.load import load_plan, shipped_plans
from execubench.schemas.catalogue import RECORDS
from execubench.schemas.job import JobRecord
from execubench.schemas.request import RequestRecord
from execubench.store.records import read_record
from execubench.workloads.sources import source_pins

Check = Callable[[], list[str]]


def shipped_problems() -> dict[str, list[str]]:
    """List what is wrong with each shipped thing."""
    problems = {}
    for name, check in _checks():
        try:
            problems[name] = check()
        except (ExecubenchError, ValidationError, OSError) as error:
            problems[name] = [f"{name}: {error}"]
    return problems


def _checks() -> Iterator[tuple[str, Check]]:
    yield "runtime pins", _runtime_problems
    yield "model inventory", lambda: [] if pin_named(DEFAULT_MODEL) else ["the inventory lacks the default model"]
    yield "dataset pins", _dataset_problems
    yield "phone registry", registry_problems
    yield "ExecuServe releases", lambda: [] if releases() else ["no release of ExecuServe is listed"]
    yield from ((f"plan {name}", partial(_plan_problems, str(path))) for name, path in shipped_plans().items())
    yield from ((f"schema {name}", partial(_schema_problems, name)) for name in RECORDS)
    yield "example request", _example_problems


def _example_problems() -> list[str]:
    request, job = (packaged("schemas", "examples", f"{name}.json") for name in ("request", "job"))
    found = derived_problems(read_record(request, RequestRecord), read_record(job, JobRecord))
    return [f"{request}: {problem}" for problem in found]


def _runtime_problems() -> list[str]:
    pins = runtime_pins()
    unlocked = [
        each for each in pins.versions if f"executorch=={each} " not in lock_file(f"executorch-{each}").read_text()
    ]
    problems = [f"the lock of ExecuTorch {version} pins another version" for version in unlocked]
    if pins.default not in pins.versions:
        problems.append("the default runtime is not among the pinned versions")
    return problems


def _dataset_problems() -> list[str]:
    hashes = [(name, sha256) for name, pin in source_pins().items() for sha256 in pin.origins]
    return [f"{name}: {sha256!r} is no sha256" for name, sha256 in hashes if not re.fullmatch("[0-9a-f]{64}", sha256)]


def _plan_problems(path: str) -> list[str]:
    load_plan(path)
    return []


def _schema_problems(name: str) -> list[str]:
    read_record(packaged("schemas", "examples", f"{name}.json"), RECORDS[name])
    path = packaged("schemas", "json", f"{name}.schema.json")
    is_current = RECORDS[name].model_fields.keys() == json.loads(path.read_bytes())["properties"].keys()
    return [] if is_current else [f"{path}: is out of date; run `make schemas`"]
