"""A Maven repository on loopback, in which the tests' Android libraries play ExecuTorch's AARs."""

import hashlib
import threading
import zipfile
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest

from execubench.engines.aar import libraries
from tests.support.runner_forms import ANDROID_RUNTIME

X86 = ANDROID_RUNTIME / "jni/x86_64"


def packed(file, *names):
    with zipfile.ZipFile(file, "w") as archive:
        for name in names:
            archive.write(X86 / name, f"jni/x86_64/{name}")
        archive.writestr("jni/x86_64/../../../escaped.so", "")
    return file


def publish(root, coordinates, members):
    """``members`` has a file for each name in the AAR."""
    group, artifact, version = coordinates.split(":")
    (folder := root / group.replace(".", "/") / artifact / version).mkdir(parents=True)
    with zipfile.ZipFile(aar := folder / f"{artifact}-{version}.aar", "w") as archive:
        for name, file in members.items():
            archive.write(file, name)
    Path(f"{aar}.sha256").write_text(hashlib.sha256(aar.read_bytes()).hexdigest())


def publish_executorch(root, flavour="", version="1.5.1", abi="arm64-v8a"):
    members = {f"jni/{abi}/{file.name}": file for file in (ANDROID_RUNTIME / "jni" / abi).iterdir()}
    publish(root, f"org.pytorch:executorch-android{flavour}:{version}", members)


@pytest.fixture
def maven(tmp_path, monkeypatch):
    """The repository's folder. What is fetched goes to a cache of the test's own."""

    def cache_dir(*parts):
        (folder := tmp_path.joinpath(*parts)).mkdir(parents=True, exist_ok=True)
        return folder

    (root := tmp_path / "maven").mkdir()
    monkeypatch.setattr(libraries, "cache_dir", cache_dir)
    with ThreadingHTTPServer(("127.0.0.1", 0), partial(SimpleHTTPRequestHandler, directory=root)) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        monkeypatch.setenv(libraries.REPOSITORY_VARIABLE, f"http://127.0.0.1:{server.server_port}")
        yield root
        server.shutdown()
