"""Plans from files and from flags."""

import logging
import os
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

from pydantic import ValidationError

from execubench.common.locations import packaged
from execubench.devices.phones import farm_phones
from execubench.devices.registry import checked_device, kind_of
from execubench.engines.registry import named_engine
from execubench.environments import pinned_version
from execubench.errors import ExecubenchError, choices_hint
from execubench.options import Option
from execubench.plans.assembly import all_devices, tracks_of
from execubench.plans.documents import PlanFolder, problem_in, validated
from execubench.plans.located_yaml import Location, is_plan_text, parse_yaml, read_yaml
from execubench.schemas.base import first_error
from execubench.schemas.plan import (
    ModelEntry,
    Plan,
    Track,
    WorkloadEntry,
)
from execubench.workloads.base import require_at_most
from execubench.workloads.registry import checked_entry, find_workload

log = logging.getLogger(__name__)

MAX_JOBS = 100_000
DEFAULT_PLAN = "quick"
PROFILED_SHAPE = {"prompt_tokens": 128, "steps": 64}
ANY_PHONE = "farm:pixel-10"
# Flags that go only to the workloads that take them, each with a workload that does.
OPTIONAL_SETTINGS = {
    "max_kl": "fidelity",
    "min_cosine": "fidelity",
    "profile": "speed",
    "profile_at": "speed",
    "image": "speed",
    "audio": "speed",
    "language": "transcribe",
    **dict.fromkeys(("minutes", "pause_s", "fps"), "sustained"),
}

Section = TypeVar("Section", Plan, Track)


def shipped_plans() -> dict[str, Path]:
    return {
        path.stem: path for path in sorted(packaged("data").glob("*/*.yaml")) if path.parent.name in ("plans", "pilot")
    }


def load_plan(name: str) -> Plan:
    """Load a file, a shipped plan by its name, or a plan's text. Paths in a file start from its own folder."""
    document = parse_yaml(name) if is_plan_text(name) else read_yaml(_plan_file(name.strip()))
    plan = _anchored(validated(document, Plan), PlanFolder(document.path.absolute().parent))
    for location, check in _name_checks(plan):
        try:
            check()
        except ExecubenchError as error:
            raise document.error(location, str(error)) from None
    return plan


def _plan_file(name: str) -> Path:
    if os.path.isfile(name):  # noqa: PTH113  Path.is_file raises for a name that is too long.
        return Path(name)
    if shipped := shipped_plans().get(re.sub(r"^data/(plans|pilot)/|\.yaml$", "", name.lower())):
        return shipped
    hint = (
        f"Name a model with {Option.MODEL}." if name.lower().endswith(".pte") else choices_hint(name, shipped_plans())
    )
    raise ExecubenchError(f"{name!r:.200} is neither a plan file nor a shipped plan. {hint}")


def checked_plan(plan: Plan) -> Plan:
    """Return the plan with every name known, spelled as records spell it, and given once. It holds no serial number."""
    for _, check in _name_checks(plan):
        check()
    if plan.apk and set(map(kind_of, all_devices(plan))) == {"host"}:
        raise ExecubenchError(f"An APK runs only on a phone. Add {Option.DEVICE.set_to('adb')}.")
    if plan.precision and "farm" in map(kind_of, all_devices(plan)):
        raise ExecubenchError("A precision would buy runs that no gate has seen. For Device Farm, set replicates.")
    tracks = [_spelled(track) for track in plan.tracks]
    spelled = _spelled(plan).model_copy(update={"runtimes": list(dict.fromkeys(plan.runtimes)), "tracks": tracks})
    spelled = spelled.model_copy(update={"device_names": _device_names(spelled)})
    names = {entry.name for _, track in tracks_of(spelled) for entry in track.workloads}
    if plan.limits.max_energy_mj and "sustained" not in names:
        raise ExecubenchError(
            f"Only the sustained workload measures energy. Add {Option.WORKLOAD.set_to('sustained')}, "
            f"or {Option.MINUTES}."
        )
    require_at_most(
        _job_count(spelled), MAX_JOBS, "jobs (models, devices, runtimes, threads, workloads and replicates)"
    )
    if inputs := [file for _, track in tracks_of(spelled) for entry in track.models for file in entry.inputs or ()]:
        from execubench.models.tensor_inputs import require_sound_arrays  # It loads numpy and Pillow.

        require_sound_arrays(inputs)
    return spelled


