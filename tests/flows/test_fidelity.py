"""Fidelity and thread counts, from the command line."""

import json
import re

import pytest

from tests.support import EXPORTS, TINY, cell_of, copy_of_tiny, states, summary_of
from tests.support.other_models import with_other_weights


def test_an_unrelated_model_fails_the_limit_and_its_cached_job_passes_a_wider_one(cli):
    arguments = ["run", "--model", TINY, "--reference", EXPORTS / "optimum-qwen2-default.pte", "--rows", 6]
    failed = cli(*arguments, "--max-kl", 0.01, code=3)
    assert "over the limit of 0.01" in failed.stderr
    assert "top1_agreement" in failed.stdout
    assert "furthest from the reference" in failed.stdout
    # As release 0.2 stored them, whose runs must still verify.
    quoted = re.findall(r"(\S+) nats in", failed.stdout)
    assert quoted
    assert quoted == [f"{float(each):.2g}" for each in quoted]
    outcome = cli.json(*arguments, "--max-kl", 1000)
    assert states(outcome) == ["cached"]
    assert str(EXPORTS) not in str(cell_of(outcome, "fidelity"))
    cli("verify", "latest")
    assert "exp(" in cli("trace", "latest", "fidelity", "perplexity").stdout
    assert "--workload fidelity" in cli("run", "--workload", "smoke", "--max-kl", 1, code=1).stderr


def test_each_thread_count_is_run_and_one_replicate_tells_none_apart(cli):
    (cli.folder / "plan.yaml").write_text(
        "models: [x.pte]\nworkloads: [{name: speed, prompt_tokens: 32, steps: 8, rows: 2}]"
    )
    arguments = ["run", "plan.yaml", "--model", TINY]
    shown = cli(*arguments, "--threads", "1,2").stdout
    outcome = cli.json(*arguments, "--threads", 2, "--threads", 1)
    assert "1, 2 can't be told apart with under five replicates" in shown
    assert states(outcome) == ["cached"] * 2
    assert [each["metric"] for each in summary_of(outcome)["best_threads"]] == ["prefill_tps", "decode_tps"]
    assert "--threads: " in cli(*arguments, "--threads", "1,0", code=1).stderr


def test_the_loss_from_a_reference_is_paired_by_row(cli):
    middle = TINY.stat().st_size * 3 // 4
    other = copy_of_tiny(cli.folder / "b", "damaged", lambda data: data[:middle] + bytes(3000) + data[middle + 3000 :])
    arguments = ["run", "--model", other, "--reference", TINY, "--workload", "smoke", "--threads", 1]
    assert "paired change" in cli(*arguments).stdout
    summary = summary_of(cli.json(*arguments))
    scores = {cell["model"]: cell["metrics"]["accuracy"]["value"] for cell in summary["cells"]}
    (change,) = summary["against_references"]
    assert scores["damaged"] < scores["tiny"] == 0.8
    assert change["difference"]["value"] == pytest.approx(scores["damaged"] - 0.8)
    cli("verify", "latest")
    assert "paired change" in cli("report", "latest").stdout


def test_a_reference_that_is_also_measured_is_set_against_its_model_once(cli):
    copy_of_tiny(cli.folder, "other", with_other_weights)
    models = [str(TINY), {"model": "other.pte", "reference": str(TINY)}]
    (cli.folder / "plan.yaml").write_text(json.dumps({"models": models, "workloads": "smoke", "threads": [1, 2]}))
    summary = summary_of(cli.json("run", "plan.yaml", "--rows", 2))
    cells = {cell["id"]: cell["key"]["runtime"]["threads"] for cell in summary["cells"]}
    assert sorted((cells[each["a"]], cells[each["b"]]) for each in summary["against_references"]) == [(1, 1), (2, 2)]
