"""IFEval (Zhou et al. 2023): prompts whose instructions a program can check. Multi-IF shares its checks."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypedDict

from execubench.common.child import Channel
from execubench.environments import grader_process, graders_environment
from execubench.errors import ExecubenchError, TransientError, UnavailableError
from execubench.schemas.plan import WorkloadEntry
from execubench.schemas.workload import Row, WorkloadSpec
from execubench.workloads.base import ChatWorkload, Subject
from execubench.workloads.offline import id_text, known_row, response_of
from execubench.workloads.replies import answer_of
from execubench.workloads.selection import eligible, first_rows, new_bucket, workload_spec
from execubench.workloads.sources import DatasetFile, ensure_punkt, find_source
from execubench.workloads.verdicts import Conversation, Explanation, ScoreDefinition, Tally, Verdict

BUCKET = "all"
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
WORDING = {
    "change_case:capital_word_frequency": "have {capital_relation} {capital_frequency} words in capitals",
    "change_case:english_capital": "be in English, all in capitals",
    "change_case:english_lowercase": "be in English, all in lower case",
    "combination:repeat_prompt": "start by repeating the request",
    "combination:two_responses": "give two different answers, with ****** between them",
    "detectable_content:number_placeholders": "have at least {num_placeholders} placeholders in square brackets",
    "detectable_content:postscript": "have a postscript that starts with {postscript_marker}",
    "detectable_format:constrained_response": 'say "My answer is yes.", "My answer is no." or "My answer is maybe."',
    "detectable_format:json_format": "be JSON and nothing else",
    "detectable_format:multiple_sections": "have at least {num_sections} sections, as in {section_spliter} 1",
    "detectable_format:number_bullet_lists": "have exactly {num_bullets} bullet points",
    "detectable_format:number_highlighted_sections": "have at least {num_highlights} parts between asterisks",
    "detectable_format:title": "have a title in double angle brackets",
    "keywords:existence": "use the words {keywords}",
    "keywords:forbidden_words": "avoid the words {forbidden_words}",
    "keywords:frequency": 'use "{keyword}" {relation} {frequency} times',
    "keywords:letter_frequency": 'use the letter "{letter}" {let_relation} {let_frequency} times',
    "language:response_language": "be in the language with the code {language}",
    "length_constraints:nth_paragraph_first_word": (
        'have {num_paragraphs} paragraphs, of which number {nth_paragraph} starts with "{first_word}"'
    ),
    "length_constraints:number_paragraphs": "have {num_paragraphs} paragraphs, with *** between them",
    "length_constraints:number_sentences": "have {relation} {num_sentences} sentences",
    "length_constraints:number_words": "have {relation} {num_words} words",
    "punctuation:no_comma": "have no comma",
    "startend:end_checker": 'end with "{end_phrase}"',
    "startend:quotation": "be in double quotes",
}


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
        missed = [name for name, followed in zip(_numbered(self.ids), self.strict, strict=True) if not followed]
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
    try:
        graders_environment()
    except TransientError:
        raise
    except ExecubenchError as error:
        raise UnavailableError(f"Grading needs the official checkers, which are installed once. {error}") from error
    with grader_process("execubench.isolated.graders.ifeval_checks", env) as grader:
        return [_check_one(grader, attempt, multi_if) for attempt in attempts]


def rehearse_grading(
    rows: Iterable[tuple[str, Sequence[Instruction]]], data_dir: Path | None, *, multi_if: bool = False
) -> None:
    """Grade a made-up reply to each row, so that whatever would stop the grading stops the run before it starts."""
    check([Attempt(row, instructions, "Ready. Go.") for row, instructions in rows], data_dir, multi_if=multi_if)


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


def in_words(instruction: Instruction) -> str:
    return f"It must {_wording(instruction)}"


def _numbered(kinds: Sequence[str]) -> list[str]:
    """Tell two instructions of one kind apart, as in `kind#1` and `kind#2`."""
    return [f"{kind}#{kinds[:at].count(kind) + 1}" if kinds.count(kind) > 1 else kind for at, kind in enumerate(kinds)]


def what_was_missed(instructions: Sequence[Instruction], detail: str) -> str | None:
    """Say which instructions a verdict's detail names."""
    missed = detail.partition("missed ")[2].split(", ")
    names = _numbered([each["id"] for each in instructions])
    said = [_wording(each) for name, each in zip(names, instructions, strict=True) if name in missed]
    return f"The reply does not {', and does not '.join(said)}.".replace("does not be ", "is not ") if said else None


