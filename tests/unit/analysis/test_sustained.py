"""Sustained figures, from jobs whose device follows a known curve."""

from types import SimpleNamespace

import pytest

from execubench.analysis.ranking import ranking_of
from execubench.analysis.sustained import NEVER, seconds_to_throttle, sustained_figures
from execubench.compare.energy import energy_gate, sustained_changes
from execubench.report.answer import limits_text
from execubench.report.overview import markdown
from execubench.schemas.plan import PlanLimits
from execubench.store.opening import LocalStore
from tests.support import EXPORTS, TINY
from tests.support.sustained import PACKAGE, summary_of_store, sustained_job

RAILS = PACKAGE.model_copy(update={"source": "rails"})
OTHER = {"model": str(EXPORTS / "optimum-qwen2-default.pte"), "tokenizer": str(TINY.with_name("tokenizer.json"))}


@pytest.mark.parametrize("growth", [0, 0.08])
@pytest.mark.parametrize("turn_s", [1, 4])
@pytest.mark.parametrize(
    ("speed", "share", "moment_s"),
    [
        (lambda at_s: 1 if at_s < 150 else 0.6, 0.6, 150),
        (lambda at_s: min(max(1 - (at_s - 200) / 200, 0.5), 1), 0.5, 220),
    ],
    ids=["step", "ramp"],
)
def test_the_share_and_the_moment_are_found_whatever_the_cache_costs(store, speed, share, moment_s, turn_s, growth):
    found = sustained_figures(sustained_job(store, speed=speed, turn_s=turn_s, growth=growth, noise=0.02))
    assert found["sustained_share"].value == pytest.approx(share, abs=0.03)
    assert found["seconds_to_throttle"].value == pytest.approx(moment_s, rel=0.1)


def test_a_cache_that_never_fills_is_not_taken_for_heat(store):
    raw = sustained_job(store, minutes=2, turn_s=3, growth=0.3, noise=0.01)
    found = sustained_figures(raw)
    assert raw.requests[0].decode_tps > 1.8 * min(each.decode_tps for each in raw.requests)
    assert found["sustained_share"].value == pytest.approx(1, abs=0.03)
    assert found["seconds_to_throttle"] == NEVER


def test_a_fall_in_the_last_fifth_of_one_long_conversation_is_found(store):
    raw = sustained_job(store, 1.5, speed=lambda at_s: 1 if at_s < 76 else 0.7, turn_s=1, growth=0.3)
    assert sustained_figures(raw)["seconds_to_throttle"].value == pytest.approx(76, rel=0.1)


def test_a_passing_dip_is_no_throttling(store):
    raw = sustained_job(store, speed=lambda at_s: 0.5 if 200 < at_s < 240 else 1, turn_s=1)
    assert sustained_figures(raw)["seconds_to_throttle"] == NEVER


def test_energy_is_given_in_all_and_above_idle(store):
    found = sustained_figures(sustained_job(store, turn_s=2, load_mw=3700))
    values = [found[name].value for name in ("power_mw", "energy_mj_per_token", "energy_above_idle_mj_per_token")]
    assert values == pytest.approx([3700, 3700 * 2 / 64, 3200 * 2 / 64], rel=0.001)


def test_energy_is_unknown_if_others_used_the_processor(store):
    assert (
        "other processes took 1.0 cores"
        in sustained_figures(sustained_job(store, 2, load_mw=900, others=1))["power_mw"]
    )


def test_scopes_never_pool(store):
    sustained_job(store, 2, load_mw=3000)
    sustained_job(store, 2, load_mw=2000, meter=RAILS, replicate=2)
    (cell,) = summary_of_store(store).cells
    assert cell.metrics["sustained_share"].n == 2
    assert cell.metrics["power_mw"].value is None
    assert "different scopes" in cell.metrics["power_mw"].reason


def test_energy_is_a_column_for_each_scope_and_a_limit(store):
    sustained_job(store, 2, turn_s=2, load_mw=3200)
    sustained_job(store, 2, turn_s=2, load_mw=3200, meter=RAILS, model=OTHER)
    sustained_job(store, 2, model=OTHER | {"model": str(EXPORTS / "optimum-llama-8da4w.pte")})
    summary = summary_of_store(store, plan_limits=PlanLimits(max_energy_mj=150))
    ranking = ranking_of(summary)
    assert len([name for name in ranking.columns if name.startswith("energy_mj_per_token_")]) == 2
    limits = sorted(map(limits_text, ranking.entries))
    assert limits == ["met", "missed: energy not measured", "missed: energy over 150 mJ"]
    assert "the energy is unknown, since there is no meter" in markdown(summary)


@pytest.mark.parametrize(
    ("b", "was_asked_for", "verdict"),
    [
        ({"load_mw": 3100}, True, "unchanged"),
        ({"load_mw": 3600}, True, "worse"),
        ({"load_mw": 3000, "turn_s": 2}, True, "better"),
        ({"load_mw": 3000, "meter": RAILS}, True, "not_checked"),
        ({}, False, "not_checked"),
    ],
)
def test_the_gate_on_energy(tmp_path, b, was_asked_for, verdict):
    ours = sustained_job(LocalStore(tmp_path / "a"), 2, load_mw=3000)
    (change,), lacks = sustained_changes([ours], [sustained_job(LocalStore(tmp_path / "b"), 2, **b)])
    assert (energy_gate(change, 0.1, was_asked_for).verdict, lacks) == (verdict, [])


def test_energy_that_neither_arm_has_decides_only_if_it_was_asked_for(store):
    raw = sustained_job(store, 2)
    (change,), _ = sustained_changes([raw], [raw])
    assert [energy_gate(change, 0.1, each).verdict for each in (True, False)] == ["not_checked", "not_gated"]
    assert "B did not finish sustained for 2 min" in sustained_changes([raw], [])[1][0].reason


def test_one_slow_step_just_before_the_fall_is_not_its_moment():
    steps = [SimpleNamespace(at_s=tenth / 10, ms=10, done=1, turn=0) for tenth in range(900)]
    for step in (steps[410], *steps[420:]):
        step.ms = 16
    assert seconds_to_throttle(steps, 90) == 42
