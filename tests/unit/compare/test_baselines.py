"""`compare results`: a stored or a published run as the baseline."""

import json
import re
import shutil
from pathlib import Path

import pytest

from execubench.analysis.summarise import rebuild
from execubench.compare.gates import conclusion_of
from execubench.compare.unpaired import compare_results
from execubench.errors import EvidenceError
from execubench.publish.build import build_publication
from execubench.report.results import write_grid, write_results
from execubench.schemas.comparison import Margins
from execubench.schemas.grid import Grid
from execubench.store.opening import LocalStore
from execubench.store.records import read_record
from tests.support.alterations import edited, reseal
from tests.support.records import recorded_runs


def runs_of(name, root):
    return [Path(run["results"]) for run in recorded_runs(name, root)]


def compared(a, b, *skip_gates):
    results = compare_results(a, b, 0.05, Margins(), skip_gates, None)
    return results, conclusion_of(results)


def published(results, folder):
    build_publication(results, folder, None)
    return LocalStore(folder).find_results(str(folder))


def run_again(results, keep=lambda job: True):
    """Return new results of some of a run's jobs."""
    store = LocalStore(results.parents[1])
    grid = read_record(results / "grid.json", Grid)
    jobs = list(filter(keep, grid.jobs))
    grid = grid.model_copy(update={"run_id": f"{grid.run_id}{len(jobs)}", "jobs": jobs})
    write_grid(grid, store)
    return write_results(rebuild(grid, store, None), store)


def test_a_published_folder_is_a_baseline_without_its_store(tmp_path):
    baseline = published(runs_of("three_labels", tmp_path / "gone")[0], tmp_path / "baseline")
    shutil.rmtree(tmp_path / "gone")
    _, broken, mended = runs_of("three_labels", tmp_path / "store")
    assert compared(baseline, mended)[1].exit_code == 0
    results, found = compared(baseline, broken)
    assert (results.a, found.exit_code) == ("baseline", 3)
    assert "accuracy (smoke all 80.0% → 0.0%" in found.headline

    next((tmp_path / "baseline").glob("raw/*/requests.jsonl")).write_text("")
    with pytest.raises(EvidenceError, match="was changed after publishing"):
        compared(baseline, mended)


def test_a_job_that_either_side_lacks_is_named(tmp_path):
    (whole,) = runs_of("several_models", tmp_path)
    sound = run_again(whole, lambda job: job.model != "broken")
    assert compared(sound, sound, "time")[1].exit_code == 0
    for gone, said in (
        (lambda job: (job.model, job.workload) == ("worse", "smoke"), "has no smoke"),
        (lambda job: job.model == "worse", "has no job of this model"),
    ):
        less = run_again(sound, lambda job, gone=gone: not gone(job))
        for a, b, side in ((sound, less, "B"), (less, sound, "A")):
            found = compared(a, b, "time")[1]
            assert found.exit_code == 4
            assert f"{side} {said}" in found.headline


def test_a_timed_job_that_is_missing_is_named(tmp_path):
    (whole,) = runs_of("small_plan", tmp_path)
    found = compared(whole, run_again(whole, lambda job: job.workload != "speed"), "accuracy")[1]
    assert found.exit_code == 4
    assert re.search(r"tiny p32-d16 on \S+: time \(B has no cells of it", found.headline)


def test_work_that_ran_in_neither_is_no_pass(tmp_path):
    (run,) = runs_of("small_plan", tmp_path)
    found = compared(run, run, "time")[1]
    assert found.exit_code == 4
    assert "accuracy (gsm8k of B: " in found.headline


def test_a_baseline_that_failed_checks_nothing(tmp_path):
    sound, broken = runs_of("sound_then_broken", tmp_path)
    assert [compared(*pair)[1].exit_code for pair in ((sound, broken), (broken, sound), (broken, broken))] == [3, 4, 1]


def test_times_from_another_machine_are_not_checked(tmp_path):
    here = runs_of("one_then_two_threads", tmp_path / "here")[0]
    there = runs_of("one_then_two_threads", tmp_path / "there")[1]
    assert compared(here, there)[0].models[0].ratio
    for folder in (tmp_path / "there").glob("raw/*"):
        with edited(folder / "job.json") as job:
            job["device"]["unit"] = job["device"]["unit"][::-1]
        reseal(folder)
    results, found = compared(here, there := run_again(there))
    assert (results.models[0].verdict, results.models[0].ratio, found.exit_code) == ("not_checked", None, 4)
    assert "time (the runs were measured on different machines)" in found.headline
    assert compared(here, there, "time")[1].headline == "Nothing regressed. Skipped: time (not checked)."


@pytest.mark.integration
def test_scores_of_private_rows_are_gated_against_their_published_form(tmp_path):
    (run,) = runs_of("private_inputs", tmp_path / "store")
    baseline = published(run, tmp_path / "baseline")
    results, _ = compared(baseline, run)
    scores = {each.workload: each for row in results.models for each in row.accuracy}
    assert scores.keys() == {"classify", "tensor-fidelity", "transcribe", "smoke", "file"}
    assert all(each.a == each.b and each.rows_worse == 0 for each in scores.values())
    assert "PRIVATE" not in json.dumps([each.model_dump() for each in scores.values()])
