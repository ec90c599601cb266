"""Verifiable instructions, as IFEval and Multi-IF share them: reading, checking and scoring."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypedDict

from execubench.common.channel import Channel
from execubench.environments.build import grader_process, graders_environment
from execubench.errors import ExecubenchError, TransientError, UnavailableError
from execubench.schemas.workload import Row
from execubench.workloads.base import Tally
from execubench.workloads.instructions.punkt import ensure_punkt
from execubench.workloads.reasoning import answer_of

MAX_TOKENS = 1280
CHECK_TIMEOUT_S = 120
LONG_REPLY_WORDS = 800
NEED_PUNKT = frozenset({"length_constraints:number_sentences", "change_case:capital_word_frequency"})
DETECT_LANGUAGE = frozenset(
    {"language:response_language", "change_case:english_capital", "change_case:english_lowercase"}
)
FORMULAS = {
    "prompt_strict": "replies that follow all their instructions / replies",
    "instruction_strict": "instructions followed / instructions",
    "prompt_loose": "replies that follow all their instructions, each in one of eight trimmed forms / replies",
    "instruction_loose": "instructions followed by one of eight trimmed forms of the reply / instructions",
}
CORRECTED_FORMULA = "prompt_strict, but counting the character asked for where the official code counts a random letter"


class Instruction(TypedDict):
    id: str
    kwargs: dict[str, Any]


@dataclass(frozen=True)
class Attempt:
    row: str
    instructions: Sequence[Instruction]
    reply: str


@dataclass(frozen=True)
class Followed:
    """One value for each instruction of an attempt."""

    ids: Sequence[str]
    strict: Sequence[bool]
    loose: Sequence[bool]
    strict_corrected: Sequence[bool]

    def scores(self) -> dict[str, Tally]:
        return {
            "prompt_strict": Tally(all(self.strict)),
            "instruction_strict": Tally(sum(self.strict), len(self.ids)),
            "prompt_loose": Tally(all(self.loose)),
            "instruction_loose": Tally(sum(self.loose), len(self.ids)),
        }

    def detail(self) -> str:
        missed = [kind for kind, followed in zip(self.ids, self.strict, strict=True) if not followed]
        return f"missed {', '.join(missed)}" if missed else "followed all"

    def result(self) -> dict[str, Any]:
        """Return the verdict as ``execubench grade`` prints it."""
        verdict = {"strict": list(self.strict), "loose": list(self.loose)}
        return {"verdict": verdict, "extra": {"strict_corrected": list(self.strict_corrected)}}


def read_instructions(ids: Any, kwargs: Any, where: str) -> list[Instruction]:
    paired = isinstance(ids, list) and isinstance(kwargs, list) and len(ids) == len(kwargs) > 0
    if not (paired and all(isinstance(kind, str) for kind in ids) and all(isinstance(k, dict | None) for k in kwargs)):
        raise ExecubenchError(f"{where}: each instruction id needs one object of kwargs. Fetch the file again.")
    return [Instruction(id=kind, kwargs=_as_written(given or {})) for kind, given in zip(ids, kwargs, strict=True)]


def _as_written(kwargs: dict[str, Any]) -> dict[str, Any]:
    """Restore an instruction's arguments.

    A file that has been through a table has every key on every row, mostly null, and its integers as floats.
    """
    given = {key: value for key, value in kwargs.items() if value is not None}
    return {key: int(v) if isinstance(v, float) and v.is_integer() else v for key, v in given.items()}


def require_distinct(rows: Sequence[Row], path: Path) -> None:
    seen = set()
    for row in rows:
        if row.id in seen:
            raise ExecubenchError(f"{path}: two rows have the key {row.id!r}. Fetch the file again.")
        seen.add(row.id)


def check(attempts: Sequence[Attempt], data_dir: Path | None, *, multi_if: bool = False) -> list[Followed]:
    """Check replies against their instructions.

    Each verdict depends on its own attempt alone. Reasoning is left out of the reply.
    """
    if not attempts:
        return []
    needs_punkt = any(uses(attempt.instructions, NEED_PUNKT) for attempt in attempts)
    env = {"NLTK_DATA": str(ensure_punkt(data_dir)) if needs_punkt else ""}
    _require_environment()
    with grader_process("execubench.isolated.graders.ifeval_checks", env) as grader:
        return [_check_one(grader, attempt, multi_if) for attempt in attempts]


def rehearse_grading(
    rows: Iterable[tuple[str, Sequence[Instruction]]], data_dir: Path | None, *, multi_if: bool = False
) -> None:
    """Grade a made-up reply to each row, so that whatever would stop the grading stops the run before it starts."""
    check([Attempt(row, instructions, "Ready. Go.") for row, instructions in rows], data_dir, multi_if=multi_if)


def _require_environment() -> None:
    try:
        graders_environment()
    except TransientError:
        raise
    except ExecubenchError as error:
        raise UnavailableError(f"Grading needs the official checkers, which are installed once. {error}") from error


def _check_one(grader: Channel, attempt: Attempt, multi_if: bool) -> Followed:
    request = {"instructions": attempt.instructions, "reply": answer_of(attempt.reply), "multi_if": multi_if}
    ids = [instruction["id"] for instruction in attempt.instructions]
    try:
        return Followed(ids, *zip(*grader.call(request, CHECK_TIMEOUT_S), strict=True))
    except ExecubenchError as error:
        raise ExecubenchError(
            f"Row {attempt.row} can't be graded. Check its instructions and kwargs. {error}"
        ) from None


def uses(instructions: Iterable[Instruction], kinds: frozenset[str]) -> bool:
    return any(instruction["id"] in kinds for instruction in instructions)


def counts_a_non_letter(instructions: Iterable[Instruction]) -> bool:
    letters = (str(each["kwargs"].get("letter", "a")) for each in instructions)
    return any(not (letter.isascii() and letter.isalpha()) for letter in letters)


def needs_long_reply(instructions: Iterable[Instruction]) -> bool:
    given = (instruction["kwargs"] for instruction in instructions)
    return any(each.get("relation") == "at least" and each.get("num_words", 0) >= LONG_REPLY_WORDS for each in given)
