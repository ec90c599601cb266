"""What decides whether a job's tables are still current."""

import shutil

import pytest

from execubench.analysis import stages
from execubench.analysis.stages import once
from execubench.common.locations import source_files
from execubench.environments import lock_file
from tests.support.scripted_engine import planned, scripted_job


@pytest.fixture
def graders_lock(tmp_path, monkeypatch):
    copy = shutil.copy(lock_file("graders"), tmp_path)
    monkeypatch.setattr(stages, "lock_file", lambda name: tmp_path / f"{name}.lock")
    stages.analysis_sha256.cache_clear()
    yield tmp_path / copy
    stages.analysis_sha256.cache_clear()


def test_a_new_pin_of_a_grader_makes_the_stages_run_again(graders_lock, store):
    raw = scripted_job(planned("smoke", rows=1), lambda ask: "Paris", store.raw("a"))
    store.seal(raw.folder)
    assert once("validate", raw, store.tables("a"), lambda: None)
    assert not once("validate", raw, store.tables("a"), lambda: None)
    graders_lock.write_text(graders_lock.read_text().replace("==", "==1", 1))
    stages.analysis_sha256.cache_clear()
    assert once("validate", raw, store.tables("a"), lambda: None)


def test_graders_in_sub_packages_are_in_the_hash():
    assert any(file.match("workloads/bfcl/workload.py") for file in source_files(stages.ANALYSIS_SOURCES))
