"""What an export can be held against: a checkpoint, another .pte, or saved outputs. They run on this machine."""

import json
import logging
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path, PurePosixPath
from zipfile import BadZipFile, ZipFile

import numpy as np

from execubench.common.files import MIB, replacing
from execubench.common.hashing import sha256_file, sha256_json
from execubench.common.locations import cache_dir
from execubench.devices.host import Host, default_threads
from execubench.engines.base import Engine
from execubench.engines.checkpoint import CheckpointFiles, Transformers, loaded_checkpoint
from execubench.engines.requests import Execute
from execubench.engines.server.decoder import Decoder, check_calling
from execubench.engines.tensors import MAX_KEPT_BYTES, run_request
from execubench.engines.wire.engine import RunnerEngine
from execubench.engines.wire.runner import LOAD_TIMEOUT_S, Runner
from execubench.environments import ensure_runtime
from execubench.errors import ExecubenchError
from execubench.models.arrays import Array, as_array, load_arrays
from execubench.models.checkpoint import TOKENIZER, NotExportableError, find_source, read_json, weight_files
from execubench.models.files import ModelFiles
from execubench.models.reference import Logits, Passage, Reference, TensorReference, require_same_vocabulary
from execubench.models.resolve import ResolvedModel, resolve_model
from execubench.models.tensor_task import TensorTask, input_file
from execubench.models.tokenizer import Tokenizer
from execubench.plans.targets import host_engines
from execubench.pte.llm import llm_metadata
from execubench.pte.method import Method
from execubench.schemas.job import ModelIdentity
from execubench.schemas.plan import ModelEntry, Plan
from execubench.schemas.workload import WorkloadSpec

PASSAGE_TIMEOUT_S = 3600
CONFIG = "config.json"

log = logging.getLogger(__name__)

SUFFIXES = (".npy", ".npz")
# Saved as float64, the most that a job keeps of one-byte outputs.
MAX_FILE_BYTES = 8 * MAX_KEPT_BYTES


@dataclass(frozen=True)
class ReferenceModel:
    """A reference as a model that answers a workload itself."""

    identity: ModelIdentity
    files: ModelFiles
    engine: Engine


def open_reference(spelling: str) -> Reference:
    """Open the reference of an LLM."""
    return ProgramReference(spelling) if _names_a_program(spelling) else CheckpointReference(spelling)


def open_tensor_reference(spelling: str) -> TensorReference:
    if _names_a_program(spelling):
        return TensorProgramReference(spelling)
    if names_saved_outputs(spelling):
        return SavedOutputs(Path(spelling).expanduser())
    raise ExecubenchError(
        f"{spelling} can't be the reference of a model that is no LLM. "
        "Name another .pte, or its outputs: a .npy or .npz file, or a folder of those."
    )


def reference_as_model(export: ResolvedModel, work: WorkloadSpec) -> ReferenceModel | None:
    """Return the export's reference as a model for this work. None if it has none that can do it."""
    spelling = export.entry.reference
    if spelling and _names_a_program(spelling):
        return program_as_model(spelling, export, work)
    return CheckpointReference(spelling).as_model(export) if spelling and not work.is_tensor else None


def _names_a_program(spelling: str) -> bool:
    return spelling.lower().endswith(".pte")


