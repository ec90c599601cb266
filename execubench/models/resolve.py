"""A model made ready for a job: its files found, hashed and checked against each other."""

import logging
from collections.abc import Collection
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

from execubench.engines.base import ModelFiles
from execubench.errors import ExecubenchError, UnavailableError
from execubench.hashing import sha256_file, sha256_text
from execubench.hub import HubFile
from execubench.models.chat_template import ChatTemplate, read_chat_template
from execubench.models.export import read_report
from execubench.models.inventory import pin_with_hash
from execubench.models.locate import Located, fetch_if_there, locate, source_of
from execubench.models.tensor_inputs import chosen_method, input_file, tensor_task
from execubench.models.tokenizer import Tokenizer, tokenizer_text
from execubench.pte.llm import llm_metadata, require_backends
from execubench.pte.memory import Prediction, predict_peak
from execubench.pte.program import Program, read_program
from execubench.schemas.job import MemoryPrediction, ModelIdentity
from execubench.schemas.plan import ModelEntry
from execubench.schemas.workload import WorkloadSpec
from execubench.workloads.tensor import TensorTask

log = logging.getLogger(__name__)

TEMPLATE, CONFIG = "chat_template.jinja", "tokenizer_config.json"


@dataclass(frozen=True)
class ResolvedModel:
    identity: ModelIdentity
    files: ModelFiles
    tokenizer: Tokenizer | None
    """None for a model that is no LLM."""
    entry: ModelEntry

    def tensor_task(self, seed: int) -> TensorTask:
        return tensor_task(read_program(self.files.pte), self.entry, seed)

    def files_for(self, work: WorkloadSpec) -> ModelFiles:
        if not work.is_tensor:
            return self.files
        inputs = [input_file(each["sha256"]) for each in work.rows[0].data["inputs"]]
        return replace(self.files, inputs=inputs, tokenizer=None, chat_template=None)


def resolve_model(entry: ModelEntry, backends: Collection[str] | None, store: Path | None = None) -> ResolvedModel:
    """A model that needs other than ``backends`` is refused, where that can be told before it is downloaded."""
    located = locate(entry.model, store, backends)
    pte, program = located.pte, read_program(located.pte)
    if backends is not None:
        require_backends(program.backends, backends, pte.name)
    if not {"get_max_seq_len", "get_max_context_len"} & program.metadata.keys() or entry.method or entry.inputs:
        return _tensor_model(entry, located, program)
    metadata, sha256 = llm_metadata(program, pte.name), sha256_file(pte)
    tokenizer_file = _tokenizer_file(entry, located)
    tokenizer = Tokenizer(tokenizer_file)
    tokenizer.check_fits(metadata, pte.name)
    pin = located.pin or pin_with_hash(sha256, store)
    _warn_if_not_its_own(tokenizer_file, pte, sha256, pin.tokenizer_sha256 if pin else None)
    if not located.source and pin:
        located = replace(located, source=source_of(pin))
    if template := _chat_template(entry, located):
        template = _with_special_tokens(template, program, tokenizer)
        template.check_syntax()
    identity = ModelIdentity(
        name=pte.stem,
        origin=located.origin,
        sha256=sha256,
        bytes=pte.stat().st_size,
        tokenizer_sha256=tokenizer.sha256,
        chat_template_sha256=template.sha256 if template else None,
        window=metadata.window,
        backends=program.backends,
        memory=_recorded(predict_peak(program, tokenizer_file.stat().st_size, [program.methods["forward"]])),
    )
    return ResolvedModel(identity, ModelFiles(pte.stem, pte, tokenizer_file, template), tokenizer, entry)


def _tensor_model(entry: ModelEntry, located: Located, program: Program) -> ResolvedModel:
    pte, data = located.pte, Path(entry.data).expanduser().absolute() if entry.data else None
    if program.external_data and not (data := data or located.beside(f"{pte.stem}.ptd")):
        raise ExecubenchError(
            f"{pte.name} keeps its weights in a .ptd file. Put {pte.stem}.ptd beside it, or name it as data."
        )
    found = predict_peak(program, None, [chosen_method(program, entry.method)])
    identity = ModelIdentity(
        name=pte.stem,
        origin=located.origin,
        sha256=sha256_file(pte),
        bytes=pte.stat().st_size,
        tokenizer_sha256=None,
        chat_template_sha256=None,
        window=0,
        data_sha256=sha256_file(data) if data else None,
        backends=program.backends,
        memory=_recorded(found),
    )
    return ResolvedModel(identity, ModelFiles(pte.stem, pte, None, None, data=data), None, entry)


def _recorded(found: Prediction) -> MemoryPrediction:
    return MemoryPrediction(**{name: getattr(found, name) for name in MemoryPrediction.model_fields})


def _tokenizer_file(entry: ModelEntry, located: Located) -> Path:
    found = Path(entry.tokenizer).expanduser().absolute() if entry.tokenizer else located.beside("tokenizer.json")
    if found is None:
        raise ExecubenchError(f"No tokenizer.json lies beside {located.pte.name}. Pass one with --tokenizer.")
    return found


def _warn_if_not_its_own(tokenizer: Path, pte: Path, sha256: str, expected: str | None) -> None:
    """A tokenizer of the right size can still be another model's. Only a pin or an export report can tell."""
    with suppress(OSError, ValueError):
        exported = {file.path: file.sha256 for file in read_report(pte).files}
        expected = exported.get("tokenizer.json") if sha256 in exported.values() else expected
    if expected not in (None, sha256_file(tokenizer), sha256_text(tokenizer_text(tokenizer))):
        log.warning(
            "%s is not the tokenizer that %s was exported with. Check that you mean it.", tokenizer.name, pte.name
        )


def _chat_template(entry: ModelEntry, located: Located) -> ChatTemplate | None:
    if entry.chat_template:
        given = Path(entry.chat_template).expanduser()
        is_config = given.suffix.lower() == ".json"
        template = read_chat_template(None, given) if is_config else read_chat_template(given, located.beside(CONFIG))
        if template is None:
            raise ExecubenchError(f"{given} holds no chat template. Pass a Jinja file or a {CONFIG} that has one.")
        return template
    return read_chat_template(located.beside(TEMPLATE), located.beside(CONFIG)) or _source_template(located.source)


def _source_template(source: HubFile | None) -> ChatTemplate | None:
    if source is None:
        return None
    try:
        config = fetch_if_there(source.sibling(CONFIG))
        return read_chat_template(None, config) or read_chat_template(fetch_if_there(source.sibling(TEMPLATE)), config)
    except UnavailableError as error:
        log.warning("The source model's chat template can't be had. %s If it is gated, run `hf auth login`.", error)
        return None


def _with_special_tokens(template: ChatTemplate, program: Program, tokenizer: Tokenizer) -> ChatTemplate:
    """Without a tokenizer_config.json, `bos_token` would render as nothing. The export knows its id."""
    tokens = dict(template.special_tokens)
    for name, method in (("bos_token", "get_bos_id"), ("eos_token", "get_eos_ids")):
        token_id = next(iter(program.metadata.get(method, [])), None)
        if name in template.source and isinstance(token_id, int) and (token := tokenizer.token(token_id)):
            tokens.setdefault(name, token)
    return ChatTemplate(template.source, tokens)
