"""A model made ready for a job: its files found, hashed and checked against each other.

A model for Device Farm can be planned from its pin. Then only its tokenizer and chat template come to this machine.
"""

import logging
from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from dataclasses import KW_ONLY, dataclass, replace
from pathlib import Path, PurePosixPath
from typing import TYPE_CHECKING, Self

from pydantic import ValidationError

from execubench import __version__
from execubench.common.files import write_text
from execubench.common.hashing import remembered_sha256, sha256_text
from execubench.common.locations import cache_dir
from execubench.common.text import without_local_names
from execubench.errors import ExecubenchError, NotApplicableError, TransientError, UnavailableError
from execubench.hub.files import cached_copy
from execubench.models.chat_template import ChatTemplate
from execubench.models.export import read_report
from execubench.models.files import TOKENIZERS, ModelFiles, unbundled
from execubench.models.interface import Interface, interface_of
from execubench.models.inventory.pins import DEFAULT, pin_named, pin_with_hash
from execubench.models.locate import (
    DELEGATES,
    Located,
    fetch_tokenizer,
    find_source,
    find_template,
    locate,
    pinned_file,
    require_runnable,
    source_of,
)
from execubench.models.media.processor import read_processor
from execubench.models.tensor_task import chosen_methods, input_file
from execubench.models.tokenizer import Tokenizer
from execubench.models.vocabularies import tokenizer_text
from execubench.options import Option
from execubench.pte.codes import require_backends
from execubench.pte.llm import (
    LlmMetadata,
    is_llm,
    keeps_state,
    llm_metadata,
    no_llm_reason,
    short_window_warning,
    variants,
)
from execubench.pte.memory import TOKENIZER_FACTOR, Prediction, predict_peak
from execubench.pte.method import Method
from execubench.pte.program import Program, parse_program, read_program
from execubench.schemas.inventory import ModelPin
from execubench.schemas.job import MemoryPrediction, ModelIdentity
from execubench.schemas.plan import ModelEntry
from execubench.schemas.workload import WorkloadSpec

if TYPE_CHECKING:
    from execubench.models.tensor_inputs import InputMaker

log = logging.getLogger(__name__)

NO_TABLES = "the file's tables could not be read from the Hub, so only its size is known"


@dataclass(frozen=True)
class PlannedModel:
    identity: ModelIdentity
    files: ModelFiles
    entry: ModelEntry
    _: KW_ONLY
    tokenizer: Tokenizer | None = None
    text_error: ExecubenchError | None = None
    """Why it can't generate text, or its tokenizer can't be fetched. Tensor workloads still run."""
    template_error: UnavailableError | None = None
    """Why its chat template, if there is one, can't be fetched or does not fit its tokenizer."""

    def with_tokenizer_in(self, file: Path) -> Self:
        tokenizer = Tokenizer(file)
        identity = self.identity.model_copy(update={"tokenizer_sha256": tokenizer.sha256})
        return replace(self, identity=identity, files=replace(self.files, tokenizer=file), tokenizer=tokenizer)

    def with_template(self, template: ChatTemplate, special_tokens: Mapping[str, str | None]) -> Self:
        """Add a template, with those of the tokens that it uses and lacks. Else `bos_token` would render as nothing."""
        used = {name: token for name, token in special_tokens.items() if token and name in template.source}
        template = replace(template, special_tokens=used | template.special_tokens)
        template.check_syntax()
        identity = self.identity.model_copy(update={"chat_template_sha256": template.sha256})
        return replace(self, identity=identity, files=replace(self.files, chat_template=template))


@dataclass(frozen=True)
class PinnedModel(PlannedModel):
    kernels: Collection[str] = ()
    """Empty, since only the file says which it needs."""

    def identity_for(self, holds_tokenizer: bool, work: WorkloadSpec) -> ModelIdentity:
        """Return the identity with the memory that is predicted on an engine."""
        memory = self.identity.memory
        if not (holds_tokenizer and memory and memory.peak_bytes and self.files.tokenizer):
            return self.identity
        size = TOKENIZER_FACTOR * self.files.tokenizer.stat().st_size
        grown = {"peak_bytes": memory.peak_bytes + size, "terms": memory.terms | {"tokenizer": size}}
        return self.identity.model_copy(update={"memory": memory.model_copy(update=grown)})

    def files_for(self, work: WorkloadSpec) -> ModelFiles:
        return self.files


