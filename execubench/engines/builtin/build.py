"""Builds the runner's folder, once, in the cache, with a pinned cross compiler and pinned libraries.

The folder holds all that the runner needs, down to the C library.
"""

import json
import logging
import os
import shutil
import sys
import tempfile
import time
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import cache, partial
from pathlib import Path

from execubench.common import launch
from execubench.common.files import exclusive, made_once, replacing_folder, write_text
from execubench.common.hashing import remembered_sha256, sha256_files, sha256_json
from execubench.common.locations import cache_dir, packaged, packaged_yaml
from execubench.engines.runners.binary import Binary
from execubench.environments import BUILD_TIMEOUT_S, ensure_environment, lock_file, main_index, run_step, run_uv
from execubench.schemas.base import Model, Sha256

log = logging.getLogger(__name__)

SOURCES = Path(__file__).with_name("runner")
PARTS = ("environments", "runner-parts")
CHANNEL_VARIABLE = "EXECUBENCH_CONDA_CHANNEL"
# The parts of the wheel's `executorch` folder that are kept.
WHEEL_FOLDERS = ("include", "lib", "share", "extension/llm/custom_ops")
LINKED = ("libexecutorch.so", "libexecutorch_threadpool.so", "libexecutorch_etdump.so")
WARNINGS = ("-Wall", "-Wextra", "-Wshadow", "-Wconversion", "-Werror")
# Warnings in these are not ours to fix.
SYSTEM_HEADERS = ("executorch/", "c10/", "torch/")
# As the wheel's libraries were compiled. The classes' layout depends on them.
DEFINITIONS = ("-DC10_USING_CUSTOM_GENERATED_MACROS", "-DET_EVENT_TRACER_ENABLED", "-DET_USE_THREADPOOL")

PROGRAM = "runner"
# Libraries of the wheel that register kernels or a backend when they are opened. Only some wheels have the last.
PLUGINS = (
    "lib/libexecutorch_backend_xnnpack.so",
    "lib/libexecutorch_kernels_optimized.so",
    "lib/libexecutorch_kernels_quantized.so",
    "extension/llm/custom_ops/libcustom_ops_aot_lib.so",
    "lib/libexecutorch_kernels_torchao.so",
)
QNN_PLUGIN = "lib/libexecutorch_backend_qnn.so"
# The names under which the library of LLM kernels asks for torch. Its binding, `_C.*.so`, is one more.
TORCH_STUBS = ("libc10.so", "libtorch.so", "libtorch_cpu.so")
GLIBC = ("libc.so.6", "libm.so.6", "libdl.so.2", "libpthread.so.0")


class CondaPackage(Model):
    file: str
    """Its path in the channel."""
    sha256: Sha256


class ArchitecturePins(Model):
    loader: str
    sysroot: CondaPackage
    headers: CondaPackage
    libstdcxx: CondaPackage
    libgcc: CondaPackage


class QnnPins(Model):
    runtime: str
    runtime_by_chip: dict[str, str]
    simulator_executorch: str


class RunnerPins(Model):
    python: str
    wheels: dict[str, dict[str, Sha256]]
    """By ExecuTorch version and architecture."""
    fbjni: dict[str, str]
    """Its coordinates at Maven, and its sha256."""
    aar_versions: list[str]
    qnn: QnnPins
    glibc: str
    architectures: dict[str, ArchitecturePins]


@cache
def runner_pins() -> RunnerPins:
    return RunnerPins.model_validate(packaged_yaml("runner.yaml"))


@dataclass(frozen=True)
class Toolchain:
    architecture: str
    python: Path
    """Of the environment that holds zig."""
    executorch: Path
    sysroot: Path
    headers: Path
    libstdcxx: Path
    libgcc: Path

    @property
    def cxx_libraries(self) -> list[Path]:
        return [self.libstdcxx / "lib/libstdc++.so.6", self.libgcc / "lib/libgcc_s.so.1"]

    def build_program(self, sources: Sequence[Path], program: Path) -> None:
        """Compile C++ files into a program that links to ExecuTorch's libraries."""
        # The wheel's API has GNU's std::string in it, so zig's own C++ library won't do.
        (gnu_headers,) = self.headers.glob("lib/gcc/*/*/include/c++")
        folders = [
            SOURCES / "shim",
            gnu_headers,
            gnu_headers / f"{self.architecture}-conda-linux-gnu",
            self.executorch / "include",
            self.executorch / "include/executorch/runtime/core/portable_type/c10",
        ]
        # -I puts them ahead of zig's own headers, and -isystem would not.
        includes = [f"-I{folder}" for folder in folders]
        includes += [f"--system-header-prefix={prefix}" for prefix in SYSTEM_HEADERS]
        # The program must hold no path of this machine: that would make its hash differ between machines.
        relative = [f"-ffile-prefix-map={folder}=." for folder in (*folders, sources[0].parent)]
        with tempfile.TemporaryDirectory() as scratch:
            # As one unit, since parsing ExecuTorch's headers takes most of the time.
            unit = Path(scratch, "program.cpp")
            unit.write_text("".join(f'#include "{source.relative_to(sources[0].parent)}"\n' for source in sources))
            objects = unit.with_suffix(".o")
            language = ["-std=c++17", "-nostdinc++", "-fPIE", *DEFINITIONS, *WARNINGS]
            self._zig(*language, *includes, *relative, "-iquote", sources[0].parent, "-c", unit, "-o", objects)
            libraries = [*(self.executorch / "lib" / name for name in LINKED), *self.cxx_libraries]
            self._zig("-pie", "-Wl,--allow-shlib-undefined", objects, *libraries, "-ldl", "-lm", "-o", program)

    def build_library(self, source: Path, library: Path) -> None:
        """Compile one C file into a shared library."""
        self._zig("-shared", "-fPIC", *WARNINGS, source, "-o", library)

    def _zig(self, *arguments: str | Path) -> None:
        target = f"{self.architecture}-linux-gnu.{runner_pins().glibc}"
        run_zig(self.python, "cc", "-target", target, "-O2", "-s", *arguments)


