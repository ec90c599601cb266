"""Everything that stands between a plan and a paid run, found without calling AWS."""

from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from execubench.devicefarm.aws.api import has_credentials
from execubench.devicefarm.aws.site import Site
from execubench.devicefarm.budget.estimate import estimate
from execubench.devicefarm.target import FARM_PLATFORM
from execubench.devices.registry import kind_of
from execubench.engines.choice import choose_engines
from execubench.errors import ExecubenchError
from execubench.models.inventory.pins import pin_named
from execubench.plans.tracks import all_devices, tracks_of
from execubench.schemas.plan import Plan
from execubench.store.base import Store
from execubench.workloads.registry import names_a_file
from execubench.workloads.sources import find_source, source_pins


def blockers(plan: Plan, site: Site, store: Store, data_dir: Path | None) -> list[str]:
    parts = [each for _, each in tracks_of(plan)]
    workloads = dict.fromkeys(entry.name for each in parts for entry in each.workloads)
    return [
        *_account(plan, site),
        *_ceiling(plan, store),
        *_engine(plan, "contract" in workloads),
        *(
            why
            for model in dict.fromkeys(e.model for each in parts for e in each.models)
            for why in _model(model, store)
        ),
        *(why for workload in workloads for why in _data(workload, data_dir)),
    ]


def _account(plan: Plan, site: Site) -> Iterator[str]:
    if "farm" not in map(kind_of, all_devices(plan)):
        yield "The plan names no phone in Device Farm. Add one, as in `devices: farm:tier-a`."
    try:
        _ = site.project
    except ExecubenchError as error:
        yield str(error)
    if not site.rehearsal and not has_credentials():
        yield "No AWS credentials were found; an instance's role is not looked for. Run `aws configure` or log in."


def _ceiling(plan: Plan, store: Store) -> Iterator[str]:
    minutes = estimate(plan, store)["device_minutes"]
    ceiling = plan.max_device_minutes
    if ceiling is None:
        yield f"The plan has no ceiling. Set max_device_minutes; its estimate is {minutes:,}."
    elif minutes > ceiling:
        yield f"The estimate of {minutes:,} minutes is over the ceiling of {ceiling:,g}. Raise it, or cut the plan."


def _engine(plan: Plan, checks_contract: bool) -> list[str]:
    try:
        choices = choose_engines(plan, FARM_PLATFORM)
    except ExecubenchError as error:
        return [str(error)]
    return [why for choice in choices for why in choice.engine.blockers(plan, checks_contract)]


def _model(spelling: str, store: Store) -> Iterator[str]:
    with suppress(OSError):
        if spelling.startswith("hf://") or Path(spelling).expanduser().is_file():
            return
    try:
        pin = pin_named(spelling, store.root)
    except ExecubenchError as error:
        yield str(error)
        return
    if pin is None:
        yield f"{spelling} is neither a file nor pinned in the inventory. Run `execubench models scan`."
    elif not pin.verified:
        yield f"The pin of {spelling} is not verified. Run `execubench models scan`, and name a file that it lists."


def _data(workload: str, data_dir: Path | None) -> Iterator[str]:
    if names_a_file(workload) and not Path(workload).is_file():
        yield f"{workload} is not a file. Check its path."
    if (name := workload.partition(":")[0]) in source_pins():
        try:
            find_source(name, data_dir)
        except ExecubenchError as error:
            yield str(error)
