"""Where the cache and the packaged files are."""

import os
from importlib.resources import files
from pathlib import Path

from platformdirs import user_cache_path


def cache_dir(*parts: str) -> Path:
    """A folder in the cache, created if need be."""
    root = Path(os.environ.get("EXECUBENCH_CACHE") or user_cache_path("execubench"))
    folder = root.expanduser().absolute().joinpath(*parts)
    folder.mkdir(parents=True, exist_ok=True)
    return folder


def packaged(package: str, *parts: str) -> Path:
    """A file that ships with execubench, as in ``packaged("data", "runtime.yaml")``."""
    return Path(str(files(f"execubench.{package}"))).joinpath(*parts)
