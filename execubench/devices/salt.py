"""The secret that makes a unit's hash useless for finding its serial number."""

import os

from execubench.common.machine_secret import machine_secret


def unit_salt() -> str:
    """Return the salt of units' hashes. Machines that share ``EXECUBENCH_UNIT_SALT`` give a phone the same hash."""
    return os.environ.get("EXECUBENCH_UNIT_SALT") or machine_secret("unit-salt")
