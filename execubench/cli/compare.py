"""``execubench compare``"""

import math
import os
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from execubench.cli.common import (
    FILE,
    data_dir_option,
    debug_option,
    debugging,
    json_option,
    print_json,
    say,
    store_option,
)
from execubench.cli.run import ENGINE_FILE, device_option, engine_option, project_option
from execubench.errors import ExecubenchError, GateError

if TYPE_CHECKING:
    from execubench.schemas.comparison import ComparisonResults

ANY_PATH = click.Path(exists=True, path_type=Path)


def _share(_context: click.Context, parameter: click.Parameter, text: str | None) -> float | None:
    """Read `5%` or `0.05`. A margin of time lies between 0 and 1; the others may be 0, or above 100%."""
    if text is None:
        return None
    try:
        share = float(text.removesuffix("%")) / (100 if text.endswith("%") else 1)
    except ValueError:
        share = math.nan
    is_of_time = parameter.name in ("margin", "prefill", "decode")
    most = math.inf if text.endswith("%") and not is_of_time else 1
    if text.endswith("%") and is_of_time and share >= most:
        raise click.BadParameter("a margin of time must be under 100%.")
    if not 0 <= share < most or (is_of_time and not share):
        raise click.BadParameter("write it as 5% or 0.05.")
    return share


def _tolerance(_context: click.Context, _parameter: click.Parameter, value: float | None) -> float | None:
    if value is not None and not 0 <= value < math.inf:
        raise click.BadParameter("write it as 0.001 or 1e-3.")
    return value


MARGINS = {
    "prefill": "Of an LLM's prefill. [default: --margin]",
    "decode": "Of an LLM's decode. [default: --margin]",
    "memory": "Of peak memory. [default: 10%]",
    "accuracy": "Of a score, in points. [default: 2%]",
    "size": "Of the model's files. [default: any size passes]",
}


def margin_options(command: Callable[..., None]) -> Callable[..., None]:
    options = [
        click.option("--margin", callback=_share, help="A smaller change in time counts as unchanged. [default: 5%]"),
        *(click.option(f"--{name}-margin", name, callback=_share, help=text) for name, text in MARGINS.items()),
        click.option(
            "--tolerance", "outputs", type=float, callback=_tolerance, help="The most that an output may differ by."
        ),
    ]
    for option in reversed(options):
        command = option(command)
    return command


def _take_margins(flags: dict[str, Any]) -> dict[str, float]:
    given = {name: flags.pop(name) for name in (*MARGINS, "outputs")}
    return {name: value for name, value in given.items() if value is not None}


@click.group()
def compare() -> None:
    """Compare two builds: faster or slower, heavier or lighter, same output, same bytes."""


@compare.command()
@click.option("--a", required=True, metavar="ARM", help="The baseline.")
@click.option("--b", required=True, metavar="ARM", help="The candidate.")
@click.option(
    "--model", "models", multiple=True, help="A model, or a folder of .pte files. [default: the default model]"
)
@click.option("--tokenizer", type=FILE, help="The model's tokenizer.json, if none lies beside it.")
@click.option("--chat-template", type=FILE, help="A Jinja file or a tokenizer_config.json.")
@click.option("--method", help="Of a tensor model. [default: forward]")
@click.option("--input", "inputs", multiple=True, type=ENGINE_FILE, help="A .npy or raw file for each of its inputs.")
@device_option
@engine_option
@click.option("--threads", type=int, help="For an arm that names none.")
@margin_options
@click.option(
    "--design",
    type=click.Choice(["turns", "launches"], case_sensitive=False),
    help="Both arms loaded and taking turns, or one launch after the other. [default: turns, where possible]",
)
@click.option("--looks", metavar="N,N", help="Pairs of launches after which a verdict is tried. [default: 4,8,12,24]")
@click.option("--executions", type=int, help="In each launch: a tensor model's, or an LLM's turns. [default: 10]")
@click.option("--prompt-tokens", type=int, help="Of an LLM's timed request. [default: 128]")
@click.option("--steps", type=int, help="Of an LLM's timed request. [default: 64]")
@click.option("--workload", "quality", multiple=True, help="What an LLM answers in each arm. [default: smoke]")
@click.option("--rows", type=int, help="Rows of each such workload.")
@click.option("--profile", is_flag=True, help="Show which operators changed, from one more launch of each arm.")
@click.option("--require-identical", is_flag=True, help="Count changed outputs as a regression.")
@click.option("--reinstall", is_flag=True, help="Uninstall ExecuServe where one APK can't replace the other.")
@click.option("--fixed-performance", is_flag=True, help="Hold Android's fixed-performance mode.")
@click.option("--max-device-minutes", type=float, help="The ceiling for paid devices.")
@click.option("--rehearse-on", metavar="DEVICE", help="Let host or adb play the Device Farm phones, at no cost.")
@project_option
@click.option("--fresh", is_flag=True, help="Measure again what is cached.")
@store_option
@data_dir_option
@json_option
@debug_option
def run(
    store: Path,
    data_dir: Path | None,
    fresh: bool,
    rehearse_on: str | None,
    project_arn: str | None,
    as_json: bool,
    **flags: Any,
) -> None:
    """Measure both arms side by side on one device, until each model has a verdict.

    An ARM is a version (1.5.1), a runner or a folder with runners, an APK, another export or a folder of them, or
    settings, as in engine=python,threads=4,env.NAME=1,option.XnnpackBackend.weight_cache_enabled=true. `default` is
    an arm that sets nothing.

    Exits 3 if B regressed or fails where A runs, 1 if a model could not be compared, and 4 if one is undecided.
    """
    from execubench.devices.registry import checked_device
    from execubench.flows.serving.settings import configure_prefect
    from execubench.plans.compare.arms import plan_from_flags
    from execubench.store.opening import open_store

    margins = _take_margins(flags)
    plan = plan_from_flags(margins=margins, **flags)
    player = rehearse_on and checked_device(rehearse_on)
    os.environ.update({"EXECUBENCH_PROJECT_ARN": project_arn} if project_arn else {})
    configure_prefect(verbose=debugging())
    from execubench.flows.compare import compare as flow
    from execubench.flows.resilient import IncompleteRunError
    from execubench.flows.serving.server import prefect_server

    with prefect_server():
        try:
            compared = flow(plan, open_store(store).address, data_dir and data_dir.absolute(), fresh, player)
        except IncompleteRunError as error:
            _show(error.outcome.results, error.outcome.folder, as_json)
            raise
    _show(compared.results, compared.folder, as_json)


