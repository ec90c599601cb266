"""Prefect's server dies or stops, or a shared store is out of reach, while a job is being measured."""

import signal

import psutil
import pytest

from execubench.errors import TransientError
from tests.support import TINY, Cli, wait_for, with_database
from tests.support.prefect_here import in_flow


def servers_of(process):
    return [child for child in psutil.Process(process.pid).children(recursive=True) if "server" in child.cmdline()]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("fault", "moment"),
    [(signal.SIGKILL, "results/*/grid.json"), (signal.SIGSTOP, "raw/*/*"), (signal.SIGSTOP, "raw/*/manifest.json")],
    ids=["killed", "stopped in mid-job", "stopped between tasks"],
)
def test_a_lost_private_server_costs_seconds_and_no_table(tmp_path, fault, moment):
    cli = Cli(tmp_path)
    with_database(cli.cache / "prefect")
    with cli.start("run", "--model", TINY, "--workload", "smoke", "--rows", 2, "--replicates", 3) as process:
        wait_for(lambda: list(cli.store.glob(moment)), every_s=0.01)
        (server,) = servers_of(process)
        server.send_signal(fault)
        out, err = process.communicate(timeout=90)
    assert process.returncode == 0, err
    assert "accuracy" in out
    assert "Jobs: 3 measured" in out
    assert "Report: " in out
    assert "server does not answer" in err
    assert len(err) < 1000, err
    assert not server.is_running()


@pytest.mark.usefixtures("prefect_here")
def test_a_task_that_measures_is_not_retried_even_for_a_transient_error():
    from execubench.tasks.stage import stage

    attempts = []

    @stage("measure", measures=True)
    def measure():
        attempts.append(1)
        raise TransientError("The store is out of reach.")

    with pytest.raises(TransientError):
        in_flow(measure)
    assert attempts == [1]
