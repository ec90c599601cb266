"""Kinds of model on which benchmarks are known to go wrong, each with figures that PyTorch gave."""

import json
import shlex
import shutil

import numpy as np
import pytest

from execubench.analysis.tables import inputs_columns
from execubench.report.answer import wide_rows
from execubench.report.overview import markdown
from tests.support import FIXTURES, PROGRAMS
from tests.support.local_runs import cells_of, outcome_of_run, summary_of_run

pytestmark = pytest.mark.integration

KINDS = FIXTURES / "cases/kinds"
TENSORS = FIXTURES / "cases/tensors"
DOUBLER = PROGRAMS / "classifier.pte"
DIGITS = {"accuracy": 1e-9, "cosine": 5e-6, "sqnr_db": 0.05, "largest_difference": 5e-6}


def values(cell):
    assert cell.state == "measured", cell.reason
    return {name: metric.value for name, metric in cell.metrics.items()}


@pytest.mark.parametrize("engine", ["builtin", pytest.param("python", marks=pytest.mark.slow)])
@pytest.mark.parametrize(
    "kind",
    [
        "bfloat16-reference",
        "input-changed-in-place",
        "output-size-depends-on-data",
        "quantized-outputs",
        "seeded-pixels",
        "state-between-rows",
    ],
)
def test_each_kind_gives_its_expected_result(store, kind, engine):
    case = json.loads((KINDS / kind / "expected.json").read_text())
    words = shlex.split(case["command"])[2:]
    flags = dict(zip(words[::2], words[1::2], strict=True))
    keys = {"--model": "model", "--input": "inputs", "--reference": "reference"}
    model = {key: str(KINDS / kind / flags[flag]) for flag, key in keys.items() if flag in flags}
    data = KINDS / kind / flags["--data-dir"] if "--data-dir" in flags else None
    (cell,) = cells_of(store, model, [flags.get("--workload", "fidelity")], data, engine=engine)
    found = values(cell) | {"rows": cell.rows_finished}
    for name, expected in case["expected"].items():
        if name.endswith("_at_least"):
            assert found[name.removesuffix("_at_least")] >= expected
        elif name.endswith("_at_most"):
            assert found[name.removesuffix("_at_most")] <= expected
        elif name not in ("or", "exit"):
            assert found[name] == pytest.approx(expected, abs=DIGITS.get(name, 0)), name


def test_a_detector_that_finds_another_number_of_boxes_does_not_agree(store, tmp_path):
    folder = KINDS / "output-size-depends-on-data"
    boxes = np.load(folder / "out.npy")
    model = {"model": str(folder / "model.pte"), "inputs": str(folder / "in.npy"), "reference": str(tmp_path / "o.npy")}
    for kept in (boxes[:-1], boxes[:0]):
        np.save(tmp_path / "o.npy", kept)
        found = values(cells_of(store, model, ["fidelity"])[0])
        assert (found["other_size"], found["cosine"]) == (1, 0)


def test_unrelated_taggers_do_not_agree_and_each_output_has_a_row(store):
    model = {"model": str(TENSORS / "tagger_b.pte"), "reference": str(TENSORS / "tagger_a.pte")}
    summary = summary_of_run(store, model, ["fidelity"])
    found = values(summary.cells[0])
    assert not any(name.startswith("top1_agreement") for name in found)
    assert found["equal:output1"] < 0.2
    assert "cosine:output1" not in found
    assert found["largest_difference"] == found["largest_difference:output0"] < 1
    text = markdown(summary).replace("\\", "")
    assert "output0: float32[1, 5]" in text
    assert "output1: int64[1, 5]" in text
    assert "seeded float32[1, 16]" in text


def test_a_segmenter_gets_the_share_of_pixels_that_agree(store, tmp_path):
    np.save(tmp_path / "in.npy", np.random.default_rng(0).normal(size=(3, 8, 8)))
    model = {"model": str(TENSORS / "segmenter.pte"), "inputs": str(tmp_path / "in.npy")}
    (timed,) = cells_of(store, model, [{"name": "tensor", "rows": 1}])
    logits, classes, is_bright = (
        np.fromfile(store.raw(timed.jobs[0]) / f"outputs/{each.sha256}.bin", each.dtype).reshape(each.shape)
        for each in store.raw_job(timed.jobs[0]).requests[0].execution.outputs
    )
    logits[0, :, 0] *= -1
    classes[0, :2] += 1
    is_bright[0, 0] ^= True
    np.savez(tmp_path / "out.npz", is_bright=is_bright, classes=classes, logits=logits)
    found = values(cells_of(store, model | {"reference": str(tmp_path / "out.npz")}, ["fidelity"])[0])
    assert found["pixel_agreement:logits"] == 7 / 8
    assert found["pixel_agreement:classes"] == found["pixel_agreement"] == 6 / 8
    assert found["equal:is_bright"] == pytest.approx(2 / 3)
    assert "top1_agreement" not in found


