"""Builds an environment from a hash-pinned lock, once, in the cache."""

import logging
import os
import re
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from execubench.common.channel import Channel
from execubench.common.child import child
from execubench.common.files import exclusive
from execubench.common.hashing import sha256_file, sha256_json
from execubench.common.locations import cache_dir, packaged
from execubench.environments.pip_settings import main_index
from execubench.errors import ExecubenchError, TransientError

log = logging.getLogger(__name__)

BUILD_TIMEOUT_S = 3600
# Written last, so that a build that was cut short starts over.
COMPLETE = "complete"
NETWORK_TROUBLE = re.compile(r"timed out|connection (reset|closed)|server error \(5\d\d|429 Too Many", re.IGNORECASE)
URL_SECRETS = re.compile(r"(?<=://)[^/@\s]+@|(?<=\S)\?\S+")

# On a test host, the folder that holds BFCL's simulators in place of an environment.
PACKAGED_GRADERS = "EXECUBENCH_PACKAGED_GRADERS"


@dataclass(frozen=True)
class Environment:
    folder: Path

    @property
    def python(self) -> Path:
        return self.folder / "bin" / "python"

    @property
    def is_complete(self) -> bool:
        return (self.folder / COMPLETE).exists() and self.python.exists()

    def install(self, *arguments: str, env: Mapping[str, str] | None = None) -> None:
        """Install packages.

        No bytecode is compiled: a child is isolated from PYTHONDONTWRITEBYTECODE, and writes the tenth it needs.
        """
        run_uv("pip", "install", "--python", str(self.python), *arguments, env={**main_index(), **(env or {})})


def lock_file(name: str) -> Path:
    return packaged("requirements", f"{name}.lock")


def environment_of(name: str, variant: str = "") -> Environment:
    """Return an environment where it is or would be built."""
    recipe = sha256_json([sha256_file(lock_file(name)), variant, sys.implementation.cache_tag])
    return Environment(cache_dir("environments") / f"{name}-{recipe[:12]}")


def ensure_environment(
    name: str,
    *,
    variant: str = "",
    finish: Callable[[Environment], None] | None = None,
    is_sound: Callable[[Environment], bool] = lambda environment: True,
) -> Environment:
    """Build, if need be, the environment that holds exactly ``requirements/<name>.lock``.

    Args:
        name: The lock's name.
        variant: Anything besides the lock that decides what the environment holds.
        finish: Runs once after the lock is installed, to add to the environment or to check it.
        is_sound: Says whether what ``finish`` left is still there.
    """
    lock = lock_file(name)
    environment = environment_of(name, variant)
    with exclusive(Path(f"{environment.folder}.lock"), f"building the {name} environment", BUILD_TIMEOUT_S):
        if not (environment.is_complete and is_sound(environment)):
            log.info("Building the %s environment (once)", name)
            shutil.rmtree(environment.folder, ignore_errors=True)
            run_uv("venv", "--no-project", "--python", sys.executable, str(environment.folder))
            environment.install("--require-hashes", "--no-deps", "--requirement", str(lock))
            if finish:
                finish(environment)
            (environment.folder / COMPLETE).touch()
    return environment


def run_uv(*arguments: str, env: Mapping[str, str] | None = None) -> None:
    from uv import find_uv_bin  # A test host builds nothing, and has no uv.

    command = [find_uv_bin(), "--quiet", "--color", "never", *arguments]
    action = "build an environment. Check the package index and free disk space"
    run_step(Path(sys.executable), "execubench.common.program", command, action, env)


def run_step(
    python: Path, module: str, arguments: Sequence[str | Path], action: str, env: Mapping[str, str] | None = None
) -> None:
    """Run one step of a build to its end. ``action`` completes "Can't ..." if it fails.

    It runs as a child: if it outlived a killed build, it would write into the next one.
    """
    with child(python, module, arguments, env=env, stdout=subprocess.PIPE) as step:
        try:
            output = step.communicate(timeout=BUILD_TIMEOUT_S)[0]
        except subprocess.TimeoutExpired:
            raise TransientError(f"Can't {action}. It took over {BUILD_TIMEOUT_S} s.") from None
    if step.returncode:
        said = URL_SECRETS.sub("", output.decode(errors="replace").strip())
        kind = TransientError if NETWORK_TROUBLE.search(said) else ExecubenchError
        raise kind(f"Can't {action}. The step said:\n{said}")


def graders_environment() -> Environment:
    return ensure_environment("graders")


@contextmanager
def grader_process(module: str, env: Mapping[str, str] | None = None) -> Iterator[Channel]:
    """Start ``module``, which must call ``execubench.common.channel.serve``."""
    pipe = subprocess.PIPE
    packaged = os.environ.get(PACKAGED_GRADERS)
    python = Path(sys.executable) if packaged else graders_environment().python
    env = {**(env or {}), "EXECUBENCH_CHILD_PACKAGES": packaged or ""}
    with (
        tempfile.NamedTemporaryFile(prefix="execubench-grader-") as log,
        child(python, module, env=env, stdin=pipe, stdout=pipe, stderr=log) as process,
    ):
        yield Channel(process, Path(log.name), "The grader")
