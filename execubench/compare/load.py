"""A sweep's plan, from its file and its flags. Flags replace what the file says."""

import math
import re
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from pydantic import TypeAdapter, ValidationError

from execubench.compare.arms import arm_plan, parse_arm
from execubench.compare.work import checked_workload
from execubench.errors import ExecubenchError, choices_hint
from execubench.models.inventory.pins import DEFAULT
from execubench.options import Option
from execubench.plans.documents import PlanFolder, validated
from execubench.plans.located_yaml import Document, Location, is_plan_text, parse_yaml, read_yaml
from execubench.schemas.base import first_problem
from execubench.schemas.comparison import GATES, Arm, ComparedModel, ComparePlan, GateName, GateNames, Margins
from execubench.schemas.pairs import SIDES
from execubench.schemas.plan import WorkloadEntry

MARGIN_FLAGS = {"time": "margin", "outputs": "tolerance", "min_cosine": "min_cosine", "min_agreement": "min_agreement"}
MARGIN_FLAGS |= {
    name: f"{name}_margin" for name in ("prefill", "decode", "memory", "accuracy", "perplexity", "size", "energy")
}
OF_EVERY_MODEL = ("tokenizer", "chat_template", "method", "inputs", "sizes")


def plan_from_flags(
    plan: str | ComparePlan | None = None,
    *,
    a: str | None = None,
    b: str | None = None,
    models: Sequence[str] = (),
    workloads: Sequence[str] = (),
    skip_gates: Sequence[str] = (),
    looks: str | int | Sequence[int] | None = None,
    fixed_performance: bool = False,
    **flags: Any,
) -> ComparePlan:
    """Return the checked plan of `compare run`."""
    stated = _read(plan) if isinstance(plan, str) else dict(plan or {})
    arms: dict[str, Arm | None] = {
        side: stated.get(side) if text is None else parse_arm(text) for side, text in zip(SIDES, (a, b), strict=True)
    }
    if missing := [str(Option[side.upper()]) for side, arm in arms.items() if arm is None]:
        raise ExecubenchError(f"A comparison needs a baseline and a candidate. Add {' and '.join(missing)}.")
    every_model = {name: value for name in OF_EVERY_MODEL if (value := flags.pop(name, None))}
    every_model |= {"workloads": None} if workloads else {}
    every_model |= {"min_cosine": None} if "min_cosine" in flags else {}
    margins = take_margins(flags, stated)
    entries = [{"model": name} for name in dict.fromkeys(models)] or list(map(dict, stated.get("models", ())))
    entries = entries or [{"model": getattr(arms["a"], "model", None) or DEFAULT}]
    values = {
        **stated,
        **arms,
        **margins,
        **{name: value for name, value in flags.items() if value not in (None, ()) and value is not False},
        **({"looks": re.split(r"[,\s]+", looks.strip()) if isinstance(looks, str) else looks} if looks else {}),
        **({"workloads": workloads} if workloads else {}),
        "models": [each | every_model | {"model": name} for each in entries for name in _models(each["model"])],
        "skip_gates": list(dict.fromkeys([*stated.get("skip_gates", ()), *gates_named(skip_gates)])),
        "protocol": dict(stated.get("protocol", {})) | ({"fixed_performance": True} if fixed_performance else {}),
    }
    try:
        found = ComparePlan.model_validate(values)
    except ValidationError as error:
        raise ExecubenchError(f"{first_problem(error)}.") from None
    checked = [arm_plan(found, arm) for arm in (found.a, found.b)]
    once = list({each.model_dump_json(): each for each in found.models}.values())
    return found.model_copy(update={"models": once, "devices": checked[0].devices})  # With no serial number in it.


def gates_named(names: Sequence[str]) -> list[GateName]:
    gates: list[GateName] = []
    for name in (part for each in names for part in each.split(",")):
        try:
            gates += TypeAdapter(GateNames).validate_python(name)
        except ValidationError:
            hint = choices_hint(name, [gate.replace(" ", "-") for gate in GATES])
            raise ExecubenchError(f"--skip-gate: there is no gate {name!r}. {hint}") from None
    return list(dict.fromkeys(gates))


