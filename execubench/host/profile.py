"""A job's per-operator profile."""

import subprocess
import tempfile
from pathlib import Path
from typing import Any

from execubench.environments.child import child
from execubench.errors import ExecubenchError
from execubench.graders.process import GraderProcess
from execubench.host.runtime import ensure_runtime
from execubench.store.raw import ETDUMP

TIMEOUT_S = 600


def read_profile(path: Path, version: str | None) -> list[dict[str, Any]]:
    file, pipe = path / ETDUMP if path.is_dir() else path, subprocess.PIPE
    if not file.is_file():
        raise ExecubenchError(f"{path} holds no {ETDUMP}. Run the model with --profile.")
    with (
        tempfile.NamedTemporaryFile() as log,
        child(
            ensure_runtime(version).python, "execubench.host.etdump_reader", stdin=pipe, stdout=pipe, stderr=log
        ) as process,
    ):
        return list(
            GraderProcess(process, Path(log.name), "ExecuTorch's Inspector").call(str(file.absolute()), TIMEOUT_S)
        )
