"""Another .pte as a reference. This machine's default engine runs it."""

import logging
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from zipfile import BadZipFile

import numpy as np

from execubench.common.files import replacing
from execubench.common.hashing import sha256_json
from execubench.common.locations import cache_dir
from execubench.devices.host.device import Host
from execubench.engines.base import Execute
from execubench.engines.server.decoder import Decoder, check_calling
from execubench.engines.wire.engine import RunnerEngine
from execubench.engines.wire.execution import run_request
from execubench.engines.wire.runner import LOAD_TIMEOUT_S, Runner
from execubench.errors import ExecubenchError
from execubench.models.arrays import Array, as_array
from execubench.models.reference import Logits, Passage
from execubench.models.resolve import ResolvedModel, resolve_model
from execubench.models.tensor_task import TensorTask, input_file
from execubench.plans.references.base import ReferenceModel
from execubench.plans.targets import host_engines
from execubench.pte.llm import llm_metadata
from execubench.pte.method import Method
from execubench.schemas.plan import ModelEntry, Plan
from execubench.schemas.workload import WorkloadSpec

log = logging.getLogger(__name__)


class _Program:
    def __init__(self, entry: ModelEntry) -> None:
        self.model = model = resolve_model(entry, None)
        plan = Plan.model_validate({"models": entry.model, "workloads": "fidelity"})
        engine = host_engines(plan)[0].for_model(model.identity.backends, model.kernels).engine
        assert isinstance(engine, RunnerEngine), "a plan that names no engine gets a runner on this machine"
        self.engine = engine
        self._runtime = engine.identity(None, plan.protocol)
        self.name = model.identity.name
        self.identity = sha256_json([model.identity.sha256, model.identity.data_sha256, self._runtime.engine_sha256])

    @contextmanager
    def loaded(self, methods: Sequence[str]) -> Iterator[Runner]:
        model = self.model
        with (
            tempfile.TemporaryDirectory(prefix="execubench-reference-") as folder,
            self.engine.load(
                Host(), model.files, model.identity, self._runtime, Path(folder, "log"), methods
            ) as loaded,
        ):
            yield loaded.process.runner


class ProgramReference(_Program):
    """An LLM's."""

    def __init__(self, spelling: str) -> None:
        super().__init__(ModelEntry(model=spelling))
        self._metadata = llm_metadata(self.model.program, self.model.files.pte.name)
        self.vocabulary = self._metadata.vocabulary
        self.window = self._metadata.window
        self.tokenizer = self.model.tokenizer

    def logits(self, passages: Sequence[Passage]) -> Iterator[Sequence[Logits]]:
        with self.loaded(self._metadata.convention.methods) as runner:
            decoder = Decoder(runner, self._metadata)
            decoder.learn_cache_rules()
            check_calling(decoder, [*passages[0].prompt, *passages[0].tokens], self.name)
            for passage in passages:
                yield list(decoder.logits_along(passage.prompt, passage.tokens))


class TensorProgramReference(_Program):
    def __init__(self, spelling: str) -> None:
        super().__init__(ModelEntry(model=spelling))

    def outputs(self, tasks: Mapping[str, TensorTask]) -> list[list[Array]]:
        """Return the outputs for each task's inputs. They are computed once, and kept in the cache."""
        first = next(iter(tasks.values()))
        method = self.model.program.methods.get(first.method) or self.model.tensor_methods[0]
        self._require_same_inputs(method, first)
        key = sha256_json([self.identity, method.name, [task.as_row_data(1)["inputs"] for task in tasks.values()]])
        file = cache_dir("references") / f"{key}.npz"
        with suppress(OSError, ValueError, EOFError, BadZipFile):
            return _by_task(file, len(tasks))
        log.info("Running the reference, %s, on %d inputs (once)", self.name, len(tasks))
        with self.loaded([method.name]) as runner:
            arrays = [array for task in tasks.values() for array in _run(runner, method, task)]
        with replacing(file) as draft, draft.open("wb") as out:
            np.savez(out, *arrays)
        return _by_task(file, len(tasks))

    def _require_same_inputs(self, method: Method, task: TensorTask) -> None:
        theirs = [(value.dtype or value.kind, len(value.shape)) for value in method.inputs]
        if theirs != [(each.dtype, len(each.shape)) for each in task.inputs]:
            listed = ", ".join(map(str, method.inputs))
            raise ExecubenchError(
                f"The reference {self.name} takes other inputs than the model: {listed}. "
                "Save its outputs with numpy.save, and name those."
            )


def program_as_model(spelling: str, export: ResolvedModel, work: WorkloadSpec) -> ReferenceModel:
    """Return a .pte as a model for an export's work. A tokenizer or a template that the plan names serves both."""
    program = _Program(export.entry.model_copy(update={"model": spelling, "data": None, "reference": None}))
    model = program.model
    if work.chains_methods:
        model = model.with_tokenizer()
    elif not work.is_tensor:
        model.require_llm()
    identity = model.identity_for(program.engine.holds_tokenizer, work)
    return ReferenceModel(identity, model.files_for(work), program.engine)


def _run(runner: Runner, method: Method, task: TensorTask) -> Iterator[Array]:
    staged = {each.sha256: str(input_file(each.sha256)) for each in task.inputs if each.sha256}
    request = Execute(method.name, task.inputs, (), executions=1, warmups=0)
    _, replies = run_request(runner, [method.name], request, staged, LOAD_TIMEOUT_S)
    for value, reply in zip(method.outputs, replies, strict=True):
        if value.dtype:
            yield as_array(value.dtype, reply.payload).reshape(reply.values["shape"])


def _by_task(file: Path, tasks: int) -> list[list[Array]]:
    with np.load(file) as kept:
        arrays = list(kept.values())
    count = len(arrays) // tasks
    return [arrays[number * count : (number + 1) * count] for number in range(tasks)]
