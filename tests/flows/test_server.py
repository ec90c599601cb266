"""How execubench starts Prefect's server."""

import fcntl
import subprocess
import sys

import pytest

from execubench.flows.serving import server
from execubench.flows.serving.server import PREFECT, PrivateServer
from execubench.flows.serving.settings import NO_ANALYTICS
from tests.support import ROOT, Cli, wait_for

PATCHING = f"""
from prefect.server.api import server
from prefect.server.database.configurations import AioSqliteConfiguration
from prefect.settings import Settings
from {PREFECT} import PATCHES
print([patch() for patch in PATCHES])
del AioSqliteConfiguration.begin_transaction, AioSqliteConfiguration.__base__.begin_transaction
del Settings.hash_key, server.API_ROUTERS
print([patch() for patch in PATCHES])
"""


@pytest.mark.slow
def test_every_patch_applies_to_the_pinned_prefect_and_none_to_one_that_has_moved_on(tmp_path):
    env = Cli(tmp_path).env | NO_ANALYTICS | {"PREFECT_HOME": str(tmp_path)}
    printed = subprocess.check_output([sys.executable, "-c", PATCHING], env=env, text=True, timeout=120)
    assert printed.splitlines() == ["[True, True, True]", "[False, False, False]"]


@pytest.mark.parametrize("part", ["server", "worker"])
def test_the_service_starts_prefect_as_the_commands_do(part):
    assert f"python -m {PREFECT} {part} start" in (ROOT / f"deployments/execubench-{part}.service").read_text()


def test_a_server_starts_beside_slow_planning_alone_and_holds_off_measurements_meanwhile(tmp_path, monkeypatch):
    monkeypatch.setenv("EXECUBENCH_CACHE", str(tmp_path))
    monkeypatch.setenv("EXECUBENCH_LOCK_DIR", str(tmp_path))
    monkeypatch.chdir(tmp_path)
    with PrivateServer() as private:
        monkeypatch.setattr(server, "SLOW_PLANNING_S", 60)
        with private.started_if_slow():
            pass
        assert not (tmp_path / "prefect/server.log").exists()
        monkeypatch.setattr(server, "SLOW_PLANNING_S", 0)
        with private.started_if_slow():
            wait_for((tmp_path / "prefect/server.log").exists)
        with (tmp_path / "host.lock").open() as lock, pytest.raises(BlockingIOError):
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
    assert private.process.poll() is not None
