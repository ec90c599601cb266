"""The addresses at which `execubench ui` serves a store's files."""

from pathlib import Path

from execubench.common.files import write_text
from execubench.common.hashing import sha256_text
from execubench.common.locations import cache_dir
from execubench.store.base import Store

# In Prefect's home: the address at which reports were last served, and a file for each store that has some.
ADDRESS = "reports-address"
STORES = "stores"
DEFAULT_ADDRESS = "http://127.0.0.1:4201"
RANKING_PLOT = "ranking.svg"


def results_address(store: Store, run_id: str) -> str:
    """Return the address of a results folder, and let the server know its store."""
    name = sha256_text(str(store.root))[:16]
    if root_of(name) is None:
        write_text(cache_dir("prefect", STORES) / name, str(store.root))
    note = cache_dir("prefect") / ADDRESS
    return f"{note.read_text() if note.exists() else DEFAULT_ADDRESS}/{name}/results/{run_id}"


def root_of(name: str) -> Path | None:
    file = cache_dir("prefect", STORES) / name
    return Path(file.read_text(encoding="utf-8")) if file.is_file() else None
