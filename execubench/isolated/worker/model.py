"""The loaded methods of a program."""

import os
import tempfile
from pathlib import Path
from typing import Any

from execubench.isolated.native import bindings
from execubench.isolated.worker.caller_cache import CallerCache
from execubench.isolated.worker.request import Request, RequestError
from execubench.pte.method import Method
from execubench.pte.program import read_program


class LoadedModel:
    """A method is known by its place among those that the request named."""

    def __init__(self, request: Request) -> None:
        self._names = request.values("method") or [request.text("method")]
        self._path = request.text("program")
        self._options: dict[str, Any] = {}
        if request.integer("profile", 0, 1):
            self._options["enable_etdump"] = True
        if request.values("data"):
            self._options["data_path"] = request.text("data")
        self._signatures: list[Method] = []
        self._caller_cache: CallerCache | None = None
        self.reset()

    def signature(self, method: int) -> Method:
        """Return a method as the file describes it. The bindings don't say which inputs are scalars."""
        if not self._signatures:
            methods = read_program(Path(self._path)).methods
            self._signatures = [methods[name] for name in self._names]
        return self._signatures[method]

    @property
    def caller_cache(self) -> CallerCache:
        """The KV cache of a model that leaves it to its caller. It is made at the first call."""
        self._caller_cache = self._caller_cache or CallerCache(self.signature(0))
        return self._caller_cache

    def reset(self) -> None:
        """Load the methods again, which is the only way to clear a recurrent state."""
        self.context: Any = None
        """An encoder's output, which the calls that follow take as their second input."""
        self.methods: list[Any] = []
        self._program: Any = bindings()._load_program(self._path, **self._options)
        self.methods = [self._program.load_method(name) for name in self._names]

    def etdump(self) -> bytes:
        with tempfile.TemporaryDirectory() as folder:
            file = Path(folder, "etdump")
            if "enable_etdump" in self._options:
                self._program.write_etdump_result_to_file(str(file), os.devnull)
            if not file.exists():
                raise RequestError("The method was loaded without a profile, or this ExecuTorch is older than 1.5.1")
            return file.read_bytes()
