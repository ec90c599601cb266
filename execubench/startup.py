"""For programs, not for library code."""

import atexit
import gc


def collect_garbage_less_often() -> None:
    """Importing Prefect makes a million lasting objects. Looking through them took a third of a cached run."""
    gc.set_threshold(50_000, 50, 100)
    atexit.register(gc.freeze)
