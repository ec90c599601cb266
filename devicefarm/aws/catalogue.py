"""The live catalogue, and whether the account can run a plan."""

import json
import re
from collections.abc import Iterable, Sequence
from datetime import UTC, datetime
from pathlib import Path

from execubench.common.files import write_text
from execubench.devicefarm.aws.api import Farm, Json
from execubench.devices.phones import FarmPhone
from execubench.errors import ExecubenchError, choices_hint

AVAILABILITY = ("HIGHLY_AVAILABLE", "AVAILABLE", "BUSY")
# The test host amazon_linux_2023 serves no older one.
OLDEST_ANDROID = 9
# `memory` and the `cpu`'s clock are not what their names say, and `instances` names units.
SNAPSHOT_KEYS = ("name", "manufacturer", "model", "modelId", "os", "formFactor", "type", "fleetType", "availability")


def android_devices(farm: Farm) -> list[Json]:
    android = [{"attribute": "PLATFORM", "operator": "EQUALS", "values": ["ANDROID"]}]
    listed = farm.listed("list_devices", "devices", arn=farm.site.project, filters=android)
    return [each for each in listed if is_physical_android(each)]


def is_physical_android(device: Json) -> bool:
    return device.get("platform") == "ANDROID" and device.get("type", "PHYSICAL") == "PHYSICAL"


def major_version(device: Json) -> int:
    return int(found[0]) if (found := re.match("[0-9]+", device.get("os", ""))) else 0


def device_arn(phone: FarmPhone, catalogue: Sequence[Json]) -> str:
    """Return a phone's ARN in the catalogue. An ARN stands for one model on one version of Android."""
    models = [each for each in catalogue if phone.model_id.casefold() in _names(each)]
    if not models:
        hint = choices_hint(phone.name, {each.get("name", "") for each in catalogue})
        raise ExecubenchError(f"Device Farm has no {phone.name} ({phone.model_id}) now. {hint[:300]}")
    pinned = [each for each in models if f"{each.get('os')}.".startswith(f"{phone.android}.")]
    if not pinned:
        choices = ", ".join(sorted({f"farm:{phone.model_id}@{each.get('os')}" for each in models}))
        raise ExecubenchError(f"Device Farm has the {phone.name}, but not on Android {phone.android}. Name {choices}.")
    best = min(
        pinned,
        key=lambda each: ((*AVAILABILITY, each.get("availability")).index(each.get("availability")), each["arn"]),
    )
    if major_version(best) < OLDEST_ANDROID:
        raise ExecubenchError(f"The test host serves Android {OLDEST_ANDROID} and later. Choose a newer {phone.name}.")
    if (abi := best.get("cpu", {}).get("architecture", "")).startswith("armeabi"):
        raise ExecubenchError(
            f"The {phone.name} has a 32-bit system ({abi}), and no engine runs on one. Choose another."
        )
    return str(best["arn"])


def _names(device: Json) -> set[str]:
    """Return the names by which a device can be asked for. A model id can list several, as in `{GA1,GB2}`."""
    model_id = device.get("modelId", "")
    return {name.strip().casefold() for name in (device.get("name", ""), model_id, *re.split("[{},/]", model_id))}


def check_account(farm: Farm, billing: str, timeouts: Iterable[int]) -> int | None:
    """Refuse work that the account can't run. For unmetered work, return its slots: further runs would only queue."""
    account = farm.call("get_account_settings")["accountSettings"]
    slots = int(account.get("unmeteredDevices", {}).get("ANDROID", 0)) if billing == "unmetered" else None
    if slots == 0:
        raise ExecubenchError("The account has no Android slots, so every unmetered run would be skipped. Use metered.")
    if (longest := max(timeouts)) > (allowed := account.get("maxJobTimeoutMinutes") or longest):
        raise ExecubenchError(f"A job needs {longest} minutes, and the account allows {allowed}. Ask AWS for 150.")
    return slots


def keep_snapshot(catalogue: Sequence[Json], store: Path, rehearsal: bool) -> Path:
    now = datetime.now(UTC)
    path = store / "catalogue" / f"{'rehearsal-' * rehearsal}{now:%Y-%m-%d}.json"
    devices = [{key: each.get(key) for key in SNAPSHOT_KEYS} for each in catalogue]
    path.parent.mkdir(parents=True, exist_ok=True)
    write_text(path, json.dumps({"format_version": 1, "taken": now.isoformat(), "devices": devices}, indent=2) + "\n")
    return path
