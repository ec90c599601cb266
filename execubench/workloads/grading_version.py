"""Which version of execubench's own grading rules is in force.

Results name the version that graded them, and are verified by it. A change to what a reply scores needs a new version,
and the rule before it stays.

1. As released in 0.1.
2. Reads signs before currency marks, leading points, fractions and LaTeX in numbers, and more syntaxes of tool calls.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

from execubench.errors import ExecubenchError

NEWEST = 2

_version = ContextVar("grading_version", default=NEWEST)


def grading_version() -> int:
    return _version.get()


@contextmanager
def graded_by(version: int) -> Iterator[None]:
    if version > NEWEST:
        raise ExecubenchError("A newer execubench graded these results. Upgrade to check them.")
    token = _version.set(version)
    try:
        yield
    finally:
        _version.reset(token)