def take_margins(flags: dict[str, Any], stated: Mapping[str, Any] | None = None) -> dict[str, Any]:
    """Take the margins out of the flags, and return the ``stated`` plan's `margin` and `margins` with them."""
    stated = stated or {}
    given = {name: (flag, value) for name, flag in MARGIN_FLAGS.items() if (value := flags.pop(flag, None)) is not None}
    margins = {name: _margin(name, flag, str(value)) for name, (flag, value) in given.items()}
    margins |= {"smoke": margins["accuracy"]} if "accuracy" in margins else {}
    margin = margins.pop("time", stated.get("margin", ComparePlan.model_fields["margin"].default))
    return {"margin": margin, "margins": stated.get("margins", Margins()).model_copy(update=margins)}


def _margin(name: str, flag: str, text: str) -> float:
    """Read `5%` or `0.05`. A margin of time lies between 0 and 1; the others may be 0, or above 100%."""
    is_percent = text.endswith("%") and name not in ("outputs", "min_cosine")
    try:
        share = float(text.removesuffix("%")) / 100 if is_percent else float(text)
    except ValueError:
        share = math.nan
    advice = "write it as 5% or 0.05"
    if name in ("time", "prefill", "decode"):
        is_valid = 0 < share < 1
        advice = "a margin of time must be under 100%" if is_percent and share >= 1 else advice
    elif name == "outputs":
        is_valid = 0 <= share < math.inf
        advice = "write it as 0.001 or 1e-3"
    elif name == "min_cosine":
        is_valid = -1 <= share <= 1
        advice = "write it as 0.99. A cosine is at most 1"
    elif name == "min_agreement":
        is_valid = 0 <= share <= 1
        advice = "write it as 80% or 0.8"
    else:
        is_valid = 0 <= share < (math.inf if is_percent else 1)
    if not is_valid:
        raise ExecubenchError(f"--{flag.replace('_', '-')}: {advice}.")
    return share


def _models(name: str) -> list[str]:
    if not (folder := Path(name).expanduser()).is_dir():
        return [name]
    if found := sorted(str(file.absolute()) for file in folder.iterdir() if file.suffix.lower() == ".pte"):
        return found
    raise ExecubenchError(f"{name} holds no .pte file.")


def _read(given: str) -> dict[str, Any]:
    """Return the keys of a plan's file or text. Flags may give its arms and its models."""
    document = parse_yaml(given) if is_plan_text(given) else read_yaml(Path(given.strip()))
    folder = PlanFolder(document.path.absolute().parent)
    for side in (side for side in SIDES if isinstance(document.data.get(side), str)):
        try:
            document.data[side] = parse_arm(document.data[side], folder.folder)
        except ExecubenchError as error:
            raise document.error((side,), str(error)) from None
    defaults = {"a": {}, "b": {}, "models": [DEFAULT]}
    plan = validated(document, ComparePlan, defaults)
    models = [_model(each, folder, document, index) for index, each in enumerate(plan.models)]
    arms: dict[str, Arm] = {side: _arm(getattr(plan, side), folder) for side in SIDES}
    plan = plan.model_copy(update={**arms, "models": models, "workloads": folder.workloads(plan.workloads)})
    for location, entry in _workloads(plan):
        try:
            checked_workload(entry)
        except ExecubenchError as error:
            raise document.error(location, str(error)) from None
    return {key: value for key, value in plan if key not in defaults or document.data.get(key) is not None}


def _arm(arm: Arm, folder: PlanFolder) -> Arm:
    engines = {key: str(folder.path(path)) for key in ("aar", "apk", "runner") if (path := getattr(arm, key))}
    return arm.model_copy(update={**engines, "model": folder.folder_file_or_name(arm.model)})


def _model(entry: ComparedModel, folder: PlanFolder, document: Document, index: int) -> ComparedModel:
    data_dir = entry.data_dir and folder.path(entry.data_dir)
    if data_dir and not data_dir.is_dir():
        raise document.error(("models", index, "data_dir"), f"{entry.data_dir} is no folder.")
    own = {"workloads": folder.workloads(entry.workloads), "data_dir": data_dir and str(data_dir)}
    return folder.model(entry).model_copy(update={**own, "model": folder.folder_file_or_name(entry.model)})


def _workloads(plan: ComparePlan) -> Iterator[tuple[Location, WorkloadEntry]]:
    yield from ((("workloads", index), each) for index, each in enumerate(plan.workloads or ()))
    for number, model in enumerate(plan.models):
        yield from ((("models", number, "workloads", index), each) for index, each in enumerate(model.workloads or ()))
