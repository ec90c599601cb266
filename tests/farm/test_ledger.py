"""The table of a paid run's moves."""

from typing import get_args

import pytest
from hypothesis import given
from hypothesis import strategies as st

from execubench.devicefarm.budget.ledger import MOVES, Event, LedgerFile, amend, move
from execubench.schemas.farm import Ledger, PaidRun, RunState


def ledger_with(state):
    about = {"project_arn": "-", "device": "farm:pixel-10", "claims": [], "timeout_minutes": 5, "reserved_minutes": 6}
    return Ledger(runs={"run": PaidRun(name="run", state=state, **about)})


def test_the_table_has_every_event_and_state_and_nothing_leaves_pulled():
    assert set(MOVES) == set(get_args(Event))
    assert {each.target for each in MOVES.values()} == set(get_args(RunState))
    assert {state for each in MOVES.values() for state in each.sources} == set(get_args(RunState)) - {"pulled"}


@given(st.lists(st.sampled_from(list(MOVES)), max_size=30))
def test_in_any_order_a_run_that_may_exist_is_not_sent_again_and_one_that_does_always_counts(events):
    ledger = ledger_with("reserved")
    made = []
    for event in events:
        if move(ledger, "run", event):
            made.append(event)
        assert made.count("send") - made.count("throttle") in (0, 1)
        assert "confirm" not in made or ledger.runs["run"].minutes == 6


@pytest.mark.parametrize("state", ["settled", "pulled"])
def test_a_late_answer_to_schedule_run_does_not_reopen_a_run(store, state):
    ledger_file = LedgerFile(store, rehearsal=True)
    ledger_file.update(lambda ledger: ledger.runs.update(ledger_with(state).runs))
    run = ledger_file.move("run", "confirm", arn="late")
    assert (run.state, run.arn) == (state, None)


def test_a_state_is_not_set_past_the_table():
    with pytest.raises(AssertionError, match="only by a move"):
        amend(ledger_with("pulled"), "run", state="reserved")