def _wording(instruction: Instruction) -> str:
    given = instruction["kwargs"].items()
    values = {name: ", ".join(map(str, value)) if isinstance(value, list) else value for name, value in given}
    return WORDING.get(instruction["id"], "follow another instruction").format_map(defaultdict(lambda: "?", values))


class IfEval(ChatWorkload):
    offline_grader = __name__
    scores = {
        **{name: ScoreDefinition(formula) for name, formula in FORMULAS.items()},
        "prompt_strict_corrected": ScoreDefinition(CORRECTED_FORMULA),
    }
    sizes = {"": (541, 1)}
    nominal_tokens = (96, MAX_TOKENS)

    def plan(self, entry: WorkloadEntry, subject: Subject) -> WorkloadSpec:
        subject.require_template()
        source = find_source("ifeval", subject.data_dir)
        bucket = new_bucket(BUCKET, entry.max_tokens or MAX_TOKENS, "as written", source.identity)
        chosen = eligible(bucket, first_rows(read_rows(source), entry.rows, subject.seed), self.opening, subject)
        rehearse_grading(((row.id, row.data["instructions"]) for row in chosen.rows), subject.data_dir)
        return workload_spec("ifeval", [chosen])

    def explain(self, conversation: Conversation, detail: str | None) -> Explanation:
        instructions = conversation.row.data["instructions"]
        return Explanation(list(map(in_words, instructions)), what_was_missed(instructions, detail or ""))

    def grade(self, conversations: Sequence[Conversation], data_dir: Path | None) -> list[Verdict]:
        attempts = [_attempt(each.row, each.reply() or "") for each in conversations]
        return [
            Verdict({**each.scores(), "prompt_strict_corrected": Tally(all(each.strict_corrected))}, each.detail())
            for each in check(attempts, data_dir)
        ]


def read_rows(source: DatasetFile) -> list[Row]:
    rows = []
    for line, record in source.numbered(["key", "prompt", "instruction_id_list", "kwargs"]):
        instructions = read_instructions(record["instruction_id_list"], record["kwargs"], f"{source.path}:{line}")
        data = {"prompt": str(record["prompt"]), "instructions": instructions}
        rows.append(Row(id=id_text(record["key"]), bucket=BUCKET, data=data))
    require_distinct(rows, source.path)
    return rows


def _attempt(row: Row, reply: str) -> Attempt:
    return Attempt(row.id, row.data["instructions"], reply)


def grade_replies(lines: Sequence[Mapping[str, Any]], data_dir: Path | None) -> list[dict[str, Any]]:
    rows = {row.id: row for row in read_rows(find_source("ifeval", data_dir))}
    attempts = [_attempt(known_row(line, rows, "ifeval"), response_of(line)) for line in lines]
    return [followed.result() for followed in check(attempts, data_dir)]


def dataset_stats(data_dir: Path | None) -> dict[str, Any]:
    source = find_source("ifeval", data_dir)
    asked = {row.id: row.data["instructions"] for row in read_rows(source)}
    return {
        **source.described(),
        "rows": len(asked),
        "instructions": sum(map(len, asked.values())),
        "instruction_types": len({instruction["id"] for each in asked.values() for instruction in each}),
        "rows_with_language_detection": sum(uses(each, DETECT_LANGUAGE) for each in asked.values()),
        "rows_needing_punkt": sum(uses(each, NEED_PUNKT) for each in asked.values()),
        "rows_needing_800_words": sum(map(needs_long_reply, asked.values())),
        "keys_counting_a_non_letter": [key for key, each in asked.items() if counts_a_non_letter(each)],
    }
