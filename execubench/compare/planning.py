"""A sweep's comparisons, each written out before anything is launched."""

import logging
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import NamedTuple, Self

from execubench.common.text import slug
from execubench.compare.arms import arm_labels, arm_plan, model_of
from execubench.compare.design import design_for, in_sweep_of
from execubench.engines.registry import DEFAULTS, NoEngineError, named_engine
from execubench.errors import EvidenceError, ExecubenchError, NotApplicableError, in_words
from execubench.harness.assignments import Assignment
from execubench.harness.job import LaunchSetup
from execubench.harness.measurement import is_spoiled
from execubench.harness.pairs import RECORD, is_settled, launches_in, transient_failure
from execubench.models.resolve import ResolvedModel
from execubench.plans.rows import choose_rows
from execubench.plans.targets import Destination, engine_line, engine_refusal, serving
from execubench.plans.units import WorkUnit, reuses_contended
from execubench.schemas.comparison import SIDES, ArmSpec, ComparePlan, ComparisonRecord, ComparisonSpec, Order
from execubench.schemas.job import JobSpec, MemoryPrediction
from execubench.schemas.plan import ModelEntry, Plan, WorkloadEntry
from execubench.schemas.workload import WorkloadSpec
from execubench.store.base import Store, new_folder_name
from execubench.store.records import read_record

log = logging.getLogger(__name__)

# Unasked, turns are taken only if both arms would fit this many times over. Paging would spoil their times.
HEADROOM = 2

KIND = "comparisons"


@dataclass(frozen=True)
class PlannedComparison(WorkUnit):
    model: str
    target: Destination
    spec: ComparisonSpec
    setups: Sequence[LaunchSetup]

    @property
    def label(self) -> str:
        return f"comparison of {self.model} on {self.target.label}"

    @property
    def key(self) -> str:
        return self.spec.work_key()

    @property
    def replicate(self) -> int:
        return self.spec.replicate

    @property
    def device_name(self) -> str:
        return self.target.name

    def stored_folder(self, store: Store) -> str | None:
        return stored(self.spec, store).get(self.replicate)

    def new_folder(self) -> str:
        return f"{KIND}/{new_folder_name(slug(self.model), self.key, self.replicate)}"

    def assignment(self, folder: str) -> Assignment:
        return Assignment(folder=folder, comparison=self.spec, setups=list(self.setups))

    def numbered(self, store: Store, fresh: bool) -> Self:
        """Return it as the newest stored replicate, or with ``fresh``, as the next."""
        newest = max(stored(self.spec, store), default=0)
        replicate = newest + 1 if fresh else max(newest, 1)
        return replace(self, spec=self.spec.model_copy(update={"replicate": replicate}))


@dataclass(frozen=True)
class Skipped:
    model: str
    device: str
    reason: str


def plan_sweep(
    plan: ComparePlan,
    targets: Sequence[tuple[Destination, Destination]],
    resolve: Callable[[ModelEntry], ResolvedModel],
    data_dir: Path | None,
) -> Iterator[PlannedComparison | Skipped]:
    if len(plan.models) > 1 and any(arm.model and not Path(arm.model).is_dir() for arm in (plan.a, plan.b)):
        raise ExecubenchError("One other export can't stand for several models. Give a folder with one for each.")
    plans = [arm_plan(plan, arm) for arm in (plan.a, plan.b)]
    engine_lines = set[str]()
    for entry in plan.models:
        name = Path(entry.model).name.removesuffix(".pte") or entry.model
        try:
            models = _models(plan, entry, resolve)
            works = [_works(plan, plans[0], model, data_dir) for model in models]
            if works[0].timed.name != works[1].timed.name:
                raise ExecubenchError("One export is an LLM and the other is not.")
        except Exception as error:  # noqa: BLE001
            yield from (Skipped(name, pair[0].label, in_words(error)) for pair in targets)
            continue
        for pair in targets:
            try:
                chosen = _serving(pair, models, works[0].timed, plans)
                for line in dict.fromkeys(map(engine_line, chosen)):
                    if line not in engine_lines:
                        engine_lines.add(line)
                        log.info("%s", line)
                arms, setups = zip(*map(_arm, plans, chosen, models, works), strict=True)
                order = choose_order(plan.design, chosen, arms)
                if order == "turns":
                    arms = tuple(in_turns(arm, plan.executions) for arm in arms)
                stage_margins = None if works[0].timed.is_tensor else plan.margins.of_stages(plan.margin)
                design = design_for(plan.looks, plan.margin, len(plan.models) * len(targets), order, stage_margins)
                spec = ComparisonSpec(arms=arms, design=design, labels=arm_labels(plan.a, plan.b))
                yield PlannedComparison(models[0].identity.name, pair[0], spec, setups)
            except (NotApplicableError, NoEngineError) as error:
                yield Skipped(models[0].identity.name, pair[0].label, str(error))


