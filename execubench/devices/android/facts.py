"""A value with its provenance, or the reason why there is none."""

from execubench.schemas.device import Fact

Value = bool | int | float | str | None


def unknown(reason: str) -> Fact:
    return Fact(value=None, provenance="unknown", source=reason)


def reported(value: Value, source: str) -> Fact:
    """Make a fact that the device reported. ``source`` starts with the name of the dump."""
    if value is None:
        return unknown(f"the dumps don't give it ({source})")
    return Fact(value=value, provenance="reported", source=source)


def derived(value: Value, formula: str, reason: str) -> Fact:
    return unknown(reason) if value is None else Fact(value=value, provenance="derived", source=formula)


def published(value: Value, url: str | None) -> Fact:
    if value is None or url is None:
        return unknown("execubench has no page on which the maker gives it")
    return Fact(value=value, provenance="published", source=url)


def first_known(*facts: Fact) -> Fact:
    """Return the first fact that is known. Where none is known, the first one's reason stands."""
    return next((fact for fact in facts if fact.value is not None), facts[0])