@pytest.mark.parametrize("method", ["pooled", "best", "label", "echo"])
def test_a_class_is_read_from_any_usual_form_of_answer(store, tmp_path, method):
    for number, (hot, label) in enumerate([(0, 0), (2, 2), (3, 3), (3, 1)]):
        (tmp_path / f"classify/{label}").mkdir(parents=True)
        np.save(tmp_path / f"classify/{label}/{number}.npy", np.eye(4)[hot])
    (cell,) = cells_of(store, {"model": str(TENSORS / "answers.pte"), "method": method}, ["classify"], tmp_path)
    assert values(cell)["accuracy"] == 0.75


def test_a_reference_may_take_another_float_type(store):
    found = values(cells_of(store, {"model": str(TENSORS / "half.pte"), "reference": str(DOUBLER)}, ["fidelity"])[0])
    assert 60 < found["sqnr_db"] < 90  # float16 rounds to 11 bits.


def test_each_size_is_timed_and_every_table_says_which(store):
    model = {"model": str(TENSORS / "embedder.pte"), "sizes": "8, 1x64"}
    summary = summary_of_run(store, model, [{"name": "tensor", "executions": 1}])
    assert {cell.bucket: inputs_columns(cell.tensors) for cell in summary.cells} == {
        "forward@1x8": {"inputs": "int64[1,8] int64[1,8]", "seeded": True},
        "forward@1x64": {"inputs": "int64[1,64] int64[1,64]", "seeded": True},
    }
    text = markdown(summary).replace("\\", "")
    assert all(f"seeded int64[1, {size}] ids, int64[1, {size}] mask" in text for size in (8, 64))
    assert "Its other latencies" in text
    assert wide_rows(summary)[0]["latency_ms_seeded"] is True


class TestMinCosine:
    @pytest.fixture
    def error(self, store, tmp_path):
        def run(rows, limit, model=DOUBLER, **entry):
            for folder in ("data", "outputs"):
                shutil.rmtree(tmp_path / folder, ignore_errors=True)
                (tmp_path / folder).mkdir()
            for number, (given, expected) in enumerate(rows):
                np.save(tmp_path / f"data/{number}.npy", np.float32(given))
                np.save(tmp_path / f"outputs/{number}.npy", np.float32(expected))
            entry |= {"model": str(model), "reference": str(tmp_path / "outputs")}
            return outcome_of_run(store, entry, [{"name": "fidelity", "min_cosine": limit}], tmp_path / "data").error()

        return run

    def test_it_passes_at_or_above_the_limit_only(self, error):
        rows = [([3, 4, 0, 0], [4, 3, 0, 0])]
        assert error(rows, 0.95) is None
        assert error(rows, 0.97).exit_code == 3
        assert "cosine of 0.960000, under the limit of 0.97" in str(error(rows, 0.97))

    @pytest.mark.parametrize("expected", [[1, 1, 1, 1], [np.nan] * 4])
    def test_a_mean_does_not_hide_a_row_of_nan(self, error, expected):
        rows = [([number, 1, 0, 0],) * 2 for number in range(9)]
        assert error([*rows, ([np.nan] * 4, expected)], 0.5).exit_code == 3

    def test_it_names_the_labels_that_it_does_not_check(self, error, caplog):
        assert error([([1, 2, 3, 4], [4, 3])], 0.5, TENSORS / "answers.pte", method="best") is None
        assert "--min-cosine does not check output1" in caplog.text

    def test_it_needs_a_reference_for_every_output_that_has_a_cosine(self, error):
        answers = TENSORS / "answers.pte"
        assert "has nothing for output1" in str(error([([1, 2, 3, 4], [2, 4, 6, 8])], 0.5, answers, method="two"))
        assert "none has a cosine" in str(error([([1, 2, 3, 4], [3])], 0.5, answers, method="label"))
