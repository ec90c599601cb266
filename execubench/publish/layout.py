"""What a published folder holds. It is laid out as a store, so that `verify` can derive its numbers again."""

import shutil
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import yaml

from execubench.analysis.tables import PARQUET, SCHEMAS, read_columns
from execubench.common.files import write_text
from execubench.common.text import for_markdown
from execubench.compare.pages import MARKDOWN, write_comparison_pages
from execubench.models.files import without_version
from execubench.report.names import as_shown
from execubench.report.overview import markdown
from execubench.report.results import write_report
from execubench.schemas.comparison import ComparisonResults
from execubench.schemas.grid import Grid
from execubench.schemas.manifest import Manifest
from execubench.schemas.summary import Summary
from execubench.store.base import GRID, Store
from execubench.store.raw import RawJob
from execubench.store.records import MANIFEST, read_record
from execubench.verification.results import RECORDS

CARD = "README.md"
INDEX = "index.html"
REDIRECT = """<!doctype html>
<meta charset="utf-8">
<meta http-equiv="refresh" content="0; url=report.html">
<title>Results</title>
<a href="report.html">Open the report</a>
"""
DATA = "data"
JOB_TABLES = ("requests", "scores")
FLAT_TABLES = ("cells", *JOB_TABLES)
ABOUT = ("job_id", "model", "device")
CONTENTS = """| Path | Holds |
|---|---|
| `report.html` | The report. Download the folder and open it |
| `models.csv` | The first table, with every score |
| `data/cells.parquet` | A row for each metric of each cell, with its interval and provenance |
| `data/requests.parquet`, `data/scores.parquet` | Each request's figures, and each row's scores |
| `raw/` | Each job's records, with the manifest that sealed them |
| `publication.json` | Each file's sha256, and that of the sealed file that it comes from |

`execubench verify FOLDER` checks every hash, and derives the results again. If there is a `publication.json.sig`,
add `--signer` with the publisher's SSH public key."""
WITHHELD = (
    "In {count} jobs the licence does not allow passing the prompts on. Each row there has its id and a hash in their "
    "place, and so has a reply that quotes one. Their scores are given as graded, and can't be computed again."
)
REWRITTEN = (
    "The publisher's row ids, inputs' names and variables' values may be replaced here, and so may a message that "
    "could quote them. The records that held any were sealed anew, without their logs."
)
OF_A_COMPARISON = """## Files

`report.html` has the plot and each launch. `comparisons/` has the raw records, and `publication.json` each
file's sha256. `execubench verify FOLDER` checks every hash, and derives the verdicts again.
"""


def sealed_files(record: Summary | ComparisonResults, public: Store) -> Iterator[str]:
    """Yield the path of each file that a published folder has under a seal. A run's own pages are not among them."""
    if isinstance(record, Summary):
        yield from (f"results/{record.run_id}/{name}" for name in (*RECORDS, MANIFEST))
        folders = [f"raw/{source.job_id}" for source in record.sources]
    else:
        folders = [f"results/{record.run_id}", *(row.folder for row in record.models if row.folder)]
    for folder in folders:
        names = [entry.path for entry in read_record(public.folder(folder) / MANIFEST, Manifest).files]
        yield from (f"{folder}/{name}" for name in (MANIFEST, *names))


def write_flat_tables(folder: Path, grid: Grid, results: Path, tables: Callable[[str], Path]) -> None:
    """Write all jobs' tables as one, for the Hub's viewer."""
    folder.mkdir()
    shutil.copyfile(results / PARQUET, folder / PARQUET)
    for name in JOB_TABLES:
        schema = pa.schema([*((column, pa.string()) for column in ABOUT), *SCHEMAS[name]])
        with pq.ParquetWriter(folder / f"{name}.parquet", schema) as writer:
            for job in grid.jobs:
                table = read_columns(tables(job.job_id), name)
                labels = [pa.array([getattr(job, column)] * table.num_rows, pa.string()) for column in ABOUT]
                writer.write_table(pa.table([*labels, *table.columns], schema=schema))


def write_pages(
    folder: Path,
    public: Store,
    record: Summary | ComparisonResults,
    withheld: Sequence[str],
    is_rewritten: bool,
    tables: Callable[[str], Path],
) -> None:
    """Write the report and the dataset's card, from the published records alone."""
    front: dict[str, object] = {"pretty_name": f"execubench run {record.run_id}", "license": "other"}
    if isinstance(record, Summary):
        grid = read_record(public.results(record.run_id) / GRID, Grid)
        write_report(folder, record, grid, public, tables, {}, raw_path="raw")
        front["tags"] = ["executorch", "benchmark", "on-device"]
        front["configs"] = [{"config_name": name, "data_files": f"{DATA}/{name}.parquet"} for name in FLAT_TABLES]
        measured_as = {(job.model, RawJob(public.raw(job.job_id)).job.spec.model.name) for job in grid.jobs}
        text = _card(record, withheld, sorted(measured_as))
    else:
        write_comparison_pages(record, folder, public, store_path=".")
        front |= {"pretty_name": f"execubench comparison {record.run_id}", "tags": ["executorch"]}
        text = f"{(folder / MARKDOWN).read_text(encoding='utf-8')}\n{OF_A_COMPARISON}"
        (folder / MARKDOWN).unlink()
    write_text(folder / INDEX, REDIRECT)
    if is_rewritten:
        text += f"\n{REWRITTEN}\n"
    write_text(folder / CARD, f"---\n{yaml.safe_dump(front, sort_keys=False)}---\n\n{text}")


def _card(summary: Summary, withheld: Sequence[str], measured_as: Sequence[tuple[str, str]]) -> str:
    """``measured_as`` has each model's name in the results, with that in its jobs."""
    datasets = {(each.name, each.origin, each.licence) for cell in summary.cells if (each := cell.dataset)}
    parts = [
        f"# {for_markdown(summary.title)}" if summary.title else f"# execubench run {summary.run_id}",
        f"ExecuTorch models, summarised by execubench {summary.execubench} on {summary.created:%Y-%m-%d}.",
        markdown(as_shown(summary, {})),
        "## Files",
        CONTENTS,
        "## Sources and licences",
        "Prompts keep the licence of their dataset, and replies are subject to that of their model.",
        "\n".join(f"- {for_markdown(f'{name}: {origin} ({licence})')}" for name, origin, licence in sorted(datasets)),
        "\n".join(
            f"- {for_markdown(f'{each.name}: {each.origin}')}, sha256 `{each.sha256}`" for each in summary.models
        ),
        "\n".join(
            for_markdown(f"{label} was measured under the name {name}.")
            for label, name in measured_as
            if without_version(label).partition("@")[0] != name.partition("@")[0]
        ),
        WITHHELD.format(count=len(withheld)) if withheld else "",
    ]
    return "\n\n".join(filter(None, parts)) + "\n"
