"""A Prefect server for one command: the configured one or `execubench ui`'s if it answers, else a private one.

Prefect's own temporary server is not used. It gives up on a slow first start, loses the last task runs, and prints
tracebacks as it stops. Prefect is imported only once a private server is on its way, since both take seconds.
"""

import logging
import os
import secrets
import signal
import socket
import subprocess
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import cached_property
from importlib import import_module
from pathlib import Path
from urllib.parse import urlsplit

from execubench.common.child import child, describe_exit, log_tail, signal_group
from execubench.common.locations import cache_dir
from execubench.common.startup import skip_exit_handlers
from execubench.devices.registry import between_measurements
from execubench.errors import ExecubenchError
from execubench.flows.serving import settings

log = logging.getLogger(__name__)

START_TIMEOUT_S = 180
# A refusal and a cached run of a small model are planned sooner, so they start no server.
SLOW_PLANNING_S = 1
# A server writes the last of its history as it stops.
STOP_GRACE_S = 30
PREFECT = "execubench.flows.serving.prefect_main"
# While `execubench ui` runs, this file in Prefect's home holds its address.
UI_ADDRESS = "ui-address"
IMPORTED_BY_A_FLOW = ("prefect.flow_engine", "prefect.task_engine", "fastapi.encoders")


class Server(ExitStack):
    """A server on loopback, over the cache's database. It starts when it is first needed, and ends with the block."""

    def __init__(self, port: int, log_name: str, variables: dict[str, str], *flags: str) -> None:
        super().__init__()
        self.port = port
        self.url = f"http://127.0.0.1:{port}/api"
        self._log_name = log_name
        self._variables = variables
        self._flags = flags

    @cached_property
    def process(self) -> subprocess.Popen[bytes]:
        return self._start()

    def _start(self) -> subprocess.Popen[bytes]:
        home = cache_dir("prefect")
        env = {
            **settings.NO_ANALYTICS,
            **self._variables,
            settings.LOOPBACK_ONLY: "1",
            "PREFECT_API_URL": self.url,
            "PREFECT_HOME": str(home),
            "PREFECT_PROFILES_PATH": str(home / "profiles.toml"),
            "PREFECT_PROFILE": "ephemeral",
            "PREFECT_SERVER_DATABASE_CONNECTION_URL": f"sqlite+aiosqlite:///{home / 'prefect.db'}",
            "PREFECT_SERVER_DATABASE_MIGRATE_ON_START": "false",  # `prefect_main` has seen to that.
            "PREFECT_LOGGING_HANDLERS_CONSOLE_LEVEL": "WARNING",
        }
        arguments = ["server", "start", "--host", "127.0.0.1", "--port", str(self.port), *self._flags]
        output = self.enter_context((home / self._log_name).open("wb"))
        process = self.enter_context(
            child(Path(sys.executable), PREFECT, arguments, env=env, stdout=output, grace_s=STOP_GRACE_S)
        )
        self.callback(signal_group, process, signal.SIGCONT)  # A stopped process can't heed SIGTERM.
        return process

    def wait_until_ready(self) -> None:
        deadline = time.monotonic() + START_TIMEOUT_S
        while (code := self.process.poll()) is None and time.monotonic() < deadline:
            with socket.socket() as probe:
                if probe.connect_ex(("127.0.0.1", self.port)) == 0:
                    return
            time.sleep(0.02)
        home = cache_dir("prefect")
        ended = f"did not start in {START_TIMEOUT_S} s" if code is None else describe_exit(code)
        raise ExecubenchError(
            f"The Prefect server {ended}. Deleting {home} resets it and loses no results. "
            f"Its log ends:\n{log_tail(home / self._log_name)}"
        )


