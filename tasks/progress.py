"""How far a flow has come, as a Prefect artifact."""

import logging
import time
from types import TracebackType
from typing import Any, Self

from prefect.artifacts import create_markdown_artifact, create_progress_artifact, update_progress_artifact

from execubench.tasks.forms import is_from_a_form
from execubench.tasks.prefect_api import if_reachable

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
        self._shown_at = time.monotonic()
        if self._artifact:
            if_reachable(update_progress_artifact, self._artifact, 100 * self._done / self._jobs, self._in_words())

    def _in_words(self) -> str:
        return f"{self._done} of {self._jobs} jobs"
