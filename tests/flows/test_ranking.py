"""The answer that a run opens with, its limits, its wide table and its history."""

import csv
import json
import re
from pathlib import Path

import pytest

from execubench.analysis.history import history_of, is_over_margin
from execubench.analysis.ranking import ranking_of
from execubench.report.answer import answer_section, wide_rows
from execubench.schemas.plan import PlanLimits
from execubench.schemas.summary import Interval, Summary
from execubench.store.records import read_record
from tests.support import TINY, copy_of_tiny, summary_of
from tests.support.alterations import edited, reseal, results_problems
from tests.support.other_models import with_other_weights
from tests.support.records import recorded_runs, reported

SPEED = {"name": "speed", "prompt_tokens": [32], "steps": [16], "rows": 2}


def rows_of(results, name="models.csv"):
    with Path(results, name).open(newline="", encoding="utf-8-sig") as file:
        return list(csv.DictReader(file))


def test_two_files_of_one_name_are_ranked_and_held_to_the_limits(cli):
    copy_of_tiny(cli.folder / "v1", "model", with_other_weights)
    copy_of_tiny(cli.folder / "v2", "model")
    plan = {"models": ["v1/model.pte", "v2/model.pte"], "workloads": [SPEED, "smoke"], "threads": 1}
    (cli.folder / "plan.yaml").write_text(json.dumps(plan | {"limits": {"min_score": "50%", "max_memory_mib": 500}}))
    outcome = cli.json("run", "plan.yaml", "--label", "=abc")
    first, second = rows_of(outcome["results"])
    assert [(row["model"], row["smoke"], row["meets_limits"]) for row in (first, second)] == [
        ("v2/model", "0.8", "True"),
        ("v1/model", "0.0", "False"),
    ]
    assert (first["label"], first["run"], first["threads"]) == ("'=abc", Path(outcome["results"]).name, "1")
    assert outcome["ranking"][0]["decode_tps"] == float(first["decode_tps"])

    done = cli("run", "plan.yaml", "--enforce-limits", code=3)
    lines = done.stdout.strip().splitlines()
    best, other = (line for line in lines if line.startswith("v") and "/model  " in line)
    assert lines[:3] == ["Failed: v1/model on host misses the limit on smoke.", "", "2 models on host"]
    assert "★ 80.0%" in best
    assert f"{float(first['decode_tps']):,.0f}*" in best
    assert "missed: smoke under 50%" in other
    assert "prefill" not in done.stdout
    assert "prefill" in cli("report", "latest", "--details").stdout
    cli("verify", "latest")

    (speed,) = (
        r
        for r in rows_of(outcome["results"], "cells.csv")
        if (r["model"], r["kind"], r["metric"]) == ("v2/model", "speed", "decode_tps")
    )
    assert (speed["value"], speed["median_of_jobs"], speed["date"]) == ("", first["decode_tps"], first["date"])


def test_limits_that_make_no_sense_are_refused(plain_cli):
    assert "--min-score" in plain_cli("run", "--min-score", "80", code=1).stderr
    assert "--enforce-limits: there is no limit" in plain_cli("run", "--enforce-limits", code=1).stderr


@pytest.fixture
def summary(finished):
    return read_record(Path(finished["results"], "summary.json"), Summary)


def with_speeds(summary, *speeds, **changes):
    """Return a summary with a cell for each name, thread count, and decode rate give or take 5."""
    (cell,) = (each for each in summary.cells if each.bucket == "p128-d16")
    cells = []
    for name, threads, value in speeds:
        interval = Interval(low=value - 5, high=value + 5, method="order_statistics_over_jobs")
        decode = cell.metrics["decode_tps"].model_copy(
            update={"value": value, "interval": interval, "by_job": {f"{name}{value}": value}}
        )
        key = cell.key.model_copy(update={"runtime": cell.key.runtime.model_copy(update={"threads": threads})})
        cells.append(
            cell.model_copy(update={"model": name, "key": key, "flags": {}, "metrics": {"decode_tps": decode}})
        )
    return summary.model_copy(update={"cells": cells, **changes})


def table_of(summary):
    return answer_section(summary, ranking_of(summary)).tables[0].rows


