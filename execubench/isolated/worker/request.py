"""A request's fields, checked as the built-in runner checks them."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import TypeVar

MAX_INTEGER = 2**63 - 1

Number = TypeVar("Number", int, float)


class RequestError(Exception):
    """A request can't be answered. The worker reports it and takes the next."""


@dataclass(frozen=True)
class Request:
    command: str
    fields: Mapping[str, Sequence[str]]

    def values(self, name: str) -> Sequence[str]:
        return self.fields.get(name, [])

    def text(self, name: str) -> str:
        if not self.values(name):
            raise RequestError(f"The request's `{name}` is missing")
        return self.values(name)[0]

    def integer(self, name: str, least: int, most: int) -> int:
        return parse_number(int, name, self.text(name), least, most)

    def real(self, name: str, least: float, most: float) -> float:
        return parse_number(float, name, self.text(name), least, most)

    def integers(self, name: str, least: int, most: int) -> list[int]:
        return parse_integers(name, self.text(name), least, most)


def parse_integers(name: str, text: str, least: int, most: int) -> list[int]:
    return [parse_number(int, name, each, least, most) for each in text.split(",")] if text else []


def parse_number(kind: type[Number], name: str, text: str, least: Number, most: Number) -> Number:
    try:
        value = kind(text)
    except ValueError:
        raise RequestError(f"The request's `{name}` is no {'integer' if kind is int else 'number'}") from None
    if not least <= value <= most:
        raise RequestError(f"The request's `{name}` is out of bounds")
    return value
