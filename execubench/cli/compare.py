"""``execubench compare``"""

import logging
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from execubench import api
from execubench.cli.common import FILE, data_dir_option, given, json_option, print_json, say, store_option
from execubench.cli.run import ENGINE_FILE, device_option, engine_option, project_option
from execubench.errors import ExecubenchError, GateError

if TYPE_CHECKING:
    from execubench.schemas.comparison import ComparisonResults

log = logging.getLogger(__name__)

ANY_PATH = click.Path(exists=True, path_type=Path)
GATES = "time, prefill, decode, memory, file-size, accuracy, outputs or energy"
MARGINS = {
    "prefill": "Of an LLM's prefill. [default: --margin]",
    "decode": "Of an LLM's decode. [default: --margin]",
    "memory": "Of peak memory. [default: 10%]",
    "accuracy": "Of a score, in points. [default: 2%]",
    "perplexity": "Of an LLM's perplexity on the passages. [default: 10%]",
    "size": "Of the model's files. [default: any size passes]",
    "energy": "Of the energy for each token or execution. [default: 10%]",
}


def gate_options(command: Callable[..., None]) -> Callable[..., None]:
    options = [
        click.option("--margin", help="A smaller change in time counts as unchanged. [default: 5%]"),
        *(click.option(f"--{name}-margin", help=text) for name, text in MARGINS.items()),
        click.option("--tolerance", type=float, help="The most that an output may differ by."),
        click.option("--min-cosine", type=float, help="Of each output with A's. [default: 0.98; one file: 0.999]"),
        click.option("--min-agreement", help="Of labels or likeliest tokens with A's. [default: 50%; one file: 80%]"),
        click.option("--skip-gate", multiple=True, metavar="GATE", help=f"Let a gate decide nothing: {GATES}."),
        click.option(
            "--format",
            "layout",
            type=click.Choice(["full", "table"], case_sensitive=False),
            help="`table` has only what a release note needs. [default: full]",
        ),
    ]
    for option in reversed(options):
        command = option(command)
    return command


@click.group()
def compare() -> None:
    """Compare two builds: faster or slower, heavier or lighter, same output, same bytes."""


@compare.command()
@click.option("--plan", type=FILE, help="A YAML file that gives each model its own inputs, method and workloads.")
@click.option("--a", metavar="ARM", help="The baseline.")
@click.option("--b", metavar="ARM", help="The candidate.")
@click.option("--model", multiple=True, help="A model, or a folder of .pte files. [default: the default model]")
@click.option("--tokenizer", type=FILE, help="The model's tokenizer.json, if none lies beside it.")
@click.option("--chat-template", type=FILE, help="A Jinja file or a tokenizer_config.json.")
@click.option("--method", help="Of a tensor model. [default: forward]")
@click.option("--input", multiple=True, type=ENGINE_FILE, help="A file for each of its tensors, or one .npz or .txt.")
@click.option("--size", metavar="SHAPE", help="Seed a dynamic input at this size, as in 1x64. [default: its bound]")
@device_option
@engine_option
@click.option("--threads", metavar="N", help="A count, or `app`. For an arm that names none.")
@gate_options
@click.option(
    "--design",
    type=click.Choice(["turns", "launches"], case_sensitive=False),
    help="Both arms loaded and taking turns, or one launch after the other. [default: turns, where possible]",
)
@click.option("--looks", metavar="N,N", help="Pairs of launches after which a verdict is tried. [default: 4,6,8,12,24]")
@click.option("--executions", type=int, help="In each launch: a tensor model's, or an LLM's prefills. [default: 10]")
@click.option("--prompt-tokens", type=int, help="Of an LLM's timed request. [default: 128]")
@click.option("--steps", type=int, help="Of an LLM's timed request. [default: 64]")
@click.option("--turn-steps", type=int, help="The decode steps of one turn. [default: 4]")
@click.option("--workload", multiple=True, help="What is scored in each arm. [default: smoke, for an LLM]")
@click.option("--rows", type=int, help="Of each such workload, and of the inputs whose outputs are compared.")
@click.option("--minutes", type=float, help="Also run each arm flat out for so long, and gate its energy.")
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
def run(as_json: bool, layout: str | None, **flags: Any) -> None:
    """Measure both arms side by side on one device, until each model has a verdict.

    An ARM is a version (1.5.1), a runner or a folder with runners, an APK, another export or a folder of them, or
    settings, as in engine=python,threads=4,env.NAME=1,option.XnnpackBackend.weight_cache_enabled=true. `default` is
    an arm that sets nothing.

    Exits 3 if B regressed or fails where A runs, 1 if a model could not be compared, and 4 if a gate is undecided or
    could not be checked.
    """
    _require_one_format(as_json, layout)
    result = api.compare(**given(flags))
    _show(result.results, result.folder, as_json, layout)
    if result.error:
        raise result.error


@compare.command()
@click.argument("a")
@click.argument("b")
@gate_options
@click.option("--out", type=click.Path(file_okay=False, path_type=Path), help="Write the table, JSON and plot here.")
@store_option
@data_dir_option
@json_option
def results(a: str, b: str, out: Path | None, store: Path, as_json: bool, layout: str | None, **flags: Any) -> None:
    """Compare two finished runs, which are unpaired. Each is a run of the store, or a published folder.

    The exit codes are those of `compare run`.
    """
    from execubench.compare.gates import conclusion_of
    from execubench.compare.load import gates_named, take_margins
    from execubench.compare.pages import write_comparison
    from execubench.compare.unpaired import compare_results
    from execubench.store.opening import open_store

    _require_one_format(as_json, layout)
    rules = {**take_margins(flags), "skip_gates": gates_named(flags["skip_gate"])}
    first, second = map(open_store(store).find_results, (a, b))
    if out and (out / "manifest.json").exists():
        raise ExecubenchError(f"{out} is sealed. Name another folder.")
    found = compare_results(first, second, **rules, data_dir=flags["data_dir"])
    if out:
        write_comparison(found, out)
    _show(found, out, as_json, layout)
    if error := conclusion_of(found).error:
        raise error


@compare.command()
@click.argument("a", type=ANY_PATH)
@click.argument("b", type=ANY_PATH)
@json_option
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


def _require_one_format(as_json: bool, layout: str | None) -> None:
    if as_json and layout:
        raise ExecubenchError("--json and --format each choose the output. Keep one.")


def _show(found: "ComparisonResults", folder: Path | None, as_json: bool, layout: str | None) -> None:
    from execubench.compare import pages
    from execubench.compare.markdown import comparison_markdown
    from execubench.compare.release_note import release_note

    if as_json:
        print_json(pages.as_json(found, folder))
        return
    say(release_note(found) if layout == "table" else comparison_markdown(found))
    if folder:  # Beside a table it goes to stderr, so that the table can be pasted whole.
        (log.info if layout == "table" else say)(f"Report: {folder / 'report.html'}")


COMMANDS = (compare,)
