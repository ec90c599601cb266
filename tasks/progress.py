"""How far a flow has come, as a Prefect artifact."""

import time
from typing import Any

from prefect.artifacts import create_progress_artifact, update_progress_artifact

from execubench.tasks.prefect_api import if_reachable

MIN_GAP_S = 2


class Progress:
    def __init__(self, jobs: int) -> None:
        self._jobs = jobs
        self._done = 0
        self._shown_at = time.monotonic()
        self._artifact: Any = if_reachable(
            create_progress_artifact, 0 if jobs else 100, key="progress", description=f"Of {jobs} jobs"
        )

    @property
    def position(self) -> str:
        return f"[{self._done + 1}/{self._jobs}]"

    def add(self, jobs: int) -> None:
        self._jobs += jobs

    def advance(self, jobs: int = 1) -> None:
        """Count finished jobs. Cached ones pass in less time than an update takes, so most of them send none."""
        self._done = min(self._done + jobs, self._jobs)
        if self._done < self._jobs and time.monotonic() - self._shown_at < MIN_GAP_S:
            return
        self._shown_at = time.monotonic()
        if self._artifact and self._jobs:
            if_reachable(update_progress_artifact, self._artifact, 100 * self._done / self._jobs)
