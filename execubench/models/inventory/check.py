"""Asks the Hub whether pins still lead to their bytes. It downloads no weights."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import cache, partial
from typing import Literal

from execubench.errors import EvidenceError, ExecubenchError, TransientError, UndecidedError
from execubench.hub.files import NotInRepoError
from execubench.hub.listing import RateLimitedError, Snapshot, snapshot
from execubench.models.inventory.pins import Entry
from execubench.models.inventory.repository import TOKENIZER_LIMIT
from execubench.schemas.inventory import ModelPin

State = Literal["ok", "missing", "mismatch", "unknown"]


@dataclass(frozen=True)
class PinCheck:
    entry: Entry
    state: State
    reason: str | None = None

    def as_json(self) -> dict[str, object]:
        return self.entry.as_json() | {"state": self.state, "reason": self.reason}


def check_pins(entries: Iterable[Entry]) -> list[PinCheck]:
    by_commit = defaultdict(list)
    for entry in entries:
        by_commit[entry.pin.repo, entry.pin.revision].append(entry)
    checks = []
    busy = False
    for (repo, revision), group in by_commit.items():
        if busy:
            checks += [PinCheck(entry, "unknown", "Not asked, since the Hub is busy.") for entry in group]
            continue
        try:
            checks += _check_commit(snapshot(repo, revision), group)
        except ExecubenchError as error:
            busy = isinstance(error, TransientError | RateLimitedError)
            state: State = "missing" if isinstance(error, NotInRepoError) else "unknown"
            checks += [PinCheck(entry, state, str(error)) for entry in group]
    return checks


def require_resolving(checks: list[PinCheck]) -> None:
    if broken := [check.entry.name for check in checks if check.state in ("missing", "mismatch")]:
        raise EvidenceError(f"These pins no longer resolve: {', '.join(broken)}. Run `execubench models scan`.")
    if unknown := sum(check.state == "unknown" for check in checks):
        raise UndecidedError(
            f"{unknown} of {len(checks)} pins could not be checked. Try again later, or run `hf auth login`."
        )


def _check_commit(files: Snapshot, entries: list[Entry]) -> list[PinCheck]:
    if present := next((entry.pin.file for entry in entries if entry.pin.file in files.blobs), None):
        files.require_access(present)
    tokenizer_hash = cache(partial(files.sha256, limit_bytes=TOKENIZER_LIMIT))
    return [PinCheck(entry, *next(_faults(entry.pin, files, tokenizer_hash), ("ok", None))) for entry in entries]


def _faults(pin: ModelPin, files: Snapshot, tokenizer_hash: Callable[[str], str]) -> Iterator[tuple[State, str]]:
    if absent := [path for path in (*(part.file for part in pin.all_parts), pin.tokenizer) if path not in files.blobs]:
        yield "missing", f"The revision has no {', '.join(absent)}."
        return
    for part in pin.all_parts:
        blob = files.blobs[part.file]
        if blob.size != part.bytes:
            yield "mismatch", f"{part.file} has {blob.size} bytes, not the pinned {part.bytes}."
        elif blob.lfs is None:
            yield "unknown", f"{part.file} is not in LFS, so the Hub has no sha256 of it."
        elif blob.lfs.sha256 != part.sha256:
            yield "mismatch", f"{part.file} has sha256 {blob.lfs.sha256}, not the pinned {part.sha256}."
    if (found := tokenizer_hash(pin.tokenizer)) != pin.tokenizer_sha256:
        yield "mismatch", f"{pin.tokenizer} has sha256 {found}, not the pinned {pin.tokenizer_sha256}."
