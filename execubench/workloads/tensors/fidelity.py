"""How far each of a method's outputs is from a reference's, on the same inputs."""

import base64
import logging
import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from itertools import cycle
from pathlib import Path
from typing import TYPE_CHECKING, Any

from execubench.common.files import MIB
from execubench.errors import ExecubenchError
from execubench.models.interface import NARROW, is_real, without_ones
from execubench.models.tensor_task import Signature, TensorTask, output_tensors
from execubench.options import Option
from execubench.pte.method import WIDTHS
from execubench.schemas.plan import WorkloadEntry
from execubench.schemas.workload import Row, TensorFacts, WorkloadSpec
from execubench.store.raw import read_output
from execubench.workloads.base import Subject, require_at_most
from execubench.workloads.sources import data_files, warn_left_out
from execubench.workloads.tensors import classify
from execubench.workloads.tensors.rows import (
    BUCKET,
    MAX_ROWS,
    OnTensors,
    described,
    name_unused_inputs,
    require_room,
    tasks_of_files,
    tensor_bucket,
    usable_files,
)
from execubench.workloads.verdicts import Conversation, ScoreDefinition, Tally, Unscored, Verdict

if TYPE_CHECKING:  # The harness imports this module, and a test host has no numpy.
    from execubench.models.arrays import Array
    from execubench.models.tensor_inputs import InputMaker

log = logging.getLogger(__name__)

NAME = "tensor-fidelity"
FOLDER = "fidelity"
SEEDED_ROWS = 8
# So many rows tell what an output is, and how much room all of them will take.
SAMPLED_ROWS = 16
# By default a comparison takes at most so many of the user's rows, and no more than fill so many bytes.
PAIRED_ROWS = 64
PAIRED_BYTES = 64 * MIB


class TensorFidelity(OnTensors):
    needs_reference = True
    settings = frozenset({"min_cosine"})
    sizes = {"": (SEEDED_ROWS, 1)}
    category = "output"
    scores = {
        "cosine": ScoreDefinition("the lowest cosine of a row's outputs with the reference's / rows", unit="cosine"),
        "sqnr_db": ScoreDefinition(
            "the lowest 10 log10(sum of reference^2 / sum of difference^2) of a row's outputs, at most 200 / rows",
            unit="dB",
        ),
        "largest_difference": ScoreDefinition(
            "the largest |model - reference| of any element", "lower", "difference in value", statistic="max"
        ),
        "equal": ScoreDefinition("whole numbers that equal the reference's, in each row's worst output / all"),
        "pixel_agreement": ScoreDefinition("pixels to which both give the same class, in each row's worst map / all"),
        "top1_agreement": ScoreDefinition(
            "places at which both score the same class highest, in each row's worst output of scores / places"
        ),
        "not_finite": ScoreDefinition("rows with NaN or infinity where the reference has none / rows", "lower"),
        "other_size": ScoreDefinition("rows with an output of another size than the reference's / rows", "lower"),
    }
    also_shown = tuple(scores)

    def check_size(self, entry: WorkloadEntry) -> None:
        require_at_most(entry.rows or 0, MAX_ROWS, "rows of tensor-fidelity")

    def plan(self, entry: WorkloadEntry, subject: Subject) -> WorkloadSpec:
        if entry.max_kl is not None and entry.min_cosine is None:
            raise ExecubenchError(f"A model that is no LLM has no KL divergence. Hold it to {Option.MIN_COSINE}.")
        reference = subject.tensor_reference()
        maker = subject.input_maker()
        tasks, unused = _tasks(subject, maker, entry.rows)
        outputs = [each for each in maker.interface.outputs if each]
        rows: list[Row] = []
        kept_bytes = 0
        for (name, task), theirs in zip(tasks.items(), reference.outputs(tasks), strict=True):
            expected = _expected(outputs, theirs, reference.name)
            kept_bytes += 2 * sum(math.prod(each.shape) * WIDTHS[each.dtype] for each in theirs)
            data = task.as_row_data(1) | {"warm_up": False, "expected": [each and each.as_data() for each in expected]}
            rows.append(Row(id=name, bucket=BUCKET, data=data))
            if len(rows) >= min(SAMPLED_ROWS, len(tasks)):
                require_room(kept_bytes, len(rows), len(tasks))
        results = [(ours, theirs) for ours, theirs in zip(outputs, expected, strict=True) if ours.is_result]
        _name_unchecked(results, reference.name, is_gated=entry.min_cosine is not None)
        facts = [TensorFacts(name=ours.name, dtype=ours.dtype, shape=list(ours.shape)) for ours, _ in results]
        first = next(iter(tasks.values()))
        contents = [[tasks[row.id].source_data, list(filter(None, row.data["expected"]))] for row in rows]
        data_of_bucket = (NAME, contents, f"{first.origin}, against {reference.name}")
        tensors = described(list(tasks.values()), maker, unused, facts)
        bucket = tensor_bucket(BUCKET, "quality", first.method, data_of_bucket, tensors)
        return WorkloadSpec(name=NAME, uses_chat_template=False, buckets=[bucket], rows=rows)

    def grade(self, conversations: Sequence[Conversation], data_dir: Path | None) -> list[Verdict]:
        from execubench.workloads.tensors.closeness import meant_outputs, settled

        outputs = {}
        for index, output in enumerate(meant_outputs(conversations[0].row.data)):
            samples = [_expected_values(each, index) for each in conversations[:SAMPLED_ROWS]]
            if samples[0] is not None:
                outputs[index] = settled(output, [each for each in samples if each is not None])
        return [self._verdict(each, outputs) for each in conversations]

    def verdict(self, conversation: Conversation) -> Verdict:
        return self.grade([conversation], None)[0]

    def _verdict(self, conversation: Conversation, outputs: Mapping[int, Signature]) -> Verdict:
        from execubench.workloads.tensors.closeness import closeness, kept_tensors, worst

        tensors = kept_tensors(conversation)
        by_output = {}
        for index, output in outputs.items():
            theirs = _expected_values(conversation, index)
            assert theirs is not None, "planning gives every row the same outputs"
            by_output[output.name] = closeness(output, tensors[index].values if tensors else None, theirs)
        overall = worst(by_output.values())
        scores = {name: overall[name] for name in self.scores if name in overall}
        if sum(each.is_result for each in output_tensors(conversation.row.data)) > 1:
            scores |= {
                f"{name}:{output}": score for output, measures in by_output.items() for name, score in measures.items()
            }
        largest = overall.get("largest_difference")
        if isinstance(largest, Tally):
            return Verdict(scores, f"largest difference {largest.hits:.3g}")
        return Verdict(scores, largest.reason if isinstance(largest, Unscored) else None)


