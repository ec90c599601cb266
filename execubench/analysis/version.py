"""Which analysis made a summary. A mended grader gives other numbers from the same raw files: that is no forgery."""

from functools import cache
from pathlib import Path

from execubench.hashing import sha256_files

PACKAGE = Path(__file__).parents[1]
SOURCES = ("analysis/*.py", "graders/*.py", "workloads/*.py", "engines/timing.py", "report/cells.py")


@cache
def analysis_sha256() -> str:
    return sha256_files(path for pattern in SOURCES for path in PACKAGE.glob(pattern))
