"""``execubench inspect``"""

from pathlib import Path

import click

from execubench.cli.common import FILE, debug_option, json_option, print_json, say, store_option

MAX_WINDOW = 2**31 - 1


@click.command()
@click.argument("file")
@click.option("--data", multiple=True, metavar="PTD", help="A .ptd file with the model's weights. May be repeated.")
@click.option("--window", type=click.IntRange(1, MAX_WINDOW), metavar="N", help="Also predict for this window.")
@click.option(
    "--device", "devices", multiple=True, metavar="NAME", help="Say whether it fits a phone, a tier, `all` or `adb`."
)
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
def inspect(
    file: str,
    data: tuple[str, ...],
    window: int | None,
    devices: tuple[str, ...],
    engine: str | None,
    qnn_library: Path | None,
    store: Path,
    as_json: bool,
) -> None:
    """Show what a .pte holds, and how much memory it will need.

    FILE is a .pte, .bpte or .ptd: a path, hf://owner/repo@revision/file or an inventory name. No weights are
    downloaded.
    """
    from execubench.engines.registry import find_engine
    from execubench.inspection.describe import describe
    from execubench.inspection.facts import inspect_file

    with_tokenizer = bool(engine and find_engine(engine).holds_tokenizer)
    found = inspect_file(file, data, window, store, with_tokenizer, qnn_library)
    if devices:
        from execubench.inspection.facts import fits

        found["devices"] = fits(found, devices, store)
    if as_json:
        print_json(found)
    else:
        say(describe(found))
