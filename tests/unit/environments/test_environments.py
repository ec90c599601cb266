import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from execubench.common.child import child
from execubench.environments import ensure_environment, further_sources, install_torch, main_index
from execubench.errors import ExecubenchError, TransientError


@pytest.mark.integration
def test_an_environment_is_built_once_and_a_broken_build_starts_over(tmp_path, monkeypatch):
    monkeypatch.setenv("EXECUBENCH_CACHE", str(tmp_path))
    finished = []

    def cut_short(environment):
        (environment.folder / "half-done").touch()
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        ensure_environment("bootstrap", finish=cut_short)
    first, second = (ensure_environment("bootstrap", finish=finished.append) for _ in range(2))
    assert finished == [first] == [second]
    assert not (first.folder / "half-done").exists()

    script = tmp_path / "look.py"
    script.write_text("import execubench.errors, uv, importlib.util; print(importlib.util.find_spec('pydantic'))")
    with child(first.python, str(script), stdout=subprocess.PIPE) as process:
        assert process.communicate(timeout=60)[0] == b"None\n", "it sees execubench, but not our site-packages"


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_child_heeds_a_signal_that_its_parent_ignores(tmp_path, number):
    (script := tmp_path / "stop.py").write_text(f"import signal; signal.raise_signal({number:d})")
    before = signal.signal(number, signal.SIG_IGN)
    try:
        with child(Path(sys.executable), str(script)) as process:
            assert process.wait(60) == -number
    finally:
        signal.signal(number, before)


def test_pips_settings_reach_uv(tmp_path, monkeypatch):
    (tmp_path / "pip.conf").write_text("[global]\nindex-url = http://127.0.0.1:9/index\nfind-links = /nowhere\n")
    for name in [name for name in os.environ if name.startswith(("PIP_", "UV_"))]:
        monkeypatch.delenv(name)
    monkeypatch.setenv("PIP_CONFIG_FILE", str(tmp_path / "pip.conf"))
    monkeypatch.setenv("PIP_FIND_LINKS", f"{tmp_path} {tmp_path}/absent")
    settings = main_index() | further_sources()
    assert settings["UV_FIND_LINKS"] == str(tmp_path)
    assert settings["UV_DEFAULT_INDEX"] == "http://127.0.0.1:9/index"
    monkeypatch.setenv("UV_DEFAULT_INDEX", "the user's own")
    assert main_index() == {}


@pytest.mark.skipif(sys.platform != "linux", reason="elsewhere the default build is the CPU build")
def test_the_default_build_of_torch_comes_last_and_with_its_size(caplog):
    class NoCpuBuild:
        folder = Path()
        tried = []

        def install(self, *arguments, env=None):
            self.tried.append(" ".join(arguments))
            if "+cpu" in self.tried[-1]:
                raise ExecubenchError("no such version")

    install_torch(NoCpuBuild(), "2.13.0")
    assert ["+cpu" in each for each in NoCpuBuild.tried] == [True, True, False]
    assert "--torch-backend cpu" in NoCpuBuild.tried[1]
    assert "3 GB" in caplog.text


@pytest.mark.skipif(sys.platform != "linux", reason="elsewhere the default build is the CPU build")
def test_a_busy_index_is_no_reason_to_take_the_default_build():
    class Busy:
        def install(self, *arguments, env=None):
            if "+cpu" in " ".join(arguments):
                raise TransientError("timed out")

    with pytest.raises(TransientError):
        install_torch(Busy(), "2.13.0")
