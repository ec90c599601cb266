"""Heavy packages stay where they belong. import-linter holds the direction of imports."""

import subprocess
import sys
import tomllib
from collections import Counter

from execubench.engines.registry import ENGINES
from execubench.workloads.registry import WORKLOADS
from tests.support import ROOT

SETUPTOOLS = tomllib.loads((ROOT / "pyproject.toml").read_text())["tool"]["setuptools"]
MAX_MODULES = 20


def modules():
    for package, folder in SETUPTOOLS["package-dir"].items():
        for path in (ROOT / folder).rglob("*.py"):
            yield ".".join([package, *path.relative_to(ROOT / folder).with_suffix("").parts]), path


def loaded_by(code):
    script = f"import sys\n{code}\nprint(*sys.modules)"
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True, timeout=120)
    return {name.partition(".")[0] for name in done.stdout.splitlines()[-1].split()}


def test_the_harness_loads_no_heavy_package():
    workloads = "; ".join(f"import {target.partition(':')[0]}" for target in WORKLOADS.values())
    engines = "; ".join(f"import {target.partition(':')[0]}" for target in ENGINES.values())
    loaded = loaded_by(f"import execubench.harness.remote; {workloads}; {engines}")
    assert "pydantic" in loaded
    assert loaded & {"prefect", "boto3", "numpy", "pyarrow", "scipy", "torch"} == set()


def test_help_loads_almost_nothing():
    loaded = loaded_by("from execubench.cli import execubench; execubench.main(['--help'], standalone_mode=False)")
    assert "click" in loaded
    assert loaded & {"prefect", "pydantic", "numpy", "rich", "huggingface_hub", "pyarrow"} == set()


def test_every_package_is_in_the_wheel():
    packages = {module.removesuffix(".__init__") for module, path in modules() if path.name == "__init__.py"}
    assert packages == set(SETUPTOOLS["packages"])


def test_no_folder_has_more_than_twenty_modules():
    counts = Counter(path.parent for _, path in modules() if path.name != "__init__.py")
    assert [folder for folder, count in counts.items() if count > MAX_MODULES] == []
