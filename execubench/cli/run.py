"""``execubench run``"""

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
    details_option,
    json_option,
    print_json,
    say,
    store_option,
)

if TYPE_CHECKING:
    from execubench.pipeline.outcome import Outcome

WORKLOAD_FLAGS = ("rows", "replicates", "max_kl", "profile", "profile_at", "language")
LIMIT_FLAGS = ("max_memory_mib", "max_first_token_ms", "min_decode_tps", "min_score", "enforce")
PROFILED_SHAPE = {"prompt_tokens": 128, "steps": 64}
ENGINE_FILE = click.Path(exists=True, dir_okay=False, resolve_path=True)
engine_option = click.option(
    "--engine",
    metavar="NAME",
    help="builtin, python, execuserve, llama_main or executor_runner. [default: builtin, if it can run the model]",
)
ENGINE_OPTIONS = (
    engine_option,
    click.option("--apk", type=ENGINE_FILE, help="ExecuServe, to install on phones and run models with."),
    click.option("--apk-sha256", metavar="HASH", help="Refuse any other build of ExecuServe."),
    click.option(
        "--runner",
        type=click.Path(exists=True, resolve_path=True),
        help="llama_main, executor_runner or your build of execubench's runner, to run models with.",
    ),
    click.option(
        "--runtime", "runtimes", multiple=True, metavar="VERSION", help="ExecuTorch version. [default: pinned]"
    ),
)
device_option = click.option(
    "--device", "devices", multiple=True, help="host, adb, adb:SERIAL, farm:NAME or farm:tier-a. [default: host]"
)
project_option = click.option(
    "--project-arn", envvar="EXECUBENCH_PROJECT_ARN", show_envvar=True, help="The Device Farm project."
)


def engine_options(command: Callable[..., None]) -> Callable[..., None]:
    for option in reversed(ENGINE_OPTIONS):
        command = option(command)
    return command


@click.command()
@click.argument("plan_name", metavar="[PLAN]", required=False)
@click.option("--model", "models", multiple=True, help="A .pte file, an inventory name, or hf://repo@revision/file.")
@click.option(
    "--tokenizer", type=FILE, help="The model's tokenizer.json, tokenizer.model or tekken.json, if none lies beside it."
)
@click.option("--chat-template", type=FILE, help="A Jinja file or a tokenizer_config.json.")
@click.option("--method", multiple=True, help="For the tensor workload: a method, or `all`. [default: forward]")
@click.option("--input", "inputs", multiple=True, type=ENGINE_FILE, help="A .npy or raw file for each of its tensors.")
@click.option("--reference", help="The model's source: a checkpoint's folder or repository, a .pte, or saved outputs.")
@click.option("--max-kl", type=float, metavar="NATS", help="Exit with 3 if the fidelity workload's KL is higher.")
@click.option("--profile", is_flag=True, default=None, help="Show the time by operator, from a launch of its own.")
@click.option(
    "--profile-at", type=int, metavar="N", help="Profile an LLM's prefill of N tokens, and the step after it."
)
@click.option("--language", metavar="CODE", help="For the transcribe workload: what is spoken. [default: en]")
@device_option
@engine_options
@click.option("--fixed-performance", is_flag=True, default=None, help="Hold Android's fixed-performance mode.")
@click.option("--reinstall", is_flag=True, default=None, help="Uninstall an ExecuServe that --apk can't replace.")
@click.option("--force-fit", is_flag=True, default=None, help="Run a model that is predicted not to fit.")
@click.option("--workload", "workloads", multiple=True, help="Such as speed, smoke, gsm8k, or a file of your own.")
@click.option("--rows", type=int, help="Rows of each workload; for speed, repetitions. [default: all]")
@click.option("--replicates", type=int, help="Jobs for each workload. A median gets its interval from five up.")
@click.option("--precision", metavar="SHARE", help="Add jobs until the headline times are this exact, as in 2%.")
@click.option("--max-replicates", type=int, help="The most jobs that --precision may ask for. [default: 32]")
@click.option("--track", "tracks", multiple=True, metavar="NAME", help="Run only this track of the plan.")
@click.option(
    "--threads",
    multiple=True,
    metavar="N",
    help="A count, or several as in 1,2,4. [default: one for each physical performance core]",
)
@click.option("--max-memory-mib", type=float, metavar="MIB", help="A limit on each model's peak memory.")
@click.option("--max-first-token-ms", type=float, metavar="MS", help="A limit on the wait for the first token.")
@click.option("--min-decode-tps", type=float, metavar="RATE", help="The least decode rate, in tokens a second.")
@click.option("--min-score", metavar="SHARE", help="The least share of right answers, as in 80%.")
@click.option("--enforce-limits", "enforce", is_flag=True, default=None, help="Exit with 3 if a model misses a limit.")
@click.option("--label", metavar="TEXT", help="A commit or a version, for `history`.")
@details_option
@click.option("--max-device-minutes", type=float, help="The ceiling for paid devices.")
@project_option
@click.option("--dry-run", is_flag=True, help="Show the grid, what is cached and the worst case; measure nothing.")
@click.option("--fresh", is_flag=True, help="Measure one more replicate of what is cached.")
@store_option
@data_dir_option
@json_option
@debug_option
def run(project_arn: str | None, **flags: Any) -> None:
    """Benchmark models, and write a report.

    PLAN is a YAML file or the name of a shipped plan; without one, a small plan measures SmolLM2-135M. Flags replace
    what the plan says. --model, --device, --workload, --method and --runtime can be repeated.
    """
    if project_arn:  # It holds the account's number, which Prefect would keep among a flow's parameters.
        os.environ["EXECUBENCH_PROJECT_ARN"] = project_arn
    run_plan(**flags)


