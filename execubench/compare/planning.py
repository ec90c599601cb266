"""A sweep's comparisons, each written out before anything is launched."""

import secrets
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from execubench.compare.design import design_for
from execubench.engines.host_tensor import HostTensor
from execubench.errors import ExecubenchError, in_words
from execubench.harness.comparison import RECORD
from execubench.harness.order import Kit
from execubench.models.resolve import ResolvedModel
from execubench.plans.grid import choose_rows
from execubench.plans.load import checked_plan
from execubench.plans.targets import Destination, serving
from execubench.schemas.comparison import Arm, ArmSpec, ComparePlan, ComparisonRecord, ComparisonSpec
from execubench.schemas.job import JobSpec
from execubench.schemas.plan import ModelEntry, Plan, WorkloadEntry
from execubench.schemas.workload import WorkloadSpec
from execubench.store.local import KEY_LENGTH, Store
from execubench.store.records import read_record
from execubench.text import slug
from execubench.workloads.base import NotApplicableError

KIND = "comparisons"


@dataclass(frozen=True)
class Planned:
    model: str
    target: Destination
    spec: ComparisonSpec
    kits: Sequence[Kit]

    def new_folder(self) -> str:
        key = self.spec.work_key()[:KEY_LENGTH]
        return f"{KIND}/{slug(self.model)}-{key}-r{self.spec.replicate}-{secrets.token_hex(3)}"


@dataclass(frozen=True)
class Skipped:
    model: str
    device: str
    reason: str


def arm_plan(plan: ComparePlan, arm: Arm) -> Plan:
    """An arm is a plain plan, and is checked as one."""
    if arm.env and not arm.runner:
        raise ExecubenchError("Only a runner takes environment variables. Name one in that arm.")
    settings = {"runner": arm.runner, "runner_env": arm.env, "apk": arm.apk, "threads": arm.threads or plan.threads}
    shared = {name: getattr(plan, name) for name in ("models", "devices", "protocol", "reinstall")}
    workloads = [WorkloadEntry(name="speed"), *plan.quality]
    runtimes = [arm.runtime] if arm.runtime else []
    return checked_plan(Plan.model_validate({**shared, **settings, "workloads": workloads, "runtimes": runtimes}))


def model_of(arm: Arm, entry: ModelEntry) -> ModelEntry:
    if arm.model is None:
        return entry
    other = Path(arm.model)
    return entry.model_copy(update={"model": str(other / Path(entry.model).name) if other.is_dir() else arm.model})


def plan_sweep(
    plan: ComparePlan,
    targets: Sequence[tuple[Destination, Destination]],
    resolve: Callable[[ModelEntry], ResolvedModel],
    data_dir: Path | None,
) -> Iterator[Planned | Skipped]:
    if len(plan.models) > 1 and any(arm.model and not Path(arm.model).is_dir() for arm in (plan.a, plan.b)):
        raise ExecubenchError("One other export can't stand for several models. Give a folder with one for each.")
    design = design_for(plan.looks, plan.margin, len(plan.models) * len(targets))
    plans = [arm_plan(plan, arm) for arm in (plan.a, plan.b)]
    for entry in plan.models:
        name = Path(entry.model).name.removesuffix(".pte") or entry.model
        try:
            models = [resolve(model_of(arm, entry)) for arm in (plan.a, plan.b)]
            works = [_works(plan, plans[0], model, data_dir) for model in models]
            if works[0][0].name != works[1][0].name:
                raise ExecubenchError("One export is an LLM and the other is not.")
        except Exception as error:  # noqa: BLE001
            yield from (Skipped(name, pair[0].label, in_words(error)) for pair in targets)
            continue
        for pair in targets:
            try:
                arms, kits = zip(*map(_arm, plans, _serving(pair, works[0][0], plans), models, works), strict=True)
                spec = ComparisonSpec(arms=arms, design=design)
                yield Planned(models[0].identity.name, pair[0], spec, kits)
            except NotApplicableError as error:
                yield Skipped(models[0].identity.name, pair[0].label, str(error))


def _works(plan: ComparePlan, checked: Plan, model: ResolvedModel, data_dir: Path | None) -> list[WorkloadSpec]:
    """What a launch runs, and then what is answered once."""
    shape = {"prompt_tokens": [plan.prompt_tokens], "steps": [plan.steps], "executions": plan.executions}
    timed = choose_rows(
        WorkloadEntry.model_validate({"name": "speed", "rows": 1, **shape}), model, plan.protocol.seed, None
    )
    quality = checked.workloads[1:] if model.files.chat_template else []
    return [timed, *(work for each in quality if (work := choose_rows(each, model, plan.protocol.seed, data_dir)).rows)]


def _serving(pair: Sequence[Destination], work: WorkloadSpec, plans: Sequence[Plan]) -> list[Destination]:
    targets = [serving(target, work, plan) for target, plan in zip(pair, plans, strict=True)]
    engines = [each.engine for each in targets if isinstance(each.engine, HostTensor)]
    if len(engines) < 2 or engines[0].can_spare_torch == engines[1].can_spare_torch:
        return targets
    return [
        target.using(replace(engine, with_torch=True), plan)
        for target, engine, plan in zip(targets, engines, plans, strict=True)
    ]


def _arm(plan: Plan, target: Destination, model: ResolvedModel, works: list[WorkloadSpec]) -> tuple[ArmSpec, Kit]:
    """A backend that an arm lacks is left to show as its failure to load."""
    if why := target.engine.refusal(works[0]) or target.misfit(model.identity):
        raise NotApplicableError(why)
    about = {
        "model": model.identity,
        "device_id": target.device_id,
        "runtime": target.runtime,
        "protocol": plan.protocol,
    }
    launch, *quality = (JobSpec.model_validate({**about, "workloads": [work], "replicate": 1}) for work in works)
    kit = Kit.model_validate({"files": model.files_for(works[0]), "engine": target.engine})
    return ArmSpec(launch=launch, quality=quality), kit


def stored(spec: ComparisonSpec, store: Store) -> dict[int, str]:
    """The folder of each replicate that need not run again. A paid one that reached a look before its end counts."""
    found = {}
    for folder in store.sound_folders(KIND, key := spec.work_key()):
        record = read_record(folder / RECORD, ComparisonRecord)
        looked = (
            record.farm
            and record.state == "interrupted"
            and len(list(folder.glob("[0-9]*/"))) > 2 * min(spec.design.critical_t)
        )
        if record.spec.work_key() == key and (record.state == "complete" or looked):
            found[record.spec.replicate] = f"{KIND}/{folder.name}"
    return found


def with_replicate(planned: Planned, store: Store, fresh: bool) -> Planned:
    """The newest, or with ``fresh``, the next."""
    replicate = max(stored(planned.spec, store), default=0) + fresh or 1
    return Planned(
        planned.model, planned.target, planned.spec.model_copy(update={"replicate": replicate}), planned.kits
    )
