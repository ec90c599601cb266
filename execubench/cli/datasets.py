"""``execubench datasets``"""

import json
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import click

from execubench.cli.common import data_dir_option, debug_option, json_option, print_json, say
from execubench.errors import ExecubenchError


@click.group()
def datasets() -> None:
    """Look at the datasets."""


@datasets.command()
@data_dir_option
@json_option
@debug_option
def stats(data_dir: Path | None, as_json: bool) -> None:
    """Recount every dataset figure that the docs cite. A dataset that can't be had is shown as unavailable."""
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
