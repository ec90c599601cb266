"""Engines by name. A new one is one module and one line here."""

from collections.abc import Iterator
from pkgutil import resolve_name
from typing import TYPE_CHECKING, cast

from execubench.errors import ExecubenchError, choices_hint

if TYPE_CHECKING:
    from execubench.engines.base import Engine

# Imported when used, so that a job loads only the engine that it runs.
ENGINES = {
    "builtin": "execubench.engines.builtin.engine:Builtin",
    "python": "execubench.engines.python.engine:PythonWorker",
    "execuserve": "execubench.engines.execuserve.engine:ExecuServe",
    "llama_main": "execubench.engines.runners.llama_main:LlamaMain",
    "executor_runner": "execubench.engines.runners.executor_runner:ExecutorRunner",
}
# For a plan that names no engine, in order of preference.
DEFAULTS = ("builtin", "python", "execuserve")


def find_engine(name: str) -> type["Engine"]:
    if name not in ENGINES:
        raise ExecubenchError(f"There is no engine {name!r}. {choices_hint(name, ENGINES)}")
    return cast("type[Engine]", resolve_name(ENGINES[name]))


def all_engines() -> Iterator[type["Engine"]]:
    return map(find_engine, ENGINES)
