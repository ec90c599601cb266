"""What a budget counts of the speed workload."""

from execubench.schemas.plan import WorkloadEntry
from execubench.workloads.speed import Speed


def test_a_shape_that_is_listed_twice_is_priced_once_as_it_is_run_once():
    entry = WorkloadEntry(name="speed", prompt_tokens=[128, 128], steps=[64, 64], rows=3)
    assert Speed().nominal_generations(entry) == 3
    assert Speed().outline(entry, 2048) == [(128, 65)] * 3
