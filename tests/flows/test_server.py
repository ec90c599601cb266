"""How execubench starts Prefect's server."""

import subprocess
import sys

import pytest

from execubench.flows.serving.server import PREFECT
from execubench.flows.serving.settings import NO_ANALYTICS
from tests.support import ROOT, Cli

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
