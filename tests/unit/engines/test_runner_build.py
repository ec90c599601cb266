"""How the runner's folder is built and kept."""

import functools
import http.server
import shutil
import threading
from pathlib import Path

import pytest

from execubench.common.locations import cache_dir
from execubench.engines.builtin import build
from execubench.engines.builtin.build import ensure_runner, runner_pins
from execubench.engines.wire.self_test import MODEL
from execubench.environments import ensure_environment
from execubench.errors import ExecubenchError
from tests.support import TINY


def test_the_self_tests_model_is_the_tiny_llm():
    assert MODEL.read_bytes() == TINY.read_bytes()


def test_what_is_compiled_here_holds_no_path_of_this_machine(runners):
    """A path would be private, and would give each machine another hash and so other jobs."""
    for binary in runners.values():
        for name in ("runner", "libc10.so"):
            data = binary.program.with_name(name).read_bytes()
            assert not any(str(each).encode() in data for each in (cache_dir(), build.SOURCES, "/tmp/"))


def test_a_damaged_folder_is_built_again(runners, tmp_path, monkeypatch):
    sound = runners["x86_64"]
    builds = []

    def copy_instead(version, architecture, folder):
        builds.append(shutil.copytree(sound.program.parent, folder, dirs_exist_ok=True))

    monkeypatch.setenv("EXECUBENCH_CACHE", str(tmp_path))
    monkeypatch.setattr(build, "_build", copy_instead)
    ensure_runner("1.5.1", "x86_64")
    ensure_runner("1.5.1", "x86_64").program.write_bytes(b"damaged")
    assert len(builds) == 1
    assert ensure_runner("1.5.1", "x86_64").sha256 == sound.sha256
    assert len(builds) == 2


@pytest.mark.integration
def test_a_warning_fails_the_build(tmp_path):
    (source := tmp_path / "warned.c").write_text("int f(int unused) { return 0; }\n")
    with pytest.raises(ExecubenchError, match="unused parameter"):
        build.ensure_toolchain("1.5.1", "x86_64").build_library(source, tmp_path / "warned.so")


@pytest.mark.integration
def test_a_package_with_another_hash_is_refused(tmp_path, monkeypatch):
    package = runner_pins().architectures["aarch64"].libgcc
    (file := tmp_path / "channel" / package.file).parent.mkdir(parents=True)
    file.write_bytes(b"something else")
    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=tmp_path)
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler) as mirror:
        threading.Thread(target=mirror.serve_forever, args=[0.05]).start()
        monkeypatch.setenv(build.CHANNEL_VARIABLE, f"http://127.0.0.1:{mirror.server_port}/channel")
        try:
            with pytest.raises(ExecubenchError, match=f"{package.sha256} is pinned"):
                build._fetch_conda_package(ensure_environment("runner-build").python, package, tmp_path / "part")
        finally:
            mirror.shutdown()
    assert not Path(tmp_path / "part").exists()
