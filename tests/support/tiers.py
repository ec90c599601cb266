"""Puts each test in one tier, and keeps the quick tier quick. PYTEST_DONT_REWRITE

A mark on the test, or else on its module, decides. Without one, its fixtures do.
"""

import os

import pytest

TIERS = {
    "quick": "needs nothing but .venv; `make check` runs it",
    "integration": "needs a build, a browser or the stand-in phone, or is one of a few flows; `make test` runs it",
    "slow": "any other flow, or whatever takes many seconds; `make test-slow` runs it",
    "alone": "loads every core, so `make test-slow` runs it last and by itself",
}
SERVER_FIXTURES = {"prefect_api", "lab_prefect"}
HEAVY_FIXTURES = SERVER_FIXTURES | {"runtime", "runners", "served", "libraries", "tab", "_lab"}
CURRENT_TIER = "EXECUBENCH_TEST_TIER"


def pytest_configure(config):
    for name, meaning in TIERS.items():
        config.addinivalue_line("markers", f"{name}: {meaning}")


def pytest_addoption(parser):
    parser.addoption("--tier", action="append", choices=list(TIERS), help="run only this tier; may be repeated")


def tier_of(item):
    marked = next((mark.name for mark in item.iter_markers() if mark.name in TIERS), None)
    used = set(item.fixturenames)
    return marked or ("slow" if SERVER_FIXTURES & used else "integration" if HEAVY_FIXTURES & used else "quick")


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(config, items):
    for item in items:
        if tier_of(item) == "quick" and (heavy := HEAVY_FIXTURES & set(item.fixturenames)):
            raise pytest.UsageError(f"{item.nodeid} is marked quick, but uses {', '.join(sorted(heavy))}.")
    wanted = config.getoption("tier") or TIERS
    config.hook.pytest_deselected(items=[item for item in items if tier_of(item) not in wanted])
    items[:] = [item for item in items if tier_of(item) in wanted]


@pytest.hookimpl(tryfirst=True)
def pytest_runtest_setup(item):
    os.environ[CURRENT_TIER] = tier_of(item)


def refuse_if_quick(what):
    if os.environ.get(CURRENT_TIER) == "quick":
        pytest.fail(f"This test is in the quick tier, but needs {what}. Use a record, or mark it `integration`.")
