"""Which devices an inspected file fits."""

from collections.abc import Iterator, Sequence
from dataclasses import asdict
from pathlib import Path

from execubench.devices.fit import fit
from execubench.devices.phones import Phone, find_phones, phone_of
from execubench.devices.registry import kind_of, open_device
from execubench.errors import ExecubenchError
from execubench.inspection.facts import Json


def fits(found: Json, names: Sequence[str], store: Path) -> list[Json]:
    if found["kind"] != "pte":
        raise ExecubenchError("A .ptd file does not run by itself. Inspect its .pte, and pass it with --data.")
    phones = {phone.id: phone for name in names for phone in _phones(name, store)}
    return [_on(phone, found) for phone in phones.values()]


def _phones(name: str, store: Path) -> Iterator[Phone]:
    if kind_of(name) == "host":
        raise ExecubenchError("--device judges phones. For this machine, compare the predicted peak with its memory.")
    if kind_of(name) == "adb":
        yield phone_of(open_device(name).probe())
    else:
        yield from find_phones(name, store)


def _on(phone: Phone, found: Json) -> Json:
    prediction = found["prediction"]
    fitting = [
        other["window"]
        for other in prediction["other_windows"]
        if fit(other["predicted_peak_bytes"], other["lower_bound_bytes"], phone).verdict == "fits"
    ]
    own = fit(found["predicted_peak_bytes"], prediction["lower_bound_bytes"], phone)
    return {
        "id": phone.id,
        "name": phone.name,
        "provenance": "derived",
        **asdict(own),
        "largest_window": max(fitting, default=None) if own.verdict != "fits" else None,
    }
