"""Keeps two processes that share a store from measuring the same job."""

from collections.abc import Iterator
from contextlib import contextmanager

from pydantic import TypeAdapter, ValidationError

from execubench.schemas.farm import Worker
from execubench.store.base import Store
from execubench.store.workers import beating, is_alive, this_worker

DOCUMENT = "ledger/leases.json"
LEASES = TypeAdapter(dict[str, Worker])


@contextmanager
def lease(store: Store, key: str) -> Iterator[bool]:
    """Take a lease, and yield whether this process got it. That of a process that has died is free."""
    got = _update(store, key, take=True)
    if not got:
        yield False
        return
    try:
        with beating(lambda: _update(store, key, take=True)):
            yield True
    finally:
        _update(store, key, take=False)


def _update(store: Store, key: str, take: bool) -> bool:
    me = this_worker()
    ours = [False]

    def change(text: str | None) -> str:
        try:
            leases = {name: worker for name, worker in LEASES.validate_json(text or "{}").items() if is_alive(worker)}
        except ValidationError:  # At worst a job is measured twice.
            leases = {}
        holder = leases.get(key, me)
        ours[0] = (holder.machine, holder.pid) == (me.machine, me.pid)
        if ours[0]:
            leases = {name: worker for name, worker in (leases | {key: me}).items() if take or name != key}
        return LEASES.dump_json(leases).decode()

    store.update_document(DOCUMENT, change)
    return ours[0]
