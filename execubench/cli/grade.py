"""``execubench grade``"""

import json
from pathlib import Path

import click

from execubench.cli.common import FILE, data_dir_option, debug_option


@click.command()
@click.argument("dataset")
@click.argument("file", type=FILE)
@data_dir_option
@click.option("--json", is_flag=True, expose_value=False, help="Changes nothing: the output is always JSON lines.")
@debug_option
def grade(dataset: str, file: Path, data_dir: Path | None) -> None:
    """Grade replies made anywhere, by the dataset's official rule.

    DATASET is gsm8k, ifeval, multi-if, bfcl, retrievalqa or your own file of questions. FILE holds JSON lines with `id`
    and `response`, and also `turn` for multi-if and `mode` for retrievalqa. Prints a JSON line for each, in order:
    `id`, the official `verdict`, and corrected figures under `extra`.
    """
    from execubench.workloads.offline import grade_file

    for result in grade_file(dataset, file, data_dir):
        click.echo(json.dumps(result))
