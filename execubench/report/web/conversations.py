"""A job's conversations for the report, each with its verdict in words."""

from itertools import groupby
from typing import Any

from execubench.analysis.metrics import definition
from execubench.analysis.pooling import CellPart, cell_id
from execubench.analysis.tables import TableRow
from execubench.report.figures import number
from execubench.report.labels import metric_label, work_label
from execubench.store.raw import RawJob
from execubench.workloads.base import Conversation, Explanation
from execubench.workloads.registry import USER_FILE, find_workload

WITHHELD = Explanation(["Withheld, for the licence"])


def conversations(raw: RawJob, cell_part: CellPart) -> list[dict[str, Any]]:
    key = cell_part.key
    rows = {row.id: row for work in raw.job.spec.workloads for row in work.rows if row.bucket == key.bucket}
    flags = {each["line"]: each["flags"] for each in cell_part.requests}
    found = []
    for row, group in groupby(cell_part.scores, lambda each: each["row"]):
        first, *others = group
        talk = Conversation(rows[row], [raw.requests[line - 1] for line in first["lines"]])
        is_withheld = "withheld_sha256" in talk.row.data
        explained = WITHHELD if is_withheld else find_workload(key.workload).explain(talk, first["detail"])
        verdict = _verdict(first, cell_part)
        found.append(
            {
                "cell": cell_id(key),
                "work": "" if key.workload == USER_FILE else work_label(key.workload, key.bucket),
                "row": row,
                "lines": first["lines"],
                "has_text": cell_part.bucket.modality in ("text", "tensor_to_text"),
                "verdict": verdict,
                "expected": explained.expected,
                "why": [] if verdict == "right" else list(filter(None, [explained.why, *_mishaps(talk, cell_part)])),
                "scores": {
                    each["metric"]: [round(each["hits"], 6), each["of"]] for each in (first, *others) if each["of"]
                },
                "flags": sorted({flag for line in first["lines"] for flag in flags.get(line, ())}),
            }
        )
    return found


def _verdict(score: TableRow, cell_part: CellPart) -> str:
    if not score["of"]:
        return "not scored"
    defined = definition(cell_part.key.workload, score["metric"], cell_part.key.runtime.timing_source)
    share = score["hits"] / score["of"]
    if (defined.unit, defined.better) != ("share", "higher"):
        return f"{number(share, defined.unit)} {metric_label(score['metric'])}"
    return {0: "wrong", 1: "right"}.get(share, "partly right")


def _mishaps(conversation: Conversation, cell_part: CellPart) -> list[str]:
    said = []
    for turn, exchange in enumerate(conversation.exchanges, 1):
        which = f"Reply {turn}" if len(conversation.exchanges) > 1 else "The reply"
        if exchange.status != "ok":
            said.append(f"{which} never came: {exchange.error or exchange.status}")
        elif exchange.finish_reason == "length":
            said.append(f"{which} was cut off at the cap of {cell_part.bucket.max_tokens:,} tokens.")
    return said
