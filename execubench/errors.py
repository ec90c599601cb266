"""Failures that a user can act on. Each says what was wrong and what to do next."""

from collections.abc import Iterable
from difflib import get_close_matches
from typing import Any


class ExecubenchError(Exception):
    """Bad input, or a failure that trying again will not fix."""

    exit_code = 1


class TransientError(ExecubenchError):
    """A failure that may pass by itself. It is the only kind that is retried."""


class UnavailableError(ExecubenchError):
    """A model or dataset can't be had from here."""


class NotApplicableError(ExecubenchError):
    """This model can't take this workload. That is a result, not a failure."""


class EvidenceError(ExecubenchError):
    """Raw files or results are incomplete or were altered."""

    exit_code = 2


class GateError(ExecubenchError):
    """A gate said no."""

    exit_code = 3


class UndecidedError(ExecubenchError):
    """The evidence allows no verdict."""

    exit_code = 4


class IncompleteRunError(ExecubenchError):
    """Ends a flow or a call, with the exit code of its cause. Its results are written all the same."""

    def __init__(self, outcome: Any, cause: ExecubenchError) -> None:
        super().__init__(str(cause))
        self.outcome = outcome
        """What it would have returned."""
        self.exit_code = cause.exit_code


def failure_of(reasons: Iterable[str], evidence_lost: bool) -> ExecubenchError:
    """Return the error that ends a command in which some work failed. Lost evidence has an exit code of its own."""
    kind = EvidenceError if evidence_lost else ExecubenchError
    return kind("\n".join(dict.fromkeys(reasons)))


def is_transient(http_status: int) -> bool:
    return http_status in (408, 429) or http_status >= 500


def choices_hint(given: str, valid: Iterable[str]) -> str:
    """Name the nearest valid spelling, or all of them where none is near."""
    names = sorted(valid)
    by_folded = {name.casefold(): name for name in names}
    if near := get_close_matches(given.casefold(), by_folded, n=1):
        return f"Did you mean {by_folded[near[0]]!r}?"
    return f"Choose from: {', '.join(names)}."


def in_words(error: BaseException) -> str:
    """Describe an error of any kind to a user."""
    if isinstance(error, ExecubenchError):
        return str(error)
    if isinstance(error, OSError) and error.strerror:
        where = f": {error.filename}" if error.filename else ""
        return f"{error.strerror}{where}. Check the path, its permissions and the free disk space."
    return f"Unexpected {type(error).__name__}: {error}. Run again with --debug for the traceback."
