"""Everything that stands between a plan and a paid run, found without calling AWS."""

from collections.abc import Iterator
from pathlib import Path

from execubench.devicefarm.aws.api import has_credentials
from execubench.devicefarm.aws.site import Site
from execubench.devicefarm.budget.reservation import require_within
from execubench.devicefarm.target import FARM_PLATFORM
from execubench.devices.registry import kind_of
from execubench.engines.registry import choose_engines
from execubench.errors import ExecubenchError, UnavailableError, in_words
from execubench.models.inventory.pins import pin_named
from execubench.models.resolve import pinned_model, resolve_model
from execubench.pipeline.benchmark import planned_run
from execubench.plans.assembly import all_devices, tracks_of
from execubench.schemas.plan import ModelEntry, Plan
from execubench.store.base import Store
from execubench.workloads.registry import find_workload, names_a_file
from execubench.workloads.sources import find_source, source_pins


def blockers(plan: Plan, site: Site, store: Store, data_dir: Path | None) -> list[str]:
    parts = [each for _, each in tracks_of(plan)]
    workloads = dict.fromkeys(entry.name for each in parts for entry in each.workloads)
    models = {entry.model_dump_json(): entry for each in parts for entry in each.models}
    chatting = {entry.model_dump_json() for each in parts if _chats(each) for entry in each.models}
    found = [
        *_account(plan, site),
        *_ceiling(plan, store, data_dir),
        *(why for each in parts for why in _engine(each, "contract" in workloads)),
        *(why for key, entry in models.items() for why in _model(entry, key in chatting, store)),
        *(why for workload in workloads for why in _data(workload, data_dir)),
    ]
    return list(dict.fromkeys(found))


def _chats(track: Plan) -> bool:
    return any(find_workload(entry.name).uses_chat_template for entry in track.workloads)


def _account(plan: Plan, site: Site) -> Iterator[str]:
    if "farm" not in map(kind_of, all_devices(plan)):
        yield "The plan names no phone in Device Farm. Add one, as in `devices: farm:tier-a`."
    try:
        _ = site.project
    except ExecubenchError as error:
        yield str(error)
    if not site.rehearsal and not has_credentials():
        yield "No AWS credentials were found; an instance's role is not looked for. Run `aws login`."


def _ceiling(plan: Plan, store: Store, data_dir: Path | None) -> Iterator[str]:
    """Ask the gate, which holds the worst case against the ceiling, and not the estimate."""
    try:
        with planned_run(plan, store, data_dir, dry_run=True) as planned:
            if worst := planned.worst_case():
                require_within(worst, plan.max_device_minutes)
    except ExecubenchError as error:
        yield str(error)


def _engine(plan: Plan, checks_contract: bool) -> list[str]:
    try:
        choices = choose_engines(plan, FARM_PLATFORM)
    except ExecubenchError as error:
        return [str(error)]
    lacking = [f"{choice.blocker}." for choice in choices if choice.blocker]
    return lacking + [why for choice in choices for why in choice.engine.blockers(plan, checks_contract)]


def _model(entry: ModelEntry, needs_template: bool, store: Store) -> Iterator[str]:
    """Check a model's pin, and that its tokenizer and chat template can be had. No weights are downloaded."""
    spelling = entry.model
    if spelling.startswith("hf://"):
        return
    try:
        pin = None if Path(spelling).expanduser().is_file() else pin_named(spelling, store.root)
        if pin and not pin.verified:
            yield f"The pin of {spelling} is not verified. Run `execubench models scan`, and name a file that it lists."
        if not pin and not Path(spelling).expanduser().is_file():
            yield f"{spelling} is neither a file nor pinned in the inventory. Run `execubench models scan`."
            return
        model = pinned_model(entry, pin, None) if pin else resolve_model(entry, None, store.root)
    except (ExecubenchError, OSError) as error:
        yield in_words(error)
        return
    if isinstance(model.text_error, UnavailableError):
        yield str(model.text_error)
    if model.template_error and needs_template:
        yield str(model.template_error)


def _data(workload: str, data_dir: Path | None) -> Iterator[str]:
    if names_a_file(workload) and not Path(workload).is_file():
        yield f"{workload} is not a file. Check its path."
    if (name := workload.partition(":")[0]) in source_pins():
        try:
            find_source(name, data_dir)
        except ExecubenchError as error:
            yield str(error)
