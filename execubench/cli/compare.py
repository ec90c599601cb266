"""``execubench compare``"""

import os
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
from execubench.cli.run import ENGINE_FILE, device_option, project_option
from execubench.errors import ExecubenchError, GateError

if TYPE_CHECKING:
    from execubench.schemas.comparison import ComparisonResults

ANY_PATH = click.Path(exists=True, path_type=Path)


def _share(_context: click.Context, _parameter: click.Parameter, text: str | None) -> float | None:
    try:
        share = None if text is None else float(text.removesuffix("%")) / (100 if text.endswith("%") else 1)
    except ValueError:
        share = 0
    if share is not None and not 0 < share < 1:
        raise click.BadParameter("write it as 5% or 0.05.")
    return share


margin_option = click.option("--margin", callback=_share, help="A smaller change counts as unchanged. [default: 5%]")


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
@click.option("--method", help="Of a tensor model. [default: forward]")
@click.option("--input", "inputs", multiple=True, type=ENGINE_FILE, help="A .npy or raw file for each of its inputs.")
@device_option
@click.option("--threads", type=int, help="For an arm that names none.")
@margin_option
@click.option("--looks", metavar="N,N", help="Pairs of launches after which a verdict is tried. [default: 4,8,12,24]")
@click.option("--executions", type=int, help="Of a tensor model, in each launch. [default: 10]")
@click.option("--prompt-tokens", type=int, help="Of an LLM's timed request. [default: 128]")
@click.option("--steps", type=int, help="Of an LLM's timed request. [default: 64]")
@click.option("--workload", "quality", multiple=True, help="What an LLM answers in each arm. [default: smoke]")
@click.option("--rows", type=int, help="Rows of each such workload.")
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
    """Launch both arms in turns on one device, until each model has a verdict.

    An ARM is a version (1.5.1), a runner or a folder with runners, an APK, another export or a folder of them, or
    several settings, as in runner=build/bin,runtime=1.6.0,threads=4,env.NAME=1.

    Exits 3 if B is slower or fails where A runs, 1 if a model could not be compared, and 4 if one is undecided.
    """
    from execubench.compare.flags import plan_from_flags
    from execubench.devices.names import checked_device
    from execubench.flows.settings import configure_prefect
    from execubench.store.opening import open_store

    plan, player = plan_from_flags(**flags), rehearse_on and checked_device(rehearse_on)
    os.environ.update({"EXECUBENCH_PROJECT_ARN": project_arn} if project_arn else {})
    configure_prefect(verbose=debugging())
    from execubench.flows.compare import ComparisonGateError
    from execubench.flows.compare import compare as flow
    from execubench.flows.server import prefect_server

    with prefect_server():
        try:
            compared = flow(plan, open_store(store).address, data_dir and data_dir.absolute(), fresh, player)
        except ComparisonGateError as error:
            _show(error.compared.results, error.compared.folder, as_json)
            raise
    _show(compared.results, compared.folder, as_json)


@compare.command()
@click.argument("a")
@click.argument("b")
@margin_option
@click.option("--out", type=click.Path(file_okay=False, path_type=Path), help="Write the table, JSON and plot here.")
@store_option
@data_dir_option
@json_option
@debug_option
def results(
    a: str, b: str, margin: float | None, out: Path | None, store: Path, data_dir: Path | None, as_json: bool
) -> None:
    """Compare two finished runs, which are unpaired. The exit codes are those of `compare run`."""
    from execubench.compare.results import gate, write_comparison
    from execubench.compare.unpaired import compare_results
    from execubench.store.opening import open_store

    first, second = map(open_store(store).find_results, (a, b))
    if out and (out / "manifest.json").exists():
        raise ExecubenchError(f"{out} is sealed. Name another folder.")
    found = compare_results(first, second, margin or 0.05, data_dir)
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
    """Compare two files, folders or archives (zip, AAR, APK, tar). Exits 3 if more than GNU build-ids differ."""
    from execubench.compare.binaries import compare_binaries
    from execubench.report.overview import Table
    from execubench.report.terminal import print_table

    found = compare_binaries(a, b)
    if as_json:
        print_json(found)
    else:
        listed = [each for each in found["files"] if each["verdict"] != "identical" or len(found["files"]) <= 20]
        rows = [
            [
                f["path"],
                f["verdict"],
                *((f[key] or "-")[:16] for key in ("a_sha256", "b_sha256")),
                " ".join(f.get("sections", [])),
            ]
            for f in listed
        ]
        print_table(Table("Files", ["file", "verdict", "sha256 of A", "sha256 of B", "sections"], rows))
        say(", ".join(f"{count} {verdict}" for verdict, count in found["counts"].items()) or "There are no files.")
    if found["verdict"] == "changed":
        raise GateError("The builds differ in more than their build-ids.")


def _show(found: "ComparisonResults", folder: Path | None, as_json: bool) -> None:
    from execubench.compare import results as written
    from execubench.report.comparison import comparison_markdown

    if as_json:
        print_json(written.as_json(found, folder))
    else:
        say(comparison_markdown(found) + (f"\nResults: {folder}" if folder else ""))
