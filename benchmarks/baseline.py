"""Starts the baselines: a bare C++ loop on each engine's libraries, and ExecuTorch's TextLLMRunner."""

import platform
import subprocess
import sys
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path

from execubench.common.child import Channel, child
from execubench.common.launch import PROGRAM
from execubench.devices.host import Host
from execubench.engines.aar.build import Zig, build_program
from execubench.engines.aar.engine import LINUX_LOADER, Aar
from execubench.engines.builtin.build import ensure_runner, ensure_toolchain, plugin_names, runner_pins
from execubench.environments import HostRuntime, pinned_version
from execubench.models.files import ModelFiles

HERE = Path(__file__).parent
ANDROID_RUNTIME = HERE.parent / "build/android-runtime"


def build_bare_loop(folder: Path) -> Path:
    program = folder / "bare_loop"
    ensure_toolchain(pinned_version(None), platform.machine()).build_program([HERE / "bare_loop.cpp"], program)
    return program


def bare_loop(program: Path, pte: Path, threads: int, steps: int, log: Path) -> AbstractContextManager[Channel]:
    folder = Path(Host().stage_programs(ensure_runner(pinned_version(None), platform.machine()).hashes))
    loader = folder / runner_pins().architectures[platform.machine()].loader
    plugins = plugin_names(folder.iterdir())
    arguments: list[str | Path] = ["--library-path", folder, program, pte, str(threads), str(steps), *plugins]
    return _started(Path(sys.executable), PROGRAM, ["env", "-i", loader, *arguments], log)


def build_bare_jni_loop(folder: Path) -> Path:
    build_program(Zig("x86_64", folder), HERE / "bare_jni_loop.cpp", program := folder / "bare_jni_loop")
    return program


def bare_jni_loop(
    program: Path, engine: Aar, pte: Path, threads: int, steps: int, log: Path
) -> AbstractContextManager[Channel]:
    folder = Host().stage_programs(engine.binary.hashes)
    arguments: list[str | Path] = ["--library-path", folder, program, pte, str(threads), str(steps), *engine.opened]
    return _started(Path(sys.executable), PROGRAM, ["env", "-i", LINUX_LOADER, *arguments], log)


def text_llm_runner(
    runtime: HostRuntime, files: ModelFiles, threads: int, log: Path
) -> AbstractContextManager[Channel]:
    return _started(
        runtime.python, str(HERE / "text_llm_runner.py"), [files.pte, files.tokenizer_file, str(threads)], log
    )


@contextmanager
def _started(python: Path, module: str, arguments: Sequence[str | Path], log: Path) -> Iterator[Channel]:
    pipe = subprocess.PIPE
    with log.open("wb") as output, child(python, module, arguments, stdin=pipe, stdout=pipe, stderr=output) as process:
        yield Channel(process, log)
