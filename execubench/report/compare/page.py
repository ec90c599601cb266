"""A sweep's page, with its plot and its launches. It has no script."""

import base64
from collections.abc import Iterator
from pathlib import Path
from urllib.parse import quote

from jinja2 import Environment, StrictUndefined
from markdown_it import MarkdownIt

from execubench.analysis.compare.evidence import pairs_in
from execubench.common.locations import packaged
from execubench.common.text import for_markdown, printable
from execubench.report.compare.text import comparison_body, headline, regressions
from execubench.report.figures import number
from execubench.schemas.comparison import ComparisonResults, ComparisonRow
from execubench.store.base import Store
from execubench.store.raw import JOB, REQUESTS, SERVER_LOG, RawJob


def comparison_html(results: ComparisonResults, plot: str, store: Store | None, store_path: str) -> str:
    """Draw the page. ``store_path`` leads from it to the store."""
    markdown = MarkdownIt("commonmark", {"html": False}).enable("table")
    launches = "\n\n".join(block for row in results.models if store for block in _launches(row, store, store_path))
    environment = Environment(autoescape=True, undefined=StrictUndefined)
    template = environment.from_string(_read("comparison.html.jinja"))
    return template.render(
        results=results,
        headline=printable(headline(results)),
        has_regressed=bool(regressions(results)),
        style=_read("style.css"),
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
            yield f"Launch {job.name} failed: {for_markdown(failure)} {log}"
    lines = [
        f"| {count} | {link(number(pair.a_ms, 'ms'), pair.a.raw.folder, REQUESTS)} "
        f"| {link(number(pair.b_ms, 'ms'), pair.b.raw.folder, REQUESTS)} | {pair.b_ms / pair.a_ms:.3f} |"
        for count, pair in enumerate(pairs_in(folder), 1)
    ]
    if lines:
        yield "\n".join(["| Pair | A, ms | B, ms | B over A |", "|---|---|---|---|", *lines])


def _read(name: str) -> str:
    return packaged("report", "page", name).read_text(encoding="utf-8")
