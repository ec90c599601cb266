"""Multi-IF (He et al. 2024), in English: IFEval over three turns, each adding to the instructions before it."""

import json
from collections.abc import Mapping, Sequence
from pathlib import Path
from statistics import fmean
from typing import Any

from execubench.common.hashing import sha256_json
from execubench.errors import ExecubenchError, TransientError, UnavailableError
from execubench.schemas.plan import WorkloadEntry
from execubench.schemas.workload import Row, WorkloadSpec
from execubench.workloads import ifeval
from execubench.workloads.base import ChatWorkload, Subject
from execubench.workloads.ifeval import CORRECTED_FORMULA, FORMULAS, MAX_TOKENS, Attempt, Followed
from execubench.workloads.offline import id_text, known_row, response_of
from execubench.workloads.selection import eligible, first_rows, new_bucket, workload_spec
from execubench.workloads.sources import DatasetFile, find_source
from execubench.workloads.verdicts import Conversation, Explanation, ScoreDefinition, Tally, Unscored, Verdict

BUCKET = "english"
TURNS = (1, 2, 3)
TURN_COLUMNS = ("prompt", "instruction_id_list", "kwargs")
COLUMNS = ["key", "language", *(f"turn_{turn}_{column}" for turn in TURNS for column in TURN_COLUMNS)]
NO_TURN = ("", "None")


class MultiIf(ChatWorkload):
    offline_grader = __name__
    scores = {
        "prompt_strict": ScoreDefinition("turns whose reply follows all the instructions so far / turns"),
        **{f"turn_{n}_average": ScoreDefinition(f"the mean of turn {n}'s four accuracies") for n in TURNS},
        **{f"turn_{n}_{name}": ScoreDefinition(f"in turn {n}, {how}") for n in TURNS for name, how in FORMULAS.items()},
        "prompt_strict_corrected": ScoreDefinition(CORRECTED_FORMULA),
    }
    sizes = {"": (909, 3)}
    # A later turn has the earlier replies in its prompt.
    nominal_tokens = (96 + MAX_TOKENS, MAX_TOKENS)

    def plan(self, entry: WorkloadEntry, subject: Subject) -> WorkloadSpec:
        subject.require_template()
        source = find_source("multi-if", subject.data_dir)
        bucket = new_bucket(BUCKET, entry.max_tokens or MAX_TOKENS, "as written, with own replies", source.identity)
        chosen = eligible(bucket, first_rows(read_rows(source), entry.rows, subject.seed), self.opening, subject)
        asked = ((row.id, turn["instructions"]) for row in chosen.rows for turn in row.data["turns"])
        ifeval.rehearse_grading(asked, subject.data_dir, multi_if=True)
        return workload_spec("multi-if", [chosen])

    def explain(self, conversation: Conversation, detail: str | None) -> Explanation:
        turns = [turn["instructions"] for turn in conversation.row.data["turns"]]
        expected = [f"Turn {n}: {'; '.join(map(ifeval.in_words, each))}" for n, each in enumerate(turns, 1)]
        missed = map(ifeval.what_was_missed, turns, (detail or "").split("; "))
        return Explanation(expected, " ".join(f"Turn {n}: {why}" for n, why in enumerate(missed, 1) if why))

    def grade(self, conversations: Sequence[Conversation], data_dir: Path | None) -> list[Verdict]:
        attempts = [
            Attempt(each.row.id, turn["instructions"], each.reply(step) or "")
            for each in conversations
            for step, turn in enumerate(each.row.data["turns"])
        ]
        checked = iter(ifeval.check(attempts, data_dir, multi_if=True))
        rows = [[next(checked) for _ in each.row.data["turns"]] for each in conversations]
        sizes = {n: [len(turns[n - 1].ids) for turns in rows if len(turns) >= n] for n in TURNS}
        mean_sizes = {n: fmean(counts) for n, counts in sizes.items() if counts}
        return [_verdict(turns, mean_sizes) for turns in rows]


def _verdict(turns: Sequence[Followed], mean_sizes: Mapping[int, float]) -> Verdict:
    scores: dict[str, Tally | Unscored] = dict.fromkeys(MultiIf.scores, Unscored("The row has no such turn."))
    scores["prompt_strict"] = Tally(sum(all(turn.strict) for turn in turns), len(turns))
    scores["prompt_strict_corrected"] = Tally(sum(all(turn.strict_corrected) for turn in turns), len(turns))
    for n, turn in enumerate(turns, 1):
        scores[f"turn_{n}_average"] = _share_of_average(turn, mean_sizes[n])
        scores |= {f"turn_{n}_{name}": score for name, score in turn.scores().items()}
    return Verdict(scores, "; ".join(f"turn {n}: {turn.detail()}" for n, turn in enumerate(turns, 1)))


