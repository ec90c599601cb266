"""``execubench inspect``"""

from typing import Any

import click

from execubench import api
from execubench.cli.common import FILE, debug_option, given, json_option, print_json, say, store_option


@click.command()
@click.argument("file")
@click.option("--data", multiple=True, metavar="PTD", help="A .ptd file with the model's weights. May be repeated.")
@click.option("--window", type=click.IntRange(1, api.MAX_WINDOW), metavar="N", help="Also predict for this window.")
@click.option("--device", multiple=True, metavar="NAME", help="Say whether it fits a phone, a tier, `all` or `adb`.")
@click.option("--engine", metavar="NAME", help="Predict for this engine. [default: builtin]")
@click.option(
    "--qnn-library",
    type=FILE,
    envvar="EXECUBENCH_QNN_LIBRARY",
    show_envvar=True,
    help="Qualcomm's libQnnSystem.so, for the exact terms of a QNN file's estimate.",
)
@store_option
@json_option
@debug_option
def inspect(as_json: bool, **flags: Any) -> None:
    """Show what a .pte holds, and how much memory it will need.

    FILE is a .pte, .bpte or .ptd: a path, hf://owner/repo@revision/file or an inventory name. No weights are
    downloaded.
    """
    found = api.inspect(**given(flags))
    if as_json:
        print_json(found)
    else:
        say(str(found))
