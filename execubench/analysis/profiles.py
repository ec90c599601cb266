"""From a job's ETDumps to its time by operator, by shape and by delegate call."""

import re
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from execubench.engines.timing import NS_PER_MS
from execubench.pte.etdump import DELEGATE, KERNEL, WHOLE, Event, read_runs
from execubench.schemas.profile import OperatorChange, Profile, ProfileRecord, ProfileRow, ProgramInstruction
from execubench.store.raw import PROFILE
from execubench.store.records import read_record

BETWEEN = "between instructions, tracing included"
# XNNPACK numbers the operators of each kind within a call.
NUMBER = re.compile(r" #[0-9]+$")
UNKNOWN = ProgramInstruction(name="unknown instruction")
# With fewer repetitions, none is dropped.
MIN_TO_TRIM = 5
MAX_LAYERS_NAMED = 2


class Span(NamedTuple):
    """A stretch of time that belongs to one operator. The spans of a run add up to the whole."""

    operator: str
    ns: int
    shape: str = ""
    delegate_call: str | None = None
    is_kernel: bool = False
    ends_call: bool = False


def profiles_of(raw_folders: Iterable[Path]) -> list[Profile]:
    """Pool the profiles of some jobs, stage by stage."""
    by_stage = defaultdict(list)
    for folder in raw_folders:
        for stage, spans in _repetitions(folder):
            by_stage[stage].append(spans)
    return [_profile(stage, repetitions) for stage, repetitions in by_stage.items()]


def operator_changes(a: Sequence[Profile], b: Sequence[Profile]) -> Iterator[OperatorChange]:
    """Yield each operator's time in two profiles of the same stages, the largest change first."""
    for first, second in zip(a, b, strict=False):
        sides = [{row.name: (row.calls, row.ms) for row in each.operators} for each in (first, second)]
        changes = []
        for name in sides[0] | sides[1]:
            (a_calls, a_ms), (b_calls, b_ms) = (side.get(name, (0, 0.0)) for side in sides)
            figures = {"a_calls": a_calls, "b_calls": b_calls, "a_ms": a_ms, "b_ms": b_ms}
            changes.append(OperatorChange.model_validate({"stage": second.stage, "name": name, **figures}))
        yield from sorted(changes, key=lambda change: -abs(change.b_ms - change.a_ms))


def _repetitions(folder: Path) -> Iterator[tuple[str, list[Span]]]:
    if not (folder / PROFILE).exists():
        return
    record = read_record(folder / PROFILE, ProfileRecord)
    for stage in record.stages:
        runs = read_runs(folder / stage.file)
        instructions = record.instructions.get(stage.method, [])
        calls = len(runs) // stage.repetitions
        for number in range(stage.repetitions if calls else 0):
            own = runs[number * calls : (number + 1) * calls]
            yield stage.name, [span for run in own for span in _spans(run, instructions)]


def _spans(run: Sequence[Event], instructions: Sequence[ProgramInstruction]) -> list[Span]:
    spans = []
    inner = []
    for event in run:  # An event is written as it ends, so a delegate's operators come before its call.
        instruction = instructions[event.instruction] if 0 <= event.instruction < len(instructions) else UNKNOWN
        if event.in_delegate:
            inner.append(event)
        elif event.name == KERNEL:
            spans.append(Span(instruction.name, event.ns, instruction.output, is_kernel=True))
        elif event.name == DELEGATE:
            spans += _delegate_spans(event, inner, instruction)
            inner = []
    whole_ns = sum(event.ns for event in run if event.name == WHOLE)
    return [*spans, Span(BETWEEN, max(whole_ns - sum(span.ns for span in spans), 0))]


def _delegate_spans(call: Event, inner: Sequence[Event], instruction: ProgramInstruction) -> Iterator[Span]:
    names = [NUMBER.sub("", event.name) for event in inner]
    shapes = _layer_shapes(names, instruction)
    label = f"{instruction.name} at instruction {call.instruction}"
    layers = [f"{layer.kind} {layer.weights}" for layer in instruction.layers]
    if layers:
        label += f": {', '.join(layers)}" if len(layers) <= MAX_LAYERS_NAMED else f": {len(layers)} layers"
    for name, shape, event in zip(names, shapes, inner, strict=True):
        yield Span(name, event.ns, shape, label)
    rest = f"{instruction.name}, outside its operators" if inner else instruction.name
    yield Span(rest, max(call.ns - sum(event.ns for event in inner), 0), delegate_call=label, ends_call=True)


def _layer_shapes(names: Sequence[str], instruction: ProgramInstruction) -> list[str]:
    """Return the shape of each operator's weights. XNNPACK runs a graph's layers in their order.

    Where it has run another number of some kind than the graph holds, it has rewritten them, and they get none.
    """
    shapes = [""] * len(names)
    for kind in {layer.kind for layer in instruction.layers}:
        layers = [layer for layer in instruction.layers if layer.kind == kind]
        places = [place for place, name in enumerate(names) if name.startswith(kind)]
        if len(places) == len(layers):
            for place, layer in zip(places, layers, strict=True):
                shapes[place] = f"weights {layer.weights}"
    return shapes


def _profile(stage: str, repetitions: Sequence[Sequence[Span]]) -> Profile:
    ranked = sorted(repetitions, key=lambda spans: sum(span.ns for span in spans))
    kept = ranked[1:-1] if len(ranked) >= MIN_TO_TRIM else ranked
    spans = [span for repetition in kept for span in repetition]
    total_ns = sum(span.ns for span in spans) or 1

    def rows(name_of: Callable[[Span], str | None], counts: Callable[[Span], bool]) -> list[ProfileRow]:
        times = Counter[str]()
        calls = Counter[str]()
        for span in spans:
            if name := name_of(span):
                times[name] += span.ns
                calls[name] += counts(span)
        return [
            ProfileRow(name=name, calls=calls[name] // len(kept), ms=ns / len(kept) / NS_PER_MS, share=ns / total_ns)
            for name, ns in times.most_common()
        ]

    return Profile(
        stage=stage,
        repetitions=len(kept),
        total_ms=total_ns / len(kept) / NS_PER_MS,
        undelegated_share=sum(span.ns for span in spans if span.is_kernel) / total_ns,
        operators=rows(lambda span: span.operator, lambda _: True),
        shapes=rows(lambda span: span.shape and f"{span.operator}, {span.shape}", lambda _: True),
        delegate_calls=rows(lambda span: span.delegate_call, lambda span: span.ends_call),
    )
