"""What the samples say about one request."""

from bisect import bisect_left, bisect_right
from collections.abc import Sequence
from itertools import pairwise
from statistics import median

from execubench.analysis.metrics import PER_REQUEST
from execubench.schemas.request import Exchange
from execubench.schemas.sample import Clock, SampleRecord


def span(samples: Sequence[SampleRecord], request: Exchange) -> range:
    """From the sample taken as the request started to the one taken as it ended."""
    first = bisect_right(samples, request.started_ns, key=lambda sample: sample.t_ns) - 1
    while first > 0 and samples[first].trigger != "request_start":
        first -= 1
    last = bisect_left(samples, request.ended_ns, key=lambda sample: sample.t_ns)
    while last < len(samples) - 1 and samples[last].trigger != "request_end":
        last += 1
    return range(max(first, 0), min(last + 1, len(samples)))


def summarise_samples(samples: Sequence[SampleRecord], request: Exchange) -> dict[str, float | None]:
    readings: dict[str, float | None] = {}
    for name, metric in PER_REQUEST.items():
        if metric.sensor and metric.statistic == "max":
            values = [value for sample in samples if (value := getattr(sample, metric.sensor)) is not None]
            readings[name] = max(values) / (1024 if metric.unit == "MiB" else 1) if values else None
    frequencies = [clock.current_khz for clock in fastest_domain(samples, request) if clock.current_khz]
    return readings | {
        "rss_mean_mib": _mean_rss(samples),
        "clock_mhz": median(frequencies) / 1000 if frequencies else None,
    }


def fastest_domain(samples: Sequence[SampleRecord], request: Exchange) -> list[Clock]:
    """Its readings during decode. An idle core's clock says nothing, so the samples at both ends are left out."""
    start = request.started_ns if request.execution else request.first_text_ns or request.ended_ns
    during = (sample.clocks for sample in samples if sample.clocks and start <= sample.t_ns < request.ended_ns)
    # Where several domains share the top clock (one for each core, on many PCs), the busiest stands for them.
    return [max(clocks, key=lambda clock: (clock.hardware_max_khz or 0, clock.current_khz or 0)) for clocks in during]


def _mean_rss(samples: Sequence[SampleRecord]) -> float | None:
    points = [(sample.t_ns, sample.rss_kib) for sample in samples if sample.rss_kib]
    if not points or points[0][0] == points[-1][0]:
        return None
    area = sum((t1 - t0) * (rss0 + rss1) / 2 for (t0, rss0), (t1, rss1) in pairwise(points))
    return area / (points[-1][0] - points[0][0]) / 1024
