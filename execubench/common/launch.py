"""Entry point of every child process: ``python launch.py LIFELINE_FD MODULE_OR_FILE [ARG...]``.

It makes execubench importable without the rest of the parent's site-packages, which may conflict with this
environment's. The parent holds the other end of the lifeline pipe, so the child ends even if the parent is killed.
"""

import importlib.util
import os
import runpy
import signal
import subprocess
import sys
import threading
import time
from pathlib import Path

GRACE_S = 10
# In place of a module: the arguments are the command of any program, which then ends with its parent too.
PROGRAM = "--program"


def end_with_parent(lifeline: int) -> None:
    os.read(lifeline, 1)
    os.killpg(0, signal.SIGTERM)
    time.sleep(GRACE_S)
    os.killpg(0, signal.SIGKILL)


def expose_execubench() -> None:
    spec = importlib.util.spec_from_file_location("execubench", Path(__file__).parents[1] / "__init__.py")
    assert spec and spec.loader
    sys.modules["execubench"] = package = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(package)


def main() -> None:
    lifeline = sys.argv.pop(1)
    module = sys.argv.pop(1)
    # A script's background job ignores SIGINT, and passes that on. Prefect's worker stops itself with that signal.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    if lifeline != "-":
        threading.Thread(target=end_with_parent, args=[int(lifeline)], daemon=True).start()
    if module == PROGRAM:
        sys.exit(subprocess.call(sys.argv[1:]))
    sys.path[:0] = filter(None, [os.environ.pop("EXECUBENCH_CHILD_PACKAGES", None)])
    expose_execubench()
    if module.endswith(".py"):
        runpy.run_path(module, run_name="__main__")
    else:
        runpy.run_module(module, run_name="__main__", alter_sys=True)


if __name__ == "__main__":
    main()
