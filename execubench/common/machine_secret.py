"""Random secrets that this machine keeps in its cache folder."""

import re
import secrets

from execubench.common.files import exclusive, write_text
from execubench.common.locations import cache_dir


def machine_secret(name: str) -> str:
    """Return a secret, which is made at first use, and again if its file is damaged."""
    path = cache_dir() / name
    with exclusive(path.with_suffix(".lock"), f"writing {name}", 60):
        if not (path.exists() and re.fullmatch(rb"[0-9a-f]{32}", path.read_bytes())):
            write_text(path, secrets.token_hex(16))
    return path.read_text()
