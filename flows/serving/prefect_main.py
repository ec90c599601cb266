"""Prefect's own command line, for the server and the worker that execubench starts."""

import runpy
import sys
from typing import Any

from execubench.common.startup import collect_garbage_less_often


def take_the_write_lock_first() -> None:
    """Make the server's transactions on SQLite wait for each other.

    Prefect begins most of them without the lock. One that reads and then writes, as submitting a form does, fails at
    once with HTTP 503 if another has written in between. No setting changes that.
    """
    from prefect.server.database.configurations import AioSqliteConfiguration

    begin = AioSqliteConfiguration.begin_transaction

    def begin_with_the_lock(self: Any, session: Any, with_for_update: bool = False) -> Any:
        return begin(self, session, with_for_update=True)

    AioSqliteConfiguration.begin_transaction = begin_with_the_lock  # type: ignore[method-assign]


if __name__ == "__main__":
    collect_garbage_less_often()
    if sys.argv[1:2] == ["server"]:
        take_the_write_lock_first()
    runpy.run_module("prefect", run_name="__main__", alter_sys=True)
