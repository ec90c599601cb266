"""``execubench run`` and ``ui``"""

from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from execubench import api
from execubench.cli.common import (
    FILE,
    data_dir_option,
    debugging,
    details_option,
    given,
    json_option,
    print_json,
    say,
    store_option,
)
from execubench.errors import GateError, IncompleteRunError

if TYPE_CHECKING:
    from execubench.pipeline.outcome import Outcome

ENGINE_FILE = click.Path(exists=True, dir_okay=False, resolve_path=True)
engine_option = click.option(
    "--engine",
    metavar="NAME",
    help="builtin, aar, python, execuserve, llama_main or executor_runner. [default: aar on a phone, else builtin]",
)
ENGINE_OPTIONS = (
    engine_option,
    click.option(
        "--aar",
        type=click.Path(exists=True, resolve_path=True),
        help="An AAR of ExecuTorch, or a folder with its libraries, to run models with.",
    ),
    click.option("--apk", type=ENGINE_FILE, help="ExecuServe, to install on phones and run models with."),
    click.option("--apk-sha256", metavar="HASH", help="Refuse any other build of ExecuServe."),
    click.option(
        "--runner",
        type=click.Path(exists=True, resolve_path=True),
        help="llama_main, executor_runner or your build of execubench's runner, to run models with.",
    ),
    click.option("--runtime", multiple=True, metavar="VERSION", help="ExecuTorch version. [default: pinned]"),
)
device_option = click.option(
    "--device", multiple=True, help="host, adb, adb:SERIAL, farm:NAME or farm:tier-a. [default: host]"
)
project_option = click.option(
    "--project-arn", envvar="EXECUBENCH_PROJECT_ARN", show_envvar=True, help="The Device Farm project."
)


def engine_options(command: Callable[..., None]) -> Callable[..., None]:
    for option in reversed(ENGINE_OPTIONS):
        command = option(command)
    return command


@click.command()
@click.argument("plan", required=False)
@click.option("--model", multiple=True, help="A .pte file, an inventory name, or hf://repo@revision/file.")
@click.option(
    "--tokenizer", type=FILE, help="The model's tokenizer.json, tokenizer.model or tekken.json, if none lies beside it."
)
@click.option("--chat-template", type=FILE, help="A Jinja file or a tokenizer_config.json.")
@click.option("--method", multiple=True, help="For the tensor workload: a method, or `all`. [default: forward]")
@click.option("--input", multiple=True, type=ENGINE_FILE, help="A file for each of its tensors, or one .npz or .txt.")
@click.option("--size", multiple=True, metavar="SHAPE", help="Seed a dynamic input at these sizes, as in 1x64,1x128.")
@click.option("--reference", help="The model's source: a checkpoint, a .pte, a .pt2, or saved outputs.")
@click.option("--max-kl", type=float, metavar="NATS", help="Exit with 3 if the fidelity workload's KL is higher.")
@click.option("--min-cosine", type=float, metavar="COSINE", help="The same for a model that is no LLM, if it is lower.")
@click.option("--profile", is_flag=True, default=None, help="Show the time by operator, from a launch of its own.")
@click.option(
    "--profile-at", type=int, metavar="N", help="Profile an LLM's prefill of N tokens, and the step after it."
)
@click.option("--language", metavar="CODE", help="For the transcribe workload: what is spoken. [default: en]")
@click.option("--image", metavar="FILE", help="For the speed of an LLM that sees. [default: a drawing]")
@click.option("--audio", metavar="FILE", help="For the speed of an LLM that hears. [default: a tone]")
@click.option("--minutes", type=float, help="Run the sustained workload for so long. [default: 10]")
@click.option("--pause-s", type=float, metavar="S", help="For it, of an LLM: the pause between two turns.")
@click.option("--fps", type=float, help="For it, of another model: the frame rate. [default: flat out]")
@device_option
@engine_options
@click.option("--fixed-performance", is_flag=True, default=None, help="Hold Android's fixed-performance mode.")
@click.option("--reinstall", is_flag=True, default=None, help="Uninstall an ExecuServe that --apk can't replace.")
@click.option("--force-fit", is_flag=True, default=None, help="Run a model that is predicted not to fit.")
@click.option("--workload", multiple=True, help="Such as speed, smoke, gsm8k, or a file of your own.")
@click.option("--rows", type=int, help="Rows of each workload; for speed, repetitions. [default: all]")
@click.option("--replicates", type=int, help="Jobs for each workload. A median gets its interval from five up.")
@click.option("--precision", metavar="SHARE", help="Add jobs until the headline times are this exact, as in 2%.")
@click.option("--max-replicates", type=int, help="The most jobs that --precision may ask for. [default: 32]")
@click.option("--track", multiple=True, metavar="NAME", help="Run only this track of the plan.")
@click.option(
    "--threads",
    multiple=True,
    metavar="N",
    help="A count, `app` for an app's, or several as in 1,2,4. [default: one for each physical performance core]",
)
@click.option("--max-memory-mib", type=float, metavar="MIB", help="A limit on each model's peak memory.")
@click.option("--max-first-token-ms", type=float, metavar="MS", help="A limit on the wait for the first token.")
@click.option("--min-decode-tps", type=float, metavar="RATE", help="The least decode rate, in tokens a second.")
@click.option("--max-energy-mj", type=float, metavar="MJ", help="A limit on the energy of a token or an execution.")
@click.option("--min-score", metavar="SHARE", help="The least share of right answers, as in 80%.")
@click.option("--enforce-limits", is_flag=True, default=None, help="Exit with 3 if a model misses a limit.")
@click.option("--label", metavar="TEXT", help="A commit or a version, for `history`.")
@details_option
@click.option("--max-device-minutes", type=float, help="The ceiling for paid devices.")
@project_option
@click.option("--dry-run", is_flag=True, help="Show the grid, what is cached and the worst case; measure nothing.")
@click.option("--fresh", is_flag=True, help="Measure one more replicate of what is cached.")
@store_option
@data_dir_option
@json_option
def run(as_json: bool, details: bool, **flags: Any) -> None:
    """Benchmark models, and write a report.

    PLAN is a YAML file or the name of a shipped plan; without one, a small plan measures SmolLM2-135M. Flags replace
    what the plan says. --model, --device, --workload, --method and --runtime can be repeated.
    """
    try:
        result = api.run(**given(flags))
    except IncompleteRunError as error:
        result = error.outcome
    if as_json:
        print_json(result.as_json())
    else:
        if isinstance(result.error, GateError):
            say(str(result.error))
        _show(result.outcome, details)
    if result.error:
        raise result.error


