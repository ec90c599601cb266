"""From a path, a Hub address or an inventory name to a file that can be read. Only the last two load the Hub client."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path, PurePosixPath

from execubench.errors import ExecubenchError, UnavailableError, choices_hint
from execubench.hub.files import HubFile, parse_hf_url, resolve_revision
from execubench.models.files import TOKENIZERS, companion
from execubench.pte.source import ByteSource, open_file

TOKENIZER = "tokenizer.json"


@dataclass(frozen=True)
class Opened:
    address: str
    source: ByteSource
    tokenizer_bytes: Callable[[], int | None]
    """Looks for the tokenizer that a run would take."""
    path: Path | None = None
    """None for a file on the Hub."""


@contextmanager
def open_address(spelling: str, store: Path | None = None) -> Iterator[Opened]:
    path = Path(spelling).expanduser()
    if spelling.lower().startswith("hf://"):
        yield _on_hub(f"hf://{spelling[5:]}")
    elif path.exists():
        with open_file(path) as source:
            yield Opened(str(path), source, lambda: _local_tokenizer_bytes(path.absolute()), path)
    elif "://" in spelling:
        raise ExecubenchError("Web addresses can't be inspected. Write it as hf://owner/repo@revision/file.pte.")
    elif path.suffix.lower() in (".pte", ".bpte", ".ptd") or "/" in spelling:
        raise ExecubenchError(f"{spelling} does not exist. Give the path of a file, or hf://owner/repo@revision/file.")
    else:
        yield _in_inventory(spelling, store)


def _local_tokenizer_bytes(pte: Path) -> int | None:
    found = next(filter(None, (companion(pte, name) for name in TOKENIZERS)), None)
    return found.stat().st_size if found else None


def _on_hub(url: str) -> Opened:
    file = parse_hf_url(url)
    if not file.path:
        raise ExecubenchError(f"{url} names no file. Write it as hf://owner/repo@revision/file.pte.")
    return _remote(resolve_revision(file), [str(PurePosixPath(file.path).with_name(TOKENIZER)), TOKENIZER])


def _in_inventory(name: str, store: Path | None) -> Opened:
    from execubench.models.inventory.pins import known_entries, pin_named

    if not (pin := pin_named(name, store)):
        hint = choices_hint(name, {entry.name for entry in known_entries(store)})
        raise ExecubenchError(f"{name!r} is neither a file nor a name in the inventory. {hint}")
    opened = _remote(HubFile(pin.repo, pin.revision, pin.file), [pin.tokenizer])
    if opened.source.size != pin.bytes:
        sizes = f"{opened.source.size:,} bytes, not the pinned {pin.bytes:,}"
        raise ExecubenchError(f"{opened.address} has {sizes}. Check the pin with `execubench models pins`.")
    return opened


def _remote(file: HubFile, tokenizers: list[str]) -> Opened:
    from execubench.hub.client import RemoteFile

    def tokenizer_bytes() -> int | None:
        for path in dict.fromkeys(tokenizers):
            with suppress(UnavailableError):
                return RemoteFile(file.sibling(path)).size
        return None

    return Opened(str(file), RemoteFile(file), tokenizer_bytes)