@dataclass(frozen=True)
class ResolvedModel(PlannedModel):
    program: Program
    located: Located
    methods: Sequence[Method]
    """Those that it runs, for text or for the tensor workload."""

    @property
    def kernels(self) -> Collection[str]:
        """Those that its methods call outside any delegate, as `operator.overload`."""
        return {kernel for method in self.methods for kernel in method.kernel_calls}

    @property
    def vocabulary(self) -> int:
        """The width of an LLM's logits, and 0 for another model."""
        return self.methods[0].outputs[0].shape[-1] if not self.text_error else 0

    @property
    def is_for_tensors(self) -> bool:
        """Whether it is no LLM, or the plan names methods or inputs for it."""
        return isinstance(self.text_error, NotApplicableError)

    @property
    def tensor_methods(self) -> list[Method]:
        return chosen_methods(self.program, self.entry.method)

    def require_llm(self) -> None:
        if self.text_error:
            raise self.text_error

    def with_tokenizer(self) -> Self:
        """Return a model that is no LLM with its tokenizer, for work that turns tensors into text."""
        return self.with_tokenizer_in(_tokenizer_file(self.entry, self.located))

    def identity_for(self, holds_tokenizer: bool, work: WorkloadSpec) -> ModelIdentity:
        """Return the identity with the memory that is predicted for this work on an engine."""
        methods = [self.program.methods[name] for name in work.methods] or self.methods
        tokenizer = self.files.tokenizer if holds_tokenizer and not work.is_tensor else None
        found = predict_peak(self.program, tokenizer.stat().st_size if tokenizer else None, methods)
        return self.identity.model_copy(update={"memory": recorded(found)})

    def interface(self, method: str | None = None) -> Interface:
        """Say what the inputs and outputs of a method mean, by default those of the first that the plan chose."""
        chosen = self.program.methods[method] if method else self.tensor_methods[0]
        return interface_of(self.files.pte, self.program, chosen)

    def input_maker(self, method: str | None = None) -> "InputMaker":
        from execubench.models.tensor_inputs import InputMaker  # It loads numpy and Pillow, which no LLM needs.

        return InputMaker(
            self.interface(method), self.entry.preprocess, lambda: Tokenizer(_tokenizer_file(self.entry, self.located))
        )

    def files_for(self, work: WorkloadSpec) -> ModelFiles:
        inputs = {sha256: input_file(sha256) for sha256 in (*work.input_hashes, *work.expected_hashes)}
        if not work.is_tensor:
            return replace(self.files, inputs=inputs)
        tokenizer = self.files.tokenizer if work.chains_methods else None
        return replace(self.files, inputs=inputs, tokenizer=tokenizer, chat_template=None, processor=None)


def resolve_model(
    entry: ModelEntry, backends: Collection[str] | None, store: Path | None = None, pin: ModelPin | None = None
) -> ResolvedModel:
    """Find, hash and check a model.

    A model that needs other than ``backends`` is refused, where that can be told before it is downloaded.
    """
    located = locate(entry.model, store, backends, pin)
    name = located.pte.name
    located = replace(located, pte=unbundled(located.pte))
    program = read_program(located.pte)
    if backends is not None:
        require_backends(program.backends, backends, name)
    model = _tensor_model(entry, located, program)
    if not is_llm(program):
        return replace(model, text_error=NotApplicableError(no_llm_reason(program, name)))
    if (entry.method and entry.method not in variants(program)) or entry.inputs or entry.sizes:
        reason = f"With a method, inputs or sizes named, {name} runs only tensor workloads."
        return replace(model, text_error=NotApplicableError(reason))
    try:
        return _as_llm(model, store)
    except TransientError:
        raise
    except ExecubenchError as error:
        return replace(model, text_error=ExecubenchError(str(error)))


