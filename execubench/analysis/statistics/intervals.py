"""Percentiles and 95% intervals."""

import math
from collections.abc import Sequence
from functools import lru_cache
from itertools import accumulate, chain
from statistics import NormalDist, fmean, median, stdev
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from execubench.schemas.summary import Interval, MedianMethod

ALPHA = 0.05
Z = NormalDist().inv_cdf(0.975)
# Student's t for the mean of five values.
T_OF_FIVE = 2.776
MIN_SAMPLES = {25: 5, 50: 5, 75: 5, 95: 20, 99: 100}
MIN_GROUPS = 5
RESAMPLES = 2000


def percentiles(values: Sequence[float]) -> dict[str, float | None]:
    """Return the percentiles by linear interpolation (type 7), and null where there are too few values."""
    found = np.percentile(values, list(MIN_SAMPLES)) if values else [0] * len(MIN_SAMPLES)
    pairs = zip(MIN_SAMPLES.items(), found, strict=True)
    return {f"p{rank}": float(value) if len(values) >= needed else None for (rank, needed), value in pairs}


def wilson(hits: int, trials: int) -> Interval:
    centre = (hits + Z**2 / 2) / (trials + Z**2)
    half = Z * math.sqrt(hits * (trials - hits) / trials + Z**2 / 4) / (trials + Z**2)
    return Interval(low=centre - half if hits else 0, high=centre + half if hits < trials else 1, method="wilson")


def bonett_price(gains: int, losses: int, pairs: int) -> Interval:
    """Return the interval of a difference of paired shares. Unlike Wald's, it has a width when no pair differs."""
    up = (gains + 1) / (pairs + 2)
    down = (losses + 1) / (pairs + 2)
    half = Z * math.sqrt((up + down - (up - down) ** 2) / (pairs + 2))
    return Interval(low=max(-1, up - down - half), high=min(1, up - down + half), method="bonett_price")


class MedianIntervals(NamedTuple):
    """How the intervals of medians are made."""

    method: MedianMethod = "order_statistics_over_jobs"
    looks: int = 1
    """How often the number of jobs could have been chosen by an interval. The chance of a miss is shared among them."""


NEWEST_METHOD = MedianIntervals()


def median_interval(jobs: Sequence[Sequence[float]], how: MedianIntervals = NEWEST_METHOD) -> Interval | None:
    """Return the interval of a median. The job is the unit, since the requests of one launch resemble each other."""
    if len(jobs) < MIN_GROUPS:
        return None
    return _bootstrap_interval(jobs) if how.method == "bootstrap_over_jobs" else _order_interval(jobs, how.looks)


def _order_interval(jobs: Sequence[Sequence[float]], looks: int) -> Interval | None:
    """Take two of the jobs' own medians as the ends. That covers whatever the noise is like.

    With five jobs even the lowest and the highest cover only 93.75%, so there the interval takes in Student's too.
    """
    medians = sorted(map(median, jobs))
    rank = _highest_rank(len(medians), ALPHA / looks)
    if rank:
        ends = [medians[rank - 1], medians[-rank]]
    elif looks == 1:
        half = T_OF_FIVE * stdev(medians) / math.sqrt(len(medians))
        ends = [*medians, max(fmean(medians) - half, min(medians[0], 0)), fmean(medians) + half]
    else:
        return None
    ends.append(median(chain.from_iterable(jobs)))
    return Interval(low=min(ends), high=max(ends), method="order_statistics_over_jobs")


def _highest_rank(count: int, alpha: float) -> int:
    """Return the highest k for which the median lies outside the kth lowest and highest value with at most alpha."""
    tails = accumulate(2 * math.comb(count, below) / 2**count for below in range(count // 2))
    return sum(tail <= alpha for tail in tails)


def _bootstrap_interval(jobs: Sequence[Sequence[float]]) -> Interval:
    """Resample whole jobs. It covers too little with few jobs, and is kept to verify the results that name it."""
    values = np.concatenate(jobs)
    job_of = np.repeat(np.arange(len(jobs)), [len(job) for job in jobs])
    order = np.argsort(values, kind="stable")
    low, high = np.percentile(_weighted_medians(values[order], job_of[order], _resample_counts(len(jobs))), [2.5, 97.5])
    return Interval(low=float(low), high=float(high), method="bootstrap_over_jobs")


def ratio_interval(clusters: Sequence[tuple[float, float]]) -> Interval | None:
    """Bootstrap the interval of the sum of hits over the sum of tries. Each pair is an independent cluster of rows."""
    if len(clusters) < MIN_GROUPS:
        return None
    totals = _resample_counts(len(clusters)) @ np.array(clusters, dtype=float)
    low, high = np.percentile(totals[:, 0] / totals[:, 1], [2.5, 97.5])
    return Interval(low=float(low), high=float(high), method="bootstrap_over_rows")


@lru_cache(maxsize=8)
def _resample_counts(groups: int) -> NDArray[np.int64]:
    """Return how often each group is drawn in each resample.

    RandomState's stream is frozen, so any numpy repeats it.
    """
    draws = np.random.RandomState(0).randint(groups, size=(RESAMPLES, groups), dtype=np.int64)
    flat = (draws + groups * np.arange(RESAMPLES)[:, None]).ravel()
    return np.bincount(flat, minlength=RESAMPLES * groups).reshape(RESAMPLES, groups)


def _weighted_medians(
    ascending: NDArray[np.float64], job_of: NDArray[np.int64], counts: NDArray[np.int64]
) -> NDArray[np.float64]:
    """Return, for each row of counts, the median of the values with each job's repeated that often. It bisects."""
    up_to = np.eye(counts.shape[1], dtype=np.int64)[job_of].cumsum(axis=0)
    total = counts @ up_to[-1]
    ranks = np.stack([(total - 1) // 2, total // 2])
    low = np.zeros_like(ranks)
    high = np.full_like(ranks, len(ascending) - 1)
    for _ in range(len(ascending).bit_length()):
        middle = (low + high) // 2
        beyond = np.einsum("krj,rj->kr", up_to.take(middle, axis=0), counts) > ranks
        low = np.where(beyond, low, middle + 1)
        high = np.where(beyond, middle, high)
    medians: NDArray[np.float64] = (ascending[low[0]] + ascending[low[1]]) / 2
    return medians
