"""From a model's name, path or address in a plan to files on this machine, and to its chat template."""

import json
import logging
from collections.abc import Callable, Collection, Iterable
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path, PurePosixPath

from execubench.errors import ExecubenchError, UnavailableError, choices_hint, failure_of
from execubench.hub.files import HubFile, NotInRepoError, fetch, parse_hf_url, resolve_revision
from execubench.models.chat_template import ChatTemplate, read_chat_template
from execubench.models.export import ensure_export
from execubench.models.files import companion
from execubench.models.inventory.pins import DEFAULT, DEFAULT_MODEL, known_entries, pin_named
from execubench.options import Option
from execubench.pte.codes import require_backends
from execubench.schemas.export_report import Recipe
from execubench.schemas.inventory import ModelPin

log = logging.getLogger(__name__)

INDEX = "config.json"
DELEGATES = {"xnnpack": "XnnpackBackend", "vulkan": "VulkanBackend", "qnn": "QnnBackend"}

TEMPLATE = "chat_template.jinja"
OF_A_PROCESSOR = "chat_template.json"
CONFIG = "tokenizer_config.json"


@dataclass(frozen=True)
class Located:
    pte: Path
    origin: str
    beside: Callable[..., Path | None]
    """Finds the nearest companion file of one of some names, in the model's folder or the one above."""
    source: HubFile | None = None
    """The repository of the model that it was exported from."""
    pin: ModelPin | None = None


def locate(
    spelling: str, store: Path | None = None, backends: Collection[str] | None = None, pin: ModelPin | None = None
) -> Located:
    """Find a model's files.

    A name means ``pin``, or else is looked up in ``store`` first. A pinned export for none of ``backends`` is refused
    unfetched.
    """
    if pin is None:
        require_any_model([spelling], store)
    if spelling.startswith("hf://"):
        return _on_hub(spelling)
    path = Path(spelling).expanduser()
    if path.is_file():
        return _on_disk(path.absolute(), "local file")
    if pin or (spelling.casefold() != DEFAULT and (pin := pin_named(spelling, store))):
        require_runnable(pin, backends)
        return _pinned(pin)
    return _default_model()


def require_any_model(spellings: Iterable[str], store: Path | None) -> None:
    """Refuse if none of these is a file, an address or a name. It fetches and builds nothing."""
    problems = []
    for spelling in spellings:
        path = Path(spelling).expanduser()
        if spelling.startswith("hf://") or path.is_file() or spelling.casefold() == DEFAULT:
            return
        try:
            if pin_named(spelling, store):
                return
            problems.append(_why_unknown(spelling, path, store))
        except ExecubenchError as error:
            problems.append(str(error))
    raise failure_of(problems, evidence_lost=False)


def _why_unknown(spelling: str, path: Path, store: Path | None) -> str:
    if path.is_dir() or path.suffix.lower() == ".pte" or "/" in spelling:
        problem = "is a folder" if path.is_dir() else "does not exist"
        return f"{spelling} {problem}. Give the path of a .pte file, or hf://owner/repo@revision/file."
    hint = choices_hint(spelling, {DEFAULT, *(entry.name for entry in known_entries(store))})
    hint = hint if len(hint) < 200 else "`execubench models list` shows the names."
    return f"{spelling!r} is neither a file nor a name in the inventory. {hint}"


def source_of(pin: ModelPin) -> HubFile | None:
    return HubFile(pin.source_model, pin.source_revision, "") if pin.source_model and pin.source_revision else None


def fetch_if_there(file: HubFile) -> Path | None:
    with suppress(NotInRepoError):
        return fetch(file)
    return None


def _default_model() -> Located:
    pin = pin_named(DEFAULT_MODEL)
    assert pin
    try:
        return _pinned(pin)
    except UnavailableError as error:
        log.info(
            "%s\nUsing a local export of %s instead. It is another file, with its own results.", error, pin.source_model
        )
    source = str(source_of(pin))
    return _on_disk(ensure_export(source, Recipe(window=pin.window)), f"local export of {source}")


def _on_disk(pte: Path, origin: str) -> Located:
    return Located(pte, origin, partial(companion, pte))


