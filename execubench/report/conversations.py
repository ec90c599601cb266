"""A job's scored rows as its page shows them: what was expected, and why a reply falls short."""

import math
from collections.abc import Sequence
from functools import cache
from itertools import groupby
from typing import Any

from execubench.analysis.metrics import definition
from execubench.analysis.pooling import CellPart, cell_id
from execubench.analysis.tables import TableRow
from execubench.report.figures import (
    metric_label,
    number,
    work_label,
)
from execubench.schemas.request import RequestRecord
from execubench.store.raw import REQUESTS, RawJob
from execubench.store.records import parse_record
from execubench.workloads.registry import USER_FILE, find_workload
from execubench.workloads.replies import is_only_reasoning, whole_reply
from execubench.workloads.verdicts import Conversation, Explanation

_defined = cache(definition)
WITHHELD = Explanation(["Withheld, for the licence"])


def conversations(raw: RawJob, cell_part: CellPart, lines: Sequence[str]) -> list[dict[str, Any]]:
    key = cell_part.key
    cell = cell_id(key)
    rows = {row.id: row for work in raw.job.spec.workloads for row in work.rows if row.bucket == key.bucket}
    flags = {each["line"]: each["flags"] for each in cell_part.requests}
    found = []
    for row, group in groupby(cell_part.scores, lambda each: each["row"]):
        first, *others = group
        asked = [parse_record(RequestRecord, lines[line - 1], f"{REQUESTS}:{line}") for line in first["lines"]]
        talk = Conversation(rows[row], asked)
        is_withheld = "withheld_sha256" in talk.row.data
        explained = WITHHELD if is_withheld else find_workload(key.workload).explain(talk, first["detail"])
        verdict = _verdict(first, cell_part)
        found.append(
            {
                "cell": cell,
                "work": ""
                if key.workload == USER_FILE
                else work_label(key.workload, key.bucket, cell_part.bucket.shape),
                "row": row,
                "lines": first["lines"],
                "has_text": cell_part.bucket.modality in ("text", "tensor_to_text", "sound_to_text"),
                **({"pictures": talk.row.data["thumbnails"]} if "thumbnails" in talk.row.data else {}),
                "verdict": verdict,
                "expected": explained.expected,
                "why": [] if verdict == "right" else list(filter(None, [explained.why, *_mishaps(talk, cell_part)])),
                "scores": {
                    each["metric"]: [round(each["hits"], 6), each["of"]] for each in (first, *others) if each["of"]
                },
                **_beside_the_counts([first, *others], talk, cell_part),
                "flags": sorted({flag for line in first["lines"] for flag in flags.get(line, ())}),
            }
        )
    return found


def _beside_the_counts(scores: Sequence[TableRow], talk: Conversation, cell_part: CellPart) -> dict[str, Any]:
    """Return how bad a row is, its figures that are no counts, and the text of a row that is scored as tokens."""
    figures = {}
    badness = 0.0
    for score in (each for each in scores if each["of"]):
        defined = _defined(cell_part.key.workload, score["metric"], cell_part.key.runtime.timing_source)
        value = score["hits"] / score["of"]
        badness = (value if defined.better == "lower" else -value) if score is scores[0] else badness
        if defined.unit != "share":
            figures[score["metric"]] = number(
                math.exp(min(value, 700)) if defined.is_exponential else value, defined.unit
            )
    found: dict[str, Any] = {"badness": badness, "figures": figures}
    if cell_part.bucket.modality == "tokens" and "text" in talk.row.data and cell_part.bucket.dataset:
        found["passage"] = [talk.row.data.get("before"), talk.row.data["text"], cell_part.bucket.dataset.origin]
    return found


def _verdict(score: TableRow, cell_part: CellPart) -> str:
    if not score["of"]:
        return "not scored"
    defined = _defined(cell_part.key.workload, score["metric"], cell_part.key.runtime.timing_source)
    share = score["hits"] / score["of"]
    if (defined.unit, defined.better) != ("share", "higher"):
        return f"{metric_label(score['metric'])}: {number(share, defined.unit)}"
    return {0: "wrong", 1: "right"}.get(share, "partly right")


def _mishaps(conversation: Conversation, cell_part: CellPart) -> list[str]:
    said = []
    for turn, exchange in enumerate(conversation.exchanges, 1):
        which = f"Reply {turn}" if len(conversation.exchanges) > 1 else "The reply"
        if exchange.status != "ok":
            said.append(f"{which} never came: {exchange.error or exchange.status}")
        elif exchange.finish_reason == "length":
            said.append(f"{which} was cut off at the cap of {cell_part.bucket.max_tokens:,} tokens.")
        if exchange.status == "ok" and is_only_reasoning(whole_reply(exchange)):
            said.append(f"{which} ends in its reasoning, which is not graded.")
    return said
