"""``execubench models`` and ``inspect``"""

from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from execubench import api
from execubench.cli.common import FILE, given, json_option, print_json, runtime_option, say, store_option
from execubench.errors import ExecubenchError

if TYPE_CHECKING:
    from execubench.models.inventory.pins import Entry
    from execubench.models.inventory.scan import ScanOutcome
    from execubench.schemas.export_report import Recipe


@click.group()
def models() -> None:
    """List, pin and export models."""


inventory_option = click.option("--inventory", type=FILE, help="Read this file alone, not the store and shipped pins.")


@models.command("list")
@click.argument("words", nargs=-1)
@click.option("--backend", help="Such as xnnpack, vulkan, qnn or mtk.")
@inventory_option
@store_option
@json_option
def list_models(
    words: tuple[str, ...], backend: str | None, inventory: Path | None, store: Path, as_json: bool
) -> None:
    """Show the names that --model takes, or those that hold all WORDS. Needs no network."""
    from execubench.report.listings import entries_table
    from execubench.report.tables import print_table

    entries = _entries(words, inventory, store)
    entries = [entry for entry in entries if not backend or entry.pin.backend == backend.strip().lower()]
    if as_json:
        print_json({"models": [entry.as_json() for entry in entries]})
    elif entries:
        print_table(entries_table(entries))
    else:
        say("No pinned model matches. `execubench models scan` pins what is published.")


@models.command()
@click.argument("words", nargs=-1)
@inventory_option
@store_option
@json_option
def pins(words: tuple[str, ...], inventory: Path | None, store: Path, as_json: bool) -> None:
    """Check that pins still resolve on the Hub: all, or those whose names hold all WORDS.

    Exits 2 if one is missing or has other bytes, and 4 if one could not be checked.
    """
    from execubench.models.inventory.repository import check_pins, require_resolving
    from execubench.report.tables import Table, print_table

    if not (entries := _entries(words, inventory, store)):
        raise ExecubenchError("No pinned model matches. `execubench models list` shows the names.")
    checks = check_pins(entries)
    if as_json:
        print_json({"pins": [check.as_json() for check in checks]})
    else:
        rows = [[check.entry.name, check.state, check.reason or ""] for check in checks]
        print_table(Table("Pins", ["name", "state", "reason"], rows))
    require_resolving(checks)


def _entries(words: tuple[str, ...], inventory: Path | None, store: Path) -> list["Entry"]:
    from execubench.models.inventory.pins import entries_in, known_entries

    entries = entries_in(inventory) if inventory else known_entries(store)
    return [entry for entry in entries if all(word.casefold() in entry.name.casefold() for word in words)]


@models.command()
@click.option("--org", "organisation", metavar="NAME", help="Hub organisation or user. [default: experimentalmachines]")
@click.option("--out", type=click.Path(dir_okay=False, path_type=Path), help="Update this file, and not the store.")
@click.option("--allow-removed", is_flag=True, help="Drop the pins of exports that are no longer published.")
@click.option("--skip", multiple=True, metavar="REPO", help="Leave this repository's pins as they are. Repeatable.")
@click.option("--fresh", is_flag=True, help="Also read the repositories that have not changed.")
@store_option
@json_option
def scan(
    organisation: str | None,
    out: Path | None,
    allow_removed: bool,
    skip: tuple[str, ...],
    fresh: bool,
    store: Path,
    as_json: bool,
) -> None:
    """Pin every export of a Hub organisation, and print what changed. Downloads no weights.

    Writes nothing and exits 2 if the scan is empty, partial or contradicts itself, or 3 if it would remove a pin.
    """
    from execubench.flows.serving.server import prefect_server
    from execubench.models.inventory.pins import DEFAULT_ORGANISATION, checked_organisation
    from execubench.models.inventory.scan import ScanRefusedError

    name = checked_organisation(DEFAULT_ORGANISATION if organisation is None else organisation)
    with prefect_server(preload="execubench.flows.scan"):
        from execubench.flows.scan import scan as scan_flow

        try:
            outcome = scan_flow(str(store.absolute()), name, out and out.absolute(), allow_removed, list(skip), fresh)
        except ScanRefusedError as error:
            _show_scan(error.outcome, as_json)
            raise
        _show_scan(outcome, as_json)


def _show_scan(outcome: "ScanOutcome", as_json: bool) -> None:
    from execubench.report.scan import changes_table, closing_lines
    from execubench.report.tables import print_table

    if as_json:
        print_json(outcome.as_json())
        return
    if (table := changes_table(outcome)).rows:
        print_table(table)
    say("\n".join(closing_lines(outcome)))


@models.command()
@click.argument("source")
@click.option("--out", type=click.Path(file_okay=False, path_type=Path), help="Copy the files here from the cache.")
@click.option("--window", type=int, metavar="N", help="Tokens that the KV cache holds. [default: 8192]")
@click.option("--prefill-chunk", type=int, metavar="N", help="Most tokens in one call. [default: 512, or the window]")
@click.option(
    "--quantization", type=click.Choice(["8da4w", "8da8w", "fp32"], case_sensitive=False), help="[default: 8da4w]"
)
@runtime_option
@json_option
def export(source: str, out: Path | None, runtime: str | None, as_json: bool, **settings: Any) -> None:
    """Export a Llama-architecture checkpoint, and check the file against the source model's logits.

    SOURCE is a folder, owner/repo or hf://owner/repo@revision. Prints the path of the .pte.
    """
    from execubench.models.export import ensure_export, export_to, read_report, report_path

    recipe = _recipe(**settings)
    pte = export_to(out, source, recipe, runtime) if out else ensure_export(source, recipe, runtime)
    if as_json:
        print_json({"pte": str(pte), "report": str(report_path(pte)), **read_report(pte).model_dump(mode="json")})
    else:
        say(str(pte))


def _recipe(window: int | None, prefill_chunk: int | None, quantization: str | None) -> "Recipe":
    from pydantic import ValidationError

    from execubench.schemas.export_report import Recipe

    if window is not None and prefill_chunk is None:
        prefill_chunk = min(window, Recipe().prefill_chunk)
    given = {"window": window, "prefill_chunk": prefill_chunk, "quantization": quantization}
    try:
        return Recipe.model_validate({key: value for key, value in given.items() if value is not None})
    except ValidationError as error:
        first = error.errors()[0]
        flag = str(first["loc"][0]).replace("_", "-") if first["loc"] else "prefill-chunk"
        raise ExecubenchError(f"Change --{flag}: {first['msg'].removeprefix('Value error, ')}.") from None


@click.command()
@click.argument("file")
@click.option("--data", multiple=True, metavar="PTD", help="A .ptd file with the model's weights. May be repeated.")
@click.option("--window", type=click.IntRange(1, api.MAX_WINDOW), metavar="N", help="Also predict for this window.")
@click.option(
    "--device", multiple=True, metavar="NAME", help="Say whether it fits a phone, a tier, `4GB` of RAM, `all` or `adb`."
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


COMMANDS = (models, inspect)
