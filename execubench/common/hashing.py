"""sha256 of files, text and values."""

import hashlib
import json
from collections.abc import Iterable
from pathlib import Path


def sha256_file(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def sha256_text(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()


def sha256_json(value: object) -> str:
    """Hash a JSON value, whatever the order of its keys."""
    return sha256_text(json.dumps(value, sort_keys=True, separators=(",", ":"), allow_nan=False))


def sha256_files(paths: Iterable[Path]) -> str:
    """Hash the contents of several files, wherever they lie and in whatever order they come."""
    return sha256_json(sorted(sha256_file(path) for path in paths))
