"""What an export can be held against: a checkpoint, or another .pte. They run on this machine."""

import json
import logging
import tempfile
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

import numpy as np

from execubench.common.hashing import sha256_file, sha256_json
from execubench.devices.host import Host, default_threads
from execubench.engines.base import Engine
from execubench.engines.checkpoint import CheckpointFiles, Transformers, loaded_checkpoint, source_tensors
from execubench.engines.server.decoder import Decoder, check_calling
from execubench.engines.wire.engine import RunnerEngine
from execubench.engines.wire.runner import Runner
from execubench.environments import ensure_runtime
from execubench.errors import ExecubenchError
from execubench.models.checkpoint import TOKENIZER, NotExportableError, find_source, read_json, weight_files
from execubench.models.files import ModelFiles
from execubench.models.reference import Logits, Passage, Reference, require_same_vocabulary
from execubench.models.resolve import ResolvedModel, resolve_model
from execubench.models.tensor_task import input_file
from execubench.models.tokenizer import Tokenizer
from execubench.plans.targets import host_engines
from execubench.pte.encoders import Encoder
from execubench.pte.llm import llm_metadata
from execubench.schemas.job import ModelIdentity
from execubench.schemas.plan import ModelEntry, Plan
from execubench.schemas.workload import WorkloadSpec

PASSAGE_TIMEOUT_S = 3600
CONFIG = "config.json"

log = logging.getLogger(__name__)

RowsFor = Callable[[ResolvedModel], WorkloadSpec]


@dataclass(frozen=True)
class ReferenceModel:
    """A reference as a model that answers a workload itself."""

    identity: ModelIdentity
    files: ModelFiles
    engine: Engine
    work: WorkloadSpec


def open_reference(spelling: str) -> Reference:
    """Open the reference of an LLM."""
    if names_a_torch_program(spelling):
        raise ExecubenchError("A .pt2 file can't be the reference of an LLM. Name its checkpoint, or another .pte.")
    return ProgramReference(spelling) if names_a_program(spelling) else CheckpointReference(spelling)


def reference_as_model(export: ResolvedModel, work: WorkloadSpec, rows_for: RowsFor) -> ReferenceModel | None:
    """Return the export's reference as a model for this work. None if it has none that can do it."""
    spelling = export.entry.reference
    if spelling and names_a_program(spelling):
        return program_as_model(spelling, export, work, rows_for)
    if spelling and work.is_tensor:
        log.warning("Only a .pte can run %s too. The reference serves the workload fidelity alone.", work.name)
    return CheckpointReference(spelling).as_model(export, work) if spelling and not work.is_tensor else None


def names_a_program(spelling: str) -> bool:
    return spelling.lower().endswith(".pte")


def names_a_torch_program(spelling: str) -> bool:
    return spelling.lower().endswith(".pt2")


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

    def takes(self, encoder: Encoder) -> bool:
        return ("vision_config" if encoder.modality == "image" else "audio_config") in self._config

    def logits(self, passages: Sequence[Passage]) -> Iterator[Sequence[Logits]]:
        with (
            tempfile.TemporaryDirectory(prefix="execubench-reference-") as folder,
            loaded_checkpoint(self._files(), ensure_runtime().python, None) as (channel, _),
        ):
            file = Path(folder, "logits.npy")
            for passage in passages:
                given = vars(passage) | {"media": source_tensors(passage.media), "file": str(file)}
                channel.call({"command": "logits", **given}, PASSAGE_TIMEOUT_S)
                yield np.load(file)

    def as_model(self, export: ResolvedModel, work: WorkloadSpec) -> ReferenceModel:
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
            "method": None,
        }
        end_tokens = sorted(export.tokenizer.end_ids(export.files.llm, export.files.chat_template))
        engine = Transformers(ensure_runtime(), files, end_tokens, default_threads(), self._weight_hashes)
        return ReferenceModel(export.identity.model_copy(update=facts), replace(export.files, name=name), engine, work)

    @cached_property
    def _weight_hashes(self) -> dict[str, str]:
        return {name: sha256_file(self._source.get(name)) for name in self._weights}

    def _files(self) -> CheckpointFiles:
        weights = {name: self._source.get(name) for name in self._weights}
        return CheckpointFiles({CONFIG: json.dumps(self._config), **self._index}, weights)


class HostProgram:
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


class ProgramReference(HostProgram):
    """An LLM's."""

    def __init__(self, spelling: str) -> None:
        super().__init__(ModelEntry(model=spelling))
        self._metadata = llm_metadata(self.model.program, self.model.files.pte.name)
        self.vocabulary = self._metadata.vocabulary
        self.window: int | None = self._metadata.window
        self.tokenizer = self.model.tokenizer

    def takes(self, encoder: Encoder) -> bool:
        own = self._metadata.convention.encoder
        return bool(own and self.model.files.processor and replace(own, method="") == replace(encoder, method=""))

    def logits(self, passages: Sequence[Passage]) -> Iterator[Sequence[Logits]]:
        processor = self.model.files.processor
        row_token = self.tokenizer.token_id(processor.marks.row) if processor and self.tokenizer else None
        with self.loaded(self._metadata.convention.methods) as runner:
            decoder = Decoder(runner, self._metadata)
            decoder.learn_cache_rules(passages[0].tokens)
            check_calling(decoder, [*passages[0].prompt, *passages[0].tokens], self.name)
            for passage in passages:
                paths = {each["tensor"]["sha256"]: str(input_file(each["tensor"]["sha256"])) for each in passage.media}
                prompt = decoder.with_media(passage.prompt, row_token, passage.media, paths)
                yield list(decoder.logits_along(prompt, passage.tokens))


def program_as_model(spelling: str, export: ResolvedModel, work: WorkloadSpec, rows_for: RowsFor) -> ReferenceModel:
    """Return a .pte as a model for an export's work. A tokenizer or a template that the plan names serves both."""
    program = HostProgram(export.entry.model_copy(update={"model": spelling, "data": None, "reference": None}))
    model = program.model
    if work.chains_methods:
        model = model.with_tokenizer()
    elif work.input_hashes or work.is_tensor:  # It may take the same inputs in other types, and give other outputs.
        work = rows_for(replace(model, located=export.located))  # The tokenizer beside the export serves both.
    else:
        model.require_llm()
    identity = model.identity_for(program.engine.holds_tokenizer, work)
    return ReferenceModel(identity, model.files_for(work), program.engine, work)
