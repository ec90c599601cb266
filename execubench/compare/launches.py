"""The time of a launch, which is the unit of evidence. It is computed afresh from the clock readings."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from statistics import median

from execubench.engines.timing import derive, latency_ms
from execubench.schemas.comparison import Side
from execubench.schemas.request import RequestRecord
from execubench.store.raw import RawJob

WHOLE = "whole"
NO_SPEED = "No request gave a speed: each ended early, or was too short for the engine's clock."


def launch_name(number: int, side: Side) -> str:
    return f"{number:03}-{side}"


def quality_name(index: int, side: Side) -> str:
    return f"quality-{index}-{side}"


def side_at(number: int, first: Side) -> Side:
    """From 0. With `a` first: ABBA ABBA."""
    return first if number % 4 in (0, 3) else "b" if first == "a" else "a"


@dataclass(frozen=True)
class Launch:
    raw: RawJob
    bucket: str | None = None

    @cached_property
    def requests(self) -> list[RequestRecord]:
        measured = (each for each in self.raw.requests if each.phase == "measure" and each.status == "ok")
        return [each for each in measured if self.bucket in (None, each.bucket)]

    @property
    def error(self) -> str | None:
        return self.raw.job.failure or (None if self.times() else NO_SPEED)

    @property
    def has_only_totals(self) -> bool:
        return any(each.execution and not each.execution.latencies_ms for each in self.requests)

    def times(self, stage: str = WHOLE, by_mean: bool = False) -> list[float]:
        """Of each request that ran as planned, in milliseconds."""
        found = (self._stages(request, by_mean).get(stage) for request in self.requests)
        return [each for each in found if each]

    def _stages(self, request: RequestRecord, by_mean: bool) -> dict[str, float]:
        job = self.raw.job
        derived = derive(request, (job.runtime or job.spec.runtime).timing_source, job.spec.protocol)
        if request.execution:
            return {} if derived.clock_disagreement else {WHOLE: latency_ms(request.execution, by_mean)}
        if request.sampled_tokens != request.max_tokens or not (derived.decode_tps and derived.ttft_ms is not None):
            return {}
        decode_ms = 1000 * (derived.decode_steps or 0) / derived.decode_tps
        return {WHOLE: derived.ttft_ms + decode_ms, "prefill": derived.ttft_ms, "decode": decode_ms}


def launches_in(folder: Path, side: Side) -> list[Launch]:
    return [Launch(RawJob(each)) for each in sorted(folder.glob(f"[0-9][0-9][0-9]-{side}/"))]


def medians(a: Sequence[Launch], b: Sequence[Launch], stage: str = WHOLE) -> tuple[list[float], list[float]]:
    """Of each launch that has a time. If one arm's runner gives only means, means are taken of both."""
    by_mean = any(launch.has_only_totals for launch in (*a, *b))
    first, second = (
        [median(t) for each in side if not each.error and (t := each.times(stage, by_mean))] for side in (a, b)
    )
    return first, second


def paired_times(a: Sequence[Launch], b: Sequence[Launch], stage: str = WHOLE) -> list[tuple[float, float]]:
    """A failure ends a comparison, so only its last launch can lack a partner."""
    return list(zip(*medians(a, b, stage), strict=False))