def _job_count(plan: Plan) -> int:
    count = 0
    for _, track in tracks_of(plan):
        replicates = sum(entry.replicates or track.replicates for entry in track.workloads)
        count += replicates * len(track.models) * len(track.devices)
    return count * max(len(plan.runtimes), 1)


def _spelled(section: Section) -> Section:
    devices = section.devices and list(dict.fromkeys(each for name in section.devices for each in _devices(name)))
    workloads = section.workloads and [checked_entry(entry) for entry in section.workloads]
    return section.model_copy(update={"devices": devices, "workloads": workloads})


def _device_names(plan: Plan) -> dict[str, str]:
    """Spell the keys as the devices are. One for a device that this run leaves out is named, and does no harm."""
    names = {device: name for key, name in plan.device_names.items() for device in _devices(key)}
    if len(set(names.values())) < len(names):
        raise ExecubenchError("device_names gives two devices one name. Give each its own.")
    if unused := [name for device, name in names.items() if device not in all_devices(plan)]:
        log.warning("device_names: this run has no device for %s", ", ".join(unused))
    return names


def _devices(name: str) -> list[str]:
    """Return the devices that a name stands for. A tier stands for several."""
    return [phone.spelling for phone in farm_phones(name)] if kind_of(name) == "farm" else [checked_device(name)]


def plan_from_flags(
    plan: Plan | str | None, *, is_rehearsal: bool = False, workloads: Sequence[str] = (), **flags: Any
) -> Plan:
    """Return the checked plan of `run`. A rehearsal of a plan that names no phone in Device Farm is given one."""

    def take(*names: str) -> dict[str, Any]:
        return {name: flags.pop(name, None) for name in names}

    every_workload = take("rows", "replicates", *OPTIONAL_SETTINGS)
    every_workload["profile"] = every_workload["profile"] or (True if every_workload["profile_at"] else None)
    if not workloads and every_workload["profile"]:
        workloads = ["speed"]  # For a model that is no LLM, that becomes `tensor`.
        every_workload |= {} if plan else PROFILED_SHAPE
    elif not (workloads or plan) and any(every_workload[name] is not None for name in ("minutes", "pause_s", "fps")):
        workloads = ["sustained"]
    elif not workloads and flags.get("reference") and not plan:
        workloads = ["fidelity"]
    limits = take("max_memory_mib", "max_first_token_ms", "min_decode_tps", "max_energy_mj", "min_score")
    flagged = with_flags(
        plan if isinstance(plan, Plan) else load_plan(plan or DEFAULT_PLAN),
        models=flags.pop("models", ()),
        workloads=workloads,
        tracks=flags.pop("tracks", ()),
        keep_settings=plan is not None,
        every_model=take("tokenizer", "chat_template", "method", "inputs", "sizes", "reference"),
        every_workload=every_workload,
        protocol=take("fixed_performance"),
        limits=limits | {"enforce": flags.pop("enforce_limits", None)},
        settings=flags,
    )
    if is_rehearsal and "farm" not in map(kind_of, all_devices(flagged)):
        flagged = with_flags(flagged, every_model={}, every_workload={}, settings={"devices": [ANY_PHONE]})
    return checked_plan(flagged)


