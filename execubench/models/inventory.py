"""The published exports that execubench knows by name."""

from functools import cache

from execubench.locations import packaged
from execubench.schemas.inventory import Inventory, ModelPin
from execubench.store.records import read_record

DEFAULT_MODEL = "SmolLM2-135M-Instruct-8da4w-gptq-8k"


@cache
def shipped_inventory() -> Inventory:
    return read_record(packaged("data", "models", "xnnpack.json"), Inventory)


def pin_named(name: str) -> ModelPin | None:
    return next((pin for pin in shipped_inventory().files if pin.name.casefold() == name.casefold()), None)


def pin_with_hash(sha256: str) -> ModelPin | None:
    return next((pin for pin in shipped_inventory().files if pin.sha256 == sha256), None)