def _show(outcome: "Outcome", details: bool) -> None:
    from execubench.pipeline.outcome import cost_lines, grid_table
    from execubench.report.names import as_shown
    from execubench.report.overview import print_summary
    from execubench.report.tables import print_table

    if outcome.summary:
        print_summary(as_shown(outcome.summary, outcome.store.file_names()), details)
    else:
        print_table(grid_table(outcome))
        if outcome.blockers:
            say("\nThese block a paid run. The work that needs them is costed from usual prompt sizes:")
            say("".join(f"- {blocker}\n" for blocker in outcome.blockers))
        say("\n".join(cost_lines(outcome)))
    states = Counter(job["state"].replace("_", " ") for job in outcome.jobs)
    say(f"Jobs: {', '.join(f'{count} {state}' for state, count in states.items()) or 'none'}")
    if outcome.used_minutes:
        say(f"Device minutes used{' in rehearsal, unpaid' * outcome.is_rehearsal}: {outcome.used_minutes:,.2f}")
    if outcome.results:
        say(f"Report: {outcome.results / 'report.html'}")


@click.command()
@click.option("--port", type=click.IntRange(1, 65535), default=4200, show_default=True)
@click.option("--scan-cron", metavar="CRON", help="When to scan the Hub, in UTC, or `off`. [default: 17 3 * * *]")
@click.option("--org", "organisation", metavar="NAME", help="The organisation to scan. [default: experimentalmachines]")
@click.option("--benchmark-new", is_flag=True, help="After each scan, benchmark new files on this machine.")
@store_option
def ui(port: int, scan_cron: str | None, organisation: str | None, benchmark_new: bool, store: Path) -> None:
    """Start Prefect's UI with a worker and every deployment, until Ctrl-C. `run` then reports to it."""
    from execubench.flows.serving.deployments import NIGHTLY, deployments
    from execubench.flows.serving.settings import configure_prefect
    from execubench.models.inventory.pins import DEFAULT_ORGANISATION, checked_organisation
    from execubench.store.opening import open_store

    configure_prefect(verbose=debugging())
    from execubench.flows.serving.ui import checked_cron, serve_ui

    cron = None if (scan_cron or "").lower() == "off" else checked_cron(scan_cron or NIGHTLY)
    nightly = {
        "organisation": checked_organisation(organisation or DEFAULT_ORGANISATION),
        "benchmark_new": benchmark_new,
    }
    with suppress(KeyboardInterrupt):
        serve_ui(port, deployments(open_store(store).address, cron, **nightly), lambda url: say(f"Prefect's UI: {url}"))


COMMANDS = (run, ui)
