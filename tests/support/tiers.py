"""Puts each test in one tier: `quick`, `integration` or `slow`.

A mark on the test, or else on its module, decides. Without one, a test is quick unless it uses a heavy fixture.
"""

import pytest

TIERS = {
    "quick": "needs nothing but .venv; `make check` runs it",
    "integration": "needs a Prefect server, torch, a browser, the stand-in phone or a build; `make test` runs it",
    "slow": "`make test-slow` runs it",
}
HEAVY_FIXTURES = {"prefect_api", "runtime", "runners", "served", "libraries", "tab", "_lab"}


def pytest_configure(config):
    for name, meaning in TIERS.items():
        config.addinivalue_line("markers", f"{name}: {meaning}")


def pytest_addoption(parser):
    parser.addoption("--tier", action="append", choices=list(TIERS), help="run only this tier; may be repeated")


def tier_of(item):
    marked = next((mark.name for mark in item.iter_markers() if mark.name in TIERS), None)
    return marked or ("integration" if HEAVY_FIXTURES & set(item.fixturenames) else "quick")


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(config, items):
    wanted = config.getoption("tier") or TIERS
    config.hook.pytest_deselected(items=[item for item in items if tier_of(item) not in wanted])
    items[:] = [item for item in items if tier_of(item) in wanted]
