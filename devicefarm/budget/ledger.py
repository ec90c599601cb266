"""The record of every paid run, safe between processes, with the one table of how a run's state may change."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from datetime import UTC, datetime
from functools import lru_cache
from typing import Any, Literal, NamedTuple, TypeVar

from pydantic import AwareDatetime, TypeAdapter, ValidationError

from execubench.errors import EvidenceError
from execubench.schemas.farm import LEDGER, REHEARSAL_LEDGER, Ledger, PaidRun, RunState
from execubench.store.base import Store
from execubench.store.records import parse_record
from execubench.store.workers import SILENT_FOR, is_alive, this_machine

T = TypeVar("T")

HEARTBEATS = TypeAdapter(dict[str, AwareDatetime])

Event = Literal["send", "withdraw", "throttle", "void", "confirm", "settle", "lose", "pull", "give_up"]


class Move(NamedTuple):
    sources: set[RunState]
    target: RunState


MOVES: Mapping[Event, Move] = {
    # ScheduleRun is about to be called. Only the process that makes this move calls it.
    "send": Move({"reserved"}, "sending"),
    # Its upload failed, or it is not worth sending.
    "withdraw": Move({"reserved"}, "void"),
    # AWS refused the call for its rate, which creates nothing.
    "throttle": Move({"sending"}, "reserved"),
    # AWS refused the call, or lists no such run.
    "void": Move({"sending"}, "void"),
    # AWS has it. A run that was taken not to exist can show up late.
    "confirm": Move({"sending", "void"}, "scheduled"),
    # It has ended, and its metered minutes are known.
    "settle": Move({"scheduled"}, "settled"),
    # AWS no longer has it.
    "lose": Move({"scheduled"}, "pulled"),
    # Pulling again could give no more.
    "pull": Move({"settled"}, "pulled"),
    # An operator closes it, which frees its work.
    "give_up": Move({"scheduled", "settled"}, "pulled"),
}


@dataclass(frozen=True)
class LedgerFile:
    store: Store
    rehearsal: bool

    @property
    def name(self) -> str:
        return REHEARSAL_LEDGER if self.rehearsal else LEDGER

    def read(self) -> Ledger:
        return self._parsed(self.store.read_document(self.name))

    def update(self, change: Callable[[Ledger], T]) -> T:
        """Change the ledger in one step.

        ``change`` alters the ledger in place. It may be called again, and nothing is kept if it raises.
        """
        results: list[T] = []

        def apply(text: str | None) -> str:
            ledger = self._parsed(text)
            results.append(change(ledger))
            return ledger.model_dump_json(indent=1, exclude_none=True) + "\n"

        self.store.update_document(self.name, apply)
        return results[-1]

    def move(self, name: str, event: Event, /, **fields: Any) -> PaidRun:
        """Move a run on, and set fields of it. Nothing changes if another process has moved it out of reach."""

        def change(ledger: Ledger) -> PaidRun:
            move(ledger, name, event, **fields)
            return ledger.runs[name]

        return self.update(change)

    def amend(self, name: str, /, **fields: Any) -> PaidRun:
        return self.update(lambda ledger: amend(ledger, name, **fields))

    def beat(self, worker: str) -> None:
        """Tell other machines that a worker is alive.

        This has a file of its own, since a write to the ledger would make any slow change of that start again.
        """

        def change(text: str | None) -> str:
            now = datetime.now(UTC)
            recent = {name: seen for name, seen in _heartbeats(text).items() if now - seen < SILENT_FOR}
            return HEARTBEATS.dump_json(recent | {worker: now}).decode()

        self.store.update_document(self._heartbeats_name, change)

    @property
    def _heartbeats_name(self) -> str:
        return self.name.replace(".json", "-heartbeats.json")

    def _parsed(self, text: str | None) -> Ledger:
        """Return a ledger that the caller may alter, with the last heartbeat of each worker on another machine."""
        ledger = _parse(text, self.name)
        workers = dict(ledger.workers)
        if any(worker.machine != this_machine() for worker in workers.values()):
            for name, seen in _heartbeats(self.store.read_document(self._heartbeats_name)).items():
                if name in workers and seen > workers[name].seen:
                    workers[name] = workers[name].model_copy(update={"seen": seen})
        return ledger.model_copy(update={"runs": dict(ledger.runs), "workers": workers, "models": dict(ledger.models)})


@lru_cache(maxsize=1)  # Most polls find it unchanged.
def _parse(text: str | None, name: str) -> Ledger:
    try:
        return Ledger() if text is None else parse_record(Ledger, text, name)
    except EvidenceError as error:
        raise EvidenceError(
            f"{error}. Nothing is scheduled without the store's ledger: restore it, and look for runs that are "
            "still going in the AWS console."
        ) from None


def _heartbeats(text: str | None) -> dict[str, datetime]:
    try:
        return HEARTBEATS.validate_json(text or "{}")
    except ValidationError:  # The next beats write it anew.
        return {}


def move(ledger: Ledger, name: str, event: Event, /, **fields: Any) -> bool:
    """Make a move if the run's state allows it, and say whether it did."""
    sources, target = MOVES[event]
    if ledger.runs[name].state not in sources:
        return False
    ledger.runs[name] = PaidRun.model_validate({**dict(ledger.runs[name]), **fields, "state": target})
    return True


def amend(ledger: Ledger, name: str, /, **fields: Any) -> PaidRun:
    """Set fields of a run, apart from its state."""
    assert "state" not in fields, "a state changes only by a move"
    ledger.runs[name] = PaidRun.model_validate({**dict(ledger.runs[name]), **fields})
    return ledger.runs[name]


def live_workers(ledger: Ledger) -> set[str]:
    return {name for name, worker in ledger.workers.items() if is_alive(worker)}


def watched_runs(ledger: Ledger) -> set[str]:
    return {run for name in live_workers(ledger) for run in ledger.workers[name].runs}


def release_unwatched(ledger: Ledger) -> None:
    """Forget dead workers, and the runs that were never sent and that nobody waits for.

    A worker is kept while a run of its may be going, since it says which flow run left that.
    """
    owners = {run.owner for run in ledger.runs.values() if run.may_be_running}
    for name in ledger.workers.keys() - live_workers(ledger) - owners:
        del ledger.workers[name]
    watched = watched_runs(ledger)
    for run in list(ledger.runs.values()):
        if run.state in ("reserved", "void") and run.sent is None and run.name not in watched:
            del ledger.runs[run.name]


def forget_ended_rehearsals(ledger: Ledger, project_arn: str | None) -> None:
    """Forget the runs of other rehearsals. They ended with their server, which had a project of its own."""
    watched = watched_runs(ledger)
    for run in list(ledger.runs.values()):
        if run.project_arn != project_arn and run.name not in watched:
            del ledger.runs[run.name]
