"""The published exports that execubench knows by name: those that a scan put in the store, then the shipped ones."""

import re
from dataclasses import dataclass
from functools import cache
from pathlib import Path

from pydantic import ValidationError

from execubench.common.files import MIB, read_user_text
from execubench.common.locations import packaged
from execubench.errors import ExecubenchError
from execubench.schemas.base import first_problem
from execubench.schemas.inventory import Inventory, ModelPin

DEFAULT = "default"
DEFAULT_MODEL = "SmolLM2-135M-Instruct-8da4w-gptq-8k"
DEFAULT_ORGANISATION = "experimentalmachines"
SHIPPED = "shipped"
INVENTORY_LIMIT = 64 * MIB


@dataclass(frozen=True)
class Entry:
    name: str
    """What --model takes."""
    pin: ModelPin
    inventory: str
    """The path of the file that holds the pin, or ``shipped``."""

    def as_json(self) -> dict[str, object]:
        return {"name": self.name, "inventory": self.inventory, **self.pin.model_dump(mode="json")}


def inventory_path(store: Path, organisation: str) -> Path:
    return store / "inventory" / f"{checked_organisation(organisation).lower()}.json"


def checked_organisation(name: str) -> str:
    if not re.fullmatch(r"[A-Za-z0-9][\w.-]{0,95}", name.strip(), re.ASCII):
        raise ExecubenchError(f"{name!r} is not an organisation's name. Give it alone, as in {DEFAULT_ORGANISATION}.")
    return name.strip()


def read_inventory(path: Path) -> Inventory:
    try:
        return Inventory.model_validate_json(read_user_text(path, INVENTORY_LIMIT))
    except ValidationError as error:
        raise ExecubenchError(
            f"{path} is not an inventory ({first_problem(error)}). "
            "Fix it, or move it away and run `execubench models scan`."
        ) from None


@cache
def shipped_inventory() -> Inventory:
    return read_inventory(packaged("data", "models", "xnnpack.json"))


def entries_in(path: Path) -> list[Entry]:
    return [Entry(pin.name, pin, str(path)) for pin in read_inventory(path).files]


def known_entries(store: Path | None = None) -> list[Entry]:
    """List the models that have names.

    A scanned pin hides the shipped ones of its name and of its repository. The shipped default model then stays, as
    ``default``.
    """
    paths = sorted(store.expanduser().glob("inventory/[!.]*.json")) if store else []
    entries = [entry for path in paths for entry in entries_in(path)]
    scanned = {entry.name.casefold() for entry in entries}
    repos = {entry.pin.repo.casefold() for entry in entries}
    for pin in shipped_inventory().files:
        if pin.name.casefold() not in scanned and pin.repo.casefold() not in repos:
            entries.append(Entry(pin.name, pin, SHIPPED))
        elif pin.name == DEFAULT_MODEL:
            entries.append(Entry(DEFAULT, pin, SHIPPED))
    return entries


def pin_named(name: str, store: Path | None = None) -> ModelPin | None:
    """Find a pin by its name, or as MODEL@8k or MODEL@largest for a model's XNNPACK export with that window."""
    if name.strip().casefold() == DEFAULT:
        return _default_pin(store)
    entries = known_entries(store)
    pins = [entry.pin for entry in entries if entry.name.casefold() == name.strip().casefold()]
    pins = pins or _by_window(name, [entry.pin for entry in entries if entry.name != DEFAULT])
    if len({pin.content for pin in pins}) > 1:
        addresses = ", ".join(pin.address for pin in pins)
        raise ExecubenchError(f"{name} is the name of different files. Give one of their addresses: {addresses}")
    return next(iter(pins), None)


def _default_pin(store: Path | None) -> ModelPin:
    """Return the shipped default model. A scan that finds the same bytes verifies it."""
    (shipped,) = (pin for pin in shipped_inventory().files if pin.name == DEFAULT_MODEL)
    return next((entry.pin for entry in known_entries(store) if entry.pin.content == shipped.content), shipped)


def _by_window(name: str, pins: list[ModelPin]) -> list[ModelPin]:
    model, _, window = name.strip().casefold().partition("@")
    own = [pin for pin in pins if pin.backend == "xnnpack" and pin.repo.casefold().endswith(f"/{model}-executorch")]
    largest = max((pin.window for pin in own), default=0)
    return [pin for pin in own if window == f"{pin.window / 1024:g}k" or (window, pin.window) == ("largest", largest)]


def newer_export(pin: ModelPin, store: Path) -> ModelPin | None:
    """Return the export that has taken a pin's place, if one has."""
    alike = [entry.pin for entry in known_entries(store) if entry.pin.role == pin.role and entry.name != DEFAULT]
    if any(each.content == pin.content for each in alike):
        return None
    return min(alike, key=lambda each: each.name != pin.name, default=None)


def pin_with_hash(sha256: str, store: Path | None = None) -> ModelPin | None:
    pins = [*(entry.pin for entry in known_entries(store)), *shipped_inventory().files]
    return next((pin for pin in pins if pin.sha256 == sha256), None)
