"""BFCL's simulators and its multi-turn checker, under limits.

They pass each call to ``eval``, so a call must come from ``workloads.bfcl_guard``. They also keep their state in
module globals: a process simulates one conversation only, and each check runs in a fork that is then thrown away.
"""

import json
import os
import resource
import signal
import warnings
from collections.abc import Callable
from contextlib import suppress
from importlib import import_module
from typing import Any

from bfcl_eval.constants.executable_backend_config import CLASS_FILE_PATH_MAPPING
from bfcl_eval.eval_checker.multi_turn_eval import multi_turn_checker
from bfcl_eval.eval_checker.multi_turn_eval.multi_turn_utils import execute_multi_turn_func_call

MODEL = "execubench"
MAX_MEMORY_BYTES = 2**30
# Processor time, so that a busy machine changes no verdict. A sensible call takes under a millisecond.
CALL_LIMIT_S = 1.0
CHECK_LIMIT_S = 60.0
NOT_RUN = "Error during execution: the call was not run."


def limit_memory() -> None:
    with suppress(ValueError, OSError):  # macOS has no such limit, and a lower one may be set already.
        resource.setrlimit(resource.RLIMIT_AS, (MAX_MEMORY_BYTES, resource.getrlimit(resource.RLIMIT_AS)[1]))


def simulate(scenario: dict[str, Any], call: str) -> str | None:
    """Return the call's result, or None if it passes the time limit; the state is then as it was."""
    setting = {key: scenario[key] for key in ("initial_config", "involved_classes")}
    return _within_limit(call, {**setting, "model_name": MODEL, "test_entry_id": scenario["id"]})


def check(scenario: dict[str, Any], turns: list[list[list[str | None]]], answers: list[list[str]]) -> str | None:
    """Return the checker's error type, or None for a pass. A call that is None was refused."""
    for name in scenario["involved_classes"]:
        import_module(CLASS_FILE_PATH_MAPPING[name])  # Once, and not in every fork.

    def verdict(run: Callable[[str, dict[str, Any]], str | None]) -> list[str | None]:
        def execute(func_call_list: list[str | None], **setting: Any) -> tuple[list[str], Any]:
            results = [None if call is None else run(call, setting) for call in func_call_list]
            instances = execute_multi_turn_func_call([], **setting)[1]
            return [NOT_RUN if result is None else result for result in results], instances

        multi_turn_checker.execute_multi_turn_func_call = execute
        result = multi_turn_checker.multi_turn_checker(turns, answers, scenario, "multi_turn_base", MODEL)
        return [result.get("error_type")]

    # If the whole conversation stays within one call's limit, no call needs a trial of its own.
    found = _in_fork(lambda: verdict(_run), CALL_LIMIT_S) or _in_fork(lambda: verdict(_within_limit), CHECK_LIMIT_S)
    return found[0] if found else "execubench:checker_failed"


def _run(call: str, setting: dict[str, Any]) -> str:
    return str(execute_multi_turn_func_call([call], **setting)[0][0])


def _within_limit(call: str, setting: dict[str, Any]) -> str | None:
    """Try the call on a copy of this process first, since nothing interrupts a huge power but a kill."""
    execute_multi_turn_func_call([], **setting)
    return _run(call, setting) if _in_fork(lambda: [len(_run(call, setting))], CALL_LIMIT_S) else None


def _in_fork(work: Callable[[], list[Any]], limit_s: float) -> list[Any] | None:
    """Do some work in a fork, and return its result. None if it raised or was stopped."""
    reading, writing = os.pipe()
    with warnings.catch_warnings(action="ignore"):  # The only other thread waits on a pipe, and holds no lock.
        pid = os.fork()
    if pid == 0:
        try:
            signal.signal(signal.SIGPROF, signal.SIG_DFL)
            signal.setitimer(signal.ITIMER_PROF, limit_s)
            os.write(writing, json.dumps(work()).encode())
        finally:
            os._exit(0)
    os.close(writing)
    with os.fdopen(reading, "rb") as pipe:
        answer = pipe.read()
    os.waitpid(pid, 0)
    return list(json.loads(answer)) if answer else None
