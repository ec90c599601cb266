"""Everything that stands between a plan and a paid run, found without calling AWS."""

from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from execubench.devicefarm.api import has_credentials
from execubench.devicefarm.estimate import estimate
from execubench.devicefarm.site import Site
from execubench.devices.names import kind_of
from execubench.engines.execuserve.engine import ExecuServe
from execubench.errors import ExecubenchError
from execubench.models.inventory import pin_named
from execubench.plans.targets import phone_engine
from execubench.plans.tracks import all_devices, tracks_of
from execubench.schemas.plan import Plan
from execubench.store.local import Store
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
    minutes, ceiling = estimate(plan, store)["device_minutes"], plan.max_device_minutes
    if ceiling is None:
        yield f"The plan has no ceiling. Set max_device_minutes; its estimate is {minutes:,}."
    elif minutes > ceiling:
        yield f"The estimate of {minutes:,} minutes is over the ceiling of {ceiling:,g}. Raise it, or cut the plan."


def _engine(plan: Plan, checks_contract: bool) -> Iterator[str]:
    if not (plan.apk or plan.runner):
        yield "The plan has no engine. Name ExecuServe's APK as apk, or llama_main as runner."
        return
    try:
        engine = phone_engine(plan, None)
    except ExecubenchError as error:
        yield str(error)
        return
    if isinstance(engine, ExecuServe) and not plan.apk_sha256:
        yield f"The APK is not pinned. Set apk_sha256: {engine.build.sha256}"
    may_have_contract = isinstance(engine, ExecuServe) and not (
        engine.build.release and not engine.build.release.contract
    )
    if checks_contract and not may_have_contract:
        yield "The plan checks the benchmark contract, which this engine lacks. Use a build that has it."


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
