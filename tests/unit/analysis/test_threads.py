import pytest

from execubench.analysis.precision import _candidates
from execubench.schemas.summary import Interval, Metric


def metric(low, high, better):
    value = (low + high) / 2
    interval = Interval(low=low, high=high, method="bootstrap_over_jobs")
    return Metric(
        value=value, n=5, interval=interval, statistic="median", unit="ms", better=better, provenance="measured"
    )


@pytest.mark.parametrize(
    ("better", "spans", "candidates"),
    [
        ("higher", {1: (10, 11), 2: (18, 20), 4: (15, 17)}, [2]),
        ("higher", {1: (10, 11), 2: (18, 20), 4: (19, 22)}, [4, 2]),
        ("lower", {1: (10, 11), 2: (18, 20)}, [1]),
    ],
)
def test_a_count_is_best_only_if_its_interval_lies_beyond_the_others(better, spans, candidates):
    assert _candidates({count: metric(*span, better) for count, span in spans.items()}) == candidates
