"""``execubench devices``, ``doctor`` and ``checkup``"""

from pathlib import Path

import click

from execubench.cli.common import FOLDER, json_option, print_json, say, store_option


@click.group()
def devices() -> None:
    """List phones, and probe or clean your own."""


phone_option = click.option("--device", default="adb", show_default=True, metavar="NAME", help="adb or adb:SERIAL.")


@devices.command()
@phone_option
@click.option("--out", type=click.Path(file_okay=False, path_type=Path), help="[default: STORE/devices/ID]")
@store_option
@json_option
def probe(device: str, out: Path | None, store: Path, as_json: bool) -> None:
    """Take a phone's dumps, print its record, and keep both. The dumps hold no serial, IMEI or MAC address."""
    from execubench.devices.phones import keep_record, record_path
    from execubench.devices.registry import open_device, using
    from execubench.report.listings import facts_table
    from execubench.report.tables import print_table

    opened = open_device(device)
    with using(opened):
        dumps = out or record_path(store, opened.probe()).with_suffix("")
        dumps.mkdir(parents=True, exist_ok=True)
        record = opened.probe(dumps)
    if record.is_phone:
        keep_record(record, store)
    if as_json:
        print_json({"dumps": str(dumps), "devices": [record.model_dump(mode="json")]})
    else:
        say(f"{record.id}, with its dumps in {dumps}")
        print_table(facts_table(record))


@devices.command()
@phone_option
def clean(device: str) -> None:
    """Remove the models and programs that execubench has copied to a phone."""
    from execubench.devices.adb.device import AdbDevice
    from execubench.devices.registry import open_device, using
    from execubench.engines.execuserve.app import clean_phone
    from execubench.errors import ExecubenchError

    if not isinstance(phone := open_device(device), AdbDevice):
        raise ExecubenchError("Only a phone keeps copies. On this machine, delete the cache folder.")
    with using(phone):
        say(f"Freed {clean_phone(phone) / 2**20:,.1f} MiB")


@devices.command()
@click.argument("folders", metavar="DIR...", nargs=-1, required=True, type=FOLDER)
@store_option
@json_option
def build(folders: tuple[Path, ...], store: Path, as_json: bool) -> None:
    """Make a device record from each phone's dumps, print it, and keep it in the store.

    DIR holds one phone's dumps (getprop.txt, cpus.txt, meminfo.txt and so on), or folders that do.
    """
    from execubench.devices.phones import build_records, record_path
    from execubench.report.listings import facts_table
    from execubench.report.tables import print_table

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
def table(out: Path | None, store: Path, as_json: bool) -> None:
    """Show the phones of the tiers, and those built into the store, as a Markdown table.

    If the file of --out is a page that has such a table, only the table is replaced.
    """
    from dataclasses import asdict

    from execubench.devices.phones import built_phones, shipped_phones
    from execubench.report.listings import phones_markdown, write_table

    phones = [*shipped_phones(), *built_phones(store)]
    if out:
        write_table(out, phones_markdown(phones))
    if as_json:
        print_json({"phones": [asdict(phone) for phone in phones]})
    else:
        say(str(out) if out else phones_markdown(phones).rstrip("\n"))


@click.command()
@click.option("--device", metavar="NAME", help="Require this device to be ready: host, adb or adb:SERIAL.")
@store_option
@json_option
def doctor(device: str | None, store: Path, as_json: bool) -> None:
    """Check this machine and the attached phones. Exits 1 if something would stop a run."""
    from dataclasses import asdict

    from execubench.doctor import examine
    from execubench.errors import ExecubenchError
    from execubench.report.tables import Table, print_table

    findings = examine(store, device)
    if as_json:
        print_json({"checks": [asdict(each) | {"check": each.check.strip()} for each in findings]})
    else:
        print_table(Table("Checks", ["check", "state", "detail"], [[f.check, f.state, f.detail] for f in findings]))
    if problems := [each.detail for each in findings if each.state == "problem"]:
        raise ExecubenchError("\n".join(problems))


@click.command()
@phone_option
@click.option("--aar", type=click.Path(exists=True, resolve_path=True), help="An AAR to try. [default: ExecuTorch's]")
@click.option("--out", type=click.Path(dir_okay=False, path_type=Path), default="checkup.json", show_default=True)
@json_option
def checkup(device: str, aar: str | None, out: Path, as_json: bool) -> None:
    """Try every engine, sensor and source of energy on a phone, with tiny models. Exits 3 if something fails.

    The file names the kind of phone and no unit, so it can go into a bug report.
    """
    import json

    from execubench.common.files import write_text
    from execubench.errors import GateError
    from execubench.pipeline import checkup as checks
    from execubench.report.tables import Table, print_table

    out.absolute().parent.mkdir(parents=True, exist_ok=True)
    found = checks.checkup(device, aar)
    if as_json:
        print_json(found.as_json())
    else:
        rows = [[each.check, each.state, each.detail] for each in found.findings]
        print_table(Table(f"Checkup of the {found.phone['model']}", ["check", "state", "detail"], rows))
        say(f"For a bug report: {out}")
    write_text(out, json.dumps(found.as_json(), indent=2) + "\n")
    if found.faults:
        raise GateError(f"These fail on this phone: {', '.join(found.faults)}.")


COMMANDS = (devices, doctor, checkup)
