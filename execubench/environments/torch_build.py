"""Installs torch, taking a CPU build wherever one is on offer: the CUDA build is five times the size."""

import logging
import sys

from execubench.environments.build import Environment
from execubench.environments.pip_settings import further_sources
from execubench.errors import ExecubenchError, TransientError

log = logging.getLogger(__name__)


def install_torch(environment: Environment, version: str) -> None:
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
    except ExecubenchError as error:  # A timeout too: uv has retried, and a firewall that drops packets never relents.
        log.debug("PyTorch's index gave no CPU build: %s", error)
        return False
    return True
