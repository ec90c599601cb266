"""A raw folder to a table of scores."""

from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path

from execubench.analysis.tables import TableRow, write_table
from execubench.common.hashing import sha256_json
from execubench.schemas.request import Exchange
from execubench.schemas.workload import Row
from execubench.store.raw import OUTPUTS, RawJob
from execubench.workloads.registry import find_workload
from execubench.workloads.verdicts import Conversation, Tally, Unscored, Verdict


def grade_job(raw: RawJob, tables: Path, data_dir: Path | None = None) -> None:
    write_table(tables, "scores", list(_score_rows(raw, data_dir)))


def finished_rows(raw: RawJob) -> Iterator[tuple[str, Row]]:
    """Yield the finished rows, with their workload's name. A row that the job never took to its end is not graded."""
    planned = [(workload.name, row) for workload in raw.job.spec.workloads for row in workload.rows]
    return iter(planned[: raw.job.rows_finished])


def _score_rows(raw: RawJob, data_dir: Path | None) -> Iterator[TableRow]:
    lines: dict[tuple[str, str, str], list[int]] = defaultdict(list)
    for line, request in enumerate(raw.requests, 1):
        lines[request.workload, request.bucket, request.row].append(line)
    for workload in raw.job.spec.workloads:
        rows = [row for name, row in finished_rows(raw) if name == workload.name]
        row_lines = [lines[workload.name, row.bucket, row.id] for row in rows]
        talks = [
            Conversation(row, [raw.requests[n - 1] for n in at], raw.folder / OUTPUTS)
            for row, at in zip(rows, row_lines, strict=True)
        ]
        verdicts = find_workload(workload.name).grade(talks, data_dir) if talks else []
        quality = {bucket.name for bucket in workload.buckets if bucket.kind == "quality"}
        for talk, verdict, at in zip(talks, verdicts, row_lines, strict=True):
            common = _common_scores(talk) if talk.row.bucket in quality else {}
            for metric, score in {**verdict.scores, **common}.items():
                yield {"workload": workload.name, "lines": at, "metric": metric, **_row(talk, verdict, score)}


def _common_scores(conversation: Conversation) -> dict[str, Tally]:
    return {
        "truncated": Tally(any(exchange.finish_reason == "length" for exchange in conversation.exchanges)),
        "errors": Tally(any(exchange.status != "ok" for exchange in conversation.exchanges)),
    }


def _answer(exchange: Exchange) -> str | list[str]:
    """Return what tells whether two devices answered alike."""
    return [output.sha256 for output in exchange.execution.outputs] if exchange.execution else exchange.reply


def _row(conversation: Conversation, verdict: Verdict, score: Tally | Unscored) -> TableRow:
    row = conversation.row
    value = (
        {"hits": float(score.hits), "of": float(score.of)} if isinstance(score, Tally) else {"unscored": score.reason}
    )
    text_sha256 = sha256_json(list(map(_answer, conversation.exchanges)))
    about = {"bucket": row.bucket, "row": row.id, "cluster": row.cluster or row.id, "detail": verdict.detail}
    return {**about, **value, "text_sha256": text_sha256}
