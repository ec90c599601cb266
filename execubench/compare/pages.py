"""A sweep's results as files: its JSON, its Markdown, its plot, and its page, which has no script."""

import base64
from collections.abc import Iterator
from itertools import count
from pathlib import Path
from typing import Any, NamedTuple
from urllib.parse import quote

from markdown_it import MarkdownIt

from execubench.common.files import write_text
from execubench.common.text import for_markdown, printable
from execubench.compare.gates import conclusion_of, regressions
from execubench.compare.markdown import LOG_STARTS, comparison_body, comparison_markdown, coverage, without_log
from execubench.compare.rows import pairs_in
from execubench.harness.pairs import quality_name
from execubench.options import spelled_as_flags
from execubench.report.figures import number, times
from execubench.report.plots import MAX_LABEL, Mark, Panel
from execubench.report.results import HTML, pages_sha256, render
from execubench.schemas.comparison import ComparisonResults, ComparisonRow
from execubench.schemas.pairs import SIDES
from execubench.store.base import COMPARISON, Store
from execubench.store.raw import JOB, REQUESTS, SERVER_LOG, RawJob
from execubench.store.records import write_record

MARKDOWN = "compare.md"
PLOT = "compare.svg"
MAX_REPLIES = 100
GRAVEST_FIRST = ("slower", "failed", "undecided", "not_checked", "faster", "unchanged")


def write_comparison(results: ComparisonResults, folder: Path, store: Store | None = None) -> None:
    """Write a sweep's files. Only paired results have a ``store`` with their launches."""
    folder.mkdir(parents=True, exist_ok=True)
    write_comparison_pages(results, folder, store)
    write_record(folder / COMPARISON, results.model_copy(update={"pages_sha256": pages_sha256()}))


def store_comparison(results: ComparisonResults, store: Store) -> Path:
    folder = store.results(results.run_id)
    write_comparison(results, folder, store)
    store.seal_results(folder)
    return folder


@spelled_as_flags()
def write_comparison_pages(
    results: ComparisonResults, folder: Path, store: Store | None, store_path: str = "../.."
) -> None:
    plot = comparison_svg(results)
    text = comparison_markdown(results, f"![B's time over A's]({PLOT})")
    write_text(folder / MARKDOWN, f"{text}\n{raw_links(results, store_path)}\n")
    write_text(folder / PLOT, plot)
    write_text(folder / HTML, comparison_html(results, plot, store, store_path))


def comparison_svg(results: ComparisonResults) -> str:
    """Plot a sweep's ratios and intervals against its margin."""
    marks = []
    for row in results.models:
        label = f"{printable(f'{row.model} on {row.device}')[:MAX_LABEL]}: {row.verdict.replace('_', ' ')}"
        figures = (row.ratio.value, (row.ratio.low, row.ratio.high)) if row.ratio else (None, None)
        marks.append(Mark(label, row.verdict, *figures))
    title = f"B's time over A's{'' if results.paired else ', unpaired'}. The band is the margin."
    return render("plot.svg.jinja", panels=[Panel(title, marks, (1 / (1 + results.margin), 1 + results.margin))])


def as_json(results: ComparisonResults, folder: Path | None) -> dict[str, Any]:
    verdicts = {row.verdict for row in results.models}
    conclusion = conclusion_of(results)
    return {
        "results": folder and str(folder),
        "verdict": next(each for each in GRAVEST_FIRST if each in verdicts),
        "headline": conclusion.headline,
        "exit_code": conclusion.exit_code,
        "regressions": regressions(results),
        "coverage": coverage(results),
        **results.model_dump(mode="json"),
    }


def comparison_html(results: ComparisonResults, plot: str, store: Store | None, store_path: str) -> str:
    """Draw the page. ``store_path`` leads from it to the store."""
    conclusion = conclusion_of(results)
    markdown = MarkdownIt("commonmark", {"html": False}).enable("table")
    launches = "\n\n".join(block for row in results.models if store for block in _launches(row, store, store_path))
    return render(
        "comparison.html.jinja",
        results=results,
        headline=printable(without_log(conclusion.headline)),
        logs=[
            (f"{row.model} on {row.device}", row.reason) for row in results.models if LOG_STARTS in (row.reason or "")
        ],
        has_times=any(row.ratio for row in results.models),
        replies=[found for row in results.models if store and (found := _differing_replies(row, store)).rows],
        has_passed=conclusion.state == "passed",
        plot=base64.b64encode(plot.encode()).decode(),
        body=markdown.render(comparison_body(results)),
        launches=markdown.render(launches),
    )


def raw_links(results: ComparisonResults, store_path: str) -> str:
    """Return a list that links to each comparison's folder, in Markdown."""
    return "\n".join(
        f"- [Raw files of {for_markdown(f'{row.model} on {row.device}')}]({store_path}/{quote(row.folder)}/)"
        for row in results.models
        if row.folder
    )


class Replies(NamedTuple):
    place: str
    total: int
    rows: list[tuple[str, str, str, str]]
    """Some of them: the row's name, its question, and A's and B's reply."""


def _differing_replies(row: ComparisonRow, store: Store) -> Replies:
    """Return the first reply that differs in each scored conversation."""
    found: dict[str, tuple[str, str, str]] = {}
    for index in count() if row.folder else ():
        folders = [store.folder(str(row.folder)) / quality_name(index, side) for side in SIDES]
        if not all((each / REQUESTS).exists() for each in folders):
            break
        ours, theirs = (
            {(each.workload, each.bucket, each.row, each.step): each for each in RawJob(folder).requests}
            for folder in folders
        )
        for key, a in ours.items():
            if (b := theirs.get(key)) and a.phase == "measure" and a.reply != b.reply:
                asked = a.messages[-1].get("content") if a.messages else a.prompt
                found.setdefault(f"{a.workload} {a.row}", (asked if isinstance(asked, str) else "", a.reply, b.reply))
    rows = [(name, *texts) for name, texts in found.items()]
    return Replies(f"{row.model} on {row.device}", len(rows), rows[:MAX_REPLIES])


def _launches(row: ComparisonRow, store: Store, store_path: str) -> Iterator[str]:
    if row.folder is None:
        return
    folder = store.folder(row.folder)

    def link(text: str, job: Path, file: str) -> str:
        return f"[{text}]({store_path}/{quote(f'{row.folder}/{job.name}/{file}')})"

    yield f"### {for_markdown(f'{row.model} on {row.device}')}"
    for job in sorted(folder.glob("*/")):
        if failure := RawJob(job).job.failure:
            log = link("Its log", job, SERVER_LOG if (job / SERVER_LOG).exists() else JOB)
            yield f"Launch {job.name} failed: {for_markdown(without_log(failure))} {log}"
    lines = [
        f"| {count} | {link(number(pair.a_ms, 'ms'), pair.a.raw.folder, REQUESTS)} "
        f"| {link(number(pair.b_ms, 'ms'), pair.b.raw.folder, REQUESTS)} | {times(pair.b_ms / pair.a_ms)} |"
        for count, pair in enumerate(pairs_in(folder), 1)
    ]
    if lines:
        yield "\n".join(["| Pair | A, ms | B, ms | B over A |", "|---|---|---|---|", *lines])