def test_only_a_lead_beyond_the_noise_is_a_star(summary):
    close = table_of(with_speeds(summary, ("a", 1, 100), ("b", 1, 108), ("c", 1, 50)))
    assert [(row[0], row[1][0]) for row in close] == [("b", "≈"), ("a", "≈"), ("c", "5")]
    assert [row[1][0] for row in table_of(with_speeds(summary, ("a", 1, 100), ("b", 1, 111)))] == ["★", "1"]


def test_a_model_stands_at_its_best_thread_count(summary):
    assert table_of(with_speeds(summary, ("a", 1, 100), ("a", 2, 150), ("a", 4, 120))) == [
        ["a", "150 [145, 155]", "2 of 1, 2, 4"]
    ]
    assert table_of(with_speeds(summary, ("a", 2, 150), ("a", 4, 146)))[0][2] == "2, or 4"


def test_a_limit_within_the_noise_says_so_and_one_that_was_not_measured_is_missed(summary):
    speeds = [("a", 1, 102), ("b", 1, 98), ("c", 1, 120)]
    assert [row[-1] for row in table_of(with_speeds(summary, *speeds, plan_limits=PlanLimits(min_decode_tps=100)))] == [
        "met",
        "met, decode rate only within the noise",
        "missed: decode rate under 100 tokens/s, within the noise",
    ]
    unmeasured = with_speeds(summary, speeds[0], plan_limits=PlanLimits(min_score=0.5))
    assert table_of(unmeasured)[0][-1] == "missed: score not measured"


@pytest.mark.parametrize(
    ("measured", "predicted", "said"),
    [
        (281, 75, "a took 281 MiB, 275% more than the 75 predicted."),
        (111, 100, "a took 111 MiB, 11% more than the 100 predicted."),
        (110, 100, None),
        (50, 100, None),
        (5, 3.5, None),
        (281, None, None),
    ],
)
def test_memory_well_above_its_prediction_is_remarked(summary, measured, predicted, said):
    cell = summary.cells[0]
    metrics = {
        name: cell.metrics[name].model_copy(update={"value": value, "by_job": {}})
        for name, value in (("model_memory_mib", measured), ("predicted_memory_mib", predicted))
    }
    cell = cell.model_copy(update={"model": "a", "metrics": cell.metrics | metrics})
    changed = summary.model_copy(update={"cells": [cell, cell]})
    notes = [note for note in answer_section(changed, ranking_of(changed)).notes if "predicted" in note]
    assert [note.partition(" To judge")[0] for note in notes] == ([said] if said else [])


def test_a_history_marks_only_changes_beyond_the_noise(summary):
    runs = [
        with_speeds(summary, ("a", 1, value), run_id=f"run{at}") for at, value in enumerate([100, 103, 103, 80, 95])
    ]
    (series,) = history_of(runs).series
    assert [(point.value, point.change) for point in series.points] == [
        (100, None),
        (103, "within_noise"),
        (80, "worse"),
        (95, "better"),
    ]


def test_a_history_does_not_take_the_page_caches_drift_for_a_change_of_memory(summary):
    def run(at, mib):
        (cell,) = (found := with_speeds(summary, ("a", 1, mib), run_id=f"run{at}")).cells
        peak = cell.metrics["decode_tps"].model_copy(update={"unit": "MiB", "better": "lower", "interval": None})
        return found.model_copy(update={"cells": [cell.model_copy(update={"metrics": {"peak_rss_mib": peak}})]})

    (series,) = history_of([run(at, mib) for at, mib in enumerate([15.2, 11.4, 12, 30])], "peak_rss_mib").series
    assert [(point.change, is_over_margin(point, "MiB")) for point in series.points[1:]] == [
        ("noise_unknown", True),
        ("within_noise", False),
        ("worse", True),
    ]


def test_the_history_follows_a_model_through_its_labels(plain_cli):
    outcome = recorded_runs("three_labels", plain_cli.store)[-1]
    (series,) = plain_cli.json("history", "ACCURACY")["series"]
    assert [(each["label"], each["value"], each["change"]) for each in series["points"]] == [
        ("1.0", 0.8, None),
        ("1.1", 0, "worse"),
        ("1.2", 0.8, "better"),
    ]
    assert re.search(
        r"1\.1 .*-80.0 pt, WORSE; the model's file changed", plain_cli("history", "--model", "tiny").stdout
    )
    assert "Did you mean 'accuracy'" in plain_cli("history", "acuracy", code=1).stderr

    results = Path(outcome["results"])
    assert "WORSE" in (results / "report.html").read_text()
    assert results_problems(results) == []
    with edited(results / "history.json") as history:
        history["series"][0]["points"][1]["value"] = 0.8
    reseal(results)
    assert "history.json" in results_problems(results)[0]


