"""Windows is simulated: its platform name, and none of the modules and signals that it lacks."""

import subprocess
import sys

import pytest

AS_WINDOWS = """
import runpy, signal, sys
sys.platform = "win32"
sys.modules.update(dict.fromkeys(["fcntl", "grp", "pty", "pwd", "resource", "termios"]))
del signal.SIGHUP, signal.SIGKILL
sys.argv = ["execubench", "run"]
"""
ENTRIES = {
    "command": "from execubench.cli import main; main()",
    "module": "runpy.run_module('execubench', run_name='__main__')",
    "api": "import execubench.api",
}


@pytest.mark.parametrize("entry", ENTRIES)
def test_windows_gets_one_sentence_that_points_to_wsl(entry, tmp_path):
    command = [sys.executable, "-c", AS_WINDOWS + ENTRIES[entry]]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, timeout=60)
    assert (done.returncode, done.stdout) == (1, "")
    (sentence,) = done.stderr.splitlines()
    assert "WSL 2" in sentence
