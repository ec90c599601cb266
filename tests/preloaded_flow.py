"""Imported by a fork server, so that each of many commands need not import Prefect again."""

import os
from importlib import import_module

from execubench.flows.settings import configure_prefect

os.environ["PREFECT_API_URL"] = os.environ["EXECUBENCH_TEST_PREFECT"]
configure_prefect()
for module in ("execubench.flows.benchmark", "execubench.flows.server", "tests.farm_faults"):
    import_module(module)