@compare.command()
@click.argument("a")
@click.argument("b")
@margin_options
@click.option("--out", type=click.Path(file_okay=False, path_type=Path), help="Write the table, JSON and plot here.")
@store_option
@data_dir_option
@json_option
@debug_option
def results(
    a: str,
    b: str,
    margin: float | None,
    out: Path | None,
    store: Path,
    data_dir: Path | None,
    as_json: bool,
    **flags: Any,
) -> None:
    """Compare two finished runs, which are unpaired. The exit codes are those of `compare run`."""
    from execubench.analysis.compare.unpaired import compare_results
    from execubench.report.compare import gate, write_comparison
    from execubench.schemas.comparison import Margins
    from execubench.store.opening import open_store

    first, second = map(open_store(store).find_results, (a, b))
    if out and (out / "manifest.json").exists():
        raise ExecubenchError(f"{out} is sealed. Name another folder.")
    found = compare_results(first, second, margin or 0.05, Margins(**_take_margins(flags)), data_dir)
    if out:
        write_comparison(found, out)
    _show(found, out, as_json)
    if error := gate(found):
        raise error


@compare.command()
@click.argument("a", type=ANY_PATH)
@click.argument("b", type=ANY_PATH)
@json_option
@debug_option
def binaries(a: Path, b: Path, as_json: bool) -> None:
    """Compare two files, folders or archives (zip, AAR, APK, tar, .a). Exits 3 if more than build ids differ."""
    from execubench.binaries import compare_binaries
    from execubench.report.tables import Table, print_table

    found = compare_binaries(a, b)
    if as_json:
        print_json(found)
    else:
        listed = [each for each in found["files"] if each["verdict"] != "identical" or len(found["files"]) <= 20]
        rows = [
            [
                f["path"],
                f["verdict"],
                *("-" if f[key] is None else f"{f[key]:,}" for key in ("a_bytes", "b_bytes")),
                f"{f['change_bytes']:+,}",
                *((f[key] or "-")[:16] for key in ("a_sha256", "b_sha256")),
                " ".join(f.get("sections", [])),
            ]
            for f in listed
        ]
        columns = ["file", "verdict", "bytes of A", "bytes of B", "change", "sha256 of A", "sha256 of B", "sections"]
        print_table(Table("Files", columns, rows))
        say(f"Bytes in all: {found['a_bytes']:,} in A, {found['b_bytes']:,} in B ({found['change_bytes']:+,})")
        say(", ".join(f"{count} {verdict}" for verdict, count in found["counts"].items()) or "There are no files.")
    if found["verdict"] == "changed":
        raise GateError("The builds differ in more than their build-ids.")


def _show(found: "ComparisonResults", folder: Path | None, as_json: bool) -> None:
    from execubench.report import compare as written
    from execubench.report.compare import comparison_markdown

    if as_json:
        print_json(written.as_json(found, folder))
    else:
        say(comparison_markdown(found) + (f"\nReport: {folder / 'report.html'}" if folder else ""))
