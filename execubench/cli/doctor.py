"""``execubench doctor``"""

from pathlib import Path

import click

from execubench.cli.common import debug_option, json_option, print_json, store_option


@click.command()
@click.option("--device", metavar="NAME", help="Require this device to be ready: host, adb or adb:SERIAL.")
@store_option
@json_option
@debug_option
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
