"""What a cell ran with, in as many words as set it apart from the others."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

from execubench.schemas.summary import CellKey, Summary


@dataclass(frozen=True)
class Setting:
    """A cell's runtime, and what else sets it apart from the cells of its model and device."""

    place: str
    full: str
    short: str
    """Without the engine's build and its clock, which a cell's dialog gives."""

    @property
    def title(self) -> str:
        return f"{self.place}, {self.full}"


def _distinctions(key: CellKey) -> dict[str, str]:
    """Return what can set apart two cells of one model's name, device name and ExecuTorch version."""
    runtime = key.runtime
    hashes = {
        "tokenizer": key.tokenizer_sha256 or "none",
        "engine": runtime.engine_sha256,
        "protocol": key.protocol_sha256,
    }
    threads = str(runtime.threads or "of the engine's choice")
    named = {"threads": threads, "device": key.device_id, "torch": str(runtime.torch)}
    named["measurement version"] = str(key.measurement_version)
    return named | {name: sha256[:8] for name, sha256 in hashes.items()}


def differing(keys: Sequence[CellKey], key: CellKey) -> list[str]:
    return [
        f"{name} {value}"
        for name, value in _distinctions(key).items()
        if any(_distinctions(k)[name] != value for k in keys)
    ]


def settings_of(summary: Summary) -> dict[str, Setting]:
    """Return each cell's setting, by id. A cell that no job ran takes that of the first that one did."""
    device_models = {each.id: f" ({each.model})" for each in summary.devices}
    keys_at = defaultdict(list)
    for cell in summary.cells:
        if cell.key and cell.kind != "fingerprint":
            keys_at[cell.model, cell.device, cell.executorch].append(cell.key)
    settings = {}
    for cell in summary.cells:
        keys = keys_at[cell.model, cell.device, cell.executorch]
        place = f"{cell.model} on {cell.device}"
        full = short = [f"ExecuTorch {cell.executorch}"]
        if key := cell.key or next(iter(keys), None):
            runtime = key.runtime
            place += device_models.get(key.device_id, "")
            version = [*full, "by the plan's word"] if runtime.executorch_declared else full
            engine = " ".join(filter(None, [runtime.engine, runtime.engine_version]))
            rest = [*runtime.settings, f"threads {_distinctions(key)['threads']}", *differing(keys, key)]
            full = [*version, engine, f"timed by {runtime.timing_source}", *rest]
            # The built-in engine has no version but its program's hash.
            short = [*version, runtime.engine if runtime.engine == "builtin" else engine, *rest]
        settings[cell.id] = Setting(place, ", ".join(dict.fromkeys(full)), ", ".join(dict.fromkeys(short)))
    return settings
