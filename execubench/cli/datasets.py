"""``execubench datasets`` and ``grade``"""

import json
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import click

from execubench.cli.common import FILE, data_dir_option, json_option, print_json, say
from execubench.errors import ExecubenchError


@click.group()
def datasets() -> None:
    """Look at the datasets."""


@datasets.command()
@data_dir_option
@json_option
def stats(data_dir: Path | None, as_json: bool) -> None:
    """Count each dataset's rows and oddities. A dataset that can't be had is shown as unavailable."""
    from execubench.workloads.offline import all_stats

    counted = all_stats(data_dir)
    if as_json:
        print_json(counted)
    else:
        say("\n".join(_outline(counted)))
    if errors := [figures["error"] for figures in counted.values() if "error" in figures]:
        raise ExecubenchError(errors[0])


def _outline(figures: Mapping[str, Any], indent: str = "") -> Iterator[str]:
    for name, value in figures.items():
        if isinstance(value, Mapping):
            yield f"{indent}{name}"
            yield from _outline(value, indent + "  ")
        else:
            yield f"{indent}{name}: {value if isinstance(value, str) else json.dumps(value)}"


@click.command()
@click.argument("dataset")
@click.argument("file", type=FILE)
@data_dir_option
@click.option("--json", is_flag=True, expose_value=False, help="Changes nothing: the output is always JSON lines.")
def grade(dataset: str, file: Path, data_dir: Path | None) -> None:
    """Grade replies made anywhere, by the dataset's official rule.

    DATASET is gsm8k, ifeval, multi-if, bfcl, retrievalqa or your own file of questions. FILE holds JSON lines with `id`
    and `response`, and also `turn` for multi-if and `mode` for retrievalqa. Prints a JSON line for each, in order:
    `id`, the official `verdict`, and corrected figures under `extra`.
    """
    from execubench.workloads.offline import grade_file

    for result in grade_file(dataset, file, data_dir):
        click.echo(json.dumps(result))


COMMANDS = (datasets, grade)
