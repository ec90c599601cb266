"""The dataset card."""

from collections.abc import Sequence

import yaml

from execubench.common.text import for_markdown
from execubench.publish.flat_tables import FLAT_TABLES
from execubench.report.overview import markdown
from execubench.schemas.summary import Summary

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


def card(summary: Summary, withheld: Sequence[str], measured_as: Sequence[tuple[str, str]]) -> str:
    """Write the card. ``measured_as`` has each model's name in the results, with that in its jobs."""
    front = {
        "pretty_name": f"execubench run {summary.run_id}",
        "license": "other",
        "tags": ["executorch", "benchmark", "on-device"],
        "configs": [{"config_name": name, "data_files": f"data/{name}.parquet"} for name in FLAT_TABLES],
    }
    datasets = {(each.name, each.origin, each.licence) for cell in summary.cells if (each := cell.dataset)}
    parts = [
        f"---\n{yaml.safe_dump(front, sort_keys=False)}---",
        f"# execubench run {summary.run_id}",
        f"ExecuTorch models, summarised by execubench {summary.execubench} on {summary.created:%Y-%m-%d}.",
        markdown(summary),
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
            if label.partition("@")[0] != name.partition("@")[0]
        ),
        WITHHELD.format(count=len(withheld)) if withheld else "",
    ]
    return "\n\n".join(filter(None, parts)) + "\n"
