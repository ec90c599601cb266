"""The fidelity workload."""

import json
import shutil

import numpy as np
import pytest
from scipy.special import log_softmax

from execubench.workloads.fidelity import _expectation, divergence
from tests.support import EXPORTS, TINY
from tests.support.local_runs import cells_of, summary_of_run

QWEN = EXPORTS / "optimum-qwen2-default.pte"


def fidelity(store, model, reference, **settings):
    companions = {"tokenizer": "tokenizer.json", "chat_template": "chat_template.jinja"}
    entry = {key: str(TINY.with_name(name)) for key, name in companions.items()}
    (cell,) = cells_of(
        store, entry | {"model": str(model), "reference": reference and str(reference)}, ["fidelity"], **settings
    )
    return cell


@pytest.mark.parametrize("sharpness", [1, 3, 6])
@pytest.mark.parametrize("noise", [0, 0.1, 1])
def test_the_estimate_is_that_of_all_the_logits_and_the_lower_bound_lies_below(sharpness, noise):
    random = np.random.RandomState(1)
    exact = []
    found = []
    for _ in range(400):
        theirs = log_softmax(sharpness * random.standard_normal(2000))
        ours = log_softmax(theirs + noise * random.standard_normal(2000))
        expected = _expectation(theirs, 0, random)
        exact.append(np.exp(theirs) @ (theirs - ours))
        found.append(divergence(expected, ours[expected["watched"]].astype(np.float32).tolist()))
    estimates, bounds = np.transpose(found)
    error = estimates - exact
    assert abs(error.mean()) <= 3 * error.std() / len(error) ** 0.5 + 1e-6
    assert (bounds <= np.array(exact) + 1e-5).all()


@pytest.mark.integration
@pytest.mark.parametrize("engine", ["builtin", "python"])
def test_a_file_is_no_distance_from_itself(store, engine):
    cell = fidelity(store, QWEN, QWEN, engine=engine)
    values = {name: metric.value for name, metric in cell.metrics.items()}
    assert values["kl_nats"] < 1e-5
    assert values["top1_agreement"] == 1
    assert values["perplexity"] == pytest.approx(values["reference_perplexity"], rel=1e-4)
    assert {
        "kl_nats:prefill",
        "kl_nats:decode",
        "kl_nats:chat",
        "kl_nats:prose",
        "kl_nats:from position 32",
    } <= values.keys()
    assert {each.row for each in cell.ineligible} >= {"prose-128", "prose-1024"}


@pytest.mark.integration
def test_quantization_shows_with_its_interval_and_its_worst_passages(store):
    cell = fidelity(store, EXPORTS / "optimum-llama-8da4w.pte", EXPORTS / "export_llm-llama-no_cache.pte")
    kl = cell.metrics["kl_nats"]
    perplexity = cell.metrics["perplexity"]
    assert 0.001 < cell.metrics["kl_lower_bound_nats"].value < kl.value < 0.5
    assert kl.interval.low < kl.value < kl.interval.high
    assert 100 < perplexity.interval.low < perplexity.value < perplexity.interval.high
    assert len(cell.worst_rows) == 3


@pytest.mark.slow
def test_an_fp32_export_agrees_with_transformers_and_the_slightest_fault_shows(store, cases, tmp_path):
    pte = cases / "exports/optimum_qwen3_custom/model.pte"
    source = shutil.copytree(cases / "exports/source_qwen3", tmp_path / "source")
    sound = fidelity(store, pte, source).metrics
    assert sound["kl_nats"].value < 1e-4
    assert sound["perplexity"].value == pytest.approx(sound["reference_perplexity"].value, rel=0.001)

    config = json.loads((source / "config.json").read_text())
    config["rope_parameters"]["rope_theta"] /= 2
    (source / "config.json").unlink()
    (source / "config.json").write_text(json.dumps(config))
    assert fidelity(store, pte, source).metrics["kl_nats"].interval.low > 1e-3


@pytest.mark.integration
def test_a_reference_with_another_vocabulary_and_none_at_all_are_refused(store, tmp_path):
    (tmp_path / "other").mkdir()
    (tmp_path / "other/config.json").write_text('{"vocab_size": 32000}')
    (tmp_path / "other/model.safetensors").touch()
    assert "another vocabulary: it has 32,000 tokens" in fidelity(store, TINY, tmp_path / "other").reason
    assert "--reference" in fidelity(store, TINY, None).reason
    (tmp_path / "other/config.json").unlink()
    assert "can't be the reference. It has no config.json" in fidelity(store, TINY, tmp_path / "other").reason


@pytest.mark.slow
def test_the_source_answers_the_same_rows_and_an_fp32_export_answers_alike(store, cases):
    companions = {"tokenizer": "tokenizer.json", "chat_template": "chat_template.jinja"}
    entry = {key: str(TINY.with_name(name)) for key, name in companions.items()}
    entry |= {
        "model": str(cases / "exports/optimum_qwen3_custom/model.pte"),
        "reference": str(cases / "exports/source_qwen3"),
    }
    summary = summary_of_run(store, entry, [{"name": "smoke", "max_tokens": 8, "rows": 6}])
    export, source = summary.cells
    (change,) = summary.against_references
    assert source.model == "source_qwen3 (source)"
    assert source.key.runtime.engine == "transformers"
    assert (change.a, change.b) == (source.id, export.id)
    assert change.rows == 6
    assert change.texts_differ == 0
    assert len({each.reply for each in store.raw_job(source.jobs[0]).requests}) > 2
