"""What makers publish about chips, phones and core designs."""

from collections.abc import Iterable
from datetime import date
from functools import cache
from typing import Annotated

from pydantic import Field

from execubench.common.locations import packaged_yaml
from execubench.schemas.base import Model, Positive, Text
from execubench.schemas.device import CoreClass, Implementer, PartNumber

Url = Annotated[str, Field(pattern=r"^https://\S+$")]

GIB = 2**30
# Firmware keeps some RAM from the kernel. The least share seen in MemTotal is 84%, on a phone with 4 GB.
LEAST_USABLE_SHARE = 0.8


class Chip(Model):
    code: Text
    only_in: list[Text] = []
    name: Text
    process: Text | None = None
    cpu: Text | None = None
    memory_supported: Text | None = None
    gpu: Text | None = None
    npu: Text | None = None
    url: Url


class Product(Model):
    model_id: Text
    reported_as: Text | None = None
    name: Text
    chip: Text
    ram_gb: list[Positive]
    memory_type: Text | None = None
    url: Url

    @property
    def names(self) -> list[str]:
        return [name for name in (self.model_id, self.reported_as, self.name) if name]


class Specs(Model):
    gathered: date
    chips: list[Chip]
    products: list[Product]


class CoreDesign(Model):
    implementer: Implementer
    part: PartNumber
    variant: int | None = None
    name: Text
    core_class: CoreClass | None = None


@cache
def specs() -> Specs:
    return Specs.model_validate(packaged_yaml("devices/specs.yaml"))


@cache
def designs() -> list[CoreDesign]:
    return [CoreDesign.model_validate(each) for each in packaged_yaml("devices/cores.yaml")["designs"]]


def product_named(*names: str | None) -> Product | None:
    given = {name.casefold() for name in names if name}
    return next((each for each in specs().products if given & set(map(str.casefold, each.names))), None)


def chip_of(code: str, product: Product | None) -> Chip | None:
    """Look a chip up by its code.

    None also where the code stands for several, and the device is not known to have this one.
    """
    chip = next((each for each in specs().chips if each.code.casefold() == code.casefold()), None)
    return chip if chip and (not chip.only_in or (product and product.model_id in chip.only_in)) else None


def design_of(implementer: str, part: str, variant: int | None) -> CoreDesign | None:
    same_part = (each for each in designs() if (each.implementer, each.part) == (implementer, part))
    return next((each for each in same_part if each.variant in (None, variant)), None)


def size_holding(mem_total_bytes: int, sizes_gb: Iterable[int]) -> int | None:
    """Return the smallest of these sizes of RAM that can give this MemTotal. A marketed GB is a GiB."""
    return min((size for size in sizes_gb if LEAST_USABLE_SHARE * size <= mem_total_bytes / GIB <= size), default=None)
