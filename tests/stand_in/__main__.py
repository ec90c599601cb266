"""``python -m tests.stand_in COMMAND...`` runs a command with a stand-in phone attached, and `adb` on its path.

The phone's network namespace reaches nothing else, so what the command may have to download is fetched first.
"""

import logging
import os
import subprocess
import sys
import tempfile
from pathlib import Path

from execubench.devicefarm.package.libraries import libraries_zip
from execubench.devicefarm.rehearsal.host import find_python
from execubench.engines.builtin.build import ensure_runner, runner_pins
from execubench.environments import ensure_runtime, graders_environment, pinned_version
from execubench.errors import ExecubenchError
from tests.stand_in.lab import open_lab, why_not_here
from tests.stand_in.phone import attached_phone


def words_of(command):
    """Return the command as text, with that of the plan files that it names."""
    plans = [Path(word) for word in command if word.endswith((".yaml", ".yml")) and Path(word).is_file()]
    return " ".join([*command, *(plan.read_text(errors="replace") for plan in plans)])


def fetch_ahead(words):
    """Build what the words may call for. Return the Python worker's environment, if that is among it."""
    for version in runner_pins().wheels:
        if version == pinned_version(None) or version in words:
            for architecture in runner_pins().architectures:
                ensure_runner(version, architecture)
    graders_environment()
    if "rehearse" in words:
        libraries_zip(native=find_python() is None, simulators=False)
    needs_torch = any(word in words for word in ("llama_main", "stand_in/runners", "engine python", "engine: python"))
    return ensure_runtime() if needs_torch else None


def main():
    if reason := why_not_here():
        sys.exit(f"Error: {reason}.")
    logging.basicConfig(format="%(message)s")
    logging.getLogger("execubench").setLevel(logging.INFO)
    try:
        runtime = fetch_ahead(words_of(sys.argv[1:]))
    except ExecubenchError as error:
        sys.exit(f"Error: {error}")
    with (
        tempfile.TemporaryDirectory() as folder,
        open_lab(Path(folder)) as lab,
        lab.entered(),
        attached_phone(lab, runtime),
    ):
        offline = {"HF_HUB_OFFLINE": "1", "UV_OFFLINE": "1"}
        environment = os.environ | offline | {"PATH": f"{lab.program.parent}:{os.environ['PATH']}"}
        return subprocess.run(sys.argv[1:], env=environment, check=False).returncode


if __name__ == "__main__":
    sys.exit(main())
