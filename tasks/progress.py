"""How far a flow has come, as a Prefect artifact."""

from prefect.artifacts import create_progress_artifact, update_progress_artifact


class Progress:
    def __init__(self, jobs: int) -> None:
        self._jobs, self._done = jobs, 0
        self._artifact = create_progress_artifact(0 if jobs else 100, key="progress", description=f"Of {jobs} jobs")

    @property
    def position(self) -> str:
        return f"[{self._done + 1}/{self._jobs}]"

    def advance(self) -> None:
        self._done += 1
        update_progress_artifact(self._artifact, 100 * self._done / self._jobs)  # type: ignore[arg-type]