def _models(
    plan: ComparePlan, entry: ModelEntry, resolve: Callable[[ModelEntry], ResolvedModel]
) -> list[ResolvedModel]:
    """Return both arms' models. Another export that comes without a tokenizer or a template gets A's."""
    a = resolve(model_of(plan.a, entry))
    b = resolve(model_of(plan.b, entry))
    if a.tokenizer and b.text_error and not b.is_for_tensors and not b.entry.tokenizer:
        b = resolve(b.entry.model_copy(update={"tokenizer": str(a.files.tokenizer)}))
    if a.tokenizer and b.identity.tokenizer_sha256 == a.tokenizer.sha256 and not b.files.chat_template:
        identity = b.identity.model_copy(update={"chat_template_sha256": a.identity.chat_template_sha256})
        b = replace(b, identity=identity, files=replace(b.files, chat_template=a.files.chat_template))
    return [a, b]


class _Works(NamedTuple):
    timed: WorkloadSpec
    """What a launch runs."""
    quality: list[WorkloadSpec]
    profiled: WorkloadSpec | None


def _works(plan: ComparePlan, checked: Plan, model: ResolvedModel, data_dir: Path | None) -> _Works:
    seed = plan.protocol.seed
    entry = WorkloadEntry(
        name="speed", rows=1, prompt_tokens=[plan.prompt_tokens], steps=[plan.steps], executions=plan.executions
    )
    timed = choose_rows(entry, model, seed, None)
    if len(timed.methods) > 1:
        raise ExecubenchError("A comparison times one method. Name only one.")
    if timed.is_tensor and len(timed.buckets) > 1:
        raise ExecubenchError("A comparison times one size. Name only one.")
    entries = checked.workloads[1:] if model.files.chat_template or model.template_error else []
    quality = [work for each in entries if (work := choose_rows(each, model, seed, data_dir)).rows]
    profiled = choose_rows(entry.model_copy(update={"profile": True}), model, seed, None) if plan.profile else None
    return _Works(timed, quality, profiled)


def _serving(
    pair: Sequence[Destination], models: Sequence[ResolvedModel], work: WorkloadSpec, plans: Sequence[Plan]
) -> list[Destination]:
    """Return both targets with their engines. Where the default engine is ruled out for one, neither uses it.

    Otherwise a comparison of two versions or two exports would also be one of two engines.
    """
    targets = list(map(partial(_with_engine, work), pair, models, plans))
    if any(named_engine(plan) for plan in plans) or targets[0].engine.name == targets[1].engine.name:
        return targets
    for index, target in enumerate(targets):
        if target.engine.name == DEFAULTS[0] and target.choice and target.choice.fallbacks:
            targets[index] = target.using(target.choice.without_first("as in the other arm"), plans[index])
    return targets


def _with_engine(work: WorkloadSpec, target: Destination, model: ResolvedModel, plan: Plan) -> Destination:
    """Give a target its engine. A model that no engine can run is left to show as the arm's failure to load."""
    try:
        return serving(target, model, work, plan)
    except NoEngineError:
        return target


def _arm(plan: Plan, target: Destination, model: ResolvedModel, works: _Works) -> tuple[ArmSpec, LaunchSetup]:
    """Plan one arm. A backend that an arm lacks is left to show as its failure to load."""
    identity = model.identity_for(target.engine.holds_tokenizer, works.timed)
    if why := engine_refusal(target, model.files, works.profiled or works.timed) or target.misfit(identity):
        raise NotApplicableError(why)

    def job(work: WorkloadSpec) -> JobSpec:
        about = {"model": identity, "device_id": target.device_id, "runtime": target.runtime, "protocol": plan.protocol}
        return JobSpec.model_validate({**about, "workloads": [work], "replicate": 1})

    profile = job(works.profiled) if works.profiled else None
    arm = ArmSpec(launch=job(works.timed), quality=list(map(job, works.quality)), profile=profile)
    return arm, LaunchSetup.model_validate({"files": model.files_for(works.timed), "engine": target.engine})


