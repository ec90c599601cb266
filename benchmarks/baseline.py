"""Starts the bare runner."""

import subprocess
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from execubench.engines.base import ModelFiles
from execubench.environments.child import child
from execubench.graders.process import GraderProcess
from execubench.host.runtime import HostRuntime


@contextmanager
def bare_runner(runtime: HostRuntime, files: ModelFiles, log: Path) -> Iterator[GraderProcess]:
    script, pipe = str(Path(__file__).with_name("text_llm_runner.py")), subprocess.PIPE
    with (
        log.open("wb") as output,
        child(
            runtime.python, script, [files.pte, files.tokenizer_file], stdin=pipe, stdout=pipe, stderr=output
        ) as process,
    ):
        yield GraderProcess(process, log)
