"""execubench from Python: `run`, `compare`, `inspect` and `load`. The command line is a layer over these.

Their keywords are the commands' flags, and a flag that can be repeated takes one value or several. Nothing is printed.
Each function imports what it needs when it is called, so that no refusal waits for pyarrow or Prefect.
"""

from __future__ import annotations

import json
import logging
import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from importlib import import_module
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeAlias

from execubench.api.results import ComparisonResult, Inspection, RunResult
from execubench.errors import ExecubenchError, IncompleteRunError

if TYPE_CHECKING:
    from execubench.pipeline.benchmark import PlannedRun
    from execubench.pipeline.sweep import PlannedSweep
    from execubench.schemas.comparison import ComparePlan, ComparisonResults
    from execubench.schemas.plan import Plan
    from execubench.store.base import Store

__all__ = ["ComparisonResult", "Inspection", "RunResult", "compare", "inspect", "load", "run"]

log = logging.getLogger("execubench")

Name: TypeAlias = str | os.PathLike[str]
Names: TypeAlias = Name | Iterable[Name]
# As 0.05 or "5%".
Share: TypeAlias = float | str

DEFAULT_STORE = "execubench-store"
PROJECT_VARIABLE = "EXECUBENCH_PROJECT_ARN"
MAX_WINDOW = 2**31 - 1
# The flags that can be repeated, each with its name in a plan, and then those that take a list in one value.
REPEATED = {"data": "data"} | {
    name: f"{name}s" for name in ("model", "input", "size", "device", "runtime", "workload", "track", "skip_gate")
}
SEVERAL = REPEATED | {name: name for name in ("method", "threads", "looks")}
EXISTING_FILES = ("tokenizer", "chat_template", "input", "aar", "apk", "runner", "qnn_library")
NOT_IN_A_PLAN = ("rehearse_on", "project_arn", "dry_run", "fresh", "store", "data_dir")


def run(
    plan: Name | Plan | None = None,
    *,
    model: Names | None = None,
    tokenizer: Name | None = None,
    chat_template: Name | None = None,
    method: Names | None = None,
    input: Names | None = None,
    size: int | str | Iterable[int | str] | None = None,
    reference: Name | None = None,
    max_kl: float | None = None,
    min_cosine: float | None = None,
    profile: bool | None = None,
    profile_at: int | None = None,
    language: str | None = None,
    image: Name | None = None,
    audio: Name | None = None,
    minutes: float | None = None,
    pause_s: float | None = None,
    fps: float | None = None,
    device: Names | None = None,
    engine: str | None = None,
    aar: Name | None = None,
    apk: Name | None = None,
    apk_sha256: str | None = None,
    runner: Name | None = None,
    runtime: Names | None = None,
    fixed_performance: bool | None = None,
    reinstall: bool | None = None,
    force_fit: bool | None = None,
    workload: Names | None = None,
    rows: int | None = None,
    replicates: int | None = None,
    precision: Share | None = None,
    max_replicates: int | None = None,
    track: Names | None = None,
    threads: int | str | Iterable[int | str] | None = None,
    max_memory_mib: float | None = None,
    max_first_token_ms: float | None = None,
    min_decode_tps: float | None = None,
    max_energy_mj: float | None = None,
    min_score: Share | None = None,
    enforce_limits: bool | None = None,
    label: str | None = None,
    max_device_minutes: float | None = None,
    rehearse_on: str | None = None,
    project_arn: str | None = None,
    dry_run: bool = False,
    fresh: bool = False,
    store: Name | None = None,
    data_dir: Name | None = None,
) -> RunResult:
    """Benchmark models and write a report, as `execubench run` does. ``plan`` is a file, a shipped name or a `Plan`.

    A missed limit or a failed job is in the result's ``exit_code`` and ``error``. Input that leaves nothing to measure
    raises `ExecubenchError`.
    """
    flags = _spelled(locals())
    from execubench.devices.registry import checked_device
    from execubench.pipeline.benchmark import planned_run
    from execubench.plans.load import plan_from_flags

    with _calling(project_arn) as warnings:
        checked = plan_from_flags(flags.pop("plan", None), is_rehearsal=bool(rehearse_on), **flags)
        given = (_store(store), _data_folder(data_dir), fresh, dry_run, rehearse_on and checked_device(rehearse_on))
        outcome = _answer(planned_run(checked, *given), "benchmark", may_measure=not dry_run)
    result = RunResult(outcome, folder=outcome.results, error=outcome.error(), warnings=warnings)
    if result.error and not outcome.grid.jobs:
        raise IncompleteRunError(result, result.error)
    return result