def inputs_to_pair(subject: Subject, count: int | None) -> WorkloadSpec:
    """Return rows with no reference, for a comparison that pairs its arms' outputs. Their ids name no file."""
    maker = subject.input_maker()
    folder = subject.data_dir
    if folder and not any((folder / name).exists() for name in (FOLDER, classify.NAME)):
        is_for_other_work = all(map(maker.why_no_row, data_files(folder).values()))
        subject = replace(subject, data_dir=None) if is_for_other_work else subject
    if count is None:
        results = [each for each in maker.interface.outputs if each and each.is_result]
        row_bytes = sum(math.prod(each.bound or each.shape) * WIDTHS.get(each.dtype, 1) for each in results)
        count = max(min(PAIRED_ROWS if subject.data_dir else SEEDED_ROWS, PAIRED_BYTES // max(row_bytes, 1)), 1)
    found, unused = _tasks(subject, maker, count)
    tasks = list(found.values())
    rows = [
        Row(id=str(number), bucket=BUCKET, data=task.as_row_data(1) | {"warm_up": False})
        for number, task in enumerate(tasks)
    ]
    data = ("inputs", [task.source_data for task in tasks], tasks[0].origin)
    bucket = tensor_bucket(BUCKET, "quality", tasks[0].method, data, described(tasks, maker, unused))
    return WorkloadSpec(name="tensor", uses_chat_template=False, buckets=[bucket], rows=rows)


def _tasks(subject: Subject, maker: "InputMaker", count: int | None) -> tuple[dict[str, TensorTask], int]:
    """Return a task for the plan's inputs, or else for each file of the data folder, and how many files are unused.

    Inputs are seeded only if the user gave none.
    """
    folder = subject.data_dir
    if subject.inputs:
        unused = data_files(folder / FOLDER) if folder else {}
        warn_left_out(Path(FOLDER), dict.fromkeys(unused, "the model's own inputs take their place"))
        return {"inputs": maker.from_files(subject.inputs)}, len(unused)
    if folder:
        folder = next(filter(Path.exists, [folder / FOLDER, folder / classify.NAME]), folder)
        found = data_files(folder)
        if folder.name == classify.NAME:
            found.pop(classify.CLASSES, None)
        files, unused_count = usable_files(folder, found, maker)
        name_unused_inputs(subject, NAME)
        return tasks_of_files(files, maker, count, subject.seed), unused_count
    seeds = range(subject.seed, subject.seed + (count or max(SEEDED_ROWS, len(subject.sizes))))
    sizes: Sequence[str | None] = subject.sizes or [None]
    return {f"seed-{seed}": maker.seeded(seed, size) for seed, size in zip(seeds, cycle(sizes))}, 0


def _name_unchecked(results: Sequence[tuple[Signature, Signature | None]], reference: str, is_gated: bool) -> None:
    """Warn of the outputs that the reference lacks. A gate on the cosine needs every one that has a cosine."""
    measured = [(ours, theirs) for ours, theirs in results if is_real(ours)]
    if is_gated and not measured:
        raise ExecubenchError(f"No output holds real numbers, so none has a cosine. Use {Option.MIN_SCORE}.")
    if unchecked := " and ".join(str(ours.name) for ours, theirs in results if not theirs):
        lack = f"The reference ({reference}) has nothing for {unchecked}"
        if is_gated and not all(theirs for _, theirs in measured):
            raise ExecubenchError(f"{lack}, which {Option.MIN_COSINE} must check. Save every output, with numpy.savez.")
        log.warning("%s.", lack)
    if is_gated and (labels := [str(ours.name) for ours, _ in results if not is_real(ours)]):
        log.warning("Whole numbers have no cosine, so %s does not check %s.", Option.MIN_COSINE, " and ".join(labels))


def _expected(outputs: Sequence[Signature], theirs: Sequence[Signature], reference: str) -> list[Signature | None]:
    """Return the reference's tensor for each of the model's, or None. They are paired by name, or else in order."""
    own = [index for index, each in enumerate(outputs) if each.role != "changed_input"]
    results = [index for index in own if outputs[index].is_result]
    by_name = {outputs[index].name: index for index in own}
    if not 0 < len(theirs) <= len(own):
        raise ExecubenchError(f"The model gives {len(own)} tensors, and the reference ({reference}) {len(theirs)}.")
    if all(each.name in by_name for each in theirs):
        places = [by_name[each.name] for each in theirs]
    else:
        places = results if len(theirs) <= len(results) else own
    paired = {index: each for index, each in zip(places, theirs, strict=False) if index in results}
    if not paired:
        raise ExecubenchError(f"The reference ({reference}) has only what the model's inputs hold. Save its outputs.")
    return [_fitted(each, paired[index], reference) if index in paired else None for index, each in enumerate(outputs)]


def _fitted(ours: Signature, theirs: Signature, reference: str) -> Signature:
    """Say how the reference's tensor is to be read, or why it can't be held against the model's."""
    where = f"{ours.name} of the model"
    if not ours.bound and without_ones(ours.shape) != without_ones(theirs.shape):
        raise ExecubenchError(
            f"{where} has the shape {list(ours.shape)}, and that of the reference ({reference}) "
            f"{list(theirs.shape)}. Name the model's source."
        )
    theirs = replace(theirs, name=None, role=None, class_axis=None, bound=None)
    if ours.dtype == "bfloat16" and theirs.dtype in ("uint16", "int16") and not is_real(theirs):
        return replace(theirs, dtype="bfloat16")
    if ours.scale is not None and theirs.dtype == ours.dtype and not is_real(theirs):
        return replace(theirs, scale=ours.scale, zero_point=ours.zero_point)
    if is_real(ours) and not is_real(theirs) and theirs.dtype in NARROW:
        raise ExecubenchError(
            f"{where} holds real numbers, and the reference ({reference}) has {theirs.dtype} with no scale. "
            "Save its outputs as float32."
        )
    if not is_real(ours) and is_real(theirs) and (ours.dtype in NARROW or _has_fractions(theirs)):
        raise ExecubenchError(
            f"{where} is {ours.dtype}, the file states no scale for it, and the reference ({reference}) has real "
            f"numbers. Export it with QuantizeOutputs or with float outputs, or save the reference as {ours.dtype}."
        )
    if is_real(ours) and theirs.dtype.startswith("complex"):
        raise ExecubenchError(f"{where} is {ours.dtype}, and the reference ({reference}) has complex numbers.")
    return theirs


def _has_fractions(tensor: Signature) -> bool:
    from execubench.models.arrays import cached_values

    return bool((cached_values(tensor) % 1).any())


def _expected_values(conversation: Conversation, index: int) -> "Array | None":
    from execubench.models.arrays import as_array, values_of

    listed: list[dict[str, Any] | None] = conversation.row.data["expected"]
    expected = listed[index] if index < len(listed) else None
    if expected is None:
        return None
    if "base64" in expected:  # As release 0.2 stored it.
        return as_array(expected["dtype"], base64.b64decode(expected["base64"]))
    assert conversation.outputs_folder
    return values_of(Signature(**expected), read_output(conversation.outputs_folder, expected["sha256"]))
