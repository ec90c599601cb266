"""Builds environments from hash-pinned locks, once, in the cache: the graders', and one for each ExecuTorch version.

uv does the work. It reads its own settings but not pip's, so those are passed on to it. They go as variables and not as
arguments, since an index URL may contain a password.
"""

import configparser
import json
import logging
import os
import platform
import re
import shutil
import sys
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from functools import cache, partial
from pathlib import Path

from platformdirs import site_config_path, user_config_path
from pydantic import BaseModel

from execubench.common.child import Channel, describe_exit, log_tail, open_channel, run_child
from execubench.common.files import exclusive
from execubench.common.hashing import sha256_file, sha256_json
from execubench.common.launch import PROGRAM
from execubench.common.locations import cache_dir, packaged, packaged_yaml
from execubench.errors import ExecubenchError, TransientError, choices_hint
from execubench.options import Option

log = logging.getLogger(__name__)

BUILD_TIMEOUT_S = 3600
# Written last, so that a build that was cut short starts over.
COMPLETE = "complete"
NETWORK_TROUBLE = re.compile(r"timed out|connection (reset|closed)|server error \(5\d\d|429 Too Many", re.IGNORECASE)
URL_SECRETS = re.compile(r"(?<=://)[^/@\s]+@|(?<=\S)\?\S+")

# On a test host, the folder that holds BFCL's simulators in place of an environment.
PACKAGED_GRADERS = "EXECUBENCH_PACKAGED_GRADERS"

SELF_CHECK_TIMEOUT_S = 300
OLDEST_MACOS = 14
FACTS = "runtime.json"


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


class RuntimePin(BaseModel):
    torch: str


class RuntimePins(BaseModel):
    default: str
    versions: dict[str, RuntimePin]


@dataclass(frozen=True)
class HostRuntime:
    """A built environment, and what it said of itself when it was checked."""

    python: Path
    executorch: str
    torch: str
    backends: list[str]

    @property
    def lock_sha256(self) -> str:
        return sha256_file(lock_file(f"executorch-{self.executorch}"))


@cache
def runtime_pins() -> RuntimePins:
    return RuntimePins.model_validate(packaged_yaml("runtime.yaml"))


def pinned_version(version: str | None) -> str:
    """Return the version asked for, or the default."""
    pins = runtime_pins()
    if version is not None and version not in pins.versions:
        hint = choices_hint("", pins.versions)
        raise ExecubenchError(f"There is no pinned environment for ExecuTorch {version!r}. {hint}")
    return version or pins.default


def is_built() -> bool:
    """Say whether the default version is ready for use."""
    pins = runtime_pins()
    return environment_of(f"executorch-{pins.default}", pins.versions[pins.default].torch).is_complete


def ensure_runtime(version: str | None = None) -> HostRuntime:
    version = pinned_version(version)
    _require_a_wheel()
    torch = runtime_pins().versions[version].torch

    def finish(environment: Environment) -> None:
        install_torch(environment, torch)
        _check(environment, "execubench.isolated.native", environment.folder / FACTS)
        # This also compiles all that a job imports, so that the first job's memory and load time are like any other's.
        _check(environment, "execubench.isolated.worker.session")

    return _runtime(ensure_environment(f"executorch-{version}", variant=torch, finish=finish, is_intact=_has_facts))


def _require_a_wheel() -> None:
    release, _, machine = platform.mac_ver()
    if release and (int(release.partition(".")[0]) < OLDEST_MACOS or machine != "arm64"):
        raise ExecubenchError(
            f"ExecuTorch's wheels need macOS {OLDEST_MACOS} or later on Apple silicon, and this is {release} on "
            f"{machine}. Update macOS, use an arm64 Python, or pass your own build with {Option.RUNNER}."
        )


def _runtime(environment: Environment) -> HostRuntime:
    return HostRuntime(environment.python, **json.loads((environment.folder / FACTS).read_text()))


def _has_facts(environment: Environment) -> bool:
    try:
        return bool(_runtime(environment))
    except (OSError, ValueError, TypeError):
        return False


def _check(environment: Environment, module: str, *arguments: Path) -> None:
    code, output = run_child(environment.python, module, arguments, SELF_CHECK_TIMEOUT_S)
    if code != 0:
        outcome = f"took over {SELF_CHECK_TIMEOUT_S} s" if code is None else describe_exit(code)
        raise ExecubenchError(
            f"ExecuTorch was installed but does not load here: its check {outcome}. Try another {Option.RUNTIME}.\n"
            + log_tail(output)
        )


def exporters_environment() -> Environment:
    """Return the environment with other projects' exporters, for scripts and benchmarks."""
    pins = runtime_pins()
    torch = pins.versions[pins.default].torch
    return ensure_environment("exporters", variant=torch, finish=partial(install_torch, version=torch))


def install_torch(environment: Environment, version: str) -> None:
    """Install torch, as a CPU build wherever one is on offer: the CUDA build is five times the size."""
    if sys.platform == "linux":
        if _install_cpu_build(environment, ["--no-deps", f"torch=={version}+cpu"]):
            return
        log.warning(
            "No CPU build of torch %s can be had from here, so the default build is installed: about 3 GB to download "
            "and 5 GB on disk. To avoid that, stop now and point PIP_FIND_LINKS at a folder with a CPU wheel.",
            version,
        )
    environment.install(f"torch=={version}")


def _install_cpu_build(environment: Environment, wanted: list[str]) -> bool:
    try:
        environment.install(*wanted, "--index-strategy", "unsafe-first-match", env=further_sources())
    except TransientError:
        raise
    except ExecubenchError as error:
        log.debug("The configured indexes have no CPU build of torch: %s", error)
    else:
        return True
    try:
        environment.install(*wanted, "--torch-backend", "cpu")
    except ExecubenchError as error:  # A timeout too: uv has retried, and a firewall may be dropping the packets.
        log.debug("PyTorch's index gave no CPU build: %s", error)
        return False
    return True
