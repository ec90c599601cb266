"""The ExecuTorch runtime on this machine: one pinned environment for each version."""

import json
import logging
import platform
import sys
from dataclasses import dataclass
from functools import cache, partial
from pathlib import Path

import yaml
from pydantic import BaseModel

from execubench.common.child import describe_exit, log_tail, run_child
from execubench.common.locations import packaged
from execubench.environments.build import Environment, ensure_environment, environment_of, further_sources
from execubench.errors import ExecubenchError, TransientError, choices_hint

log = logging.getLogger(__name__)

SELF_CHECK_TIMEOUT_S = 300
OLDEST_MACOS = 14
FACTS = "runtime.json"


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


@cache
def runtime_pins() -> RuntimePins:
    return RuntimePins.model_validate(yaml.safe_load(packaged("data", "runtime.yaml").read_text()))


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
    environment = ensure_environment(
        f"executorch-{version}", variant=torch, finish=partial(_finish, torch=torch), is_intact=_has_facts
    )
    return _runtime(environment)


def _require_a_wheel() -> None:
    release, _, machine = platform.mac_ver()
    if release and (int(release.partition(".")[0]) < OLDEST_MACOS or machine != "arm64"):
        raise ExecubenchError(
            f"ExecuTorch's wheels need macOS {OLDEST_MACOS} or later on Apple silicon, and this is {release} on "
            f"{machine}. Update macOS, use an arm64 Python, or pass your own build with --runner."
        )


def _runtime(environment: Environment) -> HostRuntime:
    return HostRuntime(environment.python, **json.loads((environment.folder / FACTS).read_text()))


def _has_facts(environment: Environment) -> bool:
    try:
        return bool(_runtime(environment))
    except (OSError, ValueError, TypeError):
        return False


def _finish(environment: Environment, torch: str) -> None:
    install_torch(environment, torch)
    _check(environment, "execubench.isolated.native", environment.folder / FACTS)
    # This also compiles all that a job imports, so that the first job's memory and load time are like any other's.
    _check(environment, "execubench.isolated.worker.session")


def _check(environment: Environment, module: str, *arguments: Path) -> None:
    code, output = run_child(environment.python, module, arguments, SELF_CHECK_TIMEOUT_S)
    if code != 0:
        outcome = f"took over {SELF_CHECK_TIMEOUT_S} s" if code is None else describe_exit(code)
        raise ExecubenchError(
            f"ExecuTorch was installed but does not load here: its check {outcome}. Try another --runtime.\n"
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