class CheckpointReference:
    """transformers runs it in float32."""

    def __init__(self, spelling: str) -> None:
        try:
            self._source = source = find_source(spelling)
            self._config = read_json(source, CONFIG)
            text_config = self._config.get("text_config") or self._config
            if not isinstance(text_config, dict) or not isinstance(text_config.get("vocab_size"), int):
                raise NotExportableError(
                    f"It has no {CONFIG} with a vocab_size. Name a checkpoint's folder, or a .pte."
                )
            self._weights, self._index = weight_files(source)
        except NotExportableError as error:
            raise ExecubenchError(f"{spelling} can't be the reference. {error}") from None
        self.name = f"{source.id}@{source.commit}" if source.commit else source.id
        self.identity = sha256_json(source.commit or [self._config, list(self._weight_hashes.values())])
        self.vocabulary: int = text_config["vocab_size"]
        self.window: int | None = text_config.get("max_position_embeddings")
        self.tokenizer = Tokenizer(source.get(TOKENIZER)) if TOKENIZER in source.names else None

    def logits(self, passages: Sequence[Passage]) -> Iterator[Sequence[Logits]]:
        with (
            tempfile.TemporaryDirectory(prefix="execubench-reference-") as folder,
            loaded_checkpoint(self._files(), ensure_runtime().python, None) as (channel, _),
        ):
            file = Path(folder, "logits.npy")
            for passage in passages:
                channel.call({"command": "logits", **vars(passage), "file": str(file)}, PASSAGE_TIMEOUT_S)
                yield np.load(file)

    def as_model(self, export: ResolvedModel) -> ReferenceModel:
        """Return it as a model with an export's tokenizer, template, window and end tokens."""
        assert export.tokenizer
        require_same_vocabulary(self, export.vocabulary, export.tokenizer)
        files = self._files()
        name = f"{self._source.id.rpartition('/')[2]} (source)"
        facts = {
            "name": name,
            "origin": f"checkpoint {self.name}",
            "sha256": self.identity,
            "bytes": sum(path.stat().st_size for path in files.weights.values()),
            "data_sha256": None,
            "data_bytes": 0,
            "backends": [],
            "memory": None,
            "kv_cache": "own",
        }
        metadata = llm_metadata(export.program, export.files.pte.name)
        end_tokens = sorted(export.tokenizer.end_ids(metadata, export.files.chat_template))
        engine = Transformers(ensure_runtime(), files, end_tokens, default_threads(), self._weight_hashes)
        return ReferenceModel(export.identity.model_copy(update=facts), replace(export.files, name=name), engine)

    @cached_property
    def _weight_hashes(self) -> dict[str, str]:
        return {name: sha256_file(self._source.get(name)) for name in self._weights}

    def _files(self) -> CheckpointFiles:
        weights = {name: self._source.get(name) for name in self._weights}
        return CheckpointFiles({CONFIG: json.dumps(self._config), **self._index}, weights)


class _Program:
    """Another .pte. This machine's default engine runs it."""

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
        self.window: int | None = self._metadata.window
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


def names_saved_outputs(spelling: str) -> bool:
    path = Path(spelling).expanduser()
    files = path.rglob("*") if path.is_dir() else [path]
    return any(file.suffix.lower() in SUFFIXES for file in files)


class SavedOutputs:
    """Outputs that numpy has saved: one file for one set of inputs, or a folder with one for each."""

    name = "saved outputs"

    def __init__(self, path: Path) -> None:
        self._path = path

    def outputs(self, tasks: Mapping[str, TensorTask]) -> list[list[Array]]:
        if any(task.is_seeded for task in tasks.values()):
            raise ExecubenchError("Saved outputs need the inputs that they came from. Pass those with --input.")
        if self._path.is_dir():
            return [_read(self._file_for(name)) for name in tasks]
        if len(tasks) > 1:
            raise ExecubenchError(
                f"{self._path.name} is for one input, and there are {len(tasks)}. Name a folder with a file for each."
            )
        return [_read(self._path)]

    def _file_for(self, input_name: str) -> Path:
        candidates = [self._path / PurePosixPath(input_name).with_suffix(suffix) for suffix in SUFFIXES]
        found = next(filter(Path.is_file, candidates), None)
        if found is None:
            raise ExecubenchError(f"The reference has no outputs for {input_name}. Save them as {candidates[0]}.")
        return found


def _read(file: Path) -> list[Array]:
    """Read the first output from a .npy file, or several in their order from a .npz file."""
    if not file.is_file():
        raise ExecubenchError(f"{file} is not a file. Check the path of the reference.")
    try:
        if _unpacked_bytes(file) > MAX_FILE_BYTES:
            raise ExecubenchError(f"{file.name} holds over {MAX_FILE_BYTES // MIB} MiB. Compare a smaller output.")
        arrays = load_arrays(file)
    except (ValueError, OSError, BadZipFile):
        arrays = []
    if not arrays or not all(isinstance(each, np.ndarray) and each.dtype.kind in "biuf" for each in arrays):
        raise ExecubenchError(f"{file.name} holds no numbers as numpy.save or numpy.savez writes them. Save it again.")
    return arrays


def _unpacked_bytes(file: Path) -> int:
    if file.suffix.lower() == ".npy":
        return file.stat().st_size
    with ZipFile(file) as archive:
        return sum(member.file_size for member in archive.infolist())
