"""Builds an environment from a hash-pinned lock, once, in the cache.

uv does the work. It reads its own settings but not pip's, so those are passed on to it. They go as variables and not as
arguments, since an index URL may contain a password.
"""

import configparser
import logging
import os
import re
import shutil
import sys
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from pathlib import Path

from platformdirs import site_config_path, user_config_path

from execubench.common.channel import Channel, open_channel
from execubench.common.child import run_child
from execubench.common.files import exclusive
from execubench.common.hashing import sha256_file, sha256_json
from execubench.common.launch import PROGRAM
from execubench.common.locations import cache_dir, packaged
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
    is_intact: Callable[[Environment], bool] = lambda environment: True,
) -> Environment:
    """Build, if need be, the environment that holds exactly ``requirements/<name>.lock``.

    Args:
        name: The lock's name.
        variant: Anything besides the lock that decides what the environment holds.
        finish: Runs once after the lock is installed, to add to the environment or to check it.
        is_intact: Says whether what ``finish`` left is still there.
    """
    lock = lock_file(name)
    environment = environment_of(name, variant)
    with exclusive(Path(f"{environment.folder}.lock"), f"building the {name} environment", BUILD_TIMEOUT_S):
        if not (environment.is_complete and is_intact(environment)):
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
    run_step(Path(sys.executable), PROGRAM, command, action, env)


def run_step(
    python: Path, module: str, arguments: Sequence[str | Path], action: str, env: Mapping[str, str] | None = None
) -> None:
    """Run one step of a build to its end. ``action`` completes "Can't ..." if it fails.

    It runs as a child: if it outlived a killed build, it would write into the next one.
    """
    code, output = run_child(python, module, arguments, BUILD_TIMEOUT_S, env)
    if code is None:
        raise TransientError(f"Can't {action}. It took over {BUILD_TIMEOUT_S} s.")
    if code:
        said = URL_SECRETS.sub("", output)
        kind = TransientError if NETWORK_TROUBLE.search(said) else ExecubenchError
        raise kind(f"Can't {action}. The step said:\n{said}")


def graders_environment() -> Environment:
    return ensure_environment("graders")


def grader_process(module: str, env: Mapping[str, str] | None = None) -> AbstractContextManager[Channel]:
    """Start a module of ``isolated/graders`` in the environment of the official graders."""
    packaged = os.environ.get(PACKAGED_GRADERS, "")
    python = Path(sys.executable) if packaged else graders_environment().python
    return open_channel(python, module, "The grader", {**(env or {}), "EXECUBENCH_CHILD_PACKAGES": packaged})


def main_index() -> dict[str, str]:
    """Return the variables that lead uv to pip's mirror, without which nothing may be reachable.

    uv's own setting wins.
    """
    urls = _pip_setting("index-url")
    return {"UV_DEFAULT_INDEX": urls[0]} if urls and not {"UV_DEFAULT_INDEX", "UV_INDEX_URL"} & set(os.environ) else {}


def further_sources() -> dict[str, str]:
    """Return the variables that lead uv to pip's extra indexes and folders of wheels."""
    # pip passes over a folder that is not there; uv stops.
    links = [link for link in _pip_setting("find-links") if "://" in link or Path(link).exists()]
    sources = {"UV_FIND_LINKS": (",", links), "UV_INDEX": (" ", _pip_setting("extra-index-url"))}
    return {
        variable: separator.join(filter(None, [os.environ.get(variable), *values]))
        for variable, (separator, values) in sources.items()
        if values
    }


def _pip_setting(option: str) -> list[str]:
    config = configparser.RawConfigParser(strict=False)
    try:
        config.read(_pip_config_files())
    except (configparser.Error, UnicodeDecodeError):
        log.warning("pip's configuration can't be read, so its %s is not used", option)
    configured = config.get("install", option, fallback=config.get("global", option, fallback=""))
    return os.environ.get(f"PIP_{option.upper().replace('-', '_')}", configured).split()


def _pip_config_files() -> list[Path]:
    """List pip's settings files in pip's order: a later file overrides an earlier one."""
    folders = [site_config_path("pip"), Path("/etc"), Path.home() / ".pip", user_config_path("pip"), Path(sys.prefix)]
    named = os.environ.get("PIP_CONFIG_FILE")
    if named == os.devnull:
        return []
    return [folder / "pip.conf" for folder in folders] + ([Path(named)] if named else [])