def run_zig(python: Path, *arguments: str | Path) -> None:
    """``python`` is that of the environment that holds zig."""
    cache = str(cache_dir(*PARTS) / "zig-cache")
    variables = {"ZIG_GLOBAL_CACHE_DIR": cache, "ZIG_LOCAL_CACHE_DIR": cache}
    command = [python, "-I", "-m", "ziglang", *arguments]
    run_step(Path(sys.executable), launch.PROGRAM, command, "compile the runner", variables)


def ensure_toolchain(version: str, architecture: str) -> Toolchain:
    """Return the toolchain, after fetching the parts that the cache lacks."""
    pins = runner_pins().architectures[architecture]
    wheel_sha256 = runner_pins().wheels[version][architecture]
    with ThreadPoolExecutor() as pool:
        wheel = pool.submit(_ensure_part, wheel_sha256, partial(_fetch_wheel, version, architecture, wheel_sha256))
        python = ensure_environment("runner-build").python
        packages = [
            pool.submit(_ensure_part, package.sha256, partial(_fetch_conda_package, python, package))
            for package in (pins.sysroot, pins.headers, pins.libstdcxx, pins.libgcc)
        ]
        return Toolchain(architecture, python, wheel.result(), *(package.result() for package in packages))


def _ensure_part(sha256: str, fetch: Callable[[Path], None]) -> Path:
    """Return the folder of the package with this hash."""
    return made_once(cache_dir(*PARTS) / sha256[:16], fetch, "fetching a part of the runner", BUILD_TIMEOUT_S)


def _fetch_wheel(version: str, architecture: str, sha256: str, folder: Path) -> None:
    requirement = folder.with_name("requirement.txt")
    requirement.write_text(f"executorch=={version} --hash=sha256:{sha256}\n")
    unpacked = folder.with_name("wheel")
    platform = ["--python-version", runner_pins().python, "--python-platform", f"{architecture}-manylinux_2_28"]
    pinned = ["--require-hashes", "--no-deps", "--only-binary", ":all:", "--requirement", str(requirement)]
    run_uv(
        "pip", "install", "--python", sys.executable, "--target", str(unpacked), *platform, *pinned, env=main_index()
    )
    for name in WHEEL_FOLDERS:
        shutil.copytree(unpacked / "executorch" / name, folder / name)


def _fetch_conda_package(python: Path, package: CondaPackage, folder: Path) -> None:
    channel = os.environ.get(CHANNEL_VARIABLE) or "conda-forge"
    arguments: list[str | Path] = [channel, package.file, package.sha256, folder]
    action = f"fetch {Path(package.file).name} from conda-forge. Set {CHANNEL_VARIABLE} if you use a mirror"
    run_step(python, "execubench.isolated.conda_package", arguments, action)


def runner_sources(form: str) -> list[Path]:
    """Return the C++ files of the runner, with those of one form of the library."""
    return [*sorted(SOURCES.glob("*.cpp")), *sorted(SOURCES.glob(f"{form}/*.cpp"))]


def runner_folder(version: str, architecture: str) -> Path:
    """Return where the runner is, or would be built."""
    sources = [path for path in SOURCES.rglob("*") if path.suffix in (".c", ".cpp", ".h") and path.parent.name != "jni"]
    recipe = sha256_files([*sources, Path(__file__), packaged("data", "runner.yaml"), lock_file("runner-build")])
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
    return [Path(plugin).name for plugin in (*PLUGINS, QNN_PLUGIN) if Path(plugin).name in present]


def _hashes(folder: Path) -> dict[str, str]:
    return {file.name: remembered_sha256(file) for file in sorted(folder.glob("*"))}


def _build(version: str, architecture: str, folder: Path) -> None:
    started = time.monotonic()
    log.info("Building the runner for ExecuTorch %s on %s (once)", version, architecture)
    toolchain = ensure_toolchain(version, architecture)
    log.info("  [%.0f s] Fetched the compiler and the libraries; compiling", time.monotonic() - started)
    with replacing_folder(folder) as draft:
        for library in _libraries(toolchain):
            shutil.copyfile(library, draft / library.name)
        (draft / runner_pins().architectures[architecture].loader).chmod(0o755)
        toolchain.build_program(runner_sources("api"), draft / PROGRAM)
        _add_torch_stubs(toolchain, draft)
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
