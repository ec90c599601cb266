"""BFCL's data, checkers and simulators, from the pinned bfcl-eval wheel. Runs in the graders' environment."""

from typing import Any

from execubench.common.channel import serve
from execubench.isolated.graders import bfcl_files, bfcl_simulators, bfcl_single_turn


def handle(request: dict[str, Any]) -> Any:
    operations: dict[str, Any] = {
        "load": bfcl_files.load,
        "check_calls": bfcl_single_turn.check,
        "simulate": bfcl_simulators.simulate,
        "check_conversation": bfcl_simulators.check,
    }
    return operations[request.pop("operation")](**request)


if __name__ == "__main__":
    bfcl_simulators.limit_memory()
    serve(handle)
