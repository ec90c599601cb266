"""A store by its address."""

from pathlib import Path

from execubench.store.local import Store


def open_store(address: str | Path) -> Store:
    return Store(Path(address).expanduser().absolute())
