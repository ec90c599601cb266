"""The built-in runner with ExecuTorch's QNN backend and Qualcomm's simulator, for Linux on x86-64."""

from execubench.common.hashing import remembered_sha256
from execubench.engines.builtin.build import GLIBC, QNN_PLUGIN, ensure_runner, ensure_toolchain, runner_pins
from execubench.engines.runners.binary import Binary
from execubench.environments import ensure_environment

ARCHITECTURE = "x86_64"
# Qualcomm's libraries need glibc 2.34, which is newer than the runner's own.
SYSTEM_LOADER = "/lib64/ld-linux-x86-64.so.2"
LIBRARIES = ("onnxruntime_qnn/libQnnHtp.so", "onnxruntime_qnn/libQnnSystem.so", "onnxruntime_qnn.libs/*")


def ensure_simulator() -> Binary:
    version = runner_pins().qnn.simulator_executorch
    runner = ensure_runner(version, ARCHITECTURE)
    toolchain = ensure_toolchain(version, ARCHITECTURE)
    folder = ensure_environment("qnn-simulator").folder
    added = [file for each in LIBRARIES for file in sorted(folder.glob(f"lib/python*/site-packages/{each}"))]
    added += [toolchain.executorch / QNN_PLUGIN, toolchain.libgcc / "lib/libatomic.so.1"]
    own_c_library = (*GLIBC, runner_pins().architectures[ARCHITECTURE].loader)
    kept = {file: sha256 for file, sha256 in runner.hashes.items() if file.name not in own_c_library}
    return Binary(runner.program, kept | {file: remembered_sha256(file) for file in added})
