"""Does a unit of work on a local device, seals its folder, and shows how far the flow has come."""

import logging
import time
from types import TracebackType
from typing import Any, Self

from prefect.artifacts import create_markdown_artifact, create_progress_artifact, update_progress_artifact
from prefect.client.schemas.objects import State
from prefect.states import Completed

from execubench.pipeline.measuring import measure
from execubench.store.base import Store
from execubench.tasks.forms import is_from_a_form
from execubench.tasks.prefect_api import if_reachable
from execubench.tasks.stage import stage

run_harness = stage("run_harness", "{unit.label}", measures=True)(measure)


@stage("run_harness", "{label}", remote=True)
def show_as_cached(label: str) -> State[None]:
    """Show work that the store already has. The store is the cache, whatever this Prefect has seen."""
    return Completed(name="Cached")


@stage("seal", "seal {folder}")
def seal(folder: str, store: Store) -> None:
    """See that a folder is sealed and shared. This has work to do only if the store was out of reach."""
    store.seal(store.folder(folder))


log = logging.getLogger(__name__)

MIN_GAP_S = 2


class Progress:
    """Counts jobs. As a context manager, it says what was kept if the flow is stopped."""

    def __init__(self, jobs: int = 0) -> None:
        self._jobs = 0
        self._done = 0
        self._shown_at = time.monotonic()
        self._artifact: Any = None
        self.add(jobs)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, _kind: object, error: BaseException | None, _traceback: TracebackType | None) -> None:
        if error is not None and not isinstance(error, Exception) and is_from_a_form():
            said = (
                f"Stopped after {self._done} of {self._jobs} jobs. What those measured is kept in the store. To go on, "
                "choose Retry, which measures only the rest. The `report` deployment shows what there is."
            )
            said = said if self._jobs else "Stopped before any job began. Nothing was measured."
            self._show()
            log.warning("%s", said)
            if_reachable(create_markdown_artifact, said, key="stopped", description="What was kept")

    @property
    def position(self) -> str:
        return f"[{self._done + 1}/{self._jobs}]"

    def add(self, jobs: int) -> None:
        self._jobs += jobs
        if self._jobs and not self._artifact:
            self._artifact = if_reachable(create_progress_artifact, 0, key="progress", description=self._in_words())

    def advance(self, jobs: int = 1) -> None:
        """Count finished jobs. Cached ones pass in less time than an update takes, so most of them send none."""
        self._done = min(self._done + jobs, self._jobs)
        if self._done < self._jobs and time.monotonic() - self._shown_at < MIN_GAP_S:
            return
        self._show()

    def _show(self) -> None:
        self._shown_at = time.monotonic()
        if self._artifact:
            if_reachable(update_progress_artifact, self._artifact, 100 * self._done / self._jobs, self._in_words())

    def _in_words(self) -> str:
        return f"{self._done} of {self._jobs} jobs"
