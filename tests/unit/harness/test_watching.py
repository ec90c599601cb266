"""What ran is what was hashed."""

import os
import shutil
import signal
import subprocess
import sys

import psutil
import pytest

from execubench.devices.host import Host
from execubench.harness.recorder import Recorder
from execubench.store.raw import RawJob
from tests.support import copy_of_tiny, wait_for
from tests.support.local_runs import cells_of


def overwrite(file):
    with file.open("r+b") as opened:
        first = opened.read(1)
        opened.seek(0)
        opened.write(first)


def replace(file):
    shutil.copy2(file, file.with_name("new"))
    file.with_name("new").replace(file)


@pytest.mark.integration
@pytest.mark.parametrize(
    ("name", "change"), [("tiny.pte", overwrite), ("tiny.pte", replace), ("tokenizer.json", overwrite)]
)
def test_a_file_that_changes_under_a_job_fails_it_and_nothing_is_cached(name, change, store, tmp_path, monkeypatch):
    model = copy_of_tiny(tmp_path / "own")

    def change_and_send(*arguments, send=Recorder.send):
        change(model.with_name(name))
        return send(*arguments)

    with monkeypatch.context() as patch:
        patch.setattr(Recorder, "send", change_and_send)
        (cell,) = cells_of(store, model, [{"name": "smoke", "rows": 2}])
    assert (cell.state, cell.rows_finished) == ("failed", 0)
    assert "accuracy" not in cell.metrics
    assert f"{name} was changed, replaced or deleted" in cell.reason
    (cell,) = cells_of(store, model, [{"name": "smoke", "rows": 2}])
    assert (cell.state, cell.rows_finished) == ("measured", 2)
    assert sorted(RawJob(each).job.files_changed for each in store.root.glob("raw/*")) == [False, True]


def test_a_variable_that_is_in_no_key_does_not_reach_the_engine(monkeypatch):
    monkeypatch.setenv("MALLOC_MMAP_THRESHOLD_", "4096")
    names = Host().run("env").stdout
    assert "PATH=" in names
    assert "MALLOC" not in names


def test_a_stopped_engine_does_not_outlive_a_killed_execubench():
    program = """
import time
from execubench.devices.host import Host
with Host().stream("exec sleep 600"):
    print(flush=True)
    time.sleep(600)
"""
    with subprocess.Popen([sys.executable, "-c", program], stdout=subprocess.PIPE) as parent:
        parent.stdout.readline()
        (engine,) = wait_for(lambda: [each for each in psutil.Process(parent.pid).children() if each.name() == "sleep"])
        os.kill(engine.pid, signal.SIGSTOP)
        parent.kill()
    wait_for(lambda: not engine.is_running() or engine.status() == psutil.STATUS_ZOMBIE, 30)
