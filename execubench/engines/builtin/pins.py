"""The pinned packages that the runner is built from."""

from functools import cache

import yaml

from execubench.common.locations import packaged
from execubench.schemas.base import Model, Sha256


class CondaPackage(Model):
    file: str
    """Its path in the channel."""
    sha256: Sha256


class ArchitecturePins(Model):
    loader: str
    sysroot: CondaPackage
    headers: CondaPackage
    libstdcxx: CondaPackage
    libgcc: CondaPackage


class RunnerPins(Model):
    python: str
    wheels: dict[str, dict[str, Sha256]]
    """By ExecuTorch version and architecture."""
    glibc: str
    architectures: dict[str, ArchitecturePins]


@cache
def runner_pins() -> RunnerPins:
    return RunnerPins.model_validate(yaml.safe_load(packaged("data", "runner.yaml").read_text()))
