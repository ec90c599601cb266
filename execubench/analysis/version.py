"""Which analysis made a summary. A fixed grader gives other numbers from the same raw files: that is no forgery."""

from functools import cache

from execubench.common.hashing import sha256_files
from execubench.common.locations import source_files
from execubench.environments.build import lock_file

# Engines own their clocks and formulas.
SOURCES = (
    "analysis/**/*.py",
    "isolated/graders/*.py",
    "workloads/**/*.py",
    "engines/**/*.py",
    "harness/disturbance.py",
    "harness/measurement.py",
    "models/arrays.py",
    "pte/etdump.py",
    "harness/pairs/*.py",
)


@cache
def analysis_sha256() -> str:
    """Hash the code that turns raw files into numbers, and the pins of the official graders."""
    return sha256_files([*source_files(SOURCES), lock_file("graders")])
