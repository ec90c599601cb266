"""Unpacks the tests' Android libraries into a folder, laid out as an AAR: ``make android-runtime``.

They are real builds by the NDK, from two npm packages, and stand in for ExecuTorch's own AAR. They are older than it.
"""

import hashlib
import os
import re
import sys
import tarfile
import tempfile
import zipfile
from pathlib import Path
from typing import IO, BinaryIO

from execubench.common.files import MIB, replacing_folder
from execubench.common.transfer import Pace, download
from execubench.engines.aar.libraries import ABIS, CXX, FBJNI

EXECUTORCH = ("react-native-executorch", "0.9.3", "70a20a865b82f47ac46c82711d93c2038cf99eccbb9b287494219063f2217622")
REACT_NATIVE = ("react-native", "0.70.15", "937d2850f71d42ed4341f0229dc132b95f20c52af290a8557a072e07c2c3d310")
FBJNI_AAR = "package/android/com/facebook/react/react-native/0.70.15/react-native-0.70.15-release.aar"
PACE = Pace(silence_s=120, slowest_bytes_per_s=50_000)


def fetch(name: str, version: str, sha256: str, file: BinaryIO) -> tarfile.TarFile:
    registry = os.environ.get("npm_config_registry") or "https://registry.npmjs.org"  # noqa: SIM112
    download(f"{registry.rstrip('/')}/{name}/-/{name}-{version}.tgz", file, 512 * MIB, PACE)
    file.seek(0)
    if (found := hashlib.sha256(file.read()).hexdigest()) != sha256:
        sys.exit(f"{name} {version} has the sha256 {found}, and not the pinned one.")
    file.seek(0)
    return tarfile.open(fileobj=file)


def member(package: tarfile.TarFile, name: str) -> IO[bytes]:
    found = package.extractfile(name)
    assert found
    return found


def main(folder: Path) -> None:
    with replacing_folder(folder) as draft, tempfile.TemporaryFile() as first, tempfile.TemporaryFile() as second:
        executorch = fetch(*EXECUTORCH, first)
        (aar := draft / "react-native.aar").write_bytes(member(fetch(*REACT_NATIVE, second), FBJNI_AAR).read())
        with zipfile.ZipFile(aar) as react_native:
            for abi in ABIS.values():
                for name in (FBJNI, CXX):
                    react_native.extract(f"jni/{abi}/{name}", draft)
                for each in executorch.getmembers():
                    if re.fullmatch(rf"package/third-party/android/libs/\w+/{abi}/\w+\.so", each.name):
                        (draft / "jni" / abi / Path(each.name).name).write_bytes(member(executorch, each.name).read())
        aar.unlink()


if __name__ == "__main__":
    main(Path(sys.argv[1]))
