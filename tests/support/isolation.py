"""Keeps the tests away from the user's home folder, cache and accounts, and from all hosts but loopback.

Each test process has a temporary home and cache. Only downloads and builds, which take minutes, go to the user's cache.
Quick tests do not see even those. PYTEST_DONT_REWRITE
"""

import os
import shutil
import subprocess
import tempfile
from pathlib import Path

import pytest

from execubench.common.locations import cache_dir
from tests.support import BUILDS, KEPT_IN_CACHE, ROOT
from tests.support.tiers import refuse_if_quick, tier_of

# Port 9 of loopback refuses at once. Tests that need such a service start their own.
NOWHERE = "http://127.0.0.1:9"
VARIABLES = {
    "HF_ENDPOINT": NOWHERE,
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "DO_NOT_TRACK": "1",
    "EXECUBENCH_MAVEN_REPOSITORY": NOWHERE,
    "EXECUBENCH_PUNKT_URL": f"{NOWHERE}/punkt_tab.zip",
    # The tests' workers disturb each other, and their jobs are to be cached all the same.
    "EXECUBENCH_REUSE_CONTENDED": "1",
    "AWS_ACCESS_KEY_ID": "test",
    "AWS_SECRET_ACCESS_KEY": "test",
    "AWS_EC2_METADATA_DISABLED": "true",
    "AWS_ENDPOINT_URL": NOWHERE,
    "AWS_CONFIG_FILE": os.devnull,
    "AWS_DEFAULT_REGION": "us-west-2",
    "HYPOTHESIS_STORAGE_DIRECTORY": str(BUILDS / "hypothesis"),
}
USERS_OWN = ("AWS_", "PREFECT_", "HF_TOKEN", "HF_HOME", "XDG_CACHE_HOME")
USERS_OWN += ("EXECUBENCH_PROJECT_ARN", "EXECUBENCH_STORE", "EXECUBENCH_DATA_DIR")
# Builds need the user's package index and Pythons.
LINKED_FROM_HOME = (".netrc", ".pip", ".config/pip", ".config/uv", ".pyenv", ".local/share/uv")
LINKED_FROM_HOME += ("Library/Application Support/pip",)

# A worker inherits the temporary places of the process that started it, so the first process notes the real ones.
USERS_HOME = Path(os.environ.setdefault("EXECUBENCH_TEST_USERS_HOME", str(Path.home())))
USERS_CACHE = Path(os.environ.setdefault("EXECUBENCH_TEST_USERS_CACHE", str(cache_dir())))
_temporary = tempfile.TemporaryDirectory(prefix="execubench-tests-")
TEMPORARY = Path(_temporary.name).resolve()
NO_BUILDS = TEMPORARY / "no-builds"


def isolate():
    os.environ.setdefault("UV_CACHE_DIR", str(Path(os.environ.get("XDG_CACHE_HOME") or USERS_HOME / ".cache", "uv")))
    for name in [name for name in os.environ if name.startswith(USERS_OWN)]:
        del os.environ[name]
    # The locks too: tests measure nothing that counts, so those of other workers need not wait for them.
    for name, folder in {"HOME": "home", "EXECUBENCH_CACHE": "cache", "EXECUBENCH_LOCK_DIR": "locks"}.items():
        (TEMPORARY / folder).mkdir()
        os.environ[name] = str(TEMPORARY / folder)
    os.environ.update(VARIABLES)
    for name in LINKED_FROM_HOME:
        if (USERS_HOME / name).exists():
            (link := Path.home() / name).parent.mkdir(parents=True, exist_ok=True)
            link.symlink_to(USERS_HOME / name)
    link_builds(USERS_CACHE)


def link_builds(source):
    """Give this process's cache the downloads and builds of another."""
    for name in KEPT_IN_CACHE:
        (source / name).mkdir(parents=True, exist_ok=True)
        (link := TEMPORARY / "cache" / name).unlink(missing_ok=True)
        link.symlink_to(source / name)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call():
    try:
        return (yield)
    finally:
        if begun := sorted(path.name for path in NO_BUILDS.glob("*/*")):
            shutil.rmtree(NO_BUILDS)
            refuse_if_quick(f"a build ({', '.join(begun)})")


@pytest.hookimpl(wrapper=True)
def pytest_runtest_protocol(item):
    """Hide the builds from a quick test, as on a new machine. With no index, one that it begins fails at once."""
    is_quick = tier_of(item) == "quick"
    link_builds(NO_BUILDS if is_quick else USERS_CACHE)
    with pytest.MonkeyPatch.context() as patch:
        for name in ("UV_OFFLINE", "UV_NO_CACHE") if is_quick else ():
            patch.setenv(name, "1")
        return (yield)


def users_files():
    """Return what is in the places where tests must leave nothing, without the downloads and builds."""
    folders = (USERS_HOME, USERS_HOME / ".cache", USERS_HOME / ".config", USERS_CACHE)
    found = {path for folder in folders for path in folder.glob("*")}
    if (ROOT / ".git").exists():
        command = ["git", "-c", "safe.directory=*", "ls-files", "--others", "--directory", "-z"]
        command += [f"--exclude={name}" for name in ("/build", "/.venv", "__pycache__", "*.egg-info")]
        listed = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, timeout=60, check=True).stdout
        found |= {ROOT / name for name in listed.split("\0")}
    return found - {Path(os.environ["UV_CACHE_DIR"]), *(USERS_CACHE / name for name in KEPT_IN_CACHE)}


def pytest_addoption(parser):
    meaning = "fail if a file appears in the home folder, the cache or the checkout while the tests run"
    parser.addoption("--no-leftovers", action="store_true", help=meaning)


@pytest.hookimpl(wrapper=True)
def pytest_runtestloop(session):
    if not session.config.getoption("no_leftovers") or hasattr(session.config, "workerinput"):
        return (yield)
    before = users_files()
    result = yield
    if left := sorted(users_files() - before):
        pytest.exit(f"The tests left {', '.join(map(str, left))}", pytest.ExitCode.TESTS_FAILED)
    return result
