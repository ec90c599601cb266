"""Installs execubench outside the checkout, and uses it there. `make install-check ARGS=--help` lists the options."""

import os
import shutil
import socket
import subprocess
import sys
import tempfile
import urllib.request
from dataclasses import dataclass
from pathlib import Path
from select import select

import click

from execubench.common.locations import cache_dir
from execubench.environments import main_index, run_uv

ROOT = Path(__file__).parents[1]
TIMEOUT_S = 3600
WORK = ("--model", "model/tiny.pte", "--workload", "smoke", "--rows", "3")
COMMANDS = (
    ("validate",),
    ("inspect", "model/tiny.pte"),
    ("budget",),
    ("run", *WORK),
    ("verify", "latest"),
    ("devicefarm", "rehearse", *WORK),
)


@dataclass(frozen=True)
class Installed:
    folder: Path
    env: dict[str, str]

    def start(self, *arguments: str) -> subprocess.Popen[str]:
        print("execubench", *arguments, flush=True)
        command = [str(self.folder / "venv/bin/execubench"), *arguments]
        return subprocess.Popen(command, cwd=self.folder, env=self.env, stdout=subprocess.PIPE, text=True)

    def check(self, *arguments: str) -> None:
        with self.start(*arguments) as process:
            try:
                output = process.communicate(timeout=TIMEOUT_S)[0]
            finally:
                process.kill()
        if process.returncode:
            sys.exit(f"{output}It exited with code {process.returncode}.")

    def check_ui(self) -> None:
        with socket.create_server(("127.0.0.1", 0)) as probe:
            port = probe.getsockname()[1]
        with self.start("ui", "--port", str(port), "--scan-cron", "off") as process:
            try:
                if not (
                    process.stdout and select([process.stdout], [], [], TIMEOUT_S)[0] and process.stdout.readline()
                ):
                    sys.exit("It gave no address.")
                direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
                direct.open(f"http://127.0.0.1:{port}/v2/", timeout=60).close()
            finally:
                process.terminate()


@click.command()
@click.option("--python", default=sys.executable, help="The interpreter to install under.")
@click.option("--git", is_flag=True, help="Install the last commit from a git+file:// URL, in place of a wheel.")
@click.option(
    "--cold", is_flag=True, help="Start from empty caches, and take the newest dependencies that are allowed."
)
def main(python: str, git: bool, cold: bool) -> None:
    with tempfile.TemporaryDirectory(prefix="execubench-install-") as name:
        installed = _install(Path(name), python, git, cold)
        for command in COMMANDS:
            installed.check(*command)
        installed.check_ui()
    print("The installed execubench works.")


def _install(folder: Path, python: str, git: bool, cold: bool) -> Installed:
    own = {"EXECUBENCH_CACHE": str(folder / "cache"), "PREFECT_PROFILES_PATH": str(folder / "none.toml")}
    own |= {"UV_CACHE_DIR": str(folder / "uv")} if cold else {}
    (folder / "cache").mkdir()
    if not cold:
        (folder / "cache/environments").symlink_to(cache_dir("environments"))
    if not git:
        run_uv("build", "--no-build-isolation", "--python", sys.executable, "--out-dir", str(folder), str(ROOT))
    source = f"git+{ROOT.as_uri()}" if git else str(next(folder.glob("*.whl")))
    run_uv("venv", "--no-project", "--python", python, str(folder / "venv"))
    install = ("pip", "install", "--python", str(folder / "venv"))
    if not cold:
        run_uv(*install, "--requirement", str(ROOT / "requirements/main.lock"), env=main_index())
    run_uv(*install, source, env=main_index() | own)
    shutil.copytree(ROOT / "tests/fixtures/tiny_llm", folder / "model")
    inherited = {
        key: value for key, value in os.environ.items() if not key.startswith(("EXECUBENCH_", "PREFECT_", "PYTHON"))
    }
    return Installed(folder, inherited | own | {"AWS_EC2_METADATA_DISABLED": "true"})


if __name__ == "__main__":
    main()