def test_a_report_of_the_store_still_says_what_did_not_run(plain_cli, finished):
    done = plain_cli("report")
    assert re.search("Not run: gsm8k of tiny. .*--data-dir", done.stdout)
    assert "gsm8k" in {cell["workload"] for cell in summary_of(plain_cli.json("report"))["cells"]}


def test_a_repeated_option_is_not_dropped_in_silence(plain_cli):
    said = plain_cli("compare", "run", "--a", "x", "--b", TINY, "--threads", 1, "--threads", 2, code=1).stderr
    assert "Warning: --threads takes one value here" in said
    assert "under 100%" in plain_cli("compare", "results", "a", "b", "--margin", "400%", code=1).stderr


def summary_in(run, **limits):
    summary = read_record(Path(run["results"], "summary.json"), Summary)
    return summary.model_copy(update={"plan_limits": PlanLimits(**limits)})


def test_a_model_gains_nothing_by_skipping_the_hard_rows(store):
    (run,) = recorded_runs("short_window", store.root)
    summary = summary_in(run, min_score=0.9)
    own = {cell.model: cell.metrics[cell.headline] for cell in summary.cells}
    assert {model: (round(each.value, 2), each.n) for model, each in own.items()} == {
        "short": (1, 10),
        "tiny": (0.33, 30),
    }
    rows = {row["model"]: row for row in wide_rows(summary)}
    name = f"file:{summary.cells[0].bucket}"
    assert {(row[name], row[f"{name}_n"], row["meets_limits"]) for row in rows.values()} == {(1, 10, False)}
    assert rows["tiny"]["limits"] == f"missed: {name} under 90% on all rows"
    assert (
        rows["short"]["limits"] == f"missed: {name} under 90% on all rows, as rows that it did not run count as wrong"
    )
    assert {row[1] for row in table_of(summary)} == {"≈ 100.0% [72.2%, 100.0%], on 10 common rows"}
    assert [row["meets_limits"] for row in wide_rows(summary_in(run, min_score=1 / 3))] == [True, True]
    assert results_problems(Path(run["results"])) == []


def test_a_job_that_broke_off_is_unranked_and_takes_no_rows_from_the_others(store):
    recorded_runs("short_window", store.root)
    (folder,) = store.root.glob("raw/tiny-*")
    job = json.loads((folder / "job.json").read_text())
    closing = {"rows_finished": 2, "state": "interrupted", "failure": "It was stopped."}
    (folder / "job.json").write_text(json.dumps(job | closing))
    reseal(folder)
    summary = summary_in({"results": reported(store).parent})
    first, last = table_of(summary)
    assert (first[0], first[1]) == ("short", "100.0% [72.2%, 100.0%], on 10 common rows")
    assert (last[0], last[1].partition("], ")[2]) == ("tiny, partly failed", "unranked, on 2 rows")


def test_the_page_charts_the_scores_that_it_ranks(store, tab):
    (run,) = recorded_runs("short_window", store.root)
    tab.page.goto(Path(run["results"], "report.html").as_uri())
    points = tab.page.locator(".charts svg:has(.point)").first.locator(".point").all()
    first, second = (each.get_attribute("transform").split()[1] for each in points)
    assert first == second
    assert tab.page.locator("#Ranking").inner_text().count("on 10 common rows") == 2
    assert tab.errors == []


def test_a_score_that_no_model_has_misses_its_limit(finished):
    summary = summary_in(finished, min_score=0.1)
    assert [row["limits"] for row in wide_rows(summary)] == ["missed: gsm8k not measured"]
    (gap,) = (cell for cell in summary.cells if cell.workload == "gsm8k")
    others = [cell for cell in summary.cells if cell is not gap]
    scored = ("bfcl:multiple", "classify", "file", "mine.csv")
    for workload in (*scored, "speed", "fidelity", "transcribe", "tensor-fidelity"):
        for state in ("not_run", "failed", "not_applicable"):
            cells = [*others, gap.model_copy(update={"workload": workload, "state": state})]
            (row,) = wide_rows(summary.model_copy(update={"cells": cells}))
            assert row["limits"] == (f"missed: {workload} not measured" if workload in scored else "met")