def _share_of_average(turn: Followed, mean_size: float) -> Tally:
    """Return a turn's share of the average. Two of the four accuracies are over rows and two over instructions.

    Counting an instruction as 1 / ``mean_size`` of a row gives all four one denominator, so that the sum of a job's
    hits over the sum of its weights is exactly their mean.
    """
    hits = all(turn.strict) + all(turn.loose) + (sum(turn.strict) + sum(turn.loose)) / mean_size
    return Tally(hits / 4, (2 + 2 * len(turn.ids) / mean_size) / 4)


def read_rows(source: DatasetFile) -> list[Row]:
    """Read the English rows. Those that open with the same prompt are one cluster."""
    rows = []
    for line, record in source.numbered(COLUMNS):
        if record["language"].casefold() == BUCKET:
            turns = _read_turns(record, f"{source.path}:{line}")
            cluster = sha256_json(turns[0]["prompt"])[:16]
            rows.append(Row(id=record["key"], bucket=BUCKET, data={"turns": turns}, cluster=cluster))
    if not rows:
        raise ExecubenchError(f"{source.path} has no row whose language is English. Is it Multi-IF?")
    ifeval.require_distinct(rows, source.path)
    return rows


def _read_turns(record: Mapping[str, str], where: str) -> list[dict[str, Any]]:
    last = max((n for n in TURNS if record[f"turn_{n}_prompt"] not in NO_TURN), default=1)
    turns = []
    for n in TURNS[:last]:
        try:
            message, ids, kwargs = (json.loads(record[f"turn_{n}_{column}"]) for column in TURN_COLUMNS)
            prompt = str(message["content"])
            kwargs = [json.loads(k) if isinstance(k, str) else k for k in kwargs]
        except (ValueError, TypeError, KeyError, RecursionError):
            raise ExecubenchError(f"{where}: turn {n} is not in Multi-IF's JSON form. Fetch the file again.") from None
        turns.append({"prompt": prompt, "instructions": ifeval.read_instructions(ids, kwargs, where)})
    return turns


def grade_replies(lines: Sequence[Mapping[str, Any]], data_dir: Path | None) -> list[dict[str, Any]]:
    rows = {row.id: row for row in read_rows(find_source("multi-if", data_dir))}
    attempts = [_line_attempt(line, known_row(line, rows, "multi-if")) for line in lines]
    return [followed.result() for followed in ifeval.check(attempts, data_dir, multi_if=True)]


def _line_attempt(line: Mapping[str, Any], row: Row) -> Attempt:
    turns = {str(n): turn for n, turn in enumerate(row.data["turns"], 1)}
    if (number := id_text(line.get("turn"))) not in turns:
        raise ExecubenchError(f"The line with the id {row.id!r} needs a 'turn' from 1 to {len(turns)}.")
    return Attempt(row.id, turns[number]["instructions"], response_of(line))


def dataset_stats(data_dir: Path | None) -> dict[str, Any]:
    source = find_source("multi-if", data_dir)
    rows = {row.id: row.data["turns"] for row in read_rows(source)}
    asked = {key: [each for turn in turns for each in turn["instructions"]] for key, turns in rows.items()}
    openings = [turns[0]["prompt"] for turns in rows.values()]
    return {
        **source.described(),
        "rows": len(rows),
        "rows_without_third_turn": sum(len(turns) < len(TURNS) for turns in rows.values()),
        "instructions_per_turn": [
            sum(len(turns[n - 1]["instructions"]) for turns in rows.values() if len(turns) >= n) for n in TURNS
        ],
        "distinct_first_prompts": len(set(openings)),
        "rows_opening_with_an_ifeval_prompt": _count_ifeval_prompts(openings, data_dir),
        "rows_needing_800_words": sum(map(ifeval.needs_long_reply, asked.values())),
        "keys_counting_a_non_letter": [key for key, each in asked.items() if ifeval.counts_a_non_letter(each)],
    }


def _count_ifeval_prompts(openings: Sequence[str], data_dir: Path | None) -> int | None:
    """Count the openings that are IFEval's prompts. None if IFEval can't be had."""
    try:
        prompts = {row.data["prompt"].strip() for row in ifeval.read_rows(find_source("ifeval", data_dir))}
    except (UnavailableError, TransientError):
        return None
    return sum(opening.strip() in prompts for opening in openings)
