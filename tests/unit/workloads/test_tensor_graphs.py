"""Seeded graphs with inputs that change, mixed outputs, state and dynamic sizes, against numpy's figures."""

import subprocess
from collections import defaultdict

import numpy as np
import pytest

from tests.support import graphs
from tests.support.local_runs import cells_of

pytestmark = pytest.mark.slow

SEEDS = 8
ROWS = 6
# PyTorch takes seconds to start, so it runs only the graphs that have the most to get wrong.
CASES = [*((seed, form) for seed in range(SEEDS) for form in ("pte", "saved")), (3, "pt2"), (7, "pt2")]


@pytest.fixture(scope="module")
def exports(runtime, tmp_path_factory):
    folder = tmp_path_factory.mktemp("graphs")
    subprocess.run([runtime.python, "-I", graphs.__file__, folder, str(SEEDS)], check=True, timeout=600)
    return folder


def by_numpy(name, ours, theirs):
    if name in ("labels", "signs"):
        return {"equal": (ours == theirs).ravel()}
    if ours.shape != theirs.shape:
        return {"cosine": [0], "other_size": [1]}
    if (ours == theirs).all():
        return {"cosine": [1], "sqnr_db": [200], "largest_difference": [0], "other_size": [0]}
    x, y = np.float64(ours).ravel(), np.float64(theirs).ravel()
    figures = {
        "cosine": [x @ y / np.linalg.norm(x) / np.linalg.norm(y)],
        "sqnr_db": [20 * np.log10(np.linalg.norm(y) / np.linalg.norm(x - y))],
        "largest_difference": [np.abs(x - y).max()],
        "other_size": [0],
    }
    return figures | ({"top1_agreement": ours.argmax(1) == theirs.argmax(1)} if name == "scores" else {})


@pytest.mark.parametrize(("seed", "form"), CASES)
def test_each_outputs_figures_are_numpys(exports, store, tmp_path, seed, form):
    model, reference = graphs.Graph(seed), graphs.Graph(seed, is_reference=True)
    random = np.random.RandomState(seed)
    expected = defaultdict(list)
    for folder in ("data", "saved"):
        (tmp_path / folder).mkdir()
    for row in range(ROWS):
        batch = random.randint(1, graphs.MAX_BATCH + 1) if model.is_dynamic else 1
        x = np.float32(random.standard_normal((batch, graphs.WIDTH)))
        np.save(tmp_path / f"data/{row}.npy", x)
        np.savez(tmp_path / f"saved/{row}.npz", *(x if each is None else each for each in reference.in_numpy(x)))
        for place, pair in enumerate(zip(model.in_numpy(x), reference.in_numpy(x), strict=True)):
            for metric, figures in by_numpy(model.outputs[place], *pair).items() if pair[0] is not None else ():
                expected[f"{metric}:output{place}"].extend(figures)

    source = tmp_path / "saved" if form == "saved" else exports / f"reference{seed}.{form}"
    entry = {"model": str(exports / f"model{seed}.pte"), "reference": str(source)}
    (cell,) = cells_of(store, entry, ["fidelity"], tmp_path / "data")

    assert cell.state == "measured", cell.reason
    names = [f"output{place}" for place, name in enumerate(model.outputs) if name != "input" or model.changes_input]
    assert [each.name for each in cell.tensors.outputs] == names
    for name, figures in expected.items():
        value = max(figures) if name.startswith("largest") else np.mean(figures)
        found = cell.metrics[name if len(names) > 1 else name.partition(":")[0]].value
        assert found == pytest.approx(value, rel=1e-4, abs=1e-6), name
    agreements = {name for name in cell.metrics if "agreement:" in name}
    assert agreements <= {"top1_agreement:output0"}
