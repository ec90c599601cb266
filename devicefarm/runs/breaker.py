"""Stops a campaign from paying for more runs once several in a row have given nothing."""

import threading
from collections import Counter

from execubench.errors import ExecubenchError
from execubench.schemas.farm import PaidRun

# Runs in a row: of one model on one phone, and of any.
MAX_EMPTY_ALIKE = 3
MAX_EMPTY = 8


class Breaker:
    def __init__(self) -> None:
        self._empty_alike = Counter[str]()
        self._empty = 0
        self._lock = threading.Lock()

    def record(self, run: PaidRun, useful: bool) -> None:
        with self._lock:
            if useful:
                self._empty_alike[_kind(run)] = 0
                self._empty = 0
            else:
                self._empty_alike[_kind(run)] += 1
                self._empty += 1

    def require_worth_sending(self, run: PaidRun) -> None:
        if self._empty_alike[_kind(run)] >= MAX_EMPTY_ALIKE or self._empty >= MAX_EMPTY:
            raise ExecubenchError("It was not sent, since several runs in a row gave nothing.")


def _kind(run: PaidRun) -> str:
    """Return a run's name without its random end, which leaves its model and phone."""
    return run.name.rpartition("-")[0]
