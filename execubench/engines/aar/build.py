"""Builds the runner for Android with zig alone, and the stand-in for Android's C library that runs it on Linux.

The runner holds a C++ runtime of its own, so it does not depend on which one the library was built with.
"""

import logging
import re
import shutil
import tempfile
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path

from elftools.elf.elffile import ELFFile
from elftools.elf.gnuversions import GNUVerNeedSection, GNUVerSymSection

from execubench.common.files import made_once
from execubench.common.hashing import sha256_files, sha256_json
from execubench.common.locations import cache_dir
from execubench.engines.builtin.build import PROGRAM, SOURCES, WARNINGS, run_zig, runner_sources
from execubench.environments import BUILD_TIMEOUT_S, ensure_environment, lock_file

log = logging.getLogger(__name__)

JNI = SOURCES / "jni"
WITNESS = "libvulkan.so.1"
SYSTEM_LIBRARIES = ("libc.so", "libm.so", "libdl.so", "liblog.so", "libandroid.so")
COMPILE = ("-O2", "-fPIC", "-fvisibility=hidden", "-fno-stack-protector", "-ffunction-sections", "-fdata-sections")
LINK = (
    "-z",
    "max-page-size=16384",
    "-z",
    "now",
    "--eh-frame-hdr",
    "--gc-sections",
    "--strip-all",
    "--no-undefined",
    "--error-limit=0",
)
DATA_SYMBOLS = ("__sF", "stdin", "stdout", "stderr")
# The parts of zig's copy of LLVM's C++ runtime that the runner needs.
CXX_RUNTIME = {
    "libunwind/src": "libunwind.cpp UnwindLevel1.c UnwindRegistersSave.S UnwindRegistersRestore.S",
    "libcxxabi/src": "abort_message.cpp cxa_aux_runtime.cpp cxa_default_handlers.cpp cxa_exception.cpp "
    "cxa_exception_storage.cpp cxa_guard.cpp cxa_handlers.cpp cxa_personality.cpp cxa_virtual.cpp fallback_malloc.cpp "
    "private_typeinfo.cpp stdlib_exception.cpp stdlib_new_delete.cpp stdlib_stdexcept.cpp stdlib_typeinfo.cpp",
    "libcxx/src": "condition_variable.cpp condition_variable_destructor.cpp error_category.cpp exception.cpp "
    "future.cpp memory.cpp mutex.cpp mutex_destructor.cpp new_helpers.cpp optional.cpp stdexcept.cpp string.cpp "
    "system_error.cpp thread.cpp verbose_abort.cpp",
}
CXX_RUNTIME_DEFINITIONS = (
    "NDEBUG",
    "_LIBCPP_BUILDING_LIBRARY",
    "_LIBCXXABI_BUILDING_LIBRARY",
    "LIBCXX_BUILDING_LIBCXXABI",
    "LIBCXXABI_NON_DEMANGLING_TERMINATE",
    "_LIBUNWIND_HIDE_SYMBOLS",
    "_LIBUNWIND_IS_NATIVE_ONLY",
)


