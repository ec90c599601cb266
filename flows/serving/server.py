"""A Prefect server for one command: the configured one or `execubench ui`'s if it answers, else a private one.

Prefect's own temporary server is not used. It gives up on a slow first start, loses the last task runs, and prints
tracebacks as it stops.
"""

import logging
import secrets
import socket
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from importlib import import_module
from pathlib import Path

from prefect.client.orchestration import get_client
from prefect.client.schemas.filters import TaskRunFilter, TaskRunFilterId
from prefect.events.worker import EventsWorker
from prefect.logging.handlers import APILogWorker
from prefect.settings import (
    PREFECT_API_AUTH_STRING,
    PREFECT_API_URL,
    get_current_settings,
    temporary_settings,
)

from execubench.common.child import child, describe_exit, log_tail
from execubench.common.files import exclusive
from execubench.common.locations import cache_dir
from execubench.common.startup import skip_exit_handlers
from execubench.errors import ExecubenchError
from execubench.flows.serving.settings import NO_ANALYTICS, NO_IDLE_SERVICES
from execubench.tasks.prefect_api import server_answers
from execubench.tasks.stage import ended_task_runs

log = logging.getLogger(__name__)

START_TIMEOUT_S = 180
HISTORY_TIMEOUT_S = 30
PAGE = 200
PREFECT = "execubench.flows.serving.prefect_main"
# While `execubench ui` runs, this file in Prefect's home holds its address.
UI_ADDRESS = "ui-address"


@contextmanager
def prefect_server(preload: str | None = None) -> Iterator[None]:
    """See that a Prefect server answers for the block.

    The module ``preload`` is imported while a private server starts, since both take seconds.
    """
    with ExitStack() as stack:
        if not _use_running_server(stack):
            stack.enter_context(_private_server(preload))
            stack.callback(_await_history)
        stack.callback(_note_if_lost)
        yield


def _use_running_server(stack: ExitStack) -> bool:
    """Say whether a server is there already. If it is that of `execubench ui`, point the settings at it."""
    if get_current_settings().api.url:
        if server_answers():
            return True
        log.warning("The configured Prefect server does not answer, so a private one is used")
        return False
    note = cache_dir("prefect") / UI_ADDRESS
    if not note.exists():
        return False
    stack.enter_context(temporary_settings({PREFECT_API_URL: note.read_text()}))
    return server_answers()


def _note_if_lost() -> None:
    if not server_answers():
        skip_exit_handlers.set()  # Prefect's would try for minutes to deliver its events and logs.


@contextmanager
def _private_server(preload: str | None) -> Iterator[None]:
    port = _free_port()
    password = f"execubench:{secrets.token_hex(16)}"
    variables = NO_IDLE_SERVICES | {"PREFECT_SERVER_API_AUTH_STRING": password}
    log.info("Starting a private Prefect server")
    with (
        temporary_settings({PREFECT_API_URL: f"http://127.0.0.1:{port}/api", PREFECT_API_AUTH_STRING: password}),
        started_server(port, cache_dir("prefect") / "server.log", variables, ["--no-ui"], preload),
    ):
        yield


@contextmanager
def started_server(
    port: int, log_file: Path, variables: dict[str, str], flags: list[str], preload: str | None = None
) -> Iterator[subprocess.Popen[bytes]]:
    """Start a server on loopback, over the cache's database. The client's settings must already point at it."""
    home = cache_dir("prefect")
    env = _server_variables(home) | variables | {"PREFECT_API_URL": f"http://127.0.0.1:{port}/api"}
    arguments = ["server", "start", "--host", "127.0.0.1", "--port", str(port), *flags]
    with ExitStack() as stack:
        # Two servers that migrate one new database at once corrupt it.
        with exclusive(home / "start.lock", "starting its Prefect server", 2 * START_TIMEOUT_S):
            output = stack.enter_context(log_file.open("wb"))
            process = stack.enter_context(child(Path(sys.executable), PREFECT, arguments, env=env, stdout=output))
            if preload:
                import_module(preload)
            _await_start(process, port, log_file)
        yield process


def _server_variables(home: Path) -> dict[str, str]:
    return {
        **NO_ANALYTICS,
        "PREFECT_HOME": str(home),
        "PREFECT_PROFILES_PATH": str(home / "profiles.toml"),
        "PREFECT_PROFILE": "ephemeral",
        "PREFECT_SERVER_DATABASE_CONNECTION_URL": f"sqlite+aiosqlite:///{home / 'prefect.db'}",
        "PREFECT_LOGGING_HANDLERS_CONSOLE_LEVEL": "WARNING",
    }


def _free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return int(probe.getsockname()[1])


def _await_start(process: subprocess.Popen[bytes], port: int, log_file: Path) -> None:
    def listening() -> bool:
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", port)) == 0

    if (
        not _until(lambda: process.poll() is not None or (listening() and server_answers()), START_TIMEOUT_S)
        or process.poll() is not None
    ):
        ended = f"did not start in {START_TIMEOUT_S} s" if process.poll() is None else describe_exit(process.returncode)
        raise ExecubenchError(
            f"The Prefect server {ended}. Deleting {log_file.parent} resets it and loses no results. "
            f"Its log ends:\n{log_tail(log_file)}"
        )


def _await_history() -> None:
    if skip_exit_handlers.is_set():
        return
    APILogWorker.drain_all(timeout=HISTORY_TIMEOUT_S, at_exit=False)
    EventsWorker.drain_all(timeout=HISTORY_TIMEOUT_S, at_exit=False)
    with get_client(sync_client=True) as client:

        def recorded() -> bool:
            awaited = TaskRunFilter(id=TaskRunFilterId(any_=list(ended_task_runs)[:PAGE]))
            runs = client.read_task_runs(task_run_filter=awaited, limit=PAGE)
            ended_task_runs.difference_update(run.id for run in runs if run.state and run.state.is_final())
            return not ended_task_runs

        if ended_task_runs and not _until(recorded, HISTORY_TIMEOUT_S):
            log.warning("Prefect's history lacks %d task runs. The results don't depend on it.", len(ended_task_runs))


def _until(condition: Callable[[], bool], timeout_s: float) -> bool:
    deadline = time.monotonic() + timeout_s
    while not condition():
        if time.monotonic() > deadline:
            return False
        time.sleep(0.1)
    return True
