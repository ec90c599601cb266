"""The native libraries of an ExecuTorch for Android: from an AAR, from a folder, or from Maven by version."""

import hashlib
import logging
import os
import re
import shutil
import time
import zipfile
from collections.abc import Sequence
from io import BytesIO
from pathlib import Path, PurePosixPath

from elftools.common.exceptions import ELFError
from elftools.elf.elffile import ELFFile

from execubench.common.files import MIB, exclusive, made_once, replacing
from execubench.common.hashing import remembered_sha256
from execubench.common.locations import cache_dir
from execubench.common.transfer import Pace, TransferError, download
from execubench.engines.builtin.build import runner_pins
from execubench.engines.registry import NoSuchVersionError
from execubench.errors import ExecubenchError, TransientError, UnavailableError
from execubench.options import Option
from execubench.pte.delegates import QNN, VULKAN, QnnTarget

log = logging.getLogger(__name__)

CORE = "libexecutorch.so"
FBJNI = "libfbjni.so"
CXX = "libc++_shared.so"
ABIS = {"aarch64": "arm64-v8a", "x86_64": "x86_64"}
MACHINES = {"aarch64": "EM_AARCH64", "x86_64": "EM_X86_64"}
REPOSITORY_VARIABLE = "EXECUBENCH_MAVEN_REPOSITORY"
REPOSITORY = "https://repo.maven.apache.org/maven2"
# The strongest first. Maven requires only the last.
CHECKSUMS = ("sha256", "sha1")
MAX_BYTES = 1024 * MIB
PACE = Pace(silence_s=60, slowest_bytes_per_s=20_000)
UNREACHABLE_S = 5
WAIT_S = 3600
NOT_FOUND = 404
FLAVOURS = {None: "", VULKAN: "-vulkan", QNN: "-qnn"}
QNN_VARIABLE = "EXECUBENCH_QNN_VERSION"


class NotInRepositoryError(UnavailableError):
    pass


def libraries_of(given: Path, architecture: str) -> list[Path]:
    """Return the libraries of an AAR or a folder for one processor. If it lacks fbjni, the pinned one is added."""
    if not given.exists():
        raise ExecubenchError(f"{given} does not exist. Give an AAR, or a folder with {CORE}.")
    root = given if given.is_dir() else _unpacked(given)
    abi = ABIS[architecture]
    folder = next((each for each in (root / "jni" / abi, root / abi, root) if (each / CORE).is_file()), None)
    if folder is None:
        others = sorted({each.parent.name for pattern in (f"jni/*/{CORE}", f"*/{CORE}") for each in root.glob(pattern)})
        has = f" It has one for {' and '.join(others)}." if others else ""
        raise ExecubenchError(f"{given.name} has no {CORE} for {abi}.{has} Give a build for this device.")
    found = {each.name: each for each in sorted(folder.glob("*.so")) if each.is_file()}
    for each in found.values():
        if not each.name.endswith("Skel.so"):  # That is for Qualcomm's own processor.
            _require_built_for(each, architecture)
    if not found.keys() >= {FBJNI, CXX}:
        fbjni = _unpacked(fetched(**runner_pins().fbjni)) / "jni" / abi
        found = {name: fbjni / name for name in (FBJNI, CXX)} | found
    return list(found.values())


def opening_order(libraries: Sequence[Path]) -> list[str]:
    """Return those that the runner opens: the core before fbjni, as in an app, and then backends that lie apart."""
    backends = [each.name for each in libraries if "executorch" in each.name.lower() and each.name != CORE]
    return [CORE, FBJNI, *backends]


_unreachable: dict[tuple[str, str | None], tuple[float, TransientError]] = {}


def official_aar(version: str, backend: str | None = None) -> Path:
    """Return ExecuTorch's own AAR, with XNNPACK and one more backend. None is pinned, so Maven's checksum must do."""
    coordinates = f"org.pytorch:executorch-android{FLAVOURS[backend]}:{_checked(version, 'ExecuTorch')}"
    asked = (coordinates, os.environ.get(REPOSITORY_VARIABLE))
    if asked in _unreachable and time.monotonic() < _unreachable[asked][0]:
        raise _unreachable[asked][1]
    try:
        return fetched(coordinates, sha256=None)
    except TransientError as error:  # Planning asks once for each device and track.
        _unreachable[asked] = time.monotonic() + UNREACHABLE_S, error
        raise
    except NotInRepositoryError:
        if version in runner_pins().aar_versions:
            raise
        raise NoSuchVersionError(f"ExecuTorch {version} has no AAR. Pass one with {Option.AAR}.") from None