def with_flags(
    plan: Plan,
    *,
    models: Sequence[str] = (),
    workloads: Sequence[str] = (),
    keep_settings: bool = True,
    every_model: Mapping[str, Any],
    every_workload: Mapping[str, Any],
    settings: Mapping[str, Any],
    protocol: Mapping[str, Any] | None = None,
    limits: Mapping[str, Any] | None = None,
    tracks: Sequence[str] = (),
) -> Plan:
    """Apply the command line's flags to a plan.

    Flags replace what the plan says; a flag that was not given is None or empty.

    With ``keep_settings``, a workload that the plan lists keeps the plan's settings.
    """
    listed = {checked_entry(entry).name: entry for entry in plan.workloads} if keep_settings else {}
    named = [checked_entry(WorkloadEntry(name=name)) for name in workloads]
    model_entries = [ModelEntry(model=name) for name in models] or plan.models
    workload_entries = [listed.get(entry.name, entry) for entry in named] or plan.workloads
    overridden = dict.fromkeys(
        _given({"models": tuple(models), "workloads": tuple(workloads), "devices": settings.get("devices")})
    )
    values = {
        **dict(plan),
        **_given(settings),
        "protocol": dict(plan.protocol) | _given(protocol or {}),
        "limits": dict(plan.limits) | _given(limits or {}),
        "models": [dict(entry) | _given(every_model) for entry in model_entries],
        "workloads": [_with_settings(entry, every_workload) for entry in workload_entries],
        "tracks": [
            dict(track)
            | {"workloads": [_with_settings(entry, every_workload) for entry in track.workloads or []] or None}
            | {"models": [dict(entry) | _given(every_model) for entry in track.models or []] or None}
            | ({"assume": None} if workloads or every_workload.get("rows") else {})
            | overridden
            for track in _chosen_tracks(plan, tracks)
        ],
    }
    try:
        return _require_flags_apply(Plan.model_validate(values), every_workload)
    except ValidationError as error:
        first = first_error(error)
        flag = next(part for part in reversed(first["loc"]) if isinstance(part, str) and part.isidentifier())
        flag = "enforce_limits" if flag == "limits" else flag
        raise ExecubenchError(f"--{flag.replace('_', '-')}: {problem_in(Plan, first)}") from None


def _with_settings(entry: WorkloadEntry, flags: Mapping[str, Any]) -> dict[str, Any]:
    """Apply flags to a workload."""
    not_taken = OPTIONAL_SETTINGS.keys() - find_workload(checked_entry(entry).name).settings
    return dict(entry) | {name: value for name, value in _given(flags).items() if name not in not_taken}


def _require_flags_apply(plan: Plan, flags: Mapping[str, Any]) -> Plan:
    entries = [entry for _, track in tracks_of(plan) for entry in track.workloads]
    for name, workload in OPTIONAL_SETTINGS.items():
        if flags.get(name) is not None and all(getattr(entry, name) is None for entry in entries):
            raise ExecubenchError(
                f"No workload here takes --{name.replace('_', '-')}. Add {Option.WORKLOAD.set_to(workload)}."
            )
    return plan


def _chosen_tracks(plan: Plan, names: Sequence[str]) -> list[Track]:
    """A name that no track has stands for all those that start with it and a hyphen."""
    known = {track.name.casefold(): track for track in plan.tracks}
    chosen = []
    for name in map(str.casefold, names):
        found = [known[name]] if name in known else [each for own, each in known.items() if own.startswith(f"{name}-")]
        if not found:
            hint = choices_hint(name, known) if known else "It has none."
            raise ExecubenchError(f"The plan has no track {name!r}. {hint}")
        chosen += found
    return chosen or plan.tracks


def _given(flags: Mapping[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in flags.items() if value not in (None, ())}


def _name_checks(plan: Plan) -> Iterator[tuple[Location, Callable[[], object]]]:
    sections: dict[Location, Plan | Track] = {("tracks", i): track for i, track in enumerate(plan.tracks)}
    for at, section in (sections | {(): plan}).items():
        for i, entry in enumerate(section.workloads or []):
            yield (*at, "workloads", i), partial(checked_entry, entry)
        for i, name in enumerate(section.devices or []):
            yield (*at, "devices", i), partial(_devices, name)
    kinds = set(map(kind_of, all_devices(plan)))
    # A phone's engine and a runner bring their own runtime.
    if "host" in kinds and not (plan.runner and kinds == {"host"}) and not (plan.aar or plan.engine == "aar"):
        yield from ((("runtimes", i), partial(pinned_version, version)) for i, version in enumerate(plan.runtimes))
    yield ("apk",), partial(_check_one_engine, plan)
    if plan.engine:
        yield ("engine",), partial(named_engine, plan)


def _check_one_engine(plan: Plan) -> None:
    if plan.apk and plan.runner:
        raise ExecubenchError("Both an APK and a runner are named. Name one engine for each run.")


def _anchored(plan: Plan, folder: PlanFolder) -> Plan:
    def with_paths(section: Section) -> Section:
        models = list(map(folder.model, section.models or []))
        return section.model_copy(update={"models": models or None, "workloads": folder.workloads(section.workloads)})

    engines = {key: str(folder.path(path)) for key in ("aar", "apk", "runner") if (path := getattr(plan, key))}
    return with_paths(plan).model_copy(update={"tracks": [with_paths(track) for track in plan.tracks], **engines})
