"""This machine's cache folder and its secrets, and the files that ship with execubench."""

import os
import platform
import re
import secrets
from collections.abc import Iterable
from importlib.resources import files
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

from platformdirs import user_cache_path

from execubench.common import macos
from execubench.common.files import exclusive, write_text
from execubench.errors import ExecubenchError


def cache_dir(*parts: str) -> Path:
    """Return a folder in the cache, created if need be."""
    root = Path(os.environ.get("EXECUBENCH_CACHE") or user_cache_path("execubench"))
    folder = root.expanduser().absolute().joinpath(*parts)
    folder.mkdir(parents=True, exist_ok=True)
    return folder


def packaged(package: str, *parts: str) -> Path:
    """Return a file that ships with execubench, as in ``packaged("data", "runtime.yaml")``."""
    return Path(str(files(f"execubench.{package}"))).joinpath(*parts)


def packaged_yaml(name: str) -> Any:
    import yaml  # Slow to import.

    path = packaged("data", name)
    try:
        return yaml.safe_load(path.read_bytes())
    except yaml.YAMLError as error:
        raise ExecubenchError(f"{path} is not YAML. Install execubench again.") from error


def source_files(patterns: Iterable[str]) -> list[Path]:
    """Return the modules that match, for hashing. A pattern that matches none has missed a move, and is an error."""
    found: list[Path] = []
    for pattern in patterns:
        matches = list(Path(__file__).parents[1].glob(pattern))
        if not matches:
            raise FileNotFoundError(f"execubench has no source file like {pattern}")
        found += matches
    return found


def is_loopback(url: str | None) -> bool:
    return bool(re.fullmatch(r"localhost|127(\.[0-9]+){3}|::1", urlsplit(url or "").hostname or ""))


def machine_name() -> str:
    """Return what tells this machine from others. It identifies the machine, so only hashes of it may be kept."""
    return (macos.is_here() and macos.hardware_id()) or platform.node()


def machine_secret(name: str) -> str:
    """Return a secret, which is made at first use, and again if its file is damaged."""
    path = cache_dir() / name
    with exclusive(path.with_suffix(".lock"), f"writing {name}", 60):
        if not (path.exists() and re.fullmatch(rb"[0-9a-f]{32}", path.read_bytes())):
            write_text(path, secrets.token_hex(16))
    return path.read_text()
