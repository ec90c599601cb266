import os
from pathlib import Path

import pytest
from hypothesis import settings

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=60, database=None)
settings.load_profile("seeded")

# No test may reach the real Hub: port 9 of loopback refuses at once. Tests that need one start their own.
os.environ.update(HF_ENDPOINT="http://127.0.0.1:9", HF_HUB_DISABLE_TELEMETRY="1", DO_NOT_TRACK="1")
for variable in ("PREFECT_API_URL", "EXECUBENCH_STORE", "EXECUBENCH_DATA_DIR", "HF_TOKEN"):
    os.environ.pop(variable, None)


@pytest.fixture(scope="session")
def third_party_data():
    """A folder with real datasets (datasets/) and official verdicts (verdicts/), which can't be committed."""
    folder = os.environ.get("EXECUBENCH_TEST_DATA")
    if not folder or not Path(folder).is_dir():
        refuse = pytest.fail if os.environ.get("EXECUBENCH_TEST_NO_SKIP") else pytest.skip
        refuse("set EXECUBENCH_TEST_DATA to a folder with the third-party test data")
    return Path(folder).resolve()
