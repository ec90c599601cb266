"""Imports run one way, and heavy packages stay where they belong."""

import ast
import subprocess
import sys
import tomllib
from pathlib import Path

from execubench.workloads.registry import WORKLOADS

ROOT = Path(__file__).parents[1]
SETUPTOOLS = tomllib.loads((ROOT / "pyproject.toml").read_text())["tool"]["setuptools"]
LAYERS = {"cli": 5, "__main__": 5, "flows": 4, "tasks": 3, "devicefarm": 2, "schemas": 0}
LIBRARY = 1


def modules():
    for package, folder in SETUPTOOLS["package-dir"].items():
        for path in (ROOT / folder).rglob("*.py"):
            yield ".".join([package, *path.relative_to(ROOT / folder).with_suffix("").parts]), path


def imports():
    for module, path in modules():
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.Import):
                yield from ((module, alias.name) for alias in node.names)
            elif isinstance(node, ast.ImportFrom):
                yield from ((module, f"{node.module}.{alias.name}") for alias in node.names)


def part(module):
    return module.split(".")[1]


def loaded_by(code):
    script = f"import sys\n{code}\nprint(*sys.modules)"
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True, timeout=120)
    return {name.partition(".")[0] for name in done.stdout.splitlines()[-1].split()}


def test_imports_run_one_way():
    ours = [(module, name) for module, name in imports() if name.startswith("execubench.")]
    assert len(ours) > 100
    assert [pair for pair in ours if LAYERS.get(part(pair[0]), LIBRARY) < LAYERS.get(part(pair[1]), LIBRARY)] == []


def test_only_flows_and_tasks_import_prefect():
    assert {part(module) for module, name in imports() if name.split(".")[0] == "prefect"} == {"flows", "tasks"}


def test_the_harness_loads_no_heavy_package():
    workloads = "; ".join(f"import {target.partition(':')[0]}" for target in WORKLOADS.values())
    loaded = loaded_by(f"import execubench.harness.job, execubench.store.seal; {workloads}")
    assert "pydantic" in loaded
    assert loaded & {"prefect", "boto3", "pyarrow", "scipy", "torch"} == set()


def test_help_loads_almost_nothing():
    loaded = loaded_by("from execubench.cli import execubench; execubench.main(['--help'], standalone_mode=False)")
    assert "click" in loaded
    assert loaded & {"prefect", "pydantic", "numpy", "rich", "huggingface_hub", "pyarrow"} == set()


def test_every_package_is_in_the_wheel():
    packages = {module.removesuffix(".__init__") for module, path in modules() if path.name == "__init__.py"}
    assert packages == set(SETUPTOOLS["packages"])
