"""The unit of work: a job, a comparison or a probe."""

import os
from abc import ABC, abstractmethod
from collections.abc import Collection
from dataclasses import dataclass
from typing import Self

from execubench.devices.registry import kind_of
from execubench.harness.assignments import Assignment
from execubench.store.base import Store


class WorkUnit(ABC):
    """Work that fills one folder of the store. Folders are named as in `raw/ID`."""

    @property
    @abstractmethod
    def label(self) -> str:
        """What the terminal and Prefect call it."""

    @property
    def activity(self) -> str:
        """What the terminal says while it runs."""
        return "measuring"

    @property
    @abstractmethod
    def key(self) -> str:
        """A hash of all that decides its result, apart from the replicate."""

    @property
    @abstractmethod
    def replicate(self) -> int: ...

    @property
    @abstractmethod
    def device_name(self) -> str:
        """As a plan spells it."""

    @property
    def is_paid(self) -> bool:
        return kind_of(self.device_name) == "farm"

    @abstractmethod
    def stored_folder(self, store: Store) -> str | None:
        """Return the folder that already answers for it, if the store has one."""

    @abstractmethod
    def new_folder(self) -> str:
        """Name a folder for an attempt at it."""

    @abstractmethod
    def assignment(self, folder: str) -> Assignment:
        """Return what the harness needs to do it, here or on a test host."""

    def finished_rows(self, store: Store) -> set[int]:
        """Return the positions of the rows that the store has. Work that can't be divided is one row."""
        return {0} if self.stored_folder(store) else set()

    def part(self, positions: Collection[int]) -> Self:
        """Return the work of some of its rows."""
        return self


@dataclass(frozen=True)
class UnitResult:
    """Where a unit of work ended up. Work that failed has a folder too, whose record says why."""

    folder: str
    error: BaseException | None = None
    """Why the folder is missing, or is not safely in the store."""
    failure: BaseException | None = None
    """Why the work in it failed, if this process saw that."""

    def require_folder(self) -> str:
        if self.error:
            raise self.error
        return self.folder


def reuses_contended() -> bool:
    """Say whether contended work answers for a later run here, as it should on a machine that is never quiet."""
    return os.environ.get("EXECUBENCH_REUSE_CONTENDED", "").lower() in ("1", "true", "yes")
