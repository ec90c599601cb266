"""BFCL's data, checkers and simulators, from the pinned bfcl-eval wheel. Runs in the graders' environment.

The simulators pass each call to ``eval``, so a call must have passed the guard in ``workloads/bfcl``. They also keep
their state in module globals: a process simulates one conversation only, and each check runs in a throwaway fork.
"""

import ast
import json
import os
import resource
import signal
import sys
import warnings
from collections import defaultdict
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from importlib import import_module
from importlib.metadata import version
from pathlib import Path
from types import ModuleType, SimpleNamespace
from typing import Any

import bfcl_eval
from bfcl_eval.constants.enums import Language
from bfcl_eval.constants.executable_backend_config import CLASS_FILE_PATH_MAPPING, MULTI_TURN_FUNC_DOC_FILE_MAPPING
from bfcl_eval.eval_checker.multi_turn_eval import multi_turn_checker
from bfcl_eval.eval_checker.multi_turn_eval.multi_turn_utils import execute_multi_turn_func_call

from execubench.common.child import serve
from execubench.common.hashing import sha256_files

DATA = Path(bfcl_eval.__file__).with_name("data")

MODEL = "execubench"
MAX_MEMORY_BYTES = 2**30
# Processor time, so that a busy machine changes no verdict. A sensible call takes under a millisecond.
CALL_LIMIT_S = 1.0
CHECK_LIMIT_S = 60.0
NOT_RUN = "Error during execution: the call was not run."


def load(part: str) -> dict[str, Any]:
    """Return a part's rows, each with its ``function`` list and ``ground_truth``, and a hash of the files read."""
    questions = DATA / f"BFCL_v4_{part}.json"
    answers = DATA / "possible_answer" / f"BFCL_v4_{part}.json"
    rows = _lines(questions)
    answer_files = [] if part == "irrelevance" else [answers]
    truths = {line["id"]: line["ground_truth"] for path in answer_files for line in _lines(path)}
    classes = {name for row in rows for name in row.get("involved_classes", [])}
    doc_files = {name: DATA / "multi_turn_func_doc" / MULTI_TURN_FUNC_DOC_FILE_MAPPING[name] for name in classes}
    docs = {name: _lines(path) for name, path in doc_files.items()}
    for row in rows:
        row["ground_truth"] = truths[row["id"]] if answer_files else []
        row.setdefault("function", [function for name in row.get("involved_classes", []) for function in docs[name]])
    sha256 = sha256_files([questions, *answer_files, *doc_files.values()])
    return {"rows": rows, "sha256": sha256, "version": version("bfcl-eval")}


def _lines(path: Path) -> list[dict[str, Any]]:
    with path.open(encoding="utf-8") as file:
        return [json.loads(line) for line in file if line.strip()]


@cache
def _checker() -> Any:
    # The real registry imports every model's client, gigabytes in all. The checker asks it one thing: whether the
    # model was shown function names with their dots replaced.
    registry: Any = ModuleType("bfcl_eval.constants.model_config")
    registry.MODEL_CONFIG_MAPPING = defaultdict(lambda: SimpleNamespace(underscore_to_dot=False))
    sys.modules[registry.__name__] = registry
    return import_module("bfcl_eval.eval_checker.ast_eval.ast_checker")


def check_calls(part: str, functions: list[Any], answers: list[Any], calls: str) -> dict[str, Any]:
    """Check a reply's calls.

    ``calls`` is a Python literal, since the checker tells tuples from lists and JSON does not.
    """
    decoded = ast.literal_eval(calls)
    error_type = _error_type(part, functions, answers, decoded)
    reorder = error_type is not None and "parallel" in part and len(decoded) == len(answers)
    return {"error_type": error_type, "any_order": _pair_up(functions, answers, decoded) if reorder else not error_type}


def _error_type(part: str, functions: list[Any], answers: list[Any], calls: list[Any]) -> str | None:
    try:
        result = _checker().ast_checker(functions, calls, answers, Language.PYTHON, part, MODEL)
    except (AttributeError, KeyError, OverflowError, TypeError):  # It trusts the shape of nested values.
        return "execubench:checker_failed"
    return None if result["valid"] else str(result["error_type"])


def _pair_up(functions: list[Any], answers: list[Any], calls: list[Any]) -> bool:
    """Say whether each answer can have a call of its own. The official checker gives each the first that fits."""
    fitting = [
        [index for index, call in enumerate(calls) if not _error_type("multiple", functions, [answer], [call])]
        for answer in answers
    ]
    taken_by: dict[int, int] = {}

    def place(answer: int, tried: set[int]) -> bool:
        for call in fitting[answer]:
            if call not in tried:
                tried.add(call)
                if call not in taken_by or place(taken_by[call], tried):
                    taken_by[call] = answer
                    return True
        return False

    return all(place(answer, set()) for answer in range(len(answers)))


def simulate(scenario: dict[str, Any], call: str) -> str | None:
    """Return the call's result, or None if it passes the time limit; the state is then as it was."""
    setting = {key: scenario[key] for key in ("initial_config", "involved_classes")}
    return _within_limit(call, {**setting, "model_name": MODEL, "test_entry_id": scenario["id"]})


def check_conversation(
    scenario: dict[str, Any], turns: list[list[list[str | None]]], answers: list[list[str]]
) -> str | None:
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


if __name__ == "__main__":
    with suppress(ValueError, OSError):  # macOS has no such limit, and a lower one may be set already.
        resource.setrlimit(resource.RLIMIT_AS, (MAX_MEMORY_BYTES, resource.getrlimit(resource.RLIMIT_AS)[1]))
    operations: dict[str, Any] = {each.__name__: each for each in (load, check_calls, simulate, check_conversation)}
    serve(lambda request: operations[request.pop("operation")](**request))
