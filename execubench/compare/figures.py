"""Each arm's own figures, which do not depend on pairing: its medians, its memory, and how its launches went."""

from collections.abc import Sequence
from statistics import median
from typing import Any, Literal

from execubench.analysis.metrics import process_peak
from execubench.analysis.parse import HEAT_FLAGS, memory_peaks, request_rows, sample_table
from execubench.analysis.tables import TableRow
from execubench.common.files import MIB
from execubench.harness.measurement import was_contended
from execubench.harness.ratios import Launch
from execubench.schemas.comparison import ArmFigures
from execubench.schemas.job import JobSpec
from execubench.schemas.pairs import SIDES

Arms = tuple[Sequence[Launch], Sequence[Launch]]
Memory = Literal["model", "process", "footprint"]


def described(arms: Arms, specs: Sequence[JobSpec]) -> dict[str, Any]:
    """Return those fields of a row."""
    sound = [each for side in arms for each in side if not each.error]
    memory = _memory_measure(sound)
    by_mean = any(each.has_only_totals for each in sound)
    devices = [each.raw.job.device for side in arms for each in side]
    loads = [each.raw.job.load for each in sound]
    return {
        **{name: _figures(side, spec, memory, by_mean) for name, side, spec in zip(SIDES, arms, specs, strict=True)},
        "memory": memory,
        "same_files": specs[0].model.hashes == specs[1].model.hashes,
        "flagged_launches": sum(map(_was_hot, sound)),
        "contended_launches": sum(was_contended(each.raw) for each in sound),
        "software_gpu": any(load and load.gpu and load.gpu.is_software for load in loads),
        "stand_in": any(device and device.kind == "stand-in" for device in devices),
    }


def _figures(launches: Sequence[Launch], spec: JobSpec, memory: Memory, by_mean: bool) -> ArmFigures:
    sound = [each for each in launches if not each.error]
    runtime = spec.runtime
    torch = f", torch {runtime.torch}" if runtime.torch else ""
    engine = f"{runtime.engine} {runtime.engine_sha256[:8]}, threads {runtime.threads or 'unset'}"
    memories = [mib for each in sound if each.is_whole and (mib := _memory_mib(each, memory)) is not None]
    name = launches[0].bucket if launches else None
    bucket = next(each for each in spec.workloads[0].buckets if name in (None, each.name))
    gpu_bytes = [request.gpu.peak_bytes for each in sound for request in each.requests if request.gpu]
    return ArmFigures(
        runtime=f"ExecuTorch {runtime.executorch}{torch}, {engine}",
        launches=len(sound),
        median_ms=_median([time for each in sound for time in each.times(by_mean=by_mean)]),
        load_ms=_median([each.raw.job.load and each.raw.job.load.load_ms for each in sound]),
        memory_mib=_median(memories),
        memory_range_mib=(min(memories), max(memories)) if memories else None,
        gpu_memory_mib=max(gpu_bytes) / MIB if gpu_bytes else None,
        file_bytes=spec.model.bytes + spec.model.data_bytes,
        settings=runtime.settings,
        error=next((each.error for each in launches if each.error), None),
        tensors=bucket.tensors,
        shape=bucket.shape,
    )


def _memory_measure(launches: Sequence[Launch]) -> Memory:
    """Choose the best measure of memory that every launch has. On a Mac, RSS misses Metal's memory."""
    if launches and all("peak_footprint_mib" in memory_peaks(sample_table(each.raw)) for each in launches):
        return "footprint"
    has_baselines = all(each.raw.job.load and each.raw.job.load.baseline_rss_kib for each in launches)
    return "model" if has_baselines else "process"


def _memory_mib(launch: Launch, memory: Memory) -> float | None:
    peaks = {name: each.mib for name, each in memory_peaks(sample_table(launch.raw)).items()}
    peaks["launch_peak_mib"] = max((request["launch_peak_mib"] or 0 for request in _requests(launch)), default=0)
    if memory != "footprint":
        peaks.pop("peak_footprint_mib", None)
    peak_mib = peaks.get(process_peak(peaks)) or None
    load = launch.raw.job.load
    if peak_mib and memory == "model" and load and load.baseline_rss_kib:
        return peak_mib - load.baseline_rss_kib / 1024
    return peak_mib


def _was_hot(launch: Launch) -> bool:
    """Say whether any request has a flag for heat. Such launches stay in: a build can cause its own heat."""
    return any(HEAT_FLAGS.intersection(request["flags"]) for request in _requests(launch))


def _requests(launch: Launch) -> list[TableRow]:
    return [row for row in request_rows(launch.raw) if launch.bucket in (None, row["bucket"])]


def _median(values: Sequence[Any]) -> float | None:
    known = [value for value in values if value is not None]
    return median(known) if known else None
