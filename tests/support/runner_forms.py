"""Every form of runner, started on this machine: ours, under sanitizers, for Arm and for Android, and the worker."""

import shutil
import subprocess
import tempfile
from functools import cache
from pathlib import Path

from filelock import FileLock

from execubench.common.hashing import sha256_file
from execubench.devices.base import command
from execubench.devices.host import Host
from execubench.engines.aar.engine import LINUX_LOADER, Aar
from execubench.engines.base import Platform
from execubench.engines.builtin.build import (
    SOURCES,
    ensure_runner,
    ensure_toolchain,
    plugin_names,
    runner_folder,
    runner_sources,
)
from execubench.engines.builtin.engine import Builtin
from execubench.engines.python import PythonWorker
from execubench.schemas.plan import Plan
from tests.stand_in.lab import QEMU
from tests.support import ROOT

PLAN = Plan(models=["none"], workloads=["speed"])
ANDROID_RUNTIME = ROOT / "build/android-runtime"
SANITIZE = "-O1 -g1 -fsanitize=address,undefined -fno-sanitize-recover=all"


def why_missing(form):
    if form == "arm" and not QEMU.exists():
        return "run `make stand-in` to unpack qemu"
    if form.endswith("sanitized") and not (shutil.which("cmake") and shutil.which("g++")):
        return "install CMake and g++"
    if form.startswith("aar") and not ANDROID_RUNTIME.exists():
        return "run `make android-runtime`"
    return None


@cache
def aar_engine():
    return Aar.open(PLAN.model_copy(update={"aar": str(ANDROID_RUNTIME)}), Platform("linux", "x86_64"), None)


def launch_command(form, version="1.5.1", cpu="cortex-a76"):
    if form == "sanitized":
        folder = sanitized_build(version).parent
        plugins = plugin_names(folder.iterdir())
        return command("exec", "env", "-i", f"LD_LIBRARY_PATH={folder}", folder / "runner", *plugins)
    if form == "aar-sanitized":
        folder = Host().stage_programs(aar_engine().binary.hashes)
        loader = (LINUX_LOADER, "--library-path", folder, "--preload", "libc.so")
        return command("exec", "env", "-i", *loader, sanitized_jni_build(), *aar_engine().opened)
    if form == "aar":
        return aar_engine().launch_command(Host())
    engine = PythonWorker if form == "python" else Builtin
    platform = Platform("linux", "aarch64" if form == "arm" else "x86_64")
    start = engine.open(PLAN, platform, version).launch_command(Host())
    return start.replace("env -i", command("env", "-i", QEMU, "-cpu", cpu)) if form == "arm" else start


def sanitized_build(version="1.5.1"):
    """Build the runner as a user would, with CMake and the system's compiler and C library, and return its path."""
    ours = ensure_runner(version, "x86_64").program.parent
    folder = Path(f"{runner_folder(version, 'x86_64')}-sanitized-{sha256_file(SOURCES / 'CMakeLists.txt')[:8]}")
    with FileLock(f"{folder}.lock"), tempfile.TemporaryDirectory() as build:
        if not (folder / "runner").exists():
            executorch = ensure_toolchain(version, "x86_64").executorch
            settings = {
                "CMAKE_PREFIX_PATH": executorch,
                "CMAKE_CXX_FLAGS": SANITIZE,
                "CMAKE_UNITY_BUILD": "ON",
                "CMAKE_UNITY_BUILD_BATCH_SIZE": 0,
                "CMAKE_SKIP_RPATH": "ON",
                "CMAKE_EXE_LINKER_FLAGS": "-Wl,--allow-shlib-undefined",
            }
            _run("cmake", "-S", SOURCES, "-B", build, *(f"-D{name}={value}" for name, value in settings.items()))
            _run("cmake", "--build", build)
            folder.mkdir(exist_ok=True)
            for library in (*executorch.glob("lib/*.so"), *ours.glob("*.so"), ours / "libstdc++.so.6"):
                shutil.copy(library, folder)
            shutil.copy(Path(build, "runner"), folder)
    return folder / "runner"


def sanitized_jni_build():
    """Build the form that calls Android's library as a program for Linux, which can have the sanitizers."""
    program = Path(f"{aar_engine().binary.program.parent}-sanitized")
    with FileLock(f"{program}.lock"), tempfile.TemporaryDirectory() as build:
        if not program.exists():
            (unit := Path(build, "runner.cpp")).write_text("".join(f'#include "{x}"\n' for x in runner_sources("jni")))
            sources = ["-std=c++17", unit, "-x", "c", SOURCES / "jni/logcat.c"]
            # The library has a C and a C++ library of its own, and must bind to no other.
            (exports := Path(build, "exports")).write_text("{ global: __android_log_*; local: *; };")
            link = ["-static-libstdc++", "-static-libasan", "-static-libubsan", f"-Wl,-E,--version-script={exports}"]
            _run("g++", *SANITIZE.split(), "-fno-sanitize=vptr", *sources, *link, "-o", Path(build, "runner"))
            shutil.copy(Path(build, "runner"), program)
    return program


def _run(*words):
    done = subprocess.run(words, capture_output=True, text=True, timeout=900, check=False)
    assert done.returncode == 0, done.stdout + done.stderr
