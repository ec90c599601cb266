"""From observations to a metric."""

import math
from collections import defaultdict
from collections.abc import Callable, Sequence
from statistics import fmean, median

from execubench.analysis.metrics import PER_JOB, Definition
from execubench.analysis.observations import Evidence, Observation
from execubench.analysis.statistics import intervals as statistics
from execubench.schemas.summary import Estimate, Interval, Metric

Observations = Sequence[Observation]

MAX_EXPONENT = 700
TOO_FEW = "insufficient_samples"
# These describe the cell itself, and are no sample of anything larger.
COUNTS = ("kept", "eligible", "passed")


def estimate_metric(name: str, definition: Definition, evidence: Evidence, looks: int = 1) -> Metric:
    observations = evidence.observations
    clean = [each for each in observations if not each.flags]
    within_job = {"median": _median, "max": _max, "mean": _mean}[definition.statistic]
    if definition.is_exponential:
        within_job = _exponential_mean
    spread = definition.statistic == "median" or name in PER_JOB
    return Metric(
        **dict(_estimate(name, definition, observations, evidence.why_none, looks)),
        statistic=definition.statistic,
        unit=definition.unit,
        better=definition.better,
        provenance=definition.provenance if observations else "unknown",
        percentiles=statistics.percentiles([each.value for each in observations]) if spread and observations else {},
        by_job={
            job_id: within_job(group) for job_id, group in _grouped(observations, lambda each: each.job_id).items()
        },
        unflagged=_estimate(name, definition, clean, "every request is flagged", looks)
        if clean != observations
        else None,
    )


def _estimate(name: str, definition: Definition, observations: Observations, why_none: str, looks: int) -> Estimate:
    count = len(observations)
    if not count:
        return Estimate(value=None, reason=why_none, n=0)
    if definition.statistic == "max":
        return Estimate(value=_max(observations), n=count)
    if name in COUNTS:
        return Estimate(value=_mean(observations), n=count)
    if definition.statistic == "mean":
        estimate = score_estimate(observations, definition.unit)
        return _exponential(estimate) if definition.is_exponential else estimate
    if count < statistics.MIN_SAMPLES[50]:
        return Estimate(value=None, reason=TOO_FEW, n=count)
    jobs = _grouped(observations, lambda each: each.job_id).values()
    interval = statistics.median_interval([[each.value for each in job] for job in jobs], looks)
    return Estimate(value=_median(observations), n=count, interval=interval)


def score_estimate(observations: Observations, unit: str) -> Estimate:
    """Estimate a score. A row that several replicates answered is still one row: it counts once, with its mean."""
    rows = [_merged(group) for group in _grouped(observations, lambda each: each.row).values()]
    return Estimate(value=_mean(rows), n=len(rows), interval=_score_interval(rows, unit))


def _exponential(estimate: Estimate) -> Estimate:
    interval = estimate.interval
    if interval:
        interval = interval.model_copy(update={"low": _exp(interval.low), "high": _exp(interval.high)})
    return estimate.model_copy(update={"value": _exp(estimate.value or 0), "interval": interval})


def _exponential_mean(observations: Observations) -> float:
    return _exp(_mean(observations))


def _exp(value: float) -> float:
    """A model that rules the text out has no finite perplexity, and records hold only finite numbers."""
    return math.exp(min(value, MAX_EXPONENT))


def _merged(replicates: Observations) -> Observation:
    first = replicates[0]
    hits = fmean(each.value for each in replicates)
    tries = fmean(each.of for each in replicates)
    return Observation(first.job_id, first.file, first.lines, hits, tries, first.row, first.cluster)


def _score_interval(rows: Observations, unit: str) -> Interval | None:
    clusters = _grouped(rows, lambda each: each.cluster).values()
    values = [row.value for row in rows]
    independent = len(clusters) == len(rows) and all(row.of == 1 for row in rows)
    if independent and unit == "share" and set(values) <= {0, 1}:
        return statistics.wilson(values.count(1), len(rows))
    if independent and unit == "difference" and set(values) <= {-1, 0, 1}:
        return statistics.bonett_price(values.count(1), values.count(-1), len(rows))
    # When every cluster scores alike, all resamples are equal and would claim certainty.
    if unit == "share" and (share := _mean(rows)) in (0, 1):
        return statistics.wilson(int(share) * len(clusters), len(clusters))
    interval = statistics.ratio_interval(
        [(sum(r.value for r in group), sum(r.of for r in group)) for group in clusters]
    )
    return interval if interval and interval.high - interval.low > 1e-9 else None


def _grouped(observations: Observations, key: Callable[[Observation], str]) -> dict[str, list[Observation]]:
    """Group observations in the order of their keys, so that a bootstrap does not depend on the order of the jobs."""
    groups = defaultdict(list)
    for observation in observations:
        groups[key(observation)].append(observation)
    return dict(sorted(groups.items()))


def _median(observations: Observations) -> float:
    return median(each.value for each in observations)


def _max(observations: Observations) -> float:
    return max(each.value for each in observations)


def _mean(observations: Observations) -> float:
    return sum(each.value for each in observations) / sum(each.of for each in observations)
