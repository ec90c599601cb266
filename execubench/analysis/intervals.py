"""Percentiles, and the 95% intervals of medians and scores."""

import math
from collections.abc import Sequence
from functools import lru_cache
from itertools import accumulate, chain
from statistics import NormalDist, fmean, median, stdev

import numpy as np
from numpy.typing import NDArray

from execubench.schemas.summary import Interval

ALPHA = 0.05
Z = NormalDist().inv_cdf(0.975)
# Student's t for the mean of five values.
T_OF_FIVE = 2.776
MIN_SAMPLES = {25: 5, 50: 5, 75: 5, 95: 20, 99: 100}
MIN_GROUPS = 5
RESAMPLES = 2000
DRAWS_AT_ONCE = 2**20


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


def median_interval(jobs: Sequence[Sequence[float]], looks: int = 1) -> Interval | None:
    """Return the interval of a median. The job is the unit, since the requests of one launch resemble each other.

    Two of the jobs' own medians are the ends, which covers whatever the noise is like. With five jobs even the lowest
    and the highest cover only 93.75%, so there the interval takes in Student's too. ``looks`` says how often an
    interval could have decided the number of jobs. The chance of a miss is shared among them.
    """
    if len(jobs) < MIN_GROUPS:
        return None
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


def ratio_interval(clusters: Sequence[tuple[float, float]]) -> Interval | None:
    """Bootstrap the interval of the sum of hits over the sum of tries. Each pair is an independent cluster of rows."""
    if len(clusters) < MIN_GROUPS:
        return None
    tallies = np.array(clusters, dtype=float)
    totals = np.concatenate([block @ tallies for block in _resample_counts(len(clusters))])
    low, high = np.percentile(totals[:, 0] / totals[:, 1], [2.5, 97.5])
    return Interval(low=float(low), high=float(high), method="bootstrap_over_rows")


@lru_cache(maxsize=8)
def _resample_counts(groups: int) -> list[NDArray[np.uint8]]:
    """Return how often each group is drawn in each resample, in blocks of resamples, which take less memory.

    RandomState's stream is frozen, so any numpy repeats it.
    """
    random = np.random.RandomState(0)
    step = max(DRAWS_AT_ONCE // groups, 1)
    blocks = []
    for start in range(0, RESAMPLES, step):
        draws = random.randint(groups, size=(min(step, RESAMPLES - start), groups), dtype=np.int64)
        flat = (draws + groups * np.arange(len(draws))[:, None]).ravel()
        blocks.append(np.bincount(flat, minlength=draws.size).astype(np.uint8).reshape(draws.shape))
    return blocks
