"""The chain of tasks that takes jobs, comparisons and probes into the store."""

import logging
from collections.abc import Iterator, Sequence
from typing import TypeVar

from execubench.devicefarm.runs.pulled import PulledRuns
from execubench.errors import EvidenceError, in_words
from execubench.plans.units import UnitResult, WorkUnit
from execubench.store.base import Store
from execubench.tasks.progress import Progress
from execubench.tasks.run import run_harness, seal, show_as_cached

log = logging.getLogger(__name__)

U = TypeVar("U", bound=WorkUnit)


def measure_all(units: Sequence[U], store: Store, progress: Progress) -> Iterator[tuple[U, UnitResult]]:
    """Do units on local devices. One that another worker holds is passed over, and waited for at the end."""
    for wait in (False, True):
        passed_over = []
        for unit in units:
            result = _measure(unit, store, wait, progress.position)
            if result is None:
                passed_over.append(unit)
            else:
                progress.advance()
                yield unit, result
        units = passed_over


def paid_result(unit: WorkUnit, pulled: PulledRuns) -> UnitResult:
    """Return what a paid run gave for a unit. One that no run was reserved for was in the store already."""
    if result := pulled.result_of(unit):
        return result
    folder = unit.stored_folder(pulled.store)
    if folder is None:
        return UnitResult("", EvidenceError(f"The {unit.label} has left the store. Run again."))
    show_as_cached(unit.label)
    return UnitResult(folder)


def _measure(unit: WorkUnit, store: Store, wait: bool, position: str) -> UnitResult | None:
    """Run and seal a unit, unless the store has it. Return None if it is passed over."""
    if stored := unit.stored_folder(store):
        log.info("%s %s: cached", position, unit.label)
        show_as_cached(unit.label)
        return _sealed(stored, store)
    log.info("%s %s: %s", position, unit.label, "waiting for another worker" if wait else unit.activity)
    folder = unit.new_folder()
    state = run_harness(unit, folder, store, wait, return_state=True)
    if state.is_completed():
        answering = state.result()
        if answering is None:
            return None
        folder = answering
    error = _logged_error(state.data)
    if (store.root / folder).exists():  # Work that failed is a result, once it is sealed.
        return _sealed(folder, store, error)
    return UnitResult(folder, error)


def _sealed(folder: str, store: Store, failure: BaseException | None = None) -> UnitResult:
    state = seal(folder, store, return_state=True)
    return UnitResult(folder, _logged_error(state.data), failure)


def _logged_error(result: object) -> BaseException | None:
    if isinstance(result, BaseException):
        log.warning("%s", in_words(result))
        return result
    return None
