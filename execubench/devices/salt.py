"""The secret that makes a unit's hash useless for finding its serial number."""

import os
import re
import secrets

from execubench.common.files import exclusive, write_text
from execubench.common.locations import cache_dir


def unit_salt() -> str:
    """Return the salt of units' hashes. Machines that share ``EXECUBENCH_UNIT_SALT`` give a phone the same hash."""
    if shared := os.environ.get("EXECUBENCH_UNIT_SALT"):
        return shared
    path = cache_dir() / "unit-salt"
    with exclusive(path.with_suffix(".lock"), "writing the unit salt", 60):
        if not (path.exists() and re.fullmatch(rb"[0-9a-f]{32}", path.read_bytes())):
            write_text(path, secrets.token_hex(16))
    return path.read_text()
