"""What both arms of a comparison run. Work that was asked for and can become no job is kept as a lack."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Self

from execubench.common.text import without_local_names
from execubench.errors import ExecubenchError, NotApplicableError, UnavailableError
from execubench.models.files import ModelFiles
from execubench.models.resolve import ResolvedModel
from execubench.options import Option
from execubench.plans.rows import choose_rows, subject_of
from execubench.schemas.comparison import ComparedModel, ComparePlan, GateName, Lack
from execubench.schemas.pairs import ArmSpec
from execubench.schemas.plan import WorkloadEntry
from execubench.schemas.workload import Row, WorkloadSpec
from execubench.workloads.registry import checked_entry, find_workload, names_a_file
from execubench.workloads.tensors.latency import EXECUTIONS

TIMED = ("speed", "tensor")
PAIRED = ("fidelity", "tensor-fidelity")
SMOKE = WorkloadEntry(name="smoke")
# One pass of decode has many turns, and a prefill is only one. Short turns keep a pair's spread low: for SmolLM2-135M
# against itself, the standard deviation of decode's log ratio is 0.039 in whole requests, and 0.021, 0.018 and 0.013
# in turns of 16, 8 and 4 steps.
PREFILLS_FOR_EACH_DECODE = 5
NOT_IN_A_COMPARISON = {
    "replicates": "It is scored once in each arm",
    "max_kl": "Use the perplexity margin",
    "min_cosine": "Give min_cosine to the model, or under margins",
}

Both = tuple[WorkloadSpec, WorkloadSpec]


@dataclass(frozen=True)
class Untimed:
    """Work that each arm runs once, for one gate."""

    gate: GateName
    name: str
    works: Both


@dataclass(frozen=True)
class Work:
    models: Sequence[ResolvedModel]
    timed: Both
    profiled: Both | None
    untimed: Sequence[Untimed]
    unplanned: Sequence[Lack]

    def without(self, refusal: Callable[[int, WorkloadSpec], str | None]) -> Self:
        """Move the work that an arm's engine refuses to the lacks. ``refusal`` takes the arm's index."""
        reasons = [next(filter(None, map(refusal, (0, 1), each.works)), None) for each in self.untimed]
        refused = list(zip(self.untimed, reasons, strict=True))
        lacks = [_lack(each.gate, each.name, why) for each, why in refused if why]
        return replace(self, untimed=[each for each, why in refused if not why], unplanned=[*self.unplanned, *lacks])

    def of_gate(self, gate: GateName, arm: int) -> list[WorkloadSpec]:
        return [each.works[arm] for each in self.untimed if each.gate == gate]

    def model_for(self, arm: int, work: WorkloadSpec) -> ResolvedModel:
        return self.models[arm].with_tokenizer() if work.chains_methods else self.models[arm]

    def files(self, arm: int) -> ModelFiles:
        """Return the files of all of an arm's jobs."""
        works = [self.timed[arm], *(each.works[arm] for each in self.untimed)]
        found = [self.model_for(arm, work).files_for(work) for work in works]
        inputs = {sha256: file for each in found for sha256, file in each.inputs.items()}
        return replace(found[0], inputs=inputs, tokenizer=next(filter(None, (each.tokenizer for each in found)), None))


def checked_workload(given: WorkloadEntry) -> WorkloadEntry:
    """Return an entry as records spell it, unless a comparison could make no use of it."""
    entry = checked_entry(given)
    settings = entry.model_dump(exclude={"name"}, exclude_none=True)
    if entry.name in TIMED and settings:
        raise ExecubenchError(
            f"Every comparison times its models, so {entry.name} takes no settings here. "
            "Use prompt_tokens, steps and executions."
        )
    if entry.name == "sustained":
        raise ExecubenchError(f"In a comparison, sustained is no workload. Ask for it with {Option.MINUTES}.")
    if entry.name not in TIMED and not find_workload(entry.name).scores_answers:
        raise ExecubenchError(f"{entry.name} has no score to compare. Run it with `execubench run`.")
    if stray := next((name for name in NOT_IN_A_COMPARISON if name in settings), None):
        raise ExecubenchError(f"In a comparison {entry.name} takes no {stray}. {NOT_IN_A_COMPARISON[stray]}.")
    return entry


def work_of(plan: ComparePlan, entry: ComparedModel, models: Sequence[ResolvedModel], data_dir: Path | None) -> Work:
    seed = plan.protocol.seed
    folder = Path(entry.data_dir).expanduser() if entry.data_dir else data_dir
    shape = {"prompt_tokens": [plan.prompt_tokens], "steps": [plan.steps], "executions": plan.executions or EXECUTIONS}
    speed = WorkloadEntry.model_validate({"name": "speed", "rows": 1, **shape})

    def both(choose: Callable[[ResolvedModel], WorkloadSpec]) -> Both:
        return choose(models[0]), choose(models[1])

    def text_only(entry: WorkloadEntry, model: ResolvedModel) -> WorkloadSpec:
        return choose_rows(entry, replace(model, files=replace(model.files, processor=None)), seed, None)

    timed = both(partial(text_only, speed))
    _require_one_request(*timed)
    with_profile = speed.model_copy(update={"profile": True})
    profiled = both(partial(text_only, with_profile)) if plan.profile else None
    untimed = []
    unplanned = []
    for gate, name, choose in _wanted(plan, entry, timed[0].is_tensor, folder):
        try:
            untimed.append(Untimed(gate, name, _with_rows(both(choose))))
        except (NotApplicableError, UnavailableError) as error:
            unplanned.append(_lack(gate, name, str(error)))
    return Work(models, timed, profiled, untimed, unplanned)