@dataclass(frozen=True)
class Zig:
    architecture: str
    scratch: Path

    @cached_property
    def python(self) -> Path:
        return ensure_environment("runner-build").python

    @property
    def library(self) -> Path:
        (found,) = self.python.parents[1].glob("lib/python*/site-packages/ziglang/lib")
        return found

    def compiled(self, source: Path, *flags: str | Path) -> Path:
        """Compile with musl's headers, which zig has for every processor. Nothing of musl is linked."""
        output = self.scratch / f"{source.name}.o"
        relative = [f"-ffile-prefix-map={folder}=." for folder in (SOURCES, self.library, self.scratch)]
        driver = "c++" if source.suffix == ".cpp" else "cc"
        target = f"{self.architecture}-linux-musl"
        self.run(driver, "-target", target, *COMPILE, *relative, *flags, "-c", source, "-o", output)
        return output

    def own(self, source: Path, *flags: str | Path) -> Path:
        """Compile a file of execubench's, in which a warning is an error."""
        return self.compiled(source, *WARNINGS, *flags)

    @cached_property
    def stubs(self) -> list[Path]:
        """Empty libraries with the reviewed names, as the NDK has them."""
        (script := self.scratch / "stub.map").write_text("LIBC { global: *; };")
        made = []
        for name, symbols in allowed_imports().items():
            kinds = {each: "object" if each in DATA_SYMBOLS else "function" for each in symbols}
            source = self.scratch / f"{name}.s"
            source.write_text(
                "".join(f".globl {each}\n.type {each},@{kind}\n{each}: ret\n" for each, kind in kinds.items())
            )
            made.append(self.scratch / name)
            self.run(
                "ld.lld", "-shared", "-soname", name, "--version-script", script, self.compiled(source), "-o", made[-1]
            )
        return made

    def run(self, *arguments: str | Path) -> None:
        run_zig(self.python, *arguments)


def allowed_imports() -> dict[str, list[str]]:
    """Return the reviewed names, by library."""
    found: dict[str, list[str]] = {}
    for line in (JNI / "imports.txt").read_text(encoding="utf-8").splitlines():
        if line and not line.startswith("#"):
            library, _, names = line.partition(":")
            found.setdefault(library, []).extend(names.split())
    return found


def ensure_runner(architecture: str) -> Path:
    """Return the folder with the runner and the witness."""
    sources = [path for path in SOURCES.rglob("*") if path.suffix in (".c", ".cpp", ".h", ".txt")]
    recipe = sha256_files([*sources, Path(__file__), lock_file("runner-build")])
    return _ensure(f"android-runner-{architecture}-{recipe[:12]}", architecture, _build_runner)


def _ensure(name: str, architecture: str, build: Callable[[Zig, Path], None]) -> Path:
    def fill(folder: Path) -> None:
        with tempfile.TemporaryDirectory() as scratch:
            build(Zig(architecture, Path(scratch)), folder)

    return made_once(cache_dir("environments") / name, fill, "building the runner for Android", BUILD_TIMEOUT_S)


def _build_runner(zig: Zig, folder: Path) -> None:
    log.info("Building the runner for Android on %s (once)", zig.architecture)
    unit = zig.scratch / "runner.cpp"
    unit.write_text("".join(f'#include "{each.relative_to(SOURCES)}"\n' for each in runner_sources("jni")))
    build_program(zig, unit, folder / PROGRAM)
    zig.run("ld.lld", *LINK, "-shared", "--as-needed", zig.own(JNI / "witness.c"), *zig.stubs, "-o", folder / WITNESS)


def build_program(zig: Zig, source: Path, program: Path) -> None:
    """Compile one C++ file into a program for Android."""
    recipe = sha256_json([CXX_RUNTIME, CXX_RUNTIME_DEFINITIONS, COMPILE, sha256_files([lock_file("runner-build")])])
    runtime = _ensure(f"android-c++-{zig.architecture}-{recipe[:12]}", zig.architecture, _build_cxx_runtime)
    objects = [zig.own(source, "-std=c++17", "-iquote", SOURCES)]
    objects += [zig.own(JNI / name, "-fno-builtin") for name in ("android.c", "logcat.c")]
    flags = ("-pie", "--dynamic-linker", "/system/bin/linker64", "--export-dynamic-symbol=__android_log_*")
    zig.run("ld.lld", *LINK, *flags, *objects, *sorted(runtime.iterdir()), *zig.stubs, "-o", program)


