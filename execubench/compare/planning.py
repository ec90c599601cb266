"""A sweep's comparisons, each written out before anything is launched."""

import logging
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Self

from execubench.common.files import MIB
from execubench.common.text import slug
from execubench.compare.arms import arm_labels, arm_plan, model_of
from execubench.compare.design import design_for, in_sweep_of
from execubench.compare.work import Work, in_turns, work_of
from execubench.devices.registry import kind_of
from execubench.engines.registry import HERE, ON_A_PHONE, NoEngineError, named_engine
from execubench.errors import EvidenceError, ExecubenchError, NotApplicableError, in_words
from execubench.harness.assignments import Assignment
from execubench.harness.job import LaunchSetup
from execubench.harness.measurement import is_spoiled
from execubench.harness.pairs import RECORD, launches_in, transient_failure
from execubench.harness.ratios import open_stages
from execubench.models.files import names_with_folders
from execubench.models.resolve import ResolvedModel
from execubench.options import Option
from execubench.plans.targets import Destination, engine_line, engine_refusal, serving
from execubench.plans.units import WorkUnit, reuses_contended
from execubench.pte.delegates import QNN
from execubench.schemas.comparison import ComparedModel, ComparePlan, Lack
from execubench.schemas.job import JobSpec, MemoryPrediction
from execubench.schemas.pairs import SIDES, ArmSpec, ComparisonRecord, ComparisonSpec, Order
from execubench.schemas.plan import ModelEntry, Plan
from execubench.schemas.workload import WorkloadSpec
from execubench.store.base import Store, new_folder_name
from execubench.store.records import read_record
from execubench.workloads.tensors.latency import EXECUTIONS

log = logging.getLogger(__name__)

# Unasked, turns are taken only if both arms would fit this many times over. Paging would spoil their times.
HEADROOM = 2

LOOKS = (4, 6, 8, 12, 24)
# A model that runs in microseconds differs from launch to launch, with where its pages lie. But its pairs cost little.
QUICK_LOOKS = (48, 96)
# Ten prefills of such an LLM are over before the scheduler has settled on cores for its threads.
TINY_BYTES = 16 * MIB
TINY_LLM_TURNS = 100

KIND = "comparisons"


@dataclass(frozen=True)
class PlannedComparison(WorkUnit):
    model: str
    target: Destination
    spec: ComparisonSpec
    setups: Sequence[LaunchSetup]
    entry: ComparedModel | None = None
    unplanned: Sequence[Lack] = ()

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
        return f"{KIND}/{new_folder_name(slug(self.spec.arms[0].launch.model.name), self.key, self.replicate)}"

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
    names = _Names(plan)
    engine_lines = set[str]()
    for entry in plan.models:
        try:
            work = work_of(plan, entry, _models(plan, entry.entry, resolve), data_dir)
        except Exception as error:  # noqa: BLE001
            name = names.of(entry, Path(entry.model).name.removesuffix(".pte") or entry.model)
            yield from (Skipped(name, pair[0].label, in_words(error)) for pair in targets)
            continue
        name = names.of(entry, work.models[0].identity.name)
        _name_unused_margins(plan, entry, name, work.timed[0].is_tensor)
        for pair in targets:
            try:
                chosen = _serving(pair, work.models, work.timed[0], plans)
                for line in dict.fromkeys(map(engine_line, chosen)):
                    if line not in engine_lines:
                        engine_lines.add(line)
                        log.info("%s", line)
                planned = _planned(plan, entry, name, work, chosen, len(plan.models) * len(targets))
                yield replace(planned, target=pair[0])
            except (NotApplicableError, NoEngineError) as error:
                yield Skipped(name, pair[0].label, str(error))


def _planned(
    plan: ComparePlan, entry: ComparedModel, name: str, work: Work, targets: Sequence[Destination], comparisons: int
) -> PlannedComparison:
    work = work.without(lambda arm, each: engine_refusal(targets[arm], work.models[arm].files, each))
    arms = tuple(_arm(plan, targets[arm], work, arm) for arm in (0, 1))
    setups = [LaunchSetup.model_validate({"files": work.files(arm), "engine": targets[arm].engine}) for arm in (0, 1)]
    order = choose_order(plan.design, targets, arms)
    is_tensor = work.timed[0].is_tensor
    is_tiny_llm = not is_tensor and all(
        arm.launch.model.bytes + arm.launch.model.data_bytes < TINY_BYTES for arm in arms
    )
    if order == "turns":
        turns = plan.executions or (TINY_LLM_TURNS if is_tiny_llm else EXECUTIONS)
        arms = tuple(in_turns(arm, turns, plan.turn_steps) for arm in arms)
    stage_margins = None if is_tensor else plan.margins.of_stages(plan.margin)
    design = design_for(plan.looks or LOOKS, plan.margin, comparisons, order, stage_margins)
    if not plan.looks and (is_tensor or is_tiny_llm) and kind_of(targets[0].name) != "farm":
        design = design_for([*LOOKS, *QUICK_LOOKS], plan.margin, comparisons, order, stage_margins, LOOKS[-1])
    spec = ComparisonSpec(arms=(arms[0], arms[1]), design=design, labels=arm_labels(plan.a, plan.b))
    planned = PlannedComparison(name, targets[0], spec, setups, entry, work.unplanned)
    for lack in (each for each in work.unplanned if each.gate not in (*plan.skip_gates, *entry.skip_gates)):
        # An LLM's outputs can still pass without the passages, if its replies are identical.
        if planned.is_paid and (is_tensor or lack.gate != "outputs"):
            raise NotApplicableError(
                "It could not pass, so no minutes were booked: "
                f"{lack.reason} Or add {Option.SKIP_GATE.set_to(lack.gate)}."
            )
        log.warning("%s: %s", name, lack.reason)
    return planned


