"""Marks which stages a job's tables have been through, so that adding one job to a campaign costs only that job."""

import hmac
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from execubench.analysis.version import analysis_sha256
from execubench.common.files import write_text
from execubench.common.hashing import sha256_file
from execubench.common.machine_secret import machine_secret
from execubench.store.raw import RawJob

TABLES = {"parse": ("requests", "samples"), "validate": (), "grade": ("scores",)}


def once(stage: str, raw: RawJob, tables: Path, work: Callable[[], None]) -> bool:
    """Do a stage's work unless it is stamped, and say whether it was done.

    A stamp holds for one sealed folder, one analysis and the tables as written. It is keyed with a secret that the
    store does not hold, so whoever alters a table there can't make a stamp for it.
    """
    stamp = tables / f"{stage}.stamp"
    with suppress(OSError, ValueError):
        if stamp.read_text() == _state(stage, raw, tables):
            return False
    work()
    tables.mkdir(parents=True, exist_ok=True)
    with suppress(FileNotFoundError):  # A folder that is not sealed gets none.
        write_text(stamp, _state(stage, raw, tables))
    return True


def _state(stage: str, raw: RawJob, tables: Path) -> str:
    written = (sha256_file(tables / f"{name}.parquet") for name in TABLES[stage])
    state = " ".join([raw.manifest_sha256, analysis_sha256(), *written])
    return hmac.new(machine_secret("stamp-key").encode(), state.encode(), "sha256").hexdigest()
