import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

from execubench.analysis import intervals as statistics
from execubench.analysis.estimates import estimate_metric
from execubench.analysis.metrics import definition
from execubench.analysis.pooling import Evidence, Observation
from execubench.analysis.precision import looks_of, looks_up_to
from execubench.schemas.grid import Precision

values = st.floats(0.1, 1e4)


def metric(name, observations, workload="smoke"):
    return estimate_metric(name, definition(workload, name, "native_monotonic"), Evidence(observations))


def seen(value, job="j", row="", cluster=None, of=1, flags=()):
    return Observation(job, "requests.jsonl", [1], value, of, row, cluster or row, flags)


@given(st.integers(1, 2000), st.floats(0, 1))
def test_wilson_agrees_with_scipy(trials, share):
    hits = round(trials * share)
    ours = statistics.wilson(hits, trials)
    theirs = stats.binomtest(hits, trials).proportion_ci(method="wilson")
    assert (ours.low, ours.high) == pytest.approx(tuple(theirs), abs=1e-12)


@given(st.lists(values, max_size=130))
def test_a_percentile_needs_enough_values_and_is_of_type_7(sample):
    for rank, needed in {25: 5, 50: 5, 75: 5, 95: 20, 99: 100}.items():
        wanted = pytest.approx(stats.mstats.mquantiles(sample, rank / 100, 1, 1)[0]) if len(sample) >= needed else None
        assert statistics.percentiles(sample)[f"p{rank}"] == wanted


# Each has the median 100.
NOISES = {
    "normal": lambda random, size: random.normal(100, 3, size),
    "skewed": lambda random, size: 98 + 2 * random.lognormal(0, 1, size),
    "two-peaked": lambda random, size: 100 + random.choice([-4, 4], size) + random.normal(0, 1, size),
}
TRIALS = 1500


def simulated_jobs(random, noise, count):
    return (NOISES[noise](random, (count, 1)) + random.normal(0, 0.3, (count, 3))).tolist()


@pytest.mark.parametrize("count", [5, 10, 20])
@pytest.mark.parametrize("noise", NOISES)
def test_the_median_interval_covers(noise, count):
    random = np.random.default_rng(1)
    intervals = [statistics.median_interval(simulated_jobs(random, noise, count)) for _ in range(TRIALS)]
    coverage = np.mean([each.low <= 100 <= each.high for each in intervals])
    assert 0.93 <= coverage < 0.995


@pytest.mark.parametrize("target", [0.02, 0.05])
@pytest.mark.parametrize("noise", NOISES)
def test_the_median_interval_covers_when_its_width_decides_when_to_stop(noise, target):
    random = np.random.default_rng(2)
    precision = Precision(target=target, looks=looks_up_to(32))
    covered = 0
    for _ in range(TRIALS):
        jobs = simulated_jobs(random, noise, 32)
        for look in precision.looks:
            interval = statistics.median_interval(jobs[:look], looks_of(precision))
            value = np.median(jobs[:look])
            if max(value - interval.low, interval.high - value) <= target * value:
                break
        covered += interval.low <= 100 <= interval.high
    assert covered / TRIALS >= 0.95


def test_the_ends_are_the_order_statistics_of_the_sign_test():
    interval = statistics.median_interval([[value] for value in range(1, 21)])
    assert (interval.low, interval.high) == (6, 15)


def test_few_values_give_no_median_and_few_jobs_no_interval():
    few = metric("decode_tps", [seen(value) for value in (1, 2, 3, 10)])
    assert few.value is None
    assert few.reason == "insufficient_samples"
    assert few.by_job == {"j": 2.5}
    four_jobs = metric("decode_tps", [seen(n, job=f"j{n % 4}") for n in range(1, 41)])
    assert four_jobs.value == 20.5
    assert four_jobs.interval is None
    assert len(four_jobs.by_job) == 4
    assert metric("decode_tps", [seen(n, job=f"j{n % 5}") for n in range(1, 41)]).interval


def test_flagged_requests_stay_and_both_views_are_given():
    found = metric("decode_tps", [seen(100)] * 5 + [seen(40, flags=["clock_drop"])] * 6)
    assert found.value == 40
    assert found.n == 11
    assert found.unflagged.value == 100
    assert found.unflagged.n == 5


def test_dependent_rows_get_a_wider_interval():
    independent = metric("accuracy", [seen(n < 30, row=str(n)) for n in range(60)]).interval
    clustered = metric("accuracy", [seen(n < 30, row=str(n), cluster=str(n // 6)) for n in range(60)]).interval
    assert independent.method == "wilson"
    assert clustered.method == "bootstrap_over_rows"
    assert clustered.high - clustered.low > 2 * (independent.high - independent.low)


@pytest.mark.parametrize("hits", [0, 3])
def test_rows_that_all_score_alike_claim_no_certainty(hits):
    interval = metric("accuracy", [seen(hits, row=str(n), of=3) for n in range(10)]).interval
    assert interval.high - interval.low > 0.25


def test_a_paired_difference_of_zero_still_has_a_width():
    interval = statistics.bonett_price(0, 0, 40)
    assert (interval.low, interval.high) == pytest.approx((-0.0660, 0.0660), abs=1e-4)


def test_a_bootstrap_over_many_rows_is_the_plain_one():
    scores = np.random.RandomState(1).rand(1201)
    means = scores[np.random.RandomState(0).randint(1201, size=(2000, 1201), dtype=np.int64)].mean(1)
    found = statistics.ratio_interval([(each, 1) for each in scores])
    assert [found.low, found.high] == pytest.approx(np.percentile(means, [2.5, 97.5]), rel=1e-12)