def _build_cxx_runtime(zig: Zig, folder: Path) -> None:
    includes = [f"-I{zig.library / each}" for each in ("libunwind/include", "libcxx/src", "libcxx/libc")]
    common = [*includes, "-w", "-funwind-tables", *(f"-D{name}" for name in CXX_RUNTIME_DEFINITIONS)]

    def build(source: Path) -> None:
        flags = ["-std=c++23"] if source.suffix == ".cpp" else ["-fexceptions"]
        if source.name == "libunwind.cpp":
            flags += ["-fno-exceptions", "-fno-rtti"]
        if source.name == "cxa_exception_storage.cpp":  # Only one thread throws, and Android 9 has no ELF TLS.
            flags.append("-D_LIBCXXABI_HAS_NO_THREADS")
        shutil.move(zig.compiled(source, *common, *flags), folder)

    with ThreadPoolExecutor() as pool:
        list(
            pool.map(
                build, (zig.library / part / name for part, names in CXX_RUNTIME.items() for name in names.split())
            )
        )


def ensure_bionic(programs: Iterable[Path]) -> Path:
    """Return a folder with Android's system libraries for Linux, which have what these x86-64 files ask for."""
    wanted = sorted({each for file in programs for each in _system_imports(file)})
    recipe = sha256_json([wanted, sha256_files([JNI / "bionic.c", Path(__file__), lock_file("runner-build")])])
    return _ensure(f"bionic-{recipe[:12]}", "x86_64", partial(_build_bionic, wanted))


def _system_imports(file: Path) -> Iterator[tuple[str, str]]:
    """Yield each name that a file asks of Android's C library, with its version."""
    with file.open("rb") as stream:
        elf = ELFFile(stream)
        needs, versions = (elf.get_section_by_name(name) for name in (".gnu.version_r", ".gnu.version"))
        if not (isinstance(needs, GNUVerNeedSection) and isinstance(versions, GNUVerSymSection)):
            return
        names = {each["vna_other"]: each.name for _, listed in needs.iter_versions() for each in listed}
        for entry in versions.iter_symbols():
            if (version := names.get(entry["ndx"], "")).startswith("LIBC") and entry.name.isidentifier():
                yield entry.name, version


def _build_bionic(wanted: Sequence[tuple[str, str]], zig: Zig, folder: Path) -> None:
    own = re.findall(r"ANDROID\((\w+)\)\(", (JNI / "bionic.c").read_text(encoding="utf-8"))
    functions = [(name, version) for name, version in wanted if name not in DATA_SYMBOLS]
    (stubs := zig.scratch / "forwards.s").write_text(_forwards(functions, own))
    # glibc lets a name with no version bind to a library's first version, so that one has no names.
    versions = ["NONE", *sorted({"LIBC", *(version for _, version in wanted)})]
    (script := zig.scratch / "versions.map").write_text("".join(f"{each} {{}};" for each in versions))
    first, *others = (folder / name for name in SYSTEM_LIBRARIES)
    flags = ("-target", "x86_64-linux-gnu.2.34", "-O2", "-s", "-shared", "-fPIC", *WARNINGS)
    zig.run("cc", *flags, JNI / "bionic.c", stubs, f"-Wl,--version-script={script}", "-o", first)
    for each in others:
        shutil.copyfile(first, each)


def _forwards(functions: Sequence[tuple[str, str]], own: Collection[str]) -> str:
    """Write a stub for each function, and the table through which it reaches glibc's."""
    code = [".text"]
    table = [".data", ".globl forwards", ".hidden forwards", ".balign 8", "forwards:"]
    for number, (name, version) in enumerate(functions):
        code += [f".globl to_{number}", f".type to_{number},@function", f".symver to_{number},{name}@{version}"]
        if name in own:
            code.append(f"to_{number}: jmp android_{name}@PLT")
            continue
        code += [
            f"to_{number}: jmp *.Ltarget_{number}(%rip)",
            f".Lmissing_{number}: lea .Lname_{number}(%rip), %rdi; jmp stop_at_missing@PLT",
            f'.Lname_{number}: .asciz "{name}"',
        ]
        table += [f".quad .Lname_{number}", f".Ltarget_{number}: .quad .Lmissing_{number}"]
    return "\n".join([*code, *table, ".quad 0", '.section .note.GNU-stack,"",@progbits', ""])
