"""The verdict's error rates, by seeded simulation."""

import math
import random
from collections import Counter

import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

from execubench.compare.design import design_for, unpaired_ratio
from execubench.harness.pairs import side_at
from execubench.harness.ratios import decide, paired_ratio

LOOKS = [4, 8, 12, 24]
TRIALS = 1500


def simulated(rng, ratio, sd, drift):
    """Launches in ABBA order, on a device that gets slower with each."""
    first = rng.choice("ab")
    times = {"a": [], "b": []}
    for number in range(2 * LOOKS[-1]):
        side = side_at(number, first)
        times[side].append((ratio if side == "b" else 1) * math.exp(drift * number + rng.gauss(0, sd / math.sqrt(2))))
    return list(zip(times["a"], times["b"], strict=True))


def shares(ratio, sd, drift=0.01, models=1, trials=TRIALS):
    rng = random.Random(7)
    design = design_for(LOOKS, 0.05, models)
    counts = Counter(decide(simulated(rng, ratio, sd, drift), design).verdict for _ in range(trials))
    return Counter({verdict: count / trials for verdict, count in counts.items()})


@pytest.mark.parametrize("sd", [0.01, 0.034, 0.122])
def test_equal_builds_are_not_told_apart_even_with_drift(sd):
    found = shares(1, sd)
    assert found["faster"] + found["slower"] < 0.01
    assert found["unchanged"] > 0.95 if sd < 0.05 else found["undecided"] > 0.7


def test_at_the_margin_each_wrong_verdict_is_rare():
    found = shares(1.05, 0.034)
    assert 0 < found["slower"] < 0.03
    assert 0 < found["unchanged"] < 0.03


def test_a_sweep_of_twenty_shares_the_error_rate():
    assert 20 * shares(1.05, 0.034, models=20, trials=4000)["slower"] < 0.05


@pytest.mark.parametrize(("ratio", "verdict"), [(1.2, "slower"), (1 / 1.2, "faster")])
def test_a_fifth_is_found_on_a_noisy_phone(ratio, verdict):
    assert shares(ratio, 0.122)[verdict] > 0.9


TIMES = st.lists(st.floats(1, 100), min_size=4, max_size=4, unique=True)


@given(TIMES, TIMES)
def test_the_intervals_are_scipys(a, b):
    logs = [[math.log(each) for each in side] for side in (b, a)]
    welch = stats.ttest_ind(*logs, equal_var=False).confidence_interval()
    assert math.log(unpaired_ratio(a, b, 1).high) == pytest.approx(welch.high, abs=1e-6)
    if len({round(y - x, 6) for y, x in zip(*logs, strict=True)}) > 1:
        ours = paired_ratio(list(zip(a, b, strict=True)), design_for([4], 0.05, 1).critical_t[4])
        assert math.log(ours.low) == pytest.approx(stats.ttest_rel(*logs).confidence_interval().low, abs=1e-4)