class PrivateServer(Server):
    """One command's server, behind a password."""

    def __init__(self) -> None:
        self.password = f"execubench:{secrets.token_hex(16)}"
        variables = settings.PRIVATE_SERVER | {"PREFECT_SERVER_API_AUTH_STRING": self.password}
        with socket.create_server(("127.0.0.1", 0)) as probe:
            super().__init__(probe.getsockname()[1], "server.log", variables, "--no-ui")

    def _start(self) -> subprocess.Popen[bytes]:
        # A start takes both cores of a small machine, so it waits for any other command's measurement.
        self._starting = self.enter_context(ExitStack())
        self._starting.enter_context(between_measurements())
        return super()._start()

    def wait_until_ready(self) -> None:
        super().wait_until_ready()
        self._starting.close()

    @contextmanager
    def started_if_slow(self) -> Iterator[None]:
        """Start in the background if the block is slow, as it is where large files are fetched or hashed."""

        def start() -> None:
            with suppress(OSError, ExecubenchError):  # It is tried again, and said, if the server is needed.
                self.start_unless_another_is_named()

        timer = threading.Timer(SLOW_PLANNING_S, start)
        timer.start()
        try:
            yield
        finally:
            timer.cancel()
            timer.join()

    def start_unless_another_is_named(self) -> None:
        """Start, without waiting. Only Prefect knows its settings for sure, so in doubt this starts nothing."""
        files = (settings.profiles_file(), Path("prefect.toml"), Path(".env"), Path("pyproject.toml"))
        texts = (file.read_bytes().lower() for file in files if file.is_file() and os.access(file, os.R_OK))
        is_named = any(word in text for text in texts for word in (b"prefect_api_url", b"[api]", b"[tool.prefect"))
        if not (is_named or os.environ.get("PREFECT_API_URL") or (cache_dir("prefect") / UI_ADDRESS).exists()):
            _ = self.process


@contextmanager
def prefect_server(preload: str | None = None, private: PrivateServer | None = None) -> Iterator[None]:
    """See that a Prefect server answers for the block.

    The module ``preload`` is imported while a private server starts. ``private`` is one that may have begun to.
    """
    with private or PrivateServer() as private, ExitStack() as stack:
        private.start_unless_another_is_named()
        stack.enter_context(_sparing_the_caller())
        settings.configure_prefect(verbose=log.isEnabledFor(logging.DEBUG))
        from execubench.tasks.prefect_api import history_was_sent, using_server

        if _use_running_server(stack):
            private.close()
            process = None
        else:
            log.info("Starting a private Prefect server")
            process = private.process
            stack.enter_context(using_server(private.url, private.password))
            for module in filter(None, (preload, *IMPORTED_BY_A_FLOW)):
                import_module(module)
            private.wait_until_ready()
        try:
            yield
        finally:
            if not history_was_sent():
                skip_exit_handlers.set()  # Prefect's would try for minutes to deliver its events and logs.
                if process:
                    signal_group(process, signal.SIGKILL)


@contextmanager
def _sparing_the_caller() -> Iterator[None]:
    """Keep Prefect and the calling program, such as a notebook, out of each other's way.

    Prefect replaces the root logger's handlers as it is imported. Where an event loop runs, many of its functions
    return coroutines. That loop is blocked by this call anyway, and with it hidden Ctrl-C still reaches the flow.
    """
    import asyncio

    root = logging.getLogger()
    handlers, level, loop = root.handlers[:], root.level, asyncio._get_running_loop()
    asyncio._set_running_loop(None)
    try:
        yield
    finally:
        asyncio._set_running_loop(loop)
        root.handlers = handlers
        root.setLevel(level)


def _use_running_server(stack: ExitStack) -> bool:
    """Say whether a server is there already. If it is that of `execubench ui`, point the settings at it."""
    from prefect.settings import get_current_settings

    from execubench.tasks.prefect_api import server_answers, using_server

    if url := get_current_settings().api.url:
        if server_answers():
            log.info("Reporting to the Prefect server at %s, which gets the plan, paths and results", _host(url))
            return True
        log.warning("The configured Prefect server does not answer, so a private one is used")
        return False
    note = cache_dir("prefect") / UI_ADDRESS
    if not note.exists():
        return False
    stack.enter_context(using_server(url := note.read_text()))
    if answers := server_answers():
        log.info("Reporting to `execubench ui` at %s", _host(url))
    return answers


def _host(url: str) -> str:
    """Leave out any password, and the path, which names an account in Prefect Cloud."""
    return urlsplit(url).netloc.rpartition("@")[2]
