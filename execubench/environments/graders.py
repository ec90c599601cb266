"""The environment of the official graders, and processes in it."""

import os
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path

from execubench.common.channel import Channel
from execubench.common.child import child
from execubench.environments.build import Environment, ensure_environment

# On a test host, the folder that holds BFCL's simulators in place of an environment.
PACKAGED = "EXECUBENCH_PACKAGED_GRADERS"


def graders_environment() -> Environment:
    return ensure_environment("graders")


@contextmanager
def grader_process(module: str, env: Mapping[str, str] | None = None) -> Iterator[Channel]:
    """Start ``module``, which must call ``execubench.common.serve.serve``."""
    pipe = subprocess.PIPE
    packaged = os.environ.get(PACKAGED)
    python = Path(sys.executable) if packaged else graders_environment().python
    env = {**(env or {}), "EXECUBENCH_CHILD_PACKAGES": packaged or ""}
    with (
        tempfile.NamedTemporaryFile(prefix="execubench-grader-") as log,
        child(python, module, env=env, stdin=pipe, stdout=pipe, stderr=log) as process,
    ):
        yield Channel(process, Path(log.name), "The grader")