def _tensor_model(entry: ModelEntry, located: Located, program: Program) -> ResolvedModel:
    pte = located.pte
    data = _data_file(entry, located, program)
    methods = chosen_methods(program, entry.method)
    if entry.inputs and len(methods) > 1:
        raise ExecubenchError("Inputs belong to one method. Name only that one, or leave the inputs out.")
    if entry.sizes and (entry.inputs or len(methods) > 1):
        raise ExecubenchError("Sizes are for the seeded inputs of one method. Name only that one, and no inputs.")
    identity = ModelIdentity(
        name=pte.stem,
        origin=located.origin,
        sha256=remembered_sha256(pte),
        bytes=pte.stat().st_size,
        tokenizer_sha256=None,
        chat_template_sha256=None,
        window=0,
        data_sha256=remembered_sha256(data) if data else None,
        data_bytes=data.stat().st_size if data else 0,
        backends=program.backends,
        memory=recorded(predict_peak(program, None, methods)),
    )
    return ResolvedModel(identity, ModelFiles(pte.stem, pte, None, None, data=data), entry, program, located, methods)


def _as_llm(model: ResolvedModel, store: Path | None) -> ResolvedModel:
    """Add a model's tokenizer and chat template."""
    located = model.located
    pte = located.pte
    program = model.program
    if method := model.entry.method:
        named = {"name": f"{model.identity.name} {method}", "method": method}
        model = replace(
            model, identity=model.identity.model_copy(update=named), files=replace(model.files, method=method)
        )
    metadata = model.files.llm
    if warning := short_window_warning(program, metadata.convention):
        log.warning("%s: %s", pte.name, warning)
    model = model.with_tokenizer()
    tokenizer = model.tokenizer
    assert tokenizer
    pin = located.pin or pin_with_hash(model.identity.sha256, store)
    if not (pin and pin.tokenizer_sha256 == tokenizer.sha256):
        tokenizer.check_size(metadata, pte.name)
    tokenizer.check_end_tokens(metadata, pte.name)
    _warn_if_not_its_own(tokenizer, model, pin.tokenizer_sha256 if pin else None)
    methods = [program.methods[name] for name in metadata.convention.methods]
    memory = recorded(predict_peak(program, None, methods))
    facts = {"window": metadata.window, "kv_cache": metadata.convention.cache, "memory": memory}
    state = {"keeps_state": keeps_state(program, methods[0]) or None}
    model = replace(model, identity=model.identity.model_copy(update=facts | state), methods=methods)
    source = located.source or (source_of(pin) if pin else None)
    has_encoder = metadata.convention.takes_embeddings
    processor = None
    if encoder := metadata.convention.encoder:
        try:
            processor = read_processor(located.beside, encoder, tokenizer)
        except TransientError:
            raise
        except ExecubenchError as error:
            log.warning("%s can take only text. %s", pte.name, error)
            model = replace(model, files=replace(model.files, processor_problem=without_local_names(str(error))))
    model = replace(model, files=replace(model.files, processor=processor))
    try:
        template = find_template(model.entry.chat_template, located.beside, source, has_encoder)
        template = template or (processor.template if processor else None)
        if template and has_encoder:
            template = template.with_marks(processor.marks if processor else None)
        if template:
            tokenizer.check_template(template)
    except UnavailableError as error:
        return replace(model, template_error=error)
    return model.with_template(template, _special_tokens(program, metadata, tokenizer)) if template else model


def _data_file(entry: ModelEntry, located: Located, program: Program) -> Path | None:
    """Return the .ptd with the model's weights, if it has one."""
    if entry.data:
        return Path(entry.data).expanduser().absolute()
    if not program.external_data:
        return None
    pte = located.pte
    data = located.beside(f"{pte.stem}.ptd")
    if data is None:
        raise ExecubenchError(
            f"{pte.name} keeps its weights in a .ptd file. Put {pte.stem}.ptd beside it, or name it as data."
        )
    return data


def recorded(found: Prediction) -> MemoryPrediction:
    return MemoryPrediction(**{name: getattr(found, name) for name in MemoryPrediction.model_fields})


def _tokenizer_file(entry: ModelEntry, located: Located) -> Path:
    if entry.tokenizer:
        return Path(entry.tokenizer).expanduser().absolute()
    found = located.beside(*TOKENIZERS)
    if found is None:
        raise ExecubenchError(
            f"No tokenizer.json, tokenizer.model or tekken.json lies beside {located.pte.name}. "
            f"Pass one with {Option.TOKENIZER}."
        )
    return found


