"""An arm from its spelling, with its name and its own plan.

An arm is spelled `1.5.1`, `app.apk`, `build/llama_main`, `other.pte`, or `runner=build,env.NAME=1`.
"""

import re
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from execubench.common.text import without_local_names
from execubench.compare.work import checked_workload
from execubench.errors import ExecubenchError, choices_hint
from execubench.models.files import file_label
from execubench.options import Option
from execubench.plans.load import checked_plan
from execubench.schemas.base import first_problem
from execubench.schemas.comparison import Arm, ComparePlan
from execubench.schemas.plan import ModelEntry, Plan, WorkloadEntry

VERSION = re.compile(r"v?([0-9]+\.[0-9]+\.[0-9]+\S*)")
KEYS = ("runtime", "engine", "runner", "aar", "apk", "threads", "model")


def parse_arm(text: str, folder: Path = Path()) -> Arm:
    """Read an arm, whose paths start from ``folder``."""
    values: dict[str, Any] = {"env": {}, "options": {}}
    for part in [text] if (folder / text).exists() else re.split(r",(?=\s*[\w.]+=)", text):
        key, value = _keyed(part.strip(), folder)
        if key == "defaults":
            continue
        if key.startswith("env."):
            values["env"][key[4:]] = value
        elif key.startswith("option."):
            values["options"][key.removeprefix("option.")] = value
        else:
            path = folder / Path(value).expanduser()
            values[key] = str(path.absolute()) if key in ("runner", "aar", "apk", "model") and path.exists() else value
    try:
        return Arm.model_validate(values)
    except ValidationError as error:
        raise ExecubenchError(f"The arm {text!r} is wrong at {first_problem(error)}.") from None


def _keyed(part: str, folder: Path) -> tuple[str, str]:
    path = folder / Path(part).expanduser()
    if not path.exists() and (pair := re.fullmatch(r"([\w.]+)=(.*)", part, re.DOTALL)):
        group, dot, name = pair[1].partition(".")
        if dot and group.lower() in ("env", "option"):
            return f"{group.lower()}.{name}", pair[2]
        if pair[1].lower() not in KEYS:
            hint = choices_hint(pair[1], [*KEYS, "env.NAME", "option.BACKEND.NAME"])
            raise ExecubenchError(f"An arm has no key {pair[1]!r}. {hint}")
        return pair[1].lower(), pair[2]
    if path.suffix.lower() == ".apk":
        return "apk", part
    if path.suffix.lower() == ".aar" or (path / "jni").is_dir():
        return "aar", part
    if path.suffix.lower() == ".pte" or (path.is_dir() and any(path.glob("*.pte"))):
        return "model", part
    if part.lower() == "default":
        return "defaults", ""
    if version := VERSION.fullmatch(part):
        return "runtime", version[1]
    if part and path.exists():
        return "runner", part
    raise ExecubenchError(f"The arm {part!r} is no version and no file. Write it as 1.5.1, a path, or threads=4.")


def arm_plan(plan: ComparePlan, arm: Arm) -> Plan:
    """Return an arm's plan. An arm is a plain plan, and is checked as one."""
    if plan.reinstall and not (plan.a.apk or plan.b.apk):
        raise ExecubenchError(f"Neither arm is an APK. Leave out {Option.REINSTALL}.")
    if arm.env and arm.apk:
        raise ExecubenchError("An app takes no environment variables. Leave them out of that arm.")
    if any(each.reference for each in plan.models):
        raise ExecubenchError("In a comparison A is the reference, so a model takes no other. Leave `reference` out.")
    settings: dict[str, Any] = {
        "runner": arm.runner,
        "runner_env": arm.env,
        "backend_options": arm.options,
        "aar": arm.aar,
        "apk": arm.apk,
        "reinstall": plan.reinstall and bool(arm.apk),
        "threads": arm.threads or plan.threads,
    }
    settings["engine"] = arm.engine or (None if arm.runner or arm.aar or arm.apk else plan.engine)
    shared = {"models": [each.entry for each in plan.models], "devices": plan.devices, "protocol": plan.protocol}
    named = [entry for each in (plan, *plan.models) for entry in getattr(each, "workloads", None) or ()]
    workloads = [WorkloadEntry(name="speed", profile=plan.profile or None), *map(checked_workload, named)]
    runtimes = [arm.runtime] if arm.runtime else []
    return checked_plan(Plan.model_validate({**shared, **settings, "workloads": workloads, "runtimes": runtimes}))


def model_of(arm: Arm, entry: ModelEntry) -> ModelEntry:
    if arm.model is None:
        return entry
    other = Path(arm.model)
    return entry.model_copy(update={"model": str(other / Path(entry.model).name) if other.is_dir() else arm.model})


def arm_labels(a: Arm, b: Arm) -> tuple[str, str]:
    """Name both arms. Files of one name get the first folder in which their paths differ."""
    return _label(a, b), _label(b, a)


def _label(arm: Arm, other: Arm) -> str:
    """Name an arm without its folders, which belong to one machine."""
    runner = arm.runner and file_label(arm.runner, other.runner, 1 if Path(arm.runner).is_dir() else 2)
    parts = [
        arm.runtime and f"ExecuTorch {arm.runtime}",
        arm.engine,
        runner,
        *(f"{name}={value}" for name, value in (arm.env | arm.options).items()),
        arm.aar and file_label(arm.aar, other.aar),
        arm.apk and file_label(arm.apk, other.apk),
        arm.model and file_label(arm.model, other.model),
        arm.threads and f"{arm.threads} thread{'s' * (arm.threads != 1)}",
    ]
    return without_local_names(", ".join(map(str, filter(None, parts)))) or "the defaults"
