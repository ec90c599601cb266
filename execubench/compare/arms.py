"""A sweep's plan from its flags, and each arm's own plan.

An arm is spelled `1.5.1`, `app.apk`, `build/llama_main`, `other.pte`, or `runner=build,env.NAME=1`.
"""

import math
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from execubench.common.text import without_local_names
from execubench.errors import ExecubenchError, choices_hint
from execubench.models.files import file_label
from execubench.models.inventory.pins import DEFAULT
from execubench.plans.load import checked_plan
from execubench.schemas.base import first_problem
from execubench.schemas.comparison import Arm, ComparePlan, Margins
from execubench.schemas.plan import ModelEntry, Plan, WorkloadEntry

VERSION = re.compile(r"v?([0-9]+\.[0-9]+\.[0-9]+\S*)")
KEYS = ("runtime", "engine", "runner", "apk", "threads", "model")
MARGIN_FLAGS = {"time": "margin", "outputs": "tolerance"} | {
    name: f"{name}_margin" for name in ("prefill", "decode", "memory", "accuracy", "size")
}


def parse_arm(text: str) -> Arm:
    values: dict[str, Any] = {"env": {}, "options": {}}
    for part in [text] if Path(text).exists() else re.split(r",(?=\s*[\w.]+=)", text):
        key, value = _keyed(part.strip())
        if key == "defaults":
            continue
        if key.startswith("env."):
            values["env"][key[4:]] = value
        elif key.startswith("option."):
            values["options"][key.removeprefix("option.")] = value
        else:
            is_path = key in ("runner", "apk", "model") and Path(value).expanduser().exists()
            values[key] = str(Path(value).expanduser().absolute()) if is_path else value
    try:
        return Arm.model_validate(values)
    except ValidationError as error:
        raise ExecubenchError(f"The arm {text!r} is wrong at {first_problem(error)}.") from None


def _keyed(part: str) -> tuple[str, str]:
    path = Path(part).expanduser()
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
        raise ExecubenchError("--reinstall is for an arm that is an APK, and neither is one. Leave it out.")
    if arm.env and arm.apk:
        raise ExecubenchError("An app takes no environment variables. Leave them out of that arm.")
    settings: dict[str, Any] = {
        "runner": arm.runner,
        "runner_env": arm.env,
        "backend_options": arm.options,
        "apk": arm.apk,
        "reinstall": plan.reinstall and bool(arm.apk),
        "threads": arm.threads or plan.threads,
    }
    settings["engine"] = arm.engine or (None if arm.runner or arm.apk else plan.engine)
    shared = {name: getattr(plan, name) for name in ("models", "devices", "protocol")}
    workloads = [WorkloadEntry(name="speed"), *plan.quality]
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
        arm.apk and file_label(arm.apk, other.apk),
        arm.model and file_label(arm.model, other.model),
        arm.threads and f"{arm.threads} thread{'s' * (arm.threads > 1)}",
    ]
    return without_local_names(", ".join(map(str, filter(None, parts)))) or "the defaults"


def plan_from_flags(
    *,
    a: str,
    b: str,
    models: Sequence[str] = (),
    workloads: Sequence[str] = (),
    rows: int | None = None,
    looks: str | int | Sequence[int] | None = None,
    fixed_performance: bool = False,
    **flags: Any,
) -> ComparePlan:
    arms = {"a": parse_arm(a), "b": parse_arm(b)}
    every_model = {name: flags.pop(name, None) for name in ("tokenizer", "chat_template", "method", "inputs", "sizes")}
    named = [each for name in models or [arms["a"].model or DEFAULT] for each in _models(name)]
    values = {
        **arms,
        **{name: value for name, value in flags.items() if value not in (None, ())},
        **({"looks": re.split(r"[,\s]+", looks.strip()) if isinstance(looks, str) else looks} if looks else {}),
        "models": [{"model": name, **every_model} for name in dict.fromkeys(named)],
        "quality": [{"name": name, "rows": rows} for name in workloads or ["smoke"]],
        "protocol": {"fixed_performance": fixed_performance},
    }
    try:
        plan = ComparePlan.model_validate(values)
    except ValidationError as error:
        raise ExecubenchError(f"{first_problem(error)}.") from None
    checked = [arm_plan(plan, arm) for arm in arms.values()]
    return plan.model_copy(update={"devices": checked[0].devices})  # With no serial number in it.


def take_margins(flags: dict[str, Any]) -> dict[str, Any]:
    """Take the margins out of the flags, and return them as a plan's `margin` and `margins`."""
    given = {name: (flag, value) for name, flag in MARGIN_FLAGS.items() if (value := flags.pop(flag, None)) is not None}
    margins = {name: _margin(name, flag, str(value)) for name, (flag, value) in given.items()}
    return {"margin": margins.pop("time", 0.05), "margins": Margins(**margins)}


def _margin(name: str, flag: str, text: str) -> float:
    """Read `5%` or `0.05`. A margin of time lies between 0 and 1; the others may be 0, or above 100%."""
    is_percent = text.endswith("%") and name != "outputs"
    try:
        share = float(text.removesuffix("%")) / 100 if is_percent else float(text)
    except ValueError:
        share = math.nan
    is_of_time = name in ("time", "prefill", "decode")
    most = math.inf if name == "outputs" or (is_percent and not is_of_time) else 1
    if 0 <= share < most and (share or not is_of_time):
        return share
    advice = "write it as 0.001 or 1e-3" if name == "outputs" else "write it as 5% or 0.05"
    advice = "a margin of time must be under 100%" if is_percent and is_of_time and share >= 1 else advice
    raise ExecubenchError(f"--{flag.replace('_', '-')}: {advice}.")


def _models(name: str) -> list[str]:
    if not (folder := Path(name).expanduser()).is_dir():
        return [name]
    if found := sorted(str(file.absolute()) for file in folder.iterdir() if file.suffix.lower() == ".pte"):
        return found
    raise ExecubenchError(f"{name} holds no .pte file.")
