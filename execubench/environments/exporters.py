"""Other projects' exporters, for scripts and benchmarks."""

from functools import partial

from execubench.environments.build import Environment, ensure_environment
from execubench.environments.executorch import runtime_pins
from execubench.environments.torch_build import install_torch


def exporters_environment() -> Environment:
    pins = runtime_pins()
    torch = pins.versions[pins.default].torch
    return ensure_environment("exporters", variant=torch, finish=partial(install_torch, version=torch))
