"""``execubench devices``"""

from pathlib import Path

import click

from execubench.cli.common import FOLDER, debug_option, json_option, print_json, say, store_option


@click.group()
def devices() -> None:
    """List phones, and add your own from their dumps."""


@devices.command()
@click.argument("folders", metavar="DIR...", nargs=-1, required=True, type=FOLDER)
@store_option
@json_option
@debug_option
def build(folders: tuple[Path, ...], store: Path, as_json: bool) -> None:
    """Make a device record from each phone's dumps, print it, and keep it in the store.

    DIR holds one phone's dumps (getprop.txt, cpus.txt, meminfo.txt and so on), or folders that do.
    """
    from execubench.devices.build import build_records, record_path
    from execubench.report.devices import facts_table
    from execubench.report.terminal import print_table

    records = build_records(folders, store)
    if as_json:
        print_json({"devices": [record.model_dump(mode="json") for record in records]})
        return
    for record in records:
        say(f"{record.id}, kept in {record_path(store, record)}")
        print_table(facts_table(record))


@devices.command()
@click.option("--out", type=click.Path(dir_okay=False, path_type=Path), help="Write the table to this file.")
@store_option
@json_option
@debug_option
def table(out: Path | None, store: Path, as_json: bool) -> None:
    """Show the phones of the tiers, and those built into the store, as a Markdown table.

    If the file of --out is a page that has such a table, only the table is replaced.
    """
    from dataclasses import asdict

    from execubench.devices.phones import built_phones, shipped_phones
    from execubench.report.devices import phones_markdown, write_table

    phones = [*shipped_phones(), *built_phones(store)]
    if out:
        write_table(out, phones_markdown(phones))
    if as_json:
        print_json({"phones": [asdict(phone) for phone in phones]})
    else:
        say(str(out) if out else phones_markdown(phones).rstrip("\n"))
