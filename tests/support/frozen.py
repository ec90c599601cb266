"""What released versions wrote. Never make these archives again.

Each has `store/`, with runs, comparisons and a rehearsal with its ledger, and `published/`, a published run.
`store-with-weights` adds a tensor model whose weights are in a .ptd file. `store-0.2` also has `published-comparison/`,
and `compared-results/` from `compare results`. `reported-by-0.2` has the record that version 0.2's `report` wrote for
each of their results, and under `all` for each whole store.
"""

import json
import tarfile
from pathlib import Path

from execubench.store.opening import LocalStore

FIXTURES = Path(__file__).parents[1] / "fixtures"
ARCHIVES = ("store-0.1", "store-with-weights", "store-0.2")

# The results of `store-0.2`.
LLM_RUN = "20270101T074612.754Z-9e72"
"""Speed in five replicates, smoke, and a file of questions. `published/` is made from it."""
TENSOR_RUN = "20270101T074634.354Z-ae9d"
THRESHOLD_RUN = "20270101T074647.714Z-41b8"
"""Its protocol sets `clock_drop_share`, `contended_wait_share` and `contended_load_share`."""
LLM_COMPARISON = "20270101T074711.043Z-a117"
TENSOR_COMPARISON = "20270101T074742.410Z-b3ec"
REHEARSAL = "20270101T074801.863Z-a41d"
RUN_WITH_HISTORY = "20270101T074843.719Z-f571"


def unpacked(name, folder):
    with tarfile.open(FIXTURES / f"{name}.tar.xz") as archive:
        archive.extractall(folder, filter="data")
    return LocalStore(folder / "store")


def reported_by_0_2(name):
    """Return the summaries and comparisons that version 0.2 made of an archive, by the id that it was given."""
    with tarfile.open(FIXTURES / "reported-by-0.2.tar.xz") as archive:
        files = [each for each in archive if each.name.startswith(f"{name}/")]
        return {Path(each.name).stem: json.load(archive.extractfile(each)) for each in files}
