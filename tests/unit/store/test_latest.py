"""Which run `latest` is, after a wrong clock or a full disk."""

import errno
from datetime import UTC, datetime, timedelta
from pathlib import Path

import pytest

from execubench.analysis.merging import merged_grid
from execubench.analysis.summarise import rebuild
from execubench.compare.pages import store_comparison
from execubench.compare.rows import judged_again
from execubench.report.results import write_grid, write_results
from execubench.store.base import new_run_id
from execubench.store.opening import LocalStore
from execubench.verification.results import read_results
from tests.support.frozen import TENSOR_COMPARISON, unpacked
from tests.support.records import recorded_runs, reported


def report_at(created, store):
    grid = merged_grid(store, []).model_copy(update={"created": created, "run_id": new_run_id(created)})
    write_grid(grid, store)
    return write_results(rebuild(grid, store, None), store)


def test_a_run_from_the_future_is_passed_over_with_a_warning(plain_cli):
    store = LocalStore(plain_cli.store)
    recorded_runs("sound_then_broken", store.root)
    ahead = report_at(datetime.now(UTC) + timedelta(days=1), store)
    newest = reported(store).parent
    done = plain_cli("publish", "latest", "--out", "out")
    assert done.stdout.startswith(f"Took {newest.name}")
    assert f"{ahead.name}, which is dated in the future" in done.stderr
    assert store.find_results(ahead.name) == ahead


def test_a_clock_that_is_a_little_or_wholly_behind_the_store_still_finds_the_newest(store):
    runs = recorded_runs("sound_then_broken", store.root)
    of_another_worker = report_at(datetime.now(UTC) + timedelta(minutes=1), store)
    assert store.find_results("latest") == of_another_worker
    later = [report_at(datetime.now(UTC) + timedelta(days=days), store) for days in (1, 2)]
    for folder in (of_another_worker, *(Path(run["results"]) for run in runs)):
        folder.rename(store.root / folder.name)
    assert store.find_results("latest") == later[-1]


@pytest.mark.parametrize(
    ("kind", "file"),
    [
        *(("run", name) for name in ("cells.parquet", "summary.json", "manifest.json")),
        *(("comparison", name) for name in ("compare.json", "manifest.json")),
    ],
)
def test_results_that_a_full_disk_cut_short_are_passed_over(tmp_path, monkeypatch, kind, file):
    store = unpacked("store-0.2", tmp_path)
    sound = reported(store).parent
    stated = read_results(store.results(TENSOR_COMPARISON))

    def replace(draft, target, real=Path.replace):
        if target.name == file:
            raise OSError(errno.ENOSPC, "No space left on device")
        return real(draft, target)

    monkeypatch.setattr(Path, "replace", replace)
    with pytest.raises(OSError, match="No space"):
        reported(store) if kind == "run" else store_comparison(judged_again(stated, store, None), store)
    assert store.find_results("latest") == sound
