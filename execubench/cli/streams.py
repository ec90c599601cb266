"""Standard streams whose reader may leave, as `head` does. The exit code must not depend on that."""

import io
import sys
from contextlib import suppress
from typing import Any, TextIO


class _Tolerant(io.FileIO):
    def write(self, data: Any) -> int:
        try:
            return super().write(data)
        except BrokenPipeError:
            return memoryview(data).nbytes


def tolerate_closed_pipes() -> None:
    with suppress(io.UnsupportedOperation):  # A caller's stream in memory has no reader that could leave.
        sys.stdout = _reopened(sys.stdout)
        sys.stderr = _reopened(sys.stderr)


def _reopened(stream: TextIO) -> TextIO:
    raw = _Tolerant(stream.fileno(), "w", closefd=False)
    return io.TextIOWrapper(io.BufferedWriter(raw), stream.encoding, stream.errors, line_buffering=True)
