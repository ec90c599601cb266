"""The static plots put each figure where their own axis says."""

import math
from datetime import UTC, datetime
from xml.etree import ElementTree

import pytest

from execubench.compare.pages import comparison_svg
from execubench.report.plots import Mark, Panel
from execubench.schemas.comparison import ComparisonResults, ComparisonRow, Ratio


def plot_of(*ratios, name="m"):
    rows = [ComparisonRow(model=name, device="host", verdict="undecided", ratio=each) for each in ratios]
    about = {"run_id": "r", "created": datetime.now(UTC), "a": "a", "b": "b", "paired": True, "margin": 0.05}
    return ElementTree.fromstring(comparison_svg(ComparisonResults(**about, models=rows)))


@pytest.mark.parametrize(
    ("low", "value", "high"), [(0.99, 1, 1.01), (1.2, 1.3, 1.45), (0.2, 0.9, 4), (1e-4, 3, 1e5), (0, 2, 1e30)]
)
def test_a_ratio_can_be_read_back_from_the_ticks(low, value, high):
    plot = plot_of(Ratio(value=value, low=low, high=high), None)
    ticks = [(float(each.get("x")), math.log(float(each.text))) for each in plot.findall(".//{*}g/{*}g/{*}text")]
    (first_x, first), *_, (last_x, last) = ticks
    (dot,) = plot.findall(".//{*}circle")
    read = first + (float(dot.get("cx")) - first_x) / (last_x - first_x) * (last - first)
    assert math.exp(read) == pytest.approx(value, rel=0.03 if high > 10 else 0.002)
    assert len(ticks) <= 7
    assert all(0 <= x <= float(plot.get("width")) for x, _ in ticks)


def test_a_name_stays_text():
    plot = plot_of(None, name="<script>&\x1b")
    assert "<script>&\\x1b on host: undecided" in [each.text for each in plot.findall(".//{*}text")]


@pytest.mark.parametrize(
    ("values", "ticks"),
    [([230, 40], [0, 50, 100, 150, 200]), ([-3, 1], [-3, -2, -1, 0, 1]), ([0, None], [0, 0.2, 0.4, 0.6, 0.8, 1])],
)
def test_bars_start_at_zero(values, ticks):
    assert Panel("", [Mark("", "ink", each) for each in values]).ticks() == pytest.approx(ticks)
