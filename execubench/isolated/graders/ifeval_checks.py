"""Runs in the graders' environment: lm-eval's copy of Google's IFEval checkers, made repeatable."""

import logging
import os
import random
import sys
from functools import cache
from importlib import import_module
from pathlib import Path
from types import ModuleType
from typing import Any, NoReturn

import langdetect
import lm_eval
import nltk

from execubench.common.child import serve

SEED = 0
QUOTATION = "startend:quotation"
LETTER_FREQUENCY = "keywords:letter_frequency"
ANY_QUOTATION = "multi-if:quotation"
QUOTE_PAIRS = ('""', "“”", "「」")


class AnyQuotation:
    """Multi-IF's rule, which takes curly and corner quotes too, with the methods that lm-eval calls."""

    def __init__(self, _id: str) -> None: ...

    def build_description(self) -> None: ...

    def get_instruction_args(self) -> None: ...

    def check_following(self, value: str) -> bool:
        text = value.strip()
        return len(text) > 1 and text[0] + text[-1] in QUOTE_PAIRS


def _refuse_download(*_arguments: object) -> NoReturn:
    raise RuntimeError("the checkers tried to download NLTK data")


@cache
def _official() -> Any:
    # At import, only the process of rank 0 downloads the sentence model.
    os.environ["LOCAL_RANK"] = "1"
    nltk.download = _refuse_download
    nltk.data.path[:] = filter(None, [os.environ.get("NLTK_DATA")])
    # Each use of the detector starts from this seed.
    langdetect.DetectorFactory.seed = SEED
    logging.disable(logging.ERROR)
    # The initialiser of lm_eval.tasks imports the whole evaluation harness, which is not installed.
    tasks = sys.modules["lm_eval.tasks"] = ModuleType("lm_eval.tasks")
    tasks.__path__ = [str(Path(lm_eval.__file__).with_name("tasks"))]
    utils = import_module("lm_eval.tasks.ifeval.utils")
    utils.instructions_registry.INSTRUCTION_DICT[ANY_QUOTATION] = AnyQuotation
    return utils


def _follows(test: Any, kind: str, kwargs: dict[str, Any], reply: str) -> bool:
    example = _official().InputExample(key=0, instruction_id_list=[kind], prompt="", kwargs=[kwargs])
    random.seed(SEED)
    try:
        return bool(test(example, reply).follow_all_instructions)
    except RecursionError:
        # A reply of a thousand opening brackets, read as JSON.
        return False


def _strict_even_if_blank(kind: str, kwargs: dict[str, Any], reply: str) -> bool:
    """Check one instruction strictly.

    Multi-IF fails an empty reply outright, but asks the checker about one of white space.
    """
    random.seed(SEED)
    checker = _official().instructions_registry.INSTRUCTION_DICT[kind](kind)
    checker.build_description(**kwargs)
    return bool(reply and checker.check_following(reply))


def _counts_as_asked(kwargs: dict[str, Any], reply: str) -> bool:
    """Check a letter count for the character that was asked.

    The official checker counts a random letter when it is given any other character.
    """
    enough: bool = reply.lower().count(kwargs["letter"].lower()) >= int(kwargs["let_frequency"])
    return enough if kwargs["let_relation"] == "at least" else not enough


def _check(kind: str, kwargs: dict[str, Any], reply: str, multi_if: bool) -> list[bool]:
    """Check one instruction: strictly, loosely, and strictly as corrected."""
    if multi_if and kind == QUOTATION:
        kind = ANY_QUOTATION
    if multi_if and not reply.strip():
        strict = _strict_even_if_blank(kind, kwargs, reply)
        return [strict, False, strict]
    strict = _follows(_official().test_instruction_following_strict, kind, kwargs, reply)
    # The first text that the loose test tries is the reply itself.
    loose = strict or _follows(_official().test_instruction_following_loose, kind, kwargs, reply)
    corrected = bool(reply.strip()) and _counts_as_asked(kwargs, reply) if kind == LETTER_FREQUENCY else strict
    return [strict, loose, corrected]


def handle(request: dict[str, Any]) -> list[list[bool]]:
    return [
        _check(each["id"], each["kwargs"], request["reply"], request["multi_if"]) for each in request["instructions"]
    ]


if __name__ == "__main__":
    serve(handle)
