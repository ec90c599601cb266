"""Exports tests/fixtures/pte with each pinned ExecuTorch, and records what its deserializer says of each file.

It also exports tests/fixtures/runner and tests/fixtures/vulkan with the default version.
"""

import json
import shutil
import subprocess
from pathlib import Path

from execubench.common.files import write_text
from execubench.environments import ensure_runtime, runtime_pins

FIXTURES = Path(__file__).parents[1] / "tests/fixtures/pte"
TIMEOUT_S = 1200


def run(python: Path, script: str, *arguments: Path) -> str:
    command: list[str | Path] = [python, "-I", FIXTURES / script, *arguments]
    return subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True, timeout=TIMEOUT_S).stdout


def make(version: str) -> None:
    python, folder = ensure_runtime(version).python, FIXTURES / version
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir()
    run(python, "export.py", folder)
    files = sorted(folder.iterdir())
    said = run(python, "deserialize.py", *files).splitlines()
    lines = (f"{json.dumps(file.name)}: {line}" for file, line in zip(files, said, strict=True))
    write_text(folder / "deserialized.json", "{\n" + ",\n".join(lines) + "\n}\n")
    print(f"{version}: {len(files)} files")


if __name__ == "__main__":
    for pinned in runtime_pins().versions:
        make(pinned)
    for folder in ("runner", "vulkan"):
        run(ensure_runtime().python, f"../{folder}/export.py", FIXTURES.with_name(folder))
