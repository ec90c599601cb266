"""Child processes that never outlive their parent, and calls to a function in one.

A call is one JSON line each way, under a deadline. ``serve`` is the child's side.
"""

import json
import os
import signal
import site
import subprocess
import sys
import tempfile
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import IO, Any

from execubench.errors import ExecubenchError

LAUNCHER = Path(__file__).with_name("launch.py")
STOP_GRACE_S = 15

Stream = int | IO[bytes]

MAX_ANSWER_BYTES = 256 * 2**20


@contextmanager
def child(
    python: Path,
    module: str,
    arguments: Sequence[str | Path] = (),
    *,
    env: Mapping[str, str] | None = None,
    stdin: Stream = subprocess.DEVNULL,
    stdout: Stream = subprocess.DEVNULL,
    stderr: Stream = subprocess.STDOUT,
    grace_s: float = STOP_GRACE_S,
) -> Iterator[subprocess.Popen[bytes]]:
    """Run ``module`` under ``python`` for the length of the block, with ``env`` added to this process's variables.

    The child has a session of its own, so Ctrl-C reaches only the parent, which then closes things in order.
    """
    child_end, lifeline = os.pipe()
    try:
        with subprocess.Popen(
            [*isolated_command(python, module, child_end), *arguments],
            env={**os.environ, **_user_site(python), **(env or {})},
            stdin=stdin,
            stdout=stdout,
            stderr=stderr,
            pass_fds=[child_end],
            start_new_session=True,
        ) as process:
            try:
                # A child that was stopped can't see its lifeline close.
                with signalled_if_orphaned(process.pid, "CONT"):
                    yield process
            finally:
                _stop(process, grace_s)
    finally:
        os.close(child_end)
        os.close(lifeline)


def run_child(
    python: Path, module: str, arguments: Sequence[str | Path], timeout_s: float, env: Mapping[str, str] | None = None
) -> tuple[int | None, str]:
    """Run a child to its end, and return its exit code and all that it printed. The code is None after a timeout."""
    with child(python, module, arguments, env=env, stdout=subprocess.PIPE) as process:
        try:
            output = process.communicate(timeout=timeout_s)[0]
        except subprocess.TimeoutExpired as timeout:
            output = timeout.output or b""
        return process.returncode, output.decode(errors="replace").strip()


@contextmanager
def signalled_if_orphaned(group: int, signal_name: str) -> Iterator[None]:
    """Have a process group sent a signal if this process dies during the block, even by SIGKILL."""
    watcher = ["/bin/sh", "-c", f"read _ || kill -s {signal_name} -- -{group}"]
    quiet = subprocess.DEVNULL
    with subprocess.Popen(
        watcher, stdin=subprocess.PIPE, stdout=quiet, stderr=quiet, start_new_session=True
    ) as process:
        try:
            yield
        finally:
            process.kill()


def isolated_command(python: Path, module: str, lifeline: int | None = None) -> list[str | Path]:
    """Return the command that runs one of execubench's modules under another Python.

    Without a ``lifeline``, the module itself must see to it that it ends with its parent.
    """
    return [python, "-I", "-u", "-X", "utf8", LAUNCHER, "-" if lifeline is None else str(lifeline), module]


def _user_site(python: Path) -> dict[str, str]:
    """Return the variables that lead a child to the user's packages.

    After `pip install --user`, our own packages lie where an isolated Python does not look.
    """
    ours = python == Path(sys.executable) and site.USER_SITE in sys.path
    return {"EXECUBENCH_CHILD_PACKAGES": str(site.USER_SITE)} if ours else {}


def _stop(process: subprocess.Popen[bytes], grace_s: float) -> None:
    if process.poll() is not None:
        return
    try:
        signal_group(process, signal.SIGTERM)
        with suppress(subprocess.TimeoutExpired):
            process.wait(grace_s)
    finally:
        if process.poll() is None:
            signal_group(process, signal.SIGKILL)


def signal_group(process: subprocess.Popen[bytes], number: int) -> None:
    # For a group that has just died, macOS gives the second error.
    with suppress(ProcessLookupError, PermissionError):
        os.killpg(process.pid, number)


def describe_exit(code: int) -> str:
    """Say how a process ended, to follow its name in a sentence."""
    if code == -signal.SIGKILL:
        return "was killed (SIGKILL: by someone, or by the system for lack of memory)"
    if code < 0:
        return f"was ended by signal {-code} ({signal.strsignal(-code)})"
    return f"exited with code {code}"


def log_tail(log: Path | str) -> str:
    """Return the end of a child's log file or output, indented to stand in an error message."""
    text = log if isinstance(log, str) else log.read_text(errors="replace")
    return "\n".join(f"  {line[:300]}" for line in text.strip().splitlines()[-8:])


@dataclass(frozen=True)
class Channel:
    process: subprocess.Popen[bytes]
    log: Path
    name: str = "The child process"
    timed_out: threading.Event = field(default_factory=threading.Event)
    """Set when a call passes its deadline. The child is then killed, and takes no further calls."""

    def call(self, request: Any, timeout_s: float) -> Any:
        assert self.process.stdin and self.process.stdout
        unsent = json.dumps(request).encode() + b"\n"
        deadline = threading.Timer(timeout_s, self._give_up)
        deadline.daemon = True
        deadline.start()
        try:
            with suppress(BrokenPipeError):  # The child has ended, which the read then shows.
                while unsent:
                    unsent = unsent[os.write(self.process.stdin.fileno(), unsent) :]
            line = self.process.stdout.readline(MAX_ANSWER_BYTES)
        finally:
            deadline.cancel()
        if len(line) == MAX_ANSWER_BYTES:
            self._give_up()
        if self.timed_out.is_set():
            raise ExecubenchError(f"{self.name} gave no answer within {timeout_s:g} s and was stopped.")
        if not line.endswith(b"\n"):
            with suppress(subprocess.TimeoutExpired):
                self.process.wait(5)
            raise ExecubenchError(f"{self.name} {describe_exit(self.process.returncode or 0)}:\n{log_tail(self.log)}")
        if "error" in (answer := json.loads(line)):
            raise ExecubenchError(f"{self.name} failed: {answer['error']}")
        return answer["result"]

    def _give_up(self) -> None:
        self.timed_out.set()
        signal_group(self.process, signal.SIGKILL)


@contextmanager
def open_channel(python: Path, module: str, name: str, env: Mapping[str, str]) -> Iterator[Channel]:
    """Start a module that calls ``serve``. ``name`` is the child's in messages."""
    pipe = subprocess.PIPE
    with (
        tempfile.NamedTemporaryFile(prefix="execubench-child-") as log,
        child(python, module, env=env, stdin=pipe, stdout=pipe, stderr=log) as process,
    ):
        yield Channel(process, Path(log.name), name)


def serve(handle: Callable[[Any], Any]) -> None:
    """Answer each line of input with what ``handle`` returns for it, or with the error that it raises."""
    # Grading code prints, so answers get a descriptor of their own.
    answers = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)
    for line in sys.stdin:
        try:
            answer = json.dumps({"result": handle(json.loads(line))})
        except Exception as error:  # noqa: BLE001
            answer = json.dumps({"error": f"{type(error).__name__}: {error}"})
        print(answer, file=answers, flush=True)
