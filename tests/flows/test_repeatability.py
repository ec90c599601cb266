"""A GPU that is wrong now and then. The built-in engine plays it, with one execution's outputs counted as odd."""

import pytest

from execubench.engines import tensors
from execubench.schemas.job import ModelIdentity
from tests.support import SMALL
from tests.support.local_runs import outcome_of_run

pytestmark = pytest.mark.integration


@pytest.fixture
def flaky_gpu(monkeypatch):
    """The second request has an odd execution, and the fourth ends on other outputs."""
    execute, calls = tensors.execute, []

    def sometimes_wrong(*arguments):
        calls.append(ran := execute(*arguments))
        assert arguments[-1], "the runner is asked to compare"
        if len(calls) == 4:
            ran.outputs[0].payload[0] ^= 1
        return ran._replace(differing=int(len(calls) == 2))

    monkeypatch.setattr(tensors, "execute", sometimes_wrong)
    monkeypatch.setattr(ModelIdentity, "is_off_cpu", True)


@pytest.mark.usefixtures("flaky_gpu")
@pytest.mark.parametrize("limits", [{}, {"max_memory_mib": 10**6, "enforce": True}])
def test_odd_outputs_are_flagged_and_no_gate_passes_on_them(store, limits):
    outcome = outcome_of_run(store, SMALL, ["tensor"], limits=limits)
    assert outcome.summary.cells[0].flags["outputs_differ"] == 2
    assert ("gave other outputs for the same input, in 2" in str(outcome.error())) == bool(limits)
