"""For programs, not for library code."""

import atexit
import gc
import threading

skip_exit_handlers = threading.Event()
"""Set where a library's exit handlers would hang. The command line then ends without them."""


def collect_garbage_less_often() -> None:
    """Raise the garbage collector's thresholds.

    Importing Prefect makes a million lasting objects. Looking through them took a third of a cached run.
    """
    gc.set_threshold(50_000, 50, 100)
    atexit.register(gc.freeze)
