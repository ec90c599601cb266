"""The record of every paid run, safe between processes."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeVar

from execubench.errors import EvidenceError
from execubench.schemas.farm import Ledger, PaidRun, RunState
from execubench.store.base import Store
from execubench.store.records import parse_record
from execubench.store.workers import is_alive

T = TypeVar("T")


@dataclass(frozen=True)
class LedgerFile:
    store: Store
    rehearsal: bool

    @property
    def name(self) -> str:
        return f"ledger/{'rehearsal' if self.rehearsal else 'devicefarm'}.json"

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

    def amend(self, name: str, expected: RunState | None = None, /, **fields: Any) -> PaidRun:
        """Set fields of a run. Nothing changes if the run has left the expected state."""

        def change(ledger: Ledger) -> PaidRun:
            if expected in (None, ledger.runs[name].state):
                alter(ledger, name, **fields)
            return ledger.runs[name]

        return self.update(change)

    def _parsed(self, text: str | None) -> Ledger:
        try:
            return Ledger() if text is None else parse_record(Ledger, text, self.name)
        except EvidenceError as error:
            raise EvidenceError(
                f"{error}. Nothing is scheduled without the store's ledger: restore it, and look for runs that are "
                "still going in the AWS console."
            ) from None


def alter(ledger: Ledger, name: str, /, **fields: Any) -> None:
    ledger.runs[name] = PaidRun.model_validate({**dict(ledger.runs[name]), **fields})


def live_workers(ledger: Ledger) -> set[str]:
    return {name for name, worker in ledger.workers.items() if is_alive(worker)}


def watched_runs(ledger: Ledger) -> set[str]:
    return {run for name in live_workers(ledger) for run in ledger.workers[name].runs}


def release_unwatched(ledger: Ledger) -> None:
    """Forget dead workers, and the runs that were never sent and that nobody waits for."""
    for name in ledger.workers.keys() - live_workers(ledger):
        del ledger.workers[name]
    watched = watched_runs(ledger)
    for run in list(ledger.runs.values()):
        if run.state in ("reserved", "void") and run.sent is None and run.name not in watched:
            del ledger.runs[run.name]