def _warn_if_not_its_own(tokenizer: Tokenizer, model: ResolvedModel, expected: str | None) -> None:
    """Warn if a tokenizer is not the model's own.

    A tokenizer of the right size can still be another model's. Only a pin or an export report can tell.
    """
    pte = model.files.pte
    file = model.files.tokenizer_file
    with suppress(OSError, ValueError):
        exported = {each.path: each.sha256 for each in read_report(pte).files}
        expected = exported.get("tokenizer.json") if model.identity.sha256 in exported.values() else expected
    if expected in (None, tokenizer.sha256):
        return
    if tokenizer.kind != "tokenizer.json" or expected != sha256_text(tokenizer_text(file)):
        log.warning("%s is not the tokenizer that %s was exported with. Check that you mean it.", file.name, pte.name)


def _special_tokens(program: Program, metadata: LlmMetadata, tokenizer: Tokenizer) -> dict[str, str | None]:
    """Return the start and end tokens as the export or the tokenizer knows them."""
    start = program.number("get_bos_id") if metadata.convention.cache != "caller" else None
    end = program.number("get_eos_ids") or min(tokenizer.end_ids(metadata, None), default=None)
    return {
        "bos_token": tokenizer.start_token() if start is None else tokenizer.token(start),
        "eos_token": None if end is None else tokenizer.token(end),
    }


def plain_pin(entry: ModelEntry, store: Path | None, pin: ModelPin | None = None) -> ModelPin | None:
    """Return ``pin`` or else the one that an entry names, unless it asks for more than a pin can tell."""
    spelling = entry.model
    if (
        entry.model_dump(exclude={"model", "name", "chat_template"}, exclude_none=True)
        or spelling.casefold() == DEFAULT
    ):
        return None
    if "/" in spelling or Path(spelling).is_file():
        return None
    pin = pin or pin_named(spelling, store)
    # Only a QNN export's file says which chip it is for.
    return pin if pin and pin.backend in DELEGATES.keys() - {"qnn"} else None


def pinned_model(entry: ModelEntry, pin: ModelPin, backends: Collection[str] | None) -> PinnedModel:
    """Make a model ready for planning. A file that can't be fetched is noted, and stops only the work that needs it."""
    require_runnable(pin, backends)
    name = PurePosixPath(pin.file).name
    identity = ModelIdentity(
        name=Path(name).stem,
        origin=str(pinned_file(pin)),
        sha256=pin.sha256,
        bytes=pin.bytes,
        tokenizer_sha256=pin.tokenizer_sha256,
        chat_template_sha256=None,
        window=pin.window,
        backends=[DELEGATES[pin.backend]],
        memory=_predicted_memory(pin),
        keeps_state="lfm2" in pin.name.lower() or None,  # Its newer exports keep none, and only the file says so.
    )
    model = PinnedModel(identity, ModelFiles(identity.name, Path(name), None, None, is_remote=True), entry)
    try:
        model = model.with_tokenizer_in(fetch_tokenizer(pin))
    except UnavailableError as error:
        model = replace(model, text_error=error)
    try:
        template = find_template(entry.chat_template, lambda name: None, find_source(pin))
    except UnavailableError as error:
        return replace(model, template_error=error)
    if template is None or model.tokenizer is None:
        return model
    return model.with_template(template, model.tokenizer.usual_special_tokens())


def _predicted_memory(pin: ModelPin) -> MemoryPrediction:
    """Predict from the file's tables, which are read in ranges, without its weights. The result is kept."""
    kept = cache_dir("predictions") / f"{pin.sha256}-{__version__}.json"
    with suppress(OSError, ValidationError):
        return MemoryPrediction.model_validate_json(kept.read_bytes())
    from execubench.hub.client import RemoteFile  # Slow to import.

    file = pinned_file(pin)
    copy = cached_copy(file)
    try:
        program = read_program(copy) if copy else parse_program(RemoteFile(file))
    except UnavailableError:
        return MemoryPrediction(peak_bytes=None, lower_bound_bytes=pin.bytes, terms={}, reason=NO_TABLES)
    methods = [program.methods[name] for name in llm_metadata(program, pin.name).convention.methods]
    memory = recorded(predict_peak(program, None, methods))
    write_text(kept, memory.model_dump_json())
    return memory
