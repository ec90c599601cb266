"""Percentiles and 95% intervals."""

import math
from collections.abc import Sequence
from functools import lru_cache
from statistics import NormalDist

import numpy as np
from numpy.typing import NDArray

from execubench.schemas.summary import Interval

Z = NormalDist().inv_cdf(0.975)
MIN_SAMPLES = {25: 5, 50: 5, 75: 5, 95: 20, 99: 100}
MIN_GROUPS = 5
RESAMPLES = 2000


def percentiles(values: Sequence[float]) -> dict[str, float | None]:
    """By linear interpolation (type 7), and null where there are too few values."""
    found = np.percentile(values, list(MIN_SAMPLES)) if values else [0] * len(MIN_SAMPLES)
    pairs = zip(MIN_SAMPLES.items(), found, strict=True)
    return {f"p{rank}": float(value) if len(values) >= needed else None for (rank, needed), value in pairs}


def wilson(hits: int, trials: int) -> Interval:
    centre = (hits + Z**2 / 2) / (trials + Z**2)
    half = Z * math.sqrt(hits * (trials - hits) / trials + Z**2 / 4) / (trials + Z**2)
    return Interval(low=centre - half if hits else 0, high=centre + half if hits < trials else 1, method="wilson")


def bonett_price(gains: int, losses: int, pairs: int) -> Interval:
    """For a difference of paired shares. Unlike Wald's interval, it has a width when no pair differs."""
    up, down = (gains + 1) / (pairs + 2), (losses + 1) / (pairs + 2)
    half = Z * math.sqrt((up + down - (up - down) ** 2) / (pairs + 2))
    return Interval(low=max(-1, up - down - half), high=min(1, up - down + half), method="bonett_price")


def median_interval(jobs: Sequence[Sequence[float]]) -> Interval | None:
    """Whole jobs are resampled, since the requests of one launch resemble each other."""
    if len(jobs) < MIN_GROUPS:
        return None
    values, job_of = np.concatenate(jobs), np.repeat(np.arange(len(jobs)), [len(job) for job in jobs])
    order = np.argsort(values, kind="stable")
    low, high = np.percentile(_weighted_medians(values[order], job_of[order], _resample_counts(len(jobs))), [2.5, 97.5])
    return Interval(low=float(low), high=float(high), method="bootstrap_over_jobs")


def ratio_interval(clusters: Sequence[tuple[float, float]]) -> Interval | None:
    """For the sum of hits over the sum of tries, with one pair for each independent cluster of rows."""
    if len(clusters) < MIN_GROUPS:
        return None
    totals = _resample_counts(len(clusters)) @ np.array(clusters, dtype=float)
    low, high = np.percentile(totals[:, 0] / totals[:, 1], [2.5, 97.5])
    return Interval(low=float(low), high=float(high), method="bootstrap_over_rows")


@lru_cache(maxsize=8)
def _resample_counts(groups: int) -> NDArray[np.int64]:
    """How often each group is drawn in each resample. RandomState's stream is frozen, so any numpy repeats it."""
    draws = np.random.RandomState(0).randint(groups, size=(RESAMPLES, groups), dtype=np.int64)
    flat = (draws + groups * np.arange(RESAMPLES)[:, None]).ravel()
    return np.bincount(flat, minlength=RESAMPLES * groups).reshape(RESAMPLES, groups)


def _weighted_medians(
    ascending: NDArray[np.float64], job_of: NDArray[np.int64], counts: NDArray[np.int64]
) -> NDArray[np.float64]:
    """For each row of counts, the median of the values with each job's repeated that often, found by bisection."""
    up_to = np.eye(counts.shape[1], dtype=np.int64)[job_of].cumsum(axis=0)
    total = counts @ up_to[-1]
    ranks = np.stack([(total - 1) // 2, total // 2])
    low, high = np.zeros_like(ranks), np.full_like(ranks, len(ascending) - 1)
    for _ in range(len(ascending).bit_length()):
        middle = (low + high) // 2
        beyond = np.einsum("krj,rj->kr", up_to.take(middle, axis=0), counts) > ranks
        low, high = np.where(beyond, low, middle + 1), np.where(beyond, middle, high)
    medians: NDArray[np.float64] = (ascending[low[0]] + ascending[low[1]]) / 2
    return medians
