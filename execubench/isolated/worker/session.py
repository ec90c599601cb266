"""The worker's commands."""

import gc
import mmap
import os
import time
from pathlib import Path
from typing import Any, NoReturn

from execubench.devices.procfs import MEMORY_KEYS, parse_kib
from execubench.isolated.native import bindings
from execubench.isolated.worker.backend_options import set_backend_option
from execubench.isolated.worker.connection import Connection
from execubench.isolated.worker.execution import encode, execute
from execubench.isolated.worker.generation import feed, generate
from execubench.isolated.worker.model import LoadedModel
from execubench.isolated.worker.request import Request, RequestError
from execubench.isolated.worker.scoring import score
from execubench.pte.codes import CODE_IN_TEXT

MAX_THREADS = 1024
MAX_REST_S = 1
# Longer than a scheduler's tick, at which a running thread's time is counted.
REST_STEP_S = 0.012
MODEL_COMMANDS = {"feed": feed, "generate": generate, "score": score, "execute": execute, "encode": encode}


class Commands:
    def __init__(self, connection: Connection) -> None:
        self._connection = connection
        self._model: LoadedModel | None = None

    def serve(self) -> NoReturn:
        # A full collection over torch's objects takes tens of milliseconds, and would show as a stall in decoding.
        gc.freeze()
        while True:
            try:
                self._answer(self._connection.receive())
            except RequestError as error:
                self._connection.send({"error": str(error), "code": 0})
            except (RuntimeError, IndexError, ValueError) as error:  # What the bindings raise.
                code = CODE_IN_TEXT.search(str(error))
                self._connection.send({"error": str(error).rstrip("."), "code": int(code[1], 16) if code else 0})

    def _answer(self, request: Request) -> None:
        match request.command:
            case "status":
                self._connection.send(status())
            case "configure":
                self._configure(request)
            case "rest":
                rest()
                self._connection.send({})
            case "load":
                self._load(request)
            case "reset":
                self._loaded().reset()
                self._connection.send({})
            case "etdump":
                self._connection.send({}, self._loaded().etdump())
            case command if command in MODEL_COMMANDS:
                MODEL_COMMANDS[command](self._loaded(), request, self._connection)
            case _:
                raise RequestError("The command is unknown")

    def _configure(self, request: Request) -> None:
        self._model = None
        bindings()._unsafe_reset_threadpool(request.integer("threads", 1, MAX_THREADS))
        for option in request.values("option"):
            set_backend_option(option)
        self._connection.send(status())

    def _load(self, request: Request) -> None:
        self._model = None  # First, so that two models are never in memory together.
        started_ns = time.monotonic_ns()
        self._model = LoadedModel(request)
        self._connection.send({"load_ns": time.monotonic_ns() - started_ns})

    def _loaded(self) -> LoadedModel:
        if self._model is None:
            raise RequestError("No model is loaded")
        return self._model


def rest() -> None:
    """Return when the pool's threads sleep. They spin for a while after their last work."""
    deadline = time.monotonic() + MAX_REST_S
    while bindings()._threadpool_get_thread_count() > 1 and time.monotonic() < deadline:
        before = time.process_time()
        time.sleep(REST_STEP_S)
        if time.process_time() - before < REST_STEP_S / 10:
            return


def status() -> dict[str, Any]:
    """Describe this process. macOS has neither /proc nor a set of allowed CPUs."""
    proc_status = Path("/proc/self/status")
    return {
        "pid": os.getpid(),
        "threads": bindings()._threadpool_get_thread_count(),
        "backends": bindings()._get_registered_backend_names(),
        "allowed_cpus": sorted(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else [],
        "page_bytes": mmap.PAGESIZE,
        **(parse_kib(proc_status.read_text(), MEMORY_KEYS) if proc_status.exists() else {}),
    }