def compare(
    a: Name | None = None,
    b: Name | None = None,
    *,
    plan: Name | ComparePlan | None = None,
    model: Names | None = None,
    tokenizer: Name | None = None,
    chat_template: Name | None = None,
    method: str | None = None,
    input: Names | None = None,
    size: int | str | None = None,
    device: Names | None = None,
    engine: str | None = None,
    threads: int | str | None = None,
    margin: Share | None = None,
    prefill_margin: Share | None = None,
    decode_margin: Share | None = None,
    memory_margin: Share | None = None,
    accuracy_margin: Share | None = None,
    size_margin: Share | None = None,
    perplexity_margin: Share | None = None,
    energy_margin: Share | None = None,
    tolerance: float | None = None,
    min_cosine: float | None = None,
    min_agreement: Share | None = None,
    skip_gate: Names | None = None,
    design: str | None = None,
    looks: int | str | Iterable[int] | None = None,
    executions: int | None = None,
    prompt_tokens: int | None = None,
    steps: int | None = None,
    turn_steps: int | None = None,
    workload: Names | None = None,
    rows: int | None = None,
    minutes: float | None = None,
    profile: bool = False,
    require_identical: bool = False,
    reinstall: bool = False,
    fixed_performance: bool = False,
    max_device_minutes: float | None = None,
    rehearse_on: str | None = None,
    project_arn: str | None = None,
    fresh: bool = False,
    store: Name | None = None,
    data_dir: Name | None = None,
) -> ComparisonResult:
    """Measure the candidate ``b`` beside the baseline ``a``, as `execubench compare run` does.

    A regression, an open verdict or a model that can't be compared is in the result's ``exit_code`` and ``error``.
    """
    flags = _spelled(locals())
    from execubench.compare.load import plan_from_flags
    from execubench.devices.registry import checked_device
    from execubench.pipeline.sweep import planned_sweep

    with _calling(project_arn) as warnings:
        checked = plan_from_flags(**flags)
        given = (_store(store), _data_folder(data_dir), fresh, rehearse_on and checked_device(rehearse_on))
        compared = _answer(planned_sweep(checked, *given), "compare")
    return _judged(compared.results, compared.folder, warnings)


def inspect(
    file: Name,
    *,
    data: Names | None = None,
    window: int | None = None,
    device: Names | None = None,
    engine: str | None = None,
    qnn_library: Name | None = None,
    store: Name | None = None,
) -> Inspection:
    """Say what a `.pte` holds and how much memory it will need, as `execubench inspect` does."""
    qnn_library = qnn_library or os.environ.get("EXECUBENCH_QNN_LIBRARY") or None
    flags = _spelled(locals())
    from execubench.engines.registry import find_engine
    from execubench.inspection.facts import inspect_file

    if window is not None and not (type(window) is int and 1 <= window <= MAX_WINDOW):
        raise ExecubenchError(f"--window: give a whole number from 1 to {MAX_WINDOW}, not {window!r}.")
    with _calling():
        address = _store_address(store)
        root = _store(address).root if "://" in address else Path(address).expanduser()  # A store would load pydantic.
        with_tokenizer = bool(engine and find_engine(engine).holds_tokenizer)
        library = Path(flags["qnn_library"]) if qnn_library else None
        found = inspect_file(flags["file"], flags.get("data", ()), window, root, with_tokenizer, library)
        if device:
            from execubench.inspection.fit import fits  # It loads pydantic, which reading a file does not need.

            found["devices"] = fits(found, flags["devices"], root)
    return Inspection(json.loads(json.dumps(found)))  # With lists for tuples, as the command prints it.


