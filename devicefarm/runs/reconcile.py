"""Settles what a process that was killed has left in the ledger, and deletes from AWS what is no longer needed."""

import time
from collections.abc import Collection, Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field

from execubench.devicefarm.aws.api import Farm, Json, NotFoundError
from execubench.devicefarm.aws.site import Site
from execubench.devicefarm.budget.ledger import LedgerFile, live_workers, watched_runs
from execubench.devicefarm.runs.steps import LedgerSession, RunSteps, age_s, stop_runs
from execubench.errors import ExecubenchError, choices_hint
from execubench.schemas.farm import Ledger, PaidRun
from execubench.store.base import Store
from execubench.store.records import seal_problems

# A run can queue for a day, so one that was taken not to exist is looked for that long.
DOUBT_S = 26 * 3600


@dataclass(frozen=True)
class Adopted:
    names: list[str]
    ending: list[str]
    """Those that have ended or were stopped, and can be collected now."""


def statement(runs: Sequence[PaidRun], site: Site, store: Store) -> Json:
    """Describe some runs and the ledger's totals, without ARNs, which hold the account's number."""
    every = LedgerFile(store, site.rehearsal).read().runs.values()
    return {
        "runs": [
            run.model_dump(include={"name", "state", "result", "problems"}) | {"minutes": run.minutes} for run in runs
        ],
        "used_minutes": sum(run.minutes for run in every if run.state in ("settled", "pulled")),
        "reserved_minutes": sum(run.minutes for run in every if run.state not in ("settled", "pulled")),
    }


def adopt_orphans(session: LedgerSession, names: Collection[str], stop: bool) -> Adopted:
    """Take over those of these runs that no live process looks after. They go on, unless ``stop``."""
    steps = session.steps
    found = list(_late_arrivals(steps, names))
    found += [steps.adopt(run) for run in _orphans(steps.ledger_file.read(), names)]
    ours = {run.name: run for run in found if run.owner == steps.worker}
    steps.ledger_file.update(lambda ledger: session.watch(ledger, ours))
    if stop:
        stop_runs(steps, ours.values(), "the process that scheduled it has gone")
    return Adopted(list(ours), [name for name in ours if _is_ending(steps, name, stop)])


def has_open_runs(store: Store) -> bool:
    return any(run.is_open for run in LedgerFile(store, Site.from_environment().rehearsal).read().runs.values())


def stop_runs_of(flow_run: str, store: Store, only_dead: bool = False) -> list[str]:
    """Stop a flow run's paid runs, perhaps from another process. Return the names of all that it waited for.

    With ``only_dead``, those of a retry that is going are spared.
    """
    site = Site.from_environment()
    steps = RunSteps(Farm(site), LedgerFile(store, site.rehearsal), "-")
    ledger = steps.ledger_file.read()
    owners = {name for name, worker in ledger.workers.items() if worker.flow_run == flow_run}
    owners -= live_workers(ledger) if only_dead else set()
    stop_runs(steps, (run for run in ledger.runs.values() if run.owner in owners), "its flow run has ended")
    runs = steps.ledger_file.read().runs.values()
    if going := [run.name for run in runs if run.owner in owners and run.may_be_running and not run.stopped_because]:
        raise ExecubenchError(f"{', '.join(going)} could not be stopped. Try again, or use the AWS console.")
    return [name for owner in sorted(owners) for name in ledger.workers[owner].runs]


def is_in_doubt(run: PaidRun) -> bool:
    """Say whether a run that was taken not to exist may still show up."""
    return run.state == "void" and run.sent is not None and age_s(run) < DOUBT_S


def _orphans(ledger: Ledger, names: Collection[str]) -> list[PaidRun]:
    live = live_workers(ledger)
    runs = (ledger.runs[name] for name in names if name in ledger.runs)
    return [run for run in runs if run.is_open and run.state != "reserved" and run.owner not in live]


def _late_arrivals(steps: RunSteps, names: Collection[str]) -> Iterable[PaidRun]:
    """Stop the void runs that have shown up after all. Their work may have been reserved again since."""
    for run in steps.ledger_file.read().runs.values():
        if run.name in names and is_in_doubt(run) and (run := steps.look_up(run)).state == "scheduled":
            steps.stop(run, "it appeared after it had been given up")
            yield steps.adopt(run)


def _is_ending(steps: RunSteps, name: str, stop: bool) -> bool:
    run = steps.ledger_file.read().runs[name]
    if run.state == "sending":
        while (run := steps.look_up(run)).state == "sending":  # It is given up once it is overdue.
            time.sleep(steps.farm.site.patience.poll)
        if stop:
            stop_runs(steps, [run], "the process that scheduled it has gone")
    if run.state == "scheduled":
        run = steps.poll(run)[0]
    return run.state == "settled" or (run.state == "scheduled" and (stop or bool(run.stopped_because)))


def give_up_runs(steps: RunSteps, names: Sequence[str]) -> None:
    """Stop and close runs that can't be pulled, which frees their work."""
    ledger = steps.ledger_file.read()
    stuck = [run.name for run in _orphans(ledger, ledger.runs) if run.arn]
    for name in names:
        if name not in stuck:
            hint = choices_hint(name, stuck) if stuck else "There is none."
            raise ExecubenchError(f"{name} is no open run that was left behind. {hint}")
        stop_runs(steps, [ledger.runs[name]], "it was given up")
        steps.ledger_file.move(name, "give_up", problems=["It was given up."])


@dataclass
class Cleaned:
    runs: list[str] = field(default_factory=list)
    uploads: int = 0
    kept: dict[str, str] = field(default_factory=dict)
    """Runs that stay in AWS, and why."""


def clean(site: Site, store: Store, dry_run: bool = False) -> Cleaned:
    """Delete the runs and uploads that this store's ledger made and no longer needs."""
    farm = Farm(site)
    ledger_file = LedgerFile(store, site.rehearsal)
    cleaned = Cleaned()
    ledger = ledger_file.read()
    watched = watched_runs(ledger)
    runs = [run for run in ledger.runs.values() if not run.cleaned]
    needed = {arn for run in runs if run.is_open or run.name in watched for arn in run.uploads}
    uploads = {arn for run in runs for arn in run.uploads} - needed
    cleaned.uploads = len(uploads)
    for arn in () if dry_run else sorted(uploads):
        with suppress(NotFoundError):
            farm.call("delete_upload", arn=arn)
    for run in (run for run in runs if run.arn):
        if why := _why_keep(run, store):
            cleaned.kept[run.name] = why
            continue
        cleaned.runs.append(run.name)
        if not dry_run:
            with suppress(NotFoundError):
                farm.call("delete_run", arn=run.arn)
            ledger_file.amend(run.name, cleaned=not needed & set(run.uploads))
    return cleaned


def _why_keep(run: PaidRun, store: Store) -> str | None:
    if run.is_open:
        return "It has not been pulled."
    for shard in run.claims:
        if problems := seal_problems(store.folder(shard.folder)):
            return f"Its logs may explain what the store lacks: {problems[0]}"
    return None
