"""A campaign keeps its models: a name goes on meaning the bytes that were first paid for, whatever a scan finds.

It keeps its engine too, though a version of ExecuTorch may get its AAR later.
"""

import logging
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path

from execubench.devicefarm.budget.ledger import LedgerFile
from execubench.devicefarm.target import FarmTarget
from execubench.engines.registry import ON_A_PHONE
from execubench.errors import ExecubenchError, GateError
from execubench.hub.files import parse_hf_url, resolve_revision
from execubench.models.inventory.pins import newer_export, pin_named
from execubench.plans.assembly import FindModel
from execubench.plans.rows import AnyModel
from execubench.schemas.farm import BookedModel, Ledger
from execubench.schemas.plan import ModelEntry

log = logging.getLogger(__name__)

NEWER = (
    "%s stays the file that was first booked under that name, so that nothing is paid twice. The name now has a newer "
    "export, %s. To measure that, name its address, or give the plan a new farm.campaign."
)


@dataclass
class CampaignModels:
    ledger_file: LedgerFile
    campaigns: Sequence[str]
    """Those that the plan belongs to. The first that knows a name decides."""
    _used: dict[str, BookedModel] = field(default_factory=dict)
    _lacking_aar: set[str] = field(default_factory=set)

    def default_engines(self, version: str) -> Sequence[str]:
        was_without = any(version in self._ledger.without_aar.get(each, ()) for each in self.campaigns)
        return ON_A_PHONE[1:] if was_without else ON_A_PHONE

    def with_booked_engine(self, target: FarmTarget, version: str) -> FarmTarget:
        """Take note of a target's engine, and say if it has it from the campaign."""
        if target.choice and self.default_engines(version) != ON_A_PHONE:
            return replace(target, choice=replace(target.choice, reason="as the campaign began"))
        if target.choice and target.choice.lacks_version:
            self._lacking_aar.add(version)
        return target

    def find(
        self, find_model: FindModel, entry: ModelEntry, backends: set[str] | None, store: Path, needs_file: bool
    ) -> AnyModel:
        """Find a model as the campaign knows it. A file of this machine is whatever its owner has made it."""
        spelling = entry.model
        is_address = spelling.startswith("hf://")
        if not is_address and Path(spelling).expanduser().is_file():
            return find_model(entry, backends, store, needs_file, None)
        booked = self._booked(self._ledger, spelling)
        if booked and _key(spelling) not in self._used and (newer := _newer(spelling, booked, store)):
            log.warning(NEWER, spelling, newer)
        if booked and is_address:
            entry = entry.model_copy(update={"model": booked.origin})
        model = find_model(entry, backends, store, needs_file, booked.pin if booked else None)
        if (origin := model.identity.origin).startswith("hf://"):
            self._used[_key(spelling)] = booked or BookedModel(origin=origin, pin=pin_named(spelling, store))
        return model

    def record(self, ledger: Ledger) -> None:
        """Write down what each name meant, unless the campaign knows it. Call it within the reservation."""
        for spelling, used in self._used.items():
            if (self._booked(ledger, spelling) or used).origin != used.origin:
                raise GateError(f"Another process has just booked another export as {spelling}. Run again.")
        for campaign in self.campaigns if self._lacking_aar else ():
            ledger.without_aar[campaign] = sorted({*self._lacking_aar, *ledger.without_aar.get(campaign, ())})
        for campaign in self.campaigns if self._used else ():
            ledger.models[campaign] = self._used | ledger.models.get(campaign, {})

    @cached_property
    def _ledger(self) -> Ledger:
        return self.ledger_file.read()

    def _booked(self, ledger: Ledger, spelling: str) -> BookedModel | None:
        return next(filter(None, (ledger.models.get(each, {}).get(_key(spelling)) for each in self.campaigns)), None)


def _key(spelling: str) -> str:
    return spelling if spelling.startswith("hf://") else spelling.strip().casefold()


def _newer(spelling: str, booked: BookedModel, store: Path) -> str | None:
    """Return the address that a name would mean today, if that is another."""
    if booked.pin:
        pin = newer_export(booked.pin, store)
        return pin.address if pin else None
    try:
        today = str(resolve_revision(parse_hf_url(spelling)))
    except ExecubenchError:  # The campaign needs no answer from the Hub to go on.
        return None
    return today if today != booked.origin else None