def load(results: Name = "latest", *, store: Name | None = None) -> RunResult | ComparisonResult:
    """Open a finished run or comparison: its folder, its id, or `latest`. Files that break its seal are refused."""
    from execubench.analysis.stages import require_none
    from execubench.pipeline.outcome import Outcome
    from execubench.schemas.comparison import ComparisonResults
    from execubench.schemas.grid import Grid
    from execubench.schemas.summary import Summary
    from execubench.store.base import COMPARISON, GRID, PUBLICATION, SUMMARY
    from execubench.store.opening import store_of
    from execubench.store.records import read_record, seal_problems

    with _calling() as warnings:
        folder = _store(store).find_results(str(Path(results).expanduser()))
        if (folder.parents[1] / PUBLICATION).exists():
            raise ExecubenchError("That is a published folder. Read its Parquet files, after `execubench verify`.")
        require_none(seal_problems(folder), "Restore the files, or run the plan again.")
    if (folder / COMPARISON).exists():
        return _judged(read_record(folder / COMPARISON, ComparisonResults), folder, warnings)
    grid, summary = read_record(folder / GRID, Grid), read_record(folder / SUMMARY, Summary)
    outcome = Outcome(grid, store_of(folder), device_minutes=None, summary=summary, used_minutes=None)
    return RunResult(outcome, folder=folder, error=outcome.error(), warnings=warnings)


def _judged(results: ComparisonResults, folder: Path, warnings: Sequence[str]) -> ComparisonResult:
    from execubench.compare.gates import conclusion_of, with_gates

    judged = with_gates(results)  # An earlier release had fewer.
    return ComparisonResult(judged, folder=folder, error=conclusion_of(judged).error, warnings=warnings)


def _answer(planning: AbstractContextManager[PlannedRun | PlannedSweep], flow: str, may_measure: bool = True) -> Any:
    """Plan, and answer from the store. Only what must be measured takes a Prefect server and a flow."""
    from execubench.flows.serving.server import PrivateServer, prefect_server

    with PrivateServer() as server, ExitStack() as stack:
        with server.started_if_slow() if may_measure else nullcontext():
            planned = stack.enter_context(planning)
        if stored := planned.stored_outcome():
            return stored
        with prefect_server(module := f"execubench.flows.{flow}", server):
            try:
                return import_module(module).measure_planned(planned)
            except IncompleteRunError as error:
                return error.outcome


@contextmanager
def _calling(project_arn: str | None = None) -> Iterator[list[str]]:
    """Collect a call's warnings, which would otherwise be printed."""
    warnings = list[str]()
    handler = logging.Handler(logging.WARNING)
    handler.emit = lambda record: warnings.append(record.getMessage())  # type: ignore[method-assign]
    with ExitStack() as stack:
        log.addHandler(handler)
        stack.callback(log.removeHandler, handler)
        if project_arn:  # It holds the account's number, which Prefect would keep among a flow's parameters.
            stack.callback(os.environ.__setitem__, PROJECT_VARIABLE, os.environ.get(PROJECT_VARIABLE, ""))
            os.environ[PROJECT_VARIABLE] = project_arn
        yield warnings


def _spelled(keywords: Mapping[str, Any]) -> dict[str, Any]:
    """Return the keywords that were given and that shape a plan, as the command line would have parsed them."""
    flags = {}
    for name, given in keywords.items():
        if given is None or name in NOT_IN_A_PLAN:
            continue
        several = name in SEVERAL and isinstance(given, Iterable) and not isinstance(given, str)
        values = tuple(_value(name, each) for each in (given if several else [given]))
        if not values:  # Such as a pattern that matched no file. The default would run in its place.
            raise ExecubenchError(f"{name} is empty. Give a value, or leave it out.")
        flags[SEVERAL.get(name, name)] = values if several or name in REPEATED else values[0]
    return flags


def _value(name: str, given: Any) -> Any:
    if name not in EXISTING_FILES:
        return str(Path(given).expanduser()) if isinstance(given, os.PathLike) else given
    if not (file := Path(given).expanduser()).exists():
        raise ExecubenchError(f"--{name.replace('_', '-')}: {given} does not exist.")
    # A tokenizer's kind is told by its name, which a link in the Hub's cache would lose.
    return str(file if name in ("tokenizer", "chat_template") else file.resolve())


def _store_address(given: Name | None) -> str:
    return os.fspath(given or os.environ.get("EXECUBENCH_STORE") or DEFAULT_STORE)


def _store(address: Name | None) -> Store:
    from execubench.store.opening import open_store

    store = open_store(_store_address(address))
    if store.root.is_file():
        raise ExecubenchError(f"--store: {store.root} is a file. Name a folder.")
    return store


def _data_folder(name: Name | None) -> Path | None:
    if not (name := name or os.environ.get("EXECUBENCH_DATA_DIR")):
        return None
    if not (folder := Path(name).expanduser()).is_dir():
        raise ExecubenchError(f"--data-dir: {name} is no folder.")
    return folder.absolute()
