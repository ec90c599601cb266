"""Write the hash-pinned locks in requirements/. Existing pins are kept unless --upgrade is given."""

import subprocess
import sys
from pathlib import Path

import yaml
from uv import find_uv_bin

ROOT = Path(__file__).resolve().parents[1]
COMPILE = ["pip", "compile", "--quiet", "--universal", "--generate-hashes", "--no-header", "--no-annotate"]
COMPILE += ["--python-version", "3.11"]


def lock(name: str, *arguments: str, requirements: str = "") -> None:
    output = ["--output-file", f"requirements/{name}.lock"]
    command = [find_uv_bin(), *COMPILE, *output, *arguments, *sys.argv[1:]]
    subprocess.run(command, input=requirements, text=True, cwd=ROOT, check=True, timeout=600)


def resolved(source: str) -> str:
    """A list of requirements with all that they depend on, held to the pins of the graders' lock."""
    current = ROOT / "requirements/graders.lock"
    keep = ["--constraint", str(current)] if current.exists() and "--upgrade" not in sys.argv else []
    command = [find_uv_bin(), *COMPILE, "--no-generate-hashes", *keep, f"requirements/{source}"]
    return subprocess.run(command, stdout=subprocess.PIPE, text=True, cwd=ROOT, check=True, timeout=600).stdout


def main() -> None:
    lock("dev", "pyproject.toml", "--group", "dev")
    same_as_dev = ["--constraint", "requirements/dev.lock"]
    lock("main", "pyproject.toml", "-", *same_as_dev, requirements="setuptools")
    lock("bootstrap", "-", *same_as_dev, requirements="uv")
    for name in ("test-host", "test-host-tokenizers"):
        lock(name, f"requirements/{name}.in", *same_as_dev, "--excludes", "requirements/test-host-excludes.in")
    lock("runner-build", "requirements/runner-build.in")
    lock("qnn-simulator", "--no-deps", "requirements/qnn-simulator.in")
    lock("graders", "-", "--no-deps", "requirements/graders.in", requirements=resolved("graders-deps.in"))
    exporters = ["requirements/exporters.in", "requirements/runtime.in"]
    lock("exporters", *exporters, "--excludes", "requirements/exporters-excludes.in")
    for version, pin in yaml.safe_load((ROOT / "data/runtime.yaml").read_text())["versions"].items():
        sources = ["-", "requirements/runtime.in", "--excludes", "requirements/runtime-excludes.in"]
        lock(
            f"executorch-{version}", *sources, requirements="\n".join([f"executorch=={version}", *pin.get("also", [])])
        )


if __name__ == "__main__":
    main()
