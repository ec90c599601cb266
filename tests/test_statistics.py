from statistics import median

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

from execubench.analysis import statistics
from execubench.analysis.estimates import estimate_metric
from execubench.analysis.metrics import definition
from execubench.analysis.observations import Evidence, Observation

values = st.floats(0.1, 1e4)


def metric(name, observations, workload="smoke"):
    return estimate_metric(name, definition(workload, name, "native_monotonic"), Evidence(observations))


def seen(value, job="j", row="", cluster=None, of=1, flags=()):
    return Observation(job, "requests.jsonl", [1], value, of, row, cluster or row, flags)


@given(st.integers(1, 2000), st.floats(0, 1))
def test_wilson_agrees_with_scipy(trials, share):
    hits = round(trials * share)
    ours, theirs = statistics.wilson(hits, trials), stats.binomtest(hits, trials).proportion_ci(method="wilson")
    assert (ours.low, ours.high) == pytest.approx(tuple(theirs), abs=1e-12)


@given(st.lists(values, max_size=130))
def test_a_percentile_needs_enough_values_and_is_of_type_7(sample):
    for rank, needed in {25: 5, 50: 5, 75: 5, 95: 20, 99: 100}.items():
        wanted = pytest.approx(stats.mstats.mquantiles(sample, rank / 100, 1, 1)[0]) if len(sample) >= needed else None
        assert statistics.percentiles(sample)[f"p{rank}"] == wanted


@given(st.lists(st.lists(values, min_size=1, max_size=4), min_size=5, max_size=7))
def test_the_bootstrap_equals_plain_resampling_of_whole_jobs(jobs):
    draws = np.random.RandomState(0).randint(len(jobs), size=(2000, len(jobs)))
    medians = [median(value for job in draw for value in jobs[job]) for draw in draws]
    interval = statistics.median_interval(jobs)
    assert [interval.low, interval.high] == pytest.approx(np.percentile(medians, [2.5, 97.5]))


def test_the_median_interval_covers_when_jobs_differ_more_than_requests():
    random = np.random.default_rng(1)
    campaigns = ([list(random.normal(0, 5) + random.normal(0, 1, 4)) for _ in range(10)] for _ in range(200))
    assert 0.86 < np.mean([each.low < 0 < each.high for each in map(statistics.median_interval, campaigns)]) < 0.99


def test_few_values_give_no_median_and_few_jobs_no_interval():
    few = metric("decode_tps", [seen(value) for value in (1, 2, 3, 10)])
    assert (few.value, few.reason, few.by_job) == (None, "insufficient_samples", {"j": 2.5})
    four_jobs = metric("decode_tps", [seen(n, job=f"j{n % 4}") for n in range(1, 41)])
    assert (four_jobs.value, four_jobs.interval, len(four_jobs.by_job)) == (20.5, None, 4)
    assert metric("decode_tps", [seen(n, job=f"j{n % 5}") for n in range(1, 41)]).interval


def test_flagged_requests_stay_and_both_views_are_given():
    found = metric("decode_tps", [seen(100)] * 5 + [seen(40, flags=["clock_drop"])] * 6)
    assert (found.value, found.n, found.unflagged.value, found.unflagged.n) == (40, 11, 100, 5)


def test_dependent_rows_get_a_wider_interval():
    independent = metric("accuracy", [seen(n < 30, row=str(n)) for n in range(60)]).interval
    clustered = metric("accuracy", [seen(n < 30, row=str(n), cluster=str(n // 6)) for n in range(60)]).interval
    assert (independent.method, clustered.method) == ("wilson", "bootstrap_over_rows")
    assert clustered.high - clustered.low > 2 * (independent.high - independent.low)


@pytest.mark.parametrize("hits", [0, 3])
def test_rows_that_all_score_alike_claim_no_certainty(hits):
    interval = metric("accuracy", [seen(hits, row=str(n), of=3) for n in range(10)]).interval
    assert interval.high - interval.low > 0.25


def test_a_paired_difference_of_zero_still_has_a_width():
    interval = statistics.bonett_price(0, 0, 40)
    assert (interval.low, interval.high) == pytest.approx((-0.0660, 0.0660), abs=1e-4)
