"""Lets a test run flows and tasks in its own process, against the session's Prefect server.

Import Prefect, flows and tasks only inside the test, since Prefect reads its
settings as it is imported.
"""

import os

import pytest

from execubench.flows.serving.settings import configure_prefect
from tests.support import one_certificate


@pytest.fixture
def prefect_here(prefect_api, tmp_path_factory):
    home = tmp_path_factory.getbasetemp() / "prefect-client"
    os.environ.setdefault("PREFECT_HOME", str(home))
    os.environ.setdefault("PREFECT_PROFILES_PATH", str(home / "profiles.toml"))
    configure_prefect()
    import prefect.main  # noqa: F401  It replaces the root logger's handlers, which must not happen within a test.
    from prefect.events.worker import EventsWorker
    from prefect.logging.handlers import APILogWorker
    from prefect.settings import PREFECT_API_SSL_CERT_FILE, PREFECT_API_URL, temporary_settings

    with temporary_settings({PREFECT_API_URL: prefect_api.url, PREFECT_API_SSL_CERT_FILE: str(one_certificate())}):
        yield prefect_api
        APILogWorker.drain_all(timeout=30, at_exit=False)
        EventsWorker.drain_all(timeout=30, at_exit=False)


def in_flow(chain):
    from execubench.flows.resilient import run_as_flow

    return run_as_flow("test", chain)
