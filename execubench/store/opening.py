"""A store by its address."""

import re
from pathlib import Path

from execubench.errors import ExecubenchError
from execubench.store.base import Store
from execubench.store.local import LocalStore

# In the local copy of a store in S3: its address.
REMOTE = ".remote"


def open_store(address: str | Path) -> Store:
    root = Path(address).expanduser().absolute()
    is_copy = not re.match(r"\w+:/", str(address)) and (root / REMOTE).is_file()
    if not (is_copy or re.match(r"\w+:/", str(address))):
        return LocalStore(root)
    remote = (root / REMOTE).read_text() if is_copy else str(address)
    if not (found := re.fullmatch(r"(?i:s3)://([a-z0-9.-]{3,63})/*(.*?)/*", remote)):
        raise ExecubenchError("A store is a folder, or an address such as s3://bucket/prefix.")
    from execubench.store.s3 import S3Store  # boto3 is slow to import.

    return S3Store(root, found[1], found[2]) if is_copy else S3Store.opened(found[1], found[2], REMOTE)


def store_of(results: Path) -> Store:
    return open_store(results.parents[1])
