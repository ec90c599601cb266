"""A rehearsal's runs, which take turns on its one device."""

import queue
import shutil
import threading
import time
import zipfile
from dataclasses import dataclass, field
from pathlib import Path

from execubench.devicefarm.aws.api import Json
from execubench.devicefarm.rehearsal.host import Executor, HostJob
from execubench.errors import in_words

INSIDE = "Host_Machine_Files/$DEVICEFARM_LOG_DIR"
STOP_TIMEOUT_S = 60


@dataclass
class Run:
    """It has one job, or none if no device matched."""

    arn: str
    request: Json
    device: Json | None
    task: HostJob
    created: float = field(default_factory=time.time)
    status: str = "PENDING_CONCURRENCY"
    result: str = "PENDING"
    message: str = ""
    minutes: float = 0

    @property
    def archive(self) -> Path:
        return self.task.folder.with_suffix(".zip")

    @property
    def job_arn(self) -> str:
        return f"{self.arn.replace(':run:', ':job:')}/00000"

    def as_run(self) -> Json:
        about = {"arn": self.arn, "name": self.request.get("name", ""), "platform": "ANDROID_APP"}
        return self._state() | about | {"totalJobs": int(bool(self.device))}

    def as_job(self) -> Json:
        return self._state() | {"arn": self.job_arn, "device": self.device}

    def _state(self) -> Json:
        state = {"created": self.created, "status": self.status, "result": self.result, "message": self.message}
        if state["status"] != "COMPLETED":
            return state
        billed = self.request.get("configuration", {}).get("billingMethod", "METERED").lower()
        return state | {
            "deviceMinutes": {"metered": 0, "unmetered": 0, billed: self.minutes, "total": self.minutes + 0.3}
        }


class Lane:
    def __init__(self, executor: Executor) -> None:
        self.runs: dict[str, Run] = {}
        self._executor = executor
        self._waiting = queue.SimpleQueue[Run | None]()
        self._lock = threading.Lock()
        self._thread = threading.Thread(target=self._work, daemon=True)
        self._thread.start()

    def add(self, run: Run) -> None:
        self.runs[run.arn] = run
        if run.device:
            self._waiting.put(run)
        else:
            run.result = "SKIPPED"
            run.message = "No device matched."
            run.status = "COMPLETED"

    def stop(self, run: Run) -> None:
        with self._lock:
            run.task.stop.set()
            if run.status == "PENDING_CONCURRENCY":
                run.result = "STOPPED"
                run.status = "COMPLETED"
            elif run.status == "RUNNING":
                run.status = "STOPPING"

    def close(self) -> None:
        for run in list(self.runs.values()):
            self.stop(run)
        self._waiting.put(None)
        self._thread.join(STOP_TIMEOUT_S)

    def _work(self) -> None:
        while run := self._waiting.get():
            with self._lock:
                if run.status == "COMPLETED":
                    continue
                run.status = "RUNNING"
            started = time.monotonic()
            try:
                result = self._execute(run)
            except Exception as error:  # noqa: BLE001
                result = "ERRORED"
                run.message = in_words(error)
            with self._lock:
                run.minutes = max(round((time.monotonic() - started) / 60, 2), 0.01)
                run.result = result
                run.status = "COMPLETED"

    def _execute(self, run: Run) -> str:
        run.task.log_dir.mkdir(parents=True)
        try:
            result = self._executor(run.task)
            with zipfile.ZipFile(run.archive, "w", zipfile.ZIP_DEFLATED) as archive:
                for file in sorted(run.task.log_dir.rglob("*")):
                    archive.write(file, f"{INSIDE}/{file.relative_to(run.task.log_dir)}")
            return result
        finally:
            shutil.rmtree(run.task.folder)
