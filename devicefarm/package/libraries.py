"""The harness and its libraries as a zip for the test host, built once for each version of them."""

import logging
import shutil
import sys
import sysconfig
import tempfile
import zipfile
from collections.abc import Iterator
from importlib.resources import files
from pathlib import Path

from execubench.common.files import exclusive, replacing
from execubench.common.hashing import sha256_file, sha256_json, sha256_text
from execubench.common.locations import cache_dir, packaged
from execubench.environments import BUILD_TIMEOUT_S, graders_environment, lock_file, main_index, run_uv

log = logging.getLogger(__name__)

PYTHON = "3.12"
PLATFORM = "x86_64-manylinux_2_28"
SITE = "site"
GRADERS = "graders"
CHECKSUMS = "site.sha256"
# Nothing on the test host imports these.
LEFT_OUT = {"analysis", "binaries", "cli", "exporter", "inspection", "plans", "publish", "report", "__pycache__"}
SIMULATORS = ("bfcl_eval", "mpmath")


def libraries_zip(native: bool, simulators: bool, other_tokenizers: bool = False) -> Path:
    """Return the zip of the harness and its libraries.

    ``native`` builds it for this machine's Python, for a rehearsal that has none like the test host's.
    """
    lock = "test-host-tokenizers" if other_tokenizers else "test-host"
    own = dict(_own_files())
    target = [sys.implementation.cache_tag, sysconfig.get_platform()] if native else [PYTHON, PLATFORM]
    locks = [sha256_file(lock_file(name)) for name in ([lock, "graders"] if simulators else [lock])]
    recipe = sha256_json([target, locks, {name: sha256_file(file) for name, file in own.items()}])
    path = cache_dir("test-host") / f"{recipe[:16]}.zip"
    with exclusive(path.with_name("build.lock"), "building the test package", BUILD_TIMEOUT_S):
        if not _is_sound(path):
            log.info("Building the test host's libraries (once)")
            with tempfile.TemporaryDirectory(dir=path.parent) as folder:
                _write(
                    path, own | dict(_wheels(Path(folder), lock, native)) | dict(_simulators() if simulators else ())
                )
    return path


def add(archive: zipfile.ZipFile, name: str, content: Path | str, compress: bool = True) -> None:
    """Add a file to an archive with a fixed date, so that equal contents give equal bytes."""
    entry = zipfile.ZipInfo(name)
    entry.external_attr = 0o100644 << 16
    entry.compress_type = zipfile.ZIP_DEFLATED if compress else zipfile.ZIP_STORED
    if isinstance(content, str):
        archive.writestr(entry, content)
        return
    entry.file_size = content.stat().st_size
    with content.open("rb") as source, archive.open(entry, "w") as member:
        shutil.copyfileobj(source, member, 2**20)


def _is_sound(path: Path) -> bool:
    return path.exists() and (note := path.with_suffix(".sha256")).exists() and note.read_text() == sha256_file(path)


def _write(path: Path, members: dict[str, Path]) -> None:
    with replacing(path) as draft, zipfile.ZipFile(draft, "w") as archive:
        for name, file in sorted(members.items()):
            add(archive, name, file)
        add(archive, CHECKSUMS, "".join(f"{sha256_file(file)}  {name}\n" for name, file in sorted(members.items())))
    path.with_suffix(".sha256").write_text(sha256_file(path))


def checksums_sha256(libraries: Path) -> str:
    with zipfile.ZipFile(libraries) as archive:
        return sha256_text(archive.read(CHECKSUMS).decode())


def _own_files() -> Iterator[tuple[str, Path]]:
    roots = {"execubench": Path(str(files("execubench"))), "execubench/schemas": packaged("schemas")}
    for prefix, root in roots.items():
        for file in root.rglob("*.py"):
            parts = file.relative_to(root).parts
            if not (LEFT_OUT | {"devicefarm", "flows", "tasks"}) & set(parts):
                yield f"{SITE}/{prefix}/{'/'.join(parts)}", file
    yield from _tree(packaged("data"), f"{SITE}/execubench/data")


def _wheels(folder: Path, lock: str, native: bool) -> Iterator[tuple[str, Path]]:
    """Yield the files of the libraries. They are unpacked here, since every second of the test host's is billed."""
    target = [] if native else ["--python-version", PYTHON, "--python-platform", PLATFORM]
    pinned = ["--require-hashes", "--no-deps", "--only-binary", ":all:", "--requirement", str(lock_file(lock))]
    run_uv("pip", "install", "--python", sys.executable, "--target", str(folder), *target, *pinned, env=main_index())
    # The test host has an adb of its own.
    return (
        (name, file)
        for name, file in _tree(folder, SITE)
        if not name.startswith((f"{SITE}/bin/", f"{SITE}/adbutils/binaries/adb"))
    )


def _simulators() -> Iterator[tuple[str, Path]]:
    """Yield the files of BFCL's simulators. They are pure Python, so the graders' environment can lend them."""
    (installed,) = graders_environment().folder.glob("lib/python*/site-packages")
    for package in SIMULATORS:
        yield from (
            (name, file) for name, file in _tree(installed / package, f"{GRADERS}/{package}") if name.endswith(".py")
        )


def _tree(root: Path, prefix: str) -> Iterator[tuple[str, Path]]:
    for file in root.rglob("*"):
        if file.is_file() and "__pycache__" not in file.parts and not file.name.startswith("."):
            yield f"{prefix}/{file.relative_to(root).as_posix()}", file