def choose_order(wanted: Order | None, targets: Sequence[Destination], arms: Sequence[ArmSpec]) -> Order:
    """Say whether the arms take turns, or are launched one after the other."""
    if wanted == "launches":
        return wanted
    obstacle = _obstacle(targets, arms, 1 if wanted else HEADROOM)
    if obstacle and wanted:
        raise NotApplicableError(f"The arms can't take turns. {obstacle} Use --design launches.")
    return "launches" if obstacle else "turns"


def in_turns(arm: ArmSpec, turns: int) -> ArmSpec:
    """Return an arm whose launch has a row for each turn: one request, or one timed execution."""
    (work,) = arm.launch.workloads
    (row,) = work.rows
    once = {"executions": 1} if work.is_tensor else {}
    rows = [
        row.model_copy(update={"id": str(turn), "cool_first": False, "data": row.data | once | {"turn": turn}})
        for turn in range(turns)
    ]
    launch = arm.launch.model_copy(update={"workloads": [work.model_copy(update={"rows": rows})]})
    return arm.model_copy(update={"launch": launch})


def _obstacle(targets: Sequence[Destination], arms: Sequence[ArmSpec], headroom: int) -> str | None:
    for target, arm in zip(targets, arms, strict=True):
        if not target.engine.takes_turns:
            return f"The engine {target.engine.name} can't keep two launches loaded."
        if len(arm.launch.workloads[0].rows) != 1:
            return "The timed request does not fit the model's window."
    models = [arm.launch.model for arm in arms]
    needed = headroom * sum(each.memory.peak_bytes or each.memory.lower_bound_bytes for each in models if each.memory)
    together = MemoryPrediction(peak_bytes=needed or None, lower_bound_bytes=needed, terms={}, reason=None)
    misfit = targets[0].misfit(models[0].model_copy(update={"memory": together}))
    return misfit and f"Together they don't fit in memory. {misfit}"


def stored(spec: ComparisonSpec, store: Store) -> dict[int, str]:
    """Return the folder of each replicate that answers for this comparison.

    One that was measured in a sweep of another size counts too, unless this sweep's wider intervals need more launches.
    """
    found = {}
    for key in [*_keys_in_other_sweeps(spec, store), spec.work_key()]:  # The later folder wins.
        for folder in store.sound_folders(KIND, key):
            with suppress(EvidenceError):
                record = read_record(folder / RECORD, ComparisonRecord)
                if record.spec.work_key() == key and _answers(record, folder, spec):
                    found[record.spec.replicate] = f"{KIND}/{folder.name}"
    return found


def _keys_in_other_sweeps(spec: ComparisonSpec, store: Store) -> list[str]:
    """Return the keys that this comparison would have in the other sweeps that measured its model."""
    prefix = f"{slug(spec.arms[0].launch.model.name)}-"
    designs = {}
    for folder in store.folders(KIND, prefix):
        with suppress(EvidenceError):
            design = read_record(folder / RECORD, ComparisonRecord).spec.design
            if design != spec.design and design == in_sweep_of(design.comparisons, spec.design):
                designs[design.comparisons] = design
    return [spec.model_copy(update={"design": design}).work_key() for design in designs.values()]


def _answers(record: ComparisonRecord, folder: Path, spec: ComparisonSpec) -> bool:
    """Say whether a stored comparison is a result under this spec's design and thresholds."""
    design = spec.design
    if record.state == "interrupted":  # A paid one that reached a look before its time ran out counts.
        launch_count = len(list(folder.glob("[0-9]*/")))
        return bool(record.farm) and launch_count > 2 * min(design.critical_t)
    if record.state != "complete":
        return False
    a, b = (launches_in(folder, side, spec.arms[0].launch.protocol.thresholds) for side in SIDES)
    if any(launch.error for launch in (*a, *b)):
        return transient_failure(a, b) is None
    spoiled = sum(is_spoiled(launch.raw) for launch in (*a, *b))
    if 2 * spoiled > len(a) + len(b) and not reuses_contended():
        return False
    return is_settled(a, b, design)
