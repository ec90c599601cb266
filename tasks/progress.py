"""How far a flow has come, as a Prefect artifact."""

import time
from contextlib import suppress

import httpx
from prefect.artifacts import create_progress_artifact, update_progress_artifact
from prefect.exceptions import PrefectHTTPStatusError

MIN_GAP_S = 2


class Progress:
    """Paid runs must not be stopped because Prefect is out of reach, so it never raises for that."""

    def __init__(self, jobs: int) -> None:
        self._jobs, self._done, self._artifact = jobs, 0, None
        self._shown_at = time.monotonic()
        with suppress(httpx.HTTPError, PrefectHTTPStatusError):
            self._artifact = create_progress_artifact(0 if jobs else 100, key="progress", description=f"Of {jobs} jobs")

    @property
    def position(self) -> str:
        return f"[{self._done + 1}/{self._jobs}]"

    def advance(self) -> None:
        """Cached jobs pass in less time than an update takes, so most of them send none."""
        self._done += 1
        if self._done < self._jobs and time.monotonic() - self._shown_at < MIN_GAP_S:
            return
        self._shown_at = time.monotonic()
        with suppress(httpx.HTTPError, PrefectHTTPStatusError):
            if self._artifact:
                update_progress_artifact(self._artifact, 100 * self._done / self._jobs)  # type: ignore[arg-type]
