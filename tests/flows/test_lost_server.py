"""Prefect's server dies, or a shared store is out of reach, while a job is being measured."""

import psutil
import pytest

from execubench.errors import TransientError
from tests.support import TINY, Cli, wait_for, with_database
from tests.support.prefect_here import in_flow


@pytest.mark.slow
def test_a_private_server_that_dies_costs_no_table(tmp_path):
    cli = Cli(tmp_path)
    with_database(cli.cache / "prefect")
    with cli.start("run", "--model", TINY, "--workload", "smoke", "--rows", 2, "--replicates", 2) as process:
        wait_for(lambda: list(cli.store.glob("results/*/grid.json")))
        servers = [
            child for child in psutil.Process(process.pid).children(recursive=True) if "server" in child.cmdline()
        ]
        assert servers
        for server in servers:
            server.kill()
        out, err = process.communicate(timeout=300)
    assert process.returncode == 0, err
    assert "accuracy" in out
    assert "Jobs: 2 measured" in out
    assert "server does not answer" in err
    assert len(err) < 1000, err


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
