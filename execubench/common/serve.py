"""The child's side of ``channel.py``."""

import json
import os
import sys
from collections.abc import Callable
from typing import Any


def serve(handle: Callable[[Any], Any]) -> None:
    # Grading code prints, so answers get a descriptor of their own.
    answers = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)
    for line in sys.stdin:
        try:
            answer = json.dumps({"result": handle(json.loads(line))})
        except Exception as error:  # noqa: BLE001
            answer = json.dumps({"error": f"{type(error).__name__}: {error}"})
        print(answer, file=answers, flush=True)
