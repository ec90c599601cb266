"""``python -m tests.stand_in COMMAND...`` runs a command with a stand-in phone attached, and `adb` on its path."""

import os
import subprocess
import sys
import tempfile
from pathlib import Path

from execubench.host.runtime import ensure_runtime
from tests.stand_in.lab import open_lab, why_not_here
from tests.stand_in.phone import attached_phone


def main():
    if reason := why_not_here():
        sys.exit(f"Error: {reason}.")
    runtime = ensure_runtime()
    with (
        tempfile.TemporaryDirectory() as folder,
        open_lab(Path(folder)) as lab,
        lab.entered(),
        attached_phone(lab, runtime),
    ):
        environment = os.environ | {"PATH": f"{lab.program.parent}:{os.environ['PATH']}"}
        return subprocess.run(sys.argv[1:], env=environment, check=False).returncode


if __name__ == "__main__":
    sys.exit(main())
