"""From an engine's clock readings to speeds. The harness records these, and analysis computes them again."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cache
from statistics import median
from typing import Any, NamedTuple

from execubench.common.hashing import sha256_text
from execubench.engines.registry import all_engines
from execubench.errors import EvidenceError
from execubench.schemas.protocol import TimingThresholds
from execubench.schemas.request import Derived, Exchange, Execution

NS_PER_MS = 1e6
MONOTONIC_MARKS = ("call_start_ns", "first_sampled_token_ns", "call_end_ns")


class Stages(NamedTuple):
    prefill_ms: float
    decode_ms: float


def monotonic_stages(exchange: Exchange) -> Stages | None:
    return _stages(exchange.engine_stats.get("monotonic"), MONOTONIC_MARKS, NS_PER_MS)


def runner_stages(exchange: Exchange) -> Stages | None:
    marks = ("inference_start_ms", "prompt_eval_end_ms", "inference_end_ms")
    return _stages(exchange.engine_stats.get("runner_stats"), marks, 1)


@dataclass(frozen=True)
class Timing:
    """An engine's clock, and how the times of prefill and decode follow from its readings."""

    source: str
    """Its name in records."""
    stages: Callable[[Exchange], Stages | None]
    formulas: Mapping[str, str]
    """`prefill` and `decode` in milliseconds, as results state them."""
    is_fine: bool = False
    """Whether it resolves far less than a millisecond, so that even a short stage gives a rate."""


# The benchmark contract's clock.
MONOTONIC = Timing(
    "native_monotonic",
    monotonic_stages,
    {
        "prefill": "((first_sampled_token_ns - call_start_ns) / 1e6)",
        "decode": "((call_end_ns - first_sampled_token_ns) / 1e6)",
    },
    is_fine=True,
)


@cache
def find_timing(source: str) -> Timing:
    for engine in all_engines():
        for timing in engine.timings:
            if timing.source == source:
                return timing
    raise EvidenceError(f"No engine has the timing source {source!r:.100}. Upgrade execubench.")


def exceeds_what_was_seen(stages: Stages | None, exchange: Exchange, thresholds: TimingThresholds) -> bool:
    """Say whether an engine claims more time than the harness saw.

    A phone's clock and the host's drift apart a little, hence the tolerance.
    """
    seen_ms = (exchange.ended_ns - exchange.started_ns) / NS_PER_MS * (1 + thresholds.clock_tolerance_share)
    return sum(stages or ()) > seen_ms + thresholds.clock_tolerance_ms


def _stages(readings: Any, marks: tuple[str, str, str], per_ms: float) -> Stages | None:
    if not isinstance(readings, dict) or not all(isinstance(readings.get(mark), int) for mark in marks):
        return None
    start, first, end = (readings[mark] for mark in marks)
    return Stages((first - start) / per_ms, (end - first) / per_ms)


def clocks_disagree(exchange: Exchange, thresholds: TimingThresholds, timing: Timing = MONOTONIC) -> bool:
    """Say whether a request's clocks contradict each other.

    The runner's clock is the wall clock, which can be stepped in mid-request.
    """
    steady = monotonic_stages(exchange)
    wall = runner_stages(exchange) or timing.stages(exchange)
    if any(stage < 0 for stage in (*(steady or ()), *(wall or ()))):
        return True
    if not steady and exceeds_what_was_seen(wall, exchange, thresholds):
        return True
    pairs = zip(steady, wall, strict=True) if steady and wall else ()
    return any(abs(a - b) > thresholds.clock_tolerance_ms + thresholds.clock_tolerance_share * a for a, b in pairs)


def token_times_ns(exchange: Exchange) -> list[int]:
    times = exchange.engine_stats.get("token_times_ns")
    return [time for time in times if isinstance(time, int)] if isinstance(times, list) else []


def derive(exchange: Exchange, source: str, thresholds: TimingThresholds) -> Derived:
    first_text = exchange.first_text_ns
    values: dict[str, Any] = {
        "prompt_sha256": None if exchange.prompt is None else sha256_text(exchange.prompt),
        "client_ttft_ms": None if first_text is None else (first_text - exchange.started_ns) / NS_PER_MS,
        "e2e_ms": (exchange.ended_ns - exchange.started_ns) / NS_PER_MS,
    }
    if exchange.status == "ok" and (run := exchange.execution):
        impossible = exceeds_what_was_seen(Stages(0, run.total_ms), exchange, thresholds)
        values.update(clock_disagreement=impossible, latency_ms=None if impossible else latency_ms(run))
    elif exchange.status == "ok" and exchange.sampled_tokens and exchange.prompt_tokens:
        timing = find_timing(source)
        steps = exchange.sampled_tokens - 1
        disagree = clocks_disagree(exchange, thresholds, timing)
        values.update(decode_steps=steps, clock_disagreement=disagree)
        if not disagree and (stages := timing.stages(exchange)):
            prefilled = exchange.prompt_tokens - (exchange.cached_tokens or 0)
            prefill_resolved = timing.is_fine or stages.prefill_ms >= thresholds.min_prefill_ms
            decode_resolved = timing.is_fine or (
                stages.decode_ms >= thresholds.min_decode_ms and steps >= thresholds.min_decode_steps
            )
            prefill_resolved &= "cached_tokens" not in (exchange.uncertain or ())
            decode_resolved &= "sampled_tokens" not in (exchange.uncertain or ())
            encoder_ns = exchange.engine_stats.get("encoder_ns")
            prefill_ms = stages.prefill_ms
            if isinstance(encoder_ns, int) and 0 < encoder_ns / NS_PER_MS < prefill_ms:
                prefill_ms -= encoder_ns / NS_PER_MS
                values.update(encoder_ms=encoder_ns / NS_PER_MS, prefill_ms=prefill_ms)
            values.update(
                ttft_ms=stages.prefill_ms,
                prefill_tps=_rate(prefilled, prefill_ms) if prefill_resolved else None,
                decode_tps=_rate(steps, stages.decode_ms) if decode_resolved else None,
            )
    return Derived(**values)


def latency_ms(run: Execution, by_mean: bool = False) -> float:
    """Return the median latency, or the mean.

    The mean takes in the warm-ups. It is all that a runner gives which logs only its total.
    """
    if by_mean or not run.latencies_ms:
        return run.total_ms / (run.warmups + run.executions)
    return median(run.latencies_ms[run.warmups :])


def _rate(tokens: int, milliseconds: float) -> float | None:
    return tokens / milliseconds * 1000 if tokens and milliseconds else None
