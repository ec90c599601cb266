"""ExecuServe's process: it takes intents, and runs a server in one of the app's two dialects."""

import ctypes
import os
import sys
import threading
from pathlib import Path

STATE = Path("/data/stand-in")
PR_SET_DUMPABLE = 4


def main():
    package, dialect = sys.argv[1:]
    sys.executable = "/opt/python/bin/python3"  # Python looks for itself under the name that this process goes by.
    # Like a real app's, its smaps are then closed to the shell.
    ctypes.CDLL(None).prctl(PR_SET_DUMPABLE, 0, 0, 0, 0)
    models = Path(f"/sdcard/Android/data/{package}/files/models")
    with os.fdopen(os.open(STATE / "intents", os.O_RDWR)) as intents:
        for line in intents:
            action, *words = line.split()
            extras = dict(zip(words[1::3], words[2::3], strict=True))
            models.mkdir(parents=True, exist_ok=True)
            if action.endswith(".STOP"):
                os._exit(0)
            if action.endswith(".START"):
                threading.Thread(target=serve, args=[dialect, models, extras]).start()


def serve(dialect, models, extras):
    from inside.routes import AppServer, ContractHandler, ReleasedHandler

    AppServer({"contract": ContractHandler, "released": ReleasedHandler}[dialect], models, extras).serve_forever()


if __name__ == "__main__":
    main()
