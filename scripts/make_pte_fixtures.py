"""Exports tests/fixtures/pte with each pinned ExecuTorch, and records what its deserializer says of each file.

It also exports tests/fixtures/runner and tests/fixtures/vulkan with the default version. tests/fixtures/qnn
is exported only if Qualcomm's licence is accepted. tests/fixtures/exporters/export.py makes the LLM for Vulkan.
"""

import json
import os
import shutil
import subprocess
import tempfile
from pathlib import Path

from execubench.common.files import write_text
from execubench.engines.builtin.build import runner_pins
from execubench.engines.qnn import LICENCE_VARIABLE
from execubench.environments import ensure_environment, ensure_runtime, main_index, run_uv, runtime_pins

FIXTURES = Path(__file__).parents[1] / "tests/fixtures/pte"
TIMEOUT_S = 1200


def run(python: Path, script: str, *arguments: Path, **variables: str) -> str:
    command: list[str | Path] = [python, "-I", FIXTURES / script, *arguments]
    return subprocess.check_output(command, env=os.environ | variables, text=True, timeout=TIMEOUT_S)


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


def make_qnn() -> None:
    (libraries,) = ensure_environment("qnn-simulator").folder.glob("lib/python*/site-packages/onnxruntime_qnn")
    python = ensure_runtime(runner_pins().qnn.simulator_executorch).python
    with tempfile.TemporaryDirectory() as sdk:
        Path(sdk, "lib").mkdir()
        Path(sdk, "lib/x86_64-linux-clang").symlink_to(libraries)
        run_uv("pip", "install", "--python", str(python), "py-cpuinfo==9.0.0", env=main_index())
        variables = {"QNN_SDK_ROOT": sdk, "LD_LIBRARY_PATH": str(libraries)}
        run(python, "../qnn/export.py", FIXTURES.with_name("qnn"), **variables)


if __name__ == "__main__":
    for pinned in runtime_pins().versions:
        make(pinned)
    for folder in ("runner", "vulkan"):
        run(ensure_runtime().python, f"../{folder}/export.py", FIXTURES.with_name(folder))
    if os.environ.get(LICENCE_VARIABLE):
        make_qnn()