def require_runnable(pin: ModelPin, backends: Collection[str] | None) -> None:
    if pin.parts:
        raise ExecubenchError(
            f"{pin.name} is one {pin.backend} export in {len(pin.all_parts)} files, and execubench runs only exports "
            "that are a single .pte. Choose another from `execubench models list --backend xnnpack`."
        )
    if backends is not None and pin.backend in DELEGATES:
        require_backends([DELEGATES[pin.backend]], backends, pin.name)


def pinned_file(pin: ModelPin) -> HubFile:
    return HubFile(pin.repo, pin.revision, pin.file, pin.sha256)


def fetch_tokenizer(pin: ModelPin) -> Path:
    return fetch(pinned_file(pin).sibling(pin.tokenizer, pin.tokenizer_sha256))


def find_source(pin: ModelPin) -> HubFile | None:
    """Return the repository that a pinned file was exported from, as the pin or else its folder's index names it."""
    path = PurePosixPath(pin.file)
    index = pinned_file(pin).sibling(str(path.with_name(INDEX)))
    return source_of(pin) or _source_in_index(fetch_if_there(index), path.name)


def _pinned(pin: ModelPin) -> Located:
    file = pinned_file(pin)
    tokenizer = fetch_tokenizer(pin)
    source = find_source(pin)
    return Located(fetch(file), str(file), lambda *names: tokenizer if "tokenizer.json" in names else None, source, pin)


def _on_hub(url: str) -> Located:
    file = parse_hf_url(url)
    if not file.path.lower().endswith(".pte"):
        raise ExecubenchError(f"{url} names no .pte file. Write it as hf://owner/repo@revision/file.pte.")
    file = resolve_revision(file)
    folder = PurePosixPath(file.path).parent

    def beside(*names: str) -> Path | None:
        paths = dict.fromkeys([*(str(folder / name) for name in names), *names])
        found = (fetch_if_there(file.sibling(path)) for path in paths)
        return next(filter(None, found), None)

    located = Located(fetch(file), str(file), beside)
    return replace(located, source=_source_in_index(beside(INDEX), PurePosixPath(file.path).name))


def _source_in_index(index_file: Path | None, name: str) -> HubFile | None:
    """Find the source model of a published file.

    A published folder's config.json names the source model. Other repositories' files of that name don't.
    """
    with suppress(ValueError, KeyError, TypeError, AttributeError):
        index = json.loads(index_file.read_bytes() if index_file else b"{}")
        variant = next((each for each in index.get("variants", []) if each.get("file") == name), index)
        revision = variant.get("source_revision") or index["source_revision"]
        if isinstance(index["source_model"], str) and isinstance(revision, str):
            return HubFile(index["source_model"], revision, "")
    return None


def find_template(
    given: str | None, beside: Callable[[str], Path | None], source: HubFile | None, has_encoder: bool = False
) -> ChatTemplate | None:
    """Return a model's template, or None if it has none.

    Raises:
        UnavailableError: The source repository may have one, and can't be read.
    """
    if given:
        path = Path(given).expanduser()
        is_config = path.suffix.lower() == ".json"
        template = read_chat_template(None, path) if is_config else read_chat_template(path, beside(CONFIG))
        if template is None:
            raise ExecubenchError(f"{path} holds no chat template. Pass a Jinja file or a {CONFIG} that has one.")
        return template
    own = read_chat_template(beside(TEMPLATE) or (beside(OF_A_PROCESSOR) if has_encoder else None), beside(CONFIG))
    return _source_template(source) if source and not own else own


def _source_template(source: HubFile) -> ChatTemplate | None:
    try:
        return read_chat_template(fetch_if_there(source.sibling(TEMPLATE)), fetch_if_there(source.sibling(CONFIG)))
    except UnavailableError as error:
        raise UnavailableError(
            f"The chat template of {source.repo} can't be had. {error} If it is gated, accept its terms and run "
            f"`hf auth login`, or set HF_TOKEN. Or pass a copy with {Option.CHAT_TEMPLATE}."
        ) from None