def run_plan(
    plan_name: str | None,
    store: Path,
    data_dir: Path | None,
    fresh: bool,
    dry_run: bool,
    as_json: bool,
    rehearse_on: str | None = None,
    fallback_device: str | None = None,
    details: bool = False,
    **flags: Any,
) -> None:
    from execubench.devices.registry import checked_device, kind_of
    from execubench.flows.serving.settings import configure_prefect
    from execubench.plans.assembly import all_devices
    from execubench.plans.load import DEFAULT_PLAN, checked_plan, load_plan, with_flags
    from execubench.store.opening import open_store

    every_workload = {name: flags.pop(name, None) for name in WORKLOAD_FLAGS}
    if every_workload["profile_at"]:
        every_workload["profile"] = True
    workloads = flags.pop("workloads")
    if not workloads and every_workload["profile"]:
        workloads = ["speed"]  # For a model that is no LLM, that becomes `tensor`.
        every_workload |= {} if plan_name else PROFILED_SHAPE
    elif not workloads and flags.get("reference") and not plan_name:
        workloads = ["fidelity"]
    plan = with_flags(
        load_plan(plan_name or DEFAULT_PLAN),
        models=flags.pop("models"),
        workloads=workloads,
        tracks=flags.pop("tracks"),
        keep_settings=plan_name is not None,
        every_model={name: (path := flags.pop(name)) and str(path) for name in ("tokenizer", "chat_template")}
        | {name: flags.pop(name) for name in ("method", "inputs", "reference")},
        every_workload=every_workload,
        protocol={"fixed_performance": flags.pop("fixed_performance")},
        limits={name: flags.pop(name, None) for name in LIMIT_FLAGS},
        settings=flags,
    )
    if fallback_device and "farm" not in map(kind_of, all_devices(plan)):
        plan = with_flags(plan, every_model={}, every_workload={}, settings={"devices": [fallback_device]})
    rehearse_on = rehearse_on and checked_device(rehearse_on)
    plan = checked_plan(plan)  # Before Prefect keeps it as the flow's parameter.
    configure_prefect(verbose=debugging())
    from execubench.flows.serving.server import prefect_server

    with prefect_server(preload="execubench.flows.benchmark"):
        from execubench.flows.benchmark import benchmark
        from execubench.flows.resilient import IncompleteRunError

        try:
            address = open_store(store).address
            outcome = benchmark(plan, address, data_dir and data_dir.absolute(), fresh, dry_run, rehearse_on)
        except IncompleteRunError as error:
            _show(error.outcome, as_json, details)
            raise
        _show(outcome, as_json, details)


def _show(outcome: "Outcome", as_json: bool, details: bool) -> None:
    from collections import Counter

    from execubench.pipeline.outcome import cost_lines, grid_table
    from execubench.report.answer import wide_rows
    from execubench.report.overview import print_summary, with_file_names
    from execubench.report.tables import print_table

    summary = outcome.summary and with_file_names(outcome.summary, outcome.store.file_names())
    if as_json:
        print_json(outcome.as_json() | {"ranking": wide_rows(summary) if summary else []})
        return
    if summary:
        print_summary(summary, details)
    else:
        print_table(grid_table(outcome))
        _show_blockers(outcome)
        say("\n".join(cost_lines(outcome)))
    states = Counter(job["state"].replace("_", " ") for job in outcome.jobs)
    say(f"Jobs: {', '.join(f'{count} {state}' for state, count in states.items()) or 'none'}")
    if outcome.used_minutes:
        say(f"Device minutes used{' in rehearsal, unpaid' * outcome.is_rehearsal}: {outcome.used_minutes:,.2f}")
    if outcome.results:
        say(f"Report: {outcome.results / 'report.html'}")


def _show_blockers(outcome: "Outcome") -> None:
    if outcome.blockers:
        say("\nThese block a paid run. The work that needs them is costed from usual prompt sizes:")
        say("".join(f"- {blocker}\n" for blocker in outcome.blockers))
