"""A model that is planned from its pin. Only its tokenizer and chat template come to this machine."""

from collections.abc import Collection
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path, PurePosixPath

from pydantic import ValidationError

from execubench import __version__
from execubench.common.files import write_text
from execubench.common.locations import cache_dir
from execubench.errors import UnavailableError
from execubench.hub.files import cached_copy
from execubench.models.files import ModelFiles
from execubench.models.inventory.pins import DEFAULT, pin_named
from execubench.models.locate import (
    DELEGATES,
    fetch_tokenizer,
    find_source,
    find_template,
    pinned_file,
    require_runnable,
    with_special_tokens,
)
from execubench.models.resolve import recorded
from execubench.models.tokenizer import Tokenizer
from execubench.pte.llm import llm_metadata
from execubench.pte.memory import TOKENIZER_FACTOR, predict_peak
from execubench.pte.program import parse_program, read_program
from execubench.schemas.inventory import ModelPin
from execubench.schemas.job import MemoryPrediction, ModelIdentity
from execubench.schemas.plan import ModelEntry
from execubench.schemas.workload import WorkloadSpec

NO_TABLES = "the file's tables could not be read from the Hub, so only its size is known"


@dataclass(frozen=True)
class PinnedModel:
    identity: ModelIdentity
    files: ModelFiles
    entry: ModelEntry
    tokenizer: Tokenizer | None = None
    text_error: UnavailableError | None = None
    """Why its tokenizer can't be fetched."""
    template_error: UnavailableError | None = None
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


def plain_pin(entry: ModelEntry, store: Path | None) -> ModelPin | None:
    """Return the pin that an entry names, unless it asks for more than a pin can tell."""
    spelling = entry.model
    if entry.model_dump(exclude={"model", "chat_template"}, exclude_none=True) or spelling.casefold() == DEFAULT:
        return None
    if "/" in spelling or Path(spelling).is_file():
        return None
    pin = pin_named(spelling, store)
    return pin if pin and pin.backend in DELEGATES else None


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
    )
    model = PinnedModel(identity, ModelFiles(identity.name, Path(name), None, None, is_remote=True), entry)
    return _with_template(_with_tokenizer(model, pin), pin)


def _with_tokenizer(model: PinnedModel, pin: ModelPin) -> PinnedModel:
    try:
        file = fetch_tokenizer(pin)
    except UnavailableError as error:
        return replace(model, text_error=error)
    return replace(model, files=replace(model.files, tokenizer=file), tokenizer=Tokenizer(file))


def _with_template(model: PinnedModel, pin: ModelPin) -> PinnedModel:
    try:
        template = find_template(model.entry.chat_template, lambda name: None, find_source(pin))
    except UnavailableError as error:
        return replace(model, template_error=error)
    if template is None or model.tokenizer is None:
        return model
    template = with_special_tokens(template, model.tokenizer.usual_special_tokens())
    template.check_syntax()
    identity = model.identity.model_copy(update={"chat_template_sha256": template.sha256})
    return replace(model, identity=identity, files=replace(model.files, chat_template=template))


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