class _Names:
    """Gives each model of a sweep a name of its own."""

    def __init__(self, plan: ComparePlan) -> None:
        self._with_folders = names_with_folders(entry.model for entry in plan.models)
        self._entries = Counter(entry.model for entry in plan.models)
        self._given = Counter[str]()

    def of(self, entry: ComparedModel, own: str) -> str:
        parts = [entry.method, *(entry.sizes or ())] if self._entries[entry.model] > 1 else []
        name = " ".join(filter(None, [self._with_folders.get(entry.model, own), *parts]))
        self._given[name] += 1
        return name if self._given[name] == 1 else f"{name} ({self._given[name]})"


def _name_unused_margins(plan: ComparePlan, entry: ComparedModel, name: str, is_tensor: bool) -> None:
    """In a sweep, a margin of the plan may be meant for other models."""
    given = plan.margins.model_dump(exclude_defaults=True) if len(plan.models) == 1 else {}
    given |= {} if entry.min_cosine is None else {"min_cosine": entry.min_cosine}
    for margin in sorted(given.keys() & ({"prefill", "decode", "perplexity"} if is_tensor else {"min_cosine"})):
        log.warning("%s is %s LLM, so the margin `%s` does not apply to it.", name, "no" if is_tensor else "an", margin)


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


def _serving(
    pair: Sequence[Destination], models: Sequence[ResolvedModel], work: WorkloadSpec, plans: Sequence[Plan]
) -> list[Destination]:
    """Return both targets with their engines. Where the default engine is ruled out for one, neither uses it.

    Otherwise a comparison of two versions or two exports would also be one of two engines.
    """
    targets = list(map(partial(_with_engine, work), pair, models, plans))
    order = [*ON_A_PHONE, *HERE[1:]]
    while not any(map(named_engine, plans)) and targets[0].engine.name != targets[1].engine.name:
        index = min((0, 1), key=lambda arm: order.index(targets[arm].engine.name))
        choice = targets[index].choice
        if not (choice and choice.fallbacks):
            break
        other = choice.without_first("as in the other arm")
        if other.engine.missing_backends(models[index].identity.backends):
            break
        targets[index] = targets[index].using(other, plans[index])
    return targets


def _with_engine(work: WorkloadSpec, target: Destination, model: ResolvedModel, plan: Plan) -> Destination:
    """Give a target its engine. A model that no engine can run is left to show as the arm's failure to load."""
    try:
        return serving(target, model, work, plan)
    except NoEngineError:
        if QNN in model.identity.backends:
            raise
        return target


def _arm(plan: ComparePlan, target: Destination, work: Work, arm: int) -> ArmSpec:
    """Plan one arm. A backend that an arm lacks is left to show as its failure to load."""

    def job(each: WorkloadSpec) -> JobSpec:
        protocol = plan.protocol if each.is_timed else plan.protocol.model_copy(update={"warmups": 0})
        identity = work.model_for(arm, each).identity_for(target.engine.holds_tokenizer, each)
        about = {"model": identity, "device_id": target.device_id, "runtime": target.runtime, "protocol": protocol}
        return JobSpec.model_validate({**about, "workloads": [each], "replicate": 1})

    launch = job(work.timed[arm])
    files = work.models[arm].files
    if why := engine_refusal(target, files, (work.profiled or work.timed)[arm]) or target.misfit(launch.model):
        raise NotApplicableError(why)
    return ArmSpec(
        launch=launch,
        quality=list(map(job, work.of_gate("accuracy", arm))),
        outputs=next(map(job, work.of_gate("outputs", arm)), None),
        profile=job(work.profiled[arm]) if work.profiled else None,
        sustained=next(map(job, work.of_gate("energy", arm)), None),
    )


def choose_order(wanted: Order | None, targets: Sequence[Destination], arms: Sequence[ArmSpec]) -> Order:
    """Say whether the arms take turns, or are launched one after the other."""
    if wanted == "launches":
        return wanted
    obstacle = _obstacle(targets, arms, 1 if wanted else HEADROOM)
    if obstacle and wanted:
        raise NotApplicableError(f"The arms can't take turns. {obstacle} Use {Option.DESIGN.set_to('launches')}.")
    return "launches" if obstacle else "turns"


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
    return not open_stages(a, b, design)
