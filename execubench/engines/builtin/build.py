"""Builds the runner's folder, once, in the cache. It holds all that the runner needs, down to the C library."""

import json
import logging
import shutil
import tempfile
import time
from collections.abc import Iterable
from pathlib import Path

from execubench.common.files import exclusive, write_text
from execubench.common.hashing import remembered_sha256, sha256_files, sha256_json
from execubench.common.locations import cache_dir, packaged
from execubench.engines.builtin.toolchain import LINKED, SOURCES, Toolchain, ensure_toolchain, runner_pins
from execubench.engines.runners.binary import Binary
from execubench.environments.build import BUILD_TIMEOUT_S, lock_file

log = logging.getLogger(__name__)

PROGRAM = "runner"
# Libraries of the wheel that register kernels or a backend when they are opened. Only some wheels have the last.
PLUGINS = (
    "lib/libexecutorch_backend_xnnpack.so",
    "lib/libexecutorch_kernels_optimized.so",
    "lib/libexecutorch_kernels_quantized.so",
    "extension/llm/custom_ops/libcustom_ops_aot_lib.so",
    "lib/libexecutorch_kernels_torchao.so",
)
# The names under which the library of LLM kernels asks for torch. Its binding, `_C.*.so`, is one more.
TORCH_STUBS = ("libc10.so", "libtorch.so", "libtorch_cpu.so")
GLIBC = ("libc.so.6", "libm.so.6", "libdl.so.2", "libpthread.so.0")


def runner_folder(version: str, architecture: str) -> Path:
    """Return where the runner is, or would be built."""
    sources = [path for path in SOURCES.rglob("*") if path.suffix in (".c", ".cpp", ".h")]
    steps = [Path(__file__), Path(__file__).with_name("toolchain.py")]
    recipe = sha256_files([*sources, *steps, packaged("data", "runner.yaml"), lock_file("runner-build")])
    return cache_dir("environments") / f"runner-{version}-{architecture}-{recipe[:12]}"


def ensure_runner(version: str, architecture: str) -> Binary:
    """Return the runner with its libraries, after building it if it is missing or damaged."""
    folder = runner_folder(version, architecture)
    listing = Path(f"{folder}.json")
    with exclusive(Path(f"{folder}.lock"), "building the runner", BUILD_TIMEOUT_S):
        hashes = _hashes(folder)
        if not (listing.exists() and listing.read_text() == json.dumps(hashes)):
            _build(version, architecture, folder)
            hashes = _hashes(folder)
            write_text(listing, json.dumps(hashes))
    return Binary(folder / PROGRAM, {folder / name: sha256 for name, sha256 in hashes.items()})


def libraries_sha256(runner: Binary) -> str:
    """Hash the pinned libraries among a runner's files.

    What is compiled from execubench's source is left out, since even a comment can change it: an assertion keeps its
    line number. The measurement version stands for that code.
    """
    compiled = (runner.hashes[runner.program], runner.hashes[runner.program.with_name(TORCH_STUBS[0])])
    return sha256_json({file.name: sha256 for file, sha256 in runner.hashes.items() if sha256 not in compiled})


def plugin_names(files: Iterable[Path]) -> list[str]:
    """Return the libraries among a runner's files that it must open as it starts."""
    present = {file.name for file in files}
    return [Path(plugin).name for plugin in PLUGINS if Path(plugin).name in present]


def _hashes(folder: Path) -> dict[str, str]:
    return {file.name: remembered_sha256(file) for file in sorted(folder.glob("*"))}


def _build(version: str, architecture: str, folder: Path) -> None:
    started = time.monotonic()
    log.info("Building the runner for ExecuTorch %s on %s (once)", version, architecture)
    toolchain = ensure_toolchain(version, architecture)
    log.info("  [%.0f s] Fetched the compiler and the libraries; compiling", time.monotonic() - started)
    with tempfile.TemporaryDirectory(dir=folder.parent, prefix=".runner-") as scratch:
        draft = Path(scratch, "folder")
        draft.mkdir()
        for library in _libraries(toolchain):
            shutil.copyfile(library, draft / library.name)
        (draft / runner_pins().architectures[architecture].loader).chmod(0o755)
        toolchain.build_program(sorted(SOURCES.glob("*.cpp")), draft / PROGRAM)
        _add_torch_stubs(toolchain, draft)
        shutil.rmtree(folder, ignore_errors=True)
        draft.rename(folder)
    log.info("  [%.0f s] Done", time.monotonic() - started)


def _libraries(toolchain: Toolchain) -> list[Path]:
    glibc = toolchain.sysroot / f"{toolchain.architecture}-conda-linux-gnu/sysroot/lib64"
    loader = runner_pins().architectures[toolchain.architecture].loader
    plugins = [toolchain.executorch / name for name in PLUGINS]
    return [
        *(toolchain.executorch / "lib" / name for name in LINKED),
        *(plugin for plugin in plugins if plugin.exists()),
        *(glibc / name for name in (loader, *GLIBC)),
        *toolchain.cxx_libraries,
    ]


def _add_torch_stubs(toolchain: Toolchain, folder: Path) -> None:
    """Put the stub under each name that the library of LLM kernels asks for. Android allows no hard links."""
    stub = folder / TORCH_STUBS[0]
    toolchain.build_library(SOURCES / "torch_stub.c", stub)
    binding = f"_C.cpython-{runner_pins().python.replace('.', '')}-{toolchain.architecture}-linux-gnu.so"
    for name in (*TORCH_STUBS[1:], binding):
        shutil.copyfile(stub, folder / name)
