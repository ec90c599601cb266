"""A model that never calls a function passes all of BFCL's irrelevance, which must earn it nothing."""

import pytest

from execubench.analysis.merging import merged_grid
from execubench.analysis.ranking import ranking_of
from execubench.analysis.summarise import rebuild
from execubench.report.answer import answer_section, wide_rows
from execubench.schemas.plan import PlanLimits
from execubench.store.opening import LocalStore
from tests.support.scripted_engine import planned, scripted_job

pytestmark = pytest.mark.integration

COLUMN = "bfcl:irrelevance"


@pytest.fixture(scope="module")
def summary(tmp_path_factory):
    """It declines natively, but for one broken call. Prompted, it makes one call where none fits."""
    store = LocalStore(tmp_path_factory.mktemp("store"))
    replies = iter(["No.", "No.", "<tool_call>{", "No.", "No.", "[f()]"])
    native, prompted = (planned(COLUMN, rows=3, tool_format=each) for each in ("native", "prompted"))
    offered = {"functions": [{"name": "f", "description": "", "parameters": {"type": "dict", "properties": {}}}]}
    prompted.rows[-1].data.update(offered)
    both = native.model_copy(update={"buckets": native.buckets + prompted.buckets, "rows": native.rows + prompted.rows})
    store.seal(scripted_job(both, lambda ask: next(replies), store.raw("a")).folder)
    return rebuild(merged_grid(store, []), store, None).model_copy(update={"plan_limits": PlanLimits(min_score=0.6)})


def test_it_has_no_rank_and_meets_no_limit_until_the_model_calls(summary):
    assert [cell.metrics["accuracy"].value for cell in summary.cells] == [1, 2 / 3]
    (row,) = wide_rows(summary)
    assert (row[COLUMN], row[f"{COLUMN}-prompted"]) == (None, 2 / 3)
    assert (row["meets_limits"], row["limits"]) == (False, f"missed: {COLUMN} not measured")
    (note,) = answer_section(summary, ranking_of(summary)).notes
    assert note.startswith(f"{COLUMN} does not count for scripted")


@pytest.mark.parametrize(("validity", "score"), [(0.5, 1), (0, None)])
def test_a_valid_call_in_another_part_earns_it(summary, validity, score):
    cell = summary.cells[0]
    metrics = cell.metrics | {"validity": cell.metrics["validity"].model_copy(update={"value": validity})}
    other = cell.model_copy(update={"bucket": "multiple", "metrics": metrics})
    assert wide_rows(summary.model_copy(update={"cells": [cell, other]}))[0][COLUMN] == score