def _require_one_request(a: WorkloadSpec, b: WorkloadSpec) -> None:
    if a.name != b.name:
        raise ExecubenchError("One export is an LLM and the other is not.")
    if max(len(a.methods), len(b.methods)) > 1:
        raise ExecubenchError("A comparison times one method. Name only one.")
    if a.is_tensor and max(len(a.buckets), len(b.buckets)) > 1:
        raise ExecubenchError("A comparison times one size. Name only one.")
    if a.rows and b.rows and a.buckets[0].shape != b.buckets[0].shape:
        raise ExecubenchError(
            f"The timed request fits only one export's window. Lower {Option.PROMPT_TOKENS} or {Option.STEPS}."
        )


def _wanted(
    plan: ComparePlan, model: ComparedModel, is_tensor: bool, data_dir: Path | None
) -> Iterator[tuple[GateName, str, Callable[[ResolvedModel], WorkloadSpec]]]:
    seed = plan.protocol.seed
    named = next((each for each in (model.workloads, plan.workloads) if each is not None), [])
    entries = list({entry.model_dump_json(): entry for entry in map(checked_workload, named)}.values())
    default = [SMOKE] if not is_tensor and model.workloads is None and plan.workloads is None else []
    for entry in (each for each in entries or default if each.name not in (*TIMED, *PAIRED)):
        sized = entry.model_copy(update={"rows": entry.rows or plan.rows})
        name = "your questions" if names_a_file(entry.name) else entry.name
        yield "accuracy", name, partial(choose_rows, sized, seed=seed, data_dir=data_dir)
    if plan.minutes:
        sustained = WorkloadEntry(name="sustained", minutes=plan.minutes)
        yield "energy", sustained.name, partial(choose_rows, sustained, seed=seed, data_dir=None)

    counts = [each.rows or plan.rows for each in entries if each.name in PAIRED]
    count = counts[0] if counts else plan.rows if is_tensor else None

    def rows_to_pair(arm: ResolvedModel) -> WorkloadSpec:
        subject = subject_of(arm, seed, data_dir)
        if is_tensor:
            from execubench.workloads.tensors.fidelity import inputs_to_pair

            return inputs_to_pair(subject, count)
        from execubench.workloads.fidelity import passages_to_pair

        return passages_to_pair(subject, count and max(count, 2), in_full=bool(counts))  # An interval needs two.

    yield "outputs", "the inputs" if is_tensor else "the passages", rows_to_pair


def _with_rows(works: Both) -> Both:
    for side, work in zip("AB", works, strict=True):
        if not work.rows:
            why = next(filter(None, (each.not_applicable for each in work.buckets)), "No row fits its window.")
            raise NotApplicableError(f"{side} can take no row. {why}")
    return works


def _lack(gate: GateName, name: str, why: str) -> Lack:
    return Lack(gate=gate, reason=without_local_names(f"{name} did not run. {why}"))


def in_turns(arm: ArmSpec, turns: int, turn_steps: int) -> ArmSpec:
    """Return an arm whose launch has a row for each turn: an execution, a request, or a piece of one."""
    (work,) = arm.launch.workloads
    (row,) = work.rows
    steps = work.buckets[0].max_tokens - 1
    if work.is_tensor or steps <= turn_steps:
        pieces = [row.model_copy(update={"data": row.data | ({"executions": 1} if work.is_tensor else {})})] * turns
    else:
        prefill = row.model_copy(update={"data": row.data | {"stage": "prefill", "max_tokens": 1}})
        decode = list(_decode_turns(row, steps, turn_steps))
        pieces = [each for n in range(turns) for each in (prefill, *([] if n % PREFILLS_FOR_EACH_DECODE else decode))]
    rows = [
        each.model_copy(update={"id": str(turn), "cool_first": False, "data": each.data | {"turn": turn}})
        for turn, each in enumerate(pieces)
    ]
    launch = arm.launch.model_copy(update={"workloads": [work.model_copy(update={"rows": rows})]})
    return arm.model_copy(update={"launch": launch})


def _decode_turns(row: Row, steps: int, turn_steps: int) -> Iterator[Row]:
    """Split the steps evenly. Each turn goes on from the one before, so together they pass the same positions."""
    count = math.ceil(steps / turn_steps)
    known = row.data["prompt_tokens"] + 1
    for index in range(count):
        size = steps // count + (index < steps % count)
        data = {"stage": "decode", "prompt_tokens": known, "max_tokens": size}
        yield row.model_copy(update={"data": data, "prompt_tokens": None})
        known += size