def qnn_libraries(npu: QnnTarget | None) -> list[Path]:
    """Return those of Qualcomm's libraries that a chip needs."""
    if npu is None or npu.htp_architecture is None:
        raise ExecubenchError("The model holds no context that is compiled for Qualcomm's HTP. Export it for a chip.")
    pins = runner_pins().qnn
    version = os.environ.get(QNN_VARIABLE) or pins.runtime_by_chip.get(npu.chip, pins.runtime)
    aar = fetched(f"com.qualcomm.qti:qnn-runtime:{_checked(version, 'QNN')}", sha256=None)
    names = ("System", "Htp", "HtpPrepare", f"Htp{npu.htp_architecture}Stub", f"Htp{npu.htp_architecture}Skel")
    files = [_unpacked(aar) / "jni" / ABIS["aarch64"] / f"libQnn{name}.so" for name in names]
    if lacking := next((each.name for each in files if not each.exists()), None):
        raise ExecubenchError(f"QNN {version} has no {lacking} for {npu.chip}. Set {QNN_VARIABLE} to a newer version.")
    return files


def _checked(version: str, product: str) -> str:
    if not re.fullmatch(r"[0-9][\w.-]{0,40}", version):
        raise ExecubenchError(f"{version!r} is no version of {product}. Write it as three numbers with dots.")
    return version


def fetched(coordinates: str, sha256: str | None) -> Path:
    """Return an AAR of Maven's from the cache, after fetching and checking it."""
    group, artifact, version = coordinates.split(":")
    file = cache_dir("environments", "maven") / f"{artifact}-{version}.aar"
    repository = (os.environ.get(REPOSITORY_VARIABLE) or REPOSITORY).rstrip("/")
    url = f"{repository}/{group.replace('.', '/')}/{artifact}/{version}/{file.name}"
    with exclusive(Path(f"{file}.lock"), f"fetching {coordinates}", WAIT_S):
        if file.exists() and sha256 in (None, remembered_sha256(file)):
            return file
        log.info("Fetching %s (once)", coordinates)
        try:
            algorithm, expected = ("sha256", sha256) if sha256 else _stated_checksum(url)
            with replacing(file) as draft, draft.open("w+b") as stream:
                download(url, stream, MAX_BYTES, PACE)
                stream.seek(0)
                if hashlib.file_digest(stream, algorithm).hexdigest() != expected:
                    raise ExecubenchError(
                        f"{coordinates} does not have the {algorithm} that it must. Check the mirror."
                    )
        except TransferError as error:
            lasting = NotInRepositoryError if error.status == NOT_FOUND else UnavailableError
            kind = TransientError if error.transient else lasting
            advice = f"Pass an AAR with {Option.AAR}, or set {REPOSITORY_VARIABLE} to a mirror."
            raise kind(f"Can't fetch {coordinates}: {error}. {advice}") from None
    return file


def _stated_checksum(url: str) -> tuple[str, str]:
    for algorithm in CHECKSUMS:
        try:
            download(f"{url}.{algorithm}", text := BytesIO(), MIB, PACE)
        except TransferError as error:
            if error.status != NOT_FOUND or algorithm == CHECKSUMS[-1]:
                raise
        else:
            break
    return algorithm, text.getvalue().decode(errors="replace").strip().partition(" ")[0].lower()


def _unpacked(aar: Path) -> Path:
    def unpack(folder: Path) -> None:
        try:
            with zipfile.ZipFile(aar) as archive:
                _extract_libraries(archive, folder)
        except zipfile.BadZipFile as error:
            raise ExecubenchError(f"{aar.name} is no AAR, or is damaged ({error}). Fetch it again.") from None

    name = remembered_sha256(aar)[:16]
    return made_once(cache_dir("environments", "aars") / name, unpack, f"unpacking {aar.name}", WAIT_S)


def _extract_libraries(archive: zipfile.ZipFile, folder: Path) -> None:
    members = [each for each in archive.infolist() if re.fullmatch(r"jni/[\w-]+/[\w+.-]+\.so", each.filename)]
    if sum(each.file_size for each in members) > 4 * MAX_BYTES:
        raise ExecubenchError(f"The AAR's libraries hold over {4 * MAX_BYTES // MIB:,} MiB. Strip them.")
    for member in members:
        (file := folder.joinpath(*PurePosixPath(member.filename).parts)).parent.mkdir(parents=True, exist_ok=True)
        with archive.open(member) as source, file.open("wb") as target:
            shutil.copyfileobj(source, target)


def _require_built_for(library: Path, architecture: str) -> None:
    try:
        with library.open("rb") as stream:
            machine = ELFFile(stream)["e_machine"]
    except ELFError:
        raise ExecubenchError(f"{library.name} is no library. If it is a pointer of Git LFS, fetch the file.") from None
    if machine != MACHINES[architecture]:
        raise ExecubenchError(f"{library.name} is not built for {ABIS[architecture]}. Give a build for this device.")
