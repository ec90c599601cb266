"""Prefect's own command line, for every server and worker of execubench: a command's, `ui`'s and the service's.

Each of `PATCHES` applies only if Prefect still has what it replaces. A test holds that the pinned range does.
"""

import asyncio
import os
import runpy
import sqlite3
import sys
import zlib
from contextlib import closing
from functools import wraps
from pathlib import Path
from typing import Any

from execubench.common.files import exclusive
from execubench.common.startup import collect_garbage_less_often
from execubench.flows.serving.settings import LOOPBACK_ONLY, NO_ANALYTICS, set_defaults

MIGRATION_TIMEOUT_S = 360
# The routes that a flow run calls.
USED_ROUTES = ("/admin", "/csrf-token", "/logs", "/events", "/artifacts", "/flow_runs", "/flows")


def take_the_write_lock_first() -> bool:
    """Make the server's transactions on SQLite wait for each other.

    Prefect begins most of them without the lock. One that reads and then writes, as submitting a form does, fails at
    once with HTTP 503 if another has written in between. No setting changes that.
    """
    from prefect.server.database.configurations import AioSqliteConfiguration

    if (begin := getattr(AioSqliteConfiguration, "begin_transaction", None)) is None:
        return False

    def begin_with_the_lock(self: Any, session: Any, with_for_update: bool = False) -> Any:
        return begin(self, session, with_for_update=True)

    AioSqliteConfiguration.begin_transaction = begin_with_the_lock  # type: ignore[method-assign]
    return True


def skip_hashing_settings() -> bool:
    """Prefect hashes all its settings, at 0.2 s each time, to look up its app in a cache. A server has one app."""
    from prefect.settings import Settings

    if not hasattr(Settings, "hash_key"):
        return False
    Settings.hash_key = lambda self: "server"  # type: ignore[method-assign]
    return True


def match_used_routes_first() -> bool:
    """FastAPI builds each group of routes when a request first passes it, which takes a second for all of them."""
    from prefect.server.api import server

    if not hasattr(server, "API_ROUTERS"):
        return False
    ranks = {prefix: rank for rank, prefix in enumerate(USED_ROUTES)}
    routers: Any = sorted(server.API_ROUTERS, key=lambda router: ranks.get(router.prefix, len(ranks)))
    server.API_ROUTERS = routers
    return True


PATCHES = (take_the_write_lock_first, skip_hashing_settings, match_used_routes_first)


def refuse_other_origins() -> None:
    """Prefect lets any web page call its API. Without this patch, no server starts."""
    from prefect.server.api import server

    from execubench.flows.serving.same_origin import SameOrigin

    create_app: Any = server.create_app
    guarded: Any = wraps(create_app)(lambda *arguments, **keywords: SameOrigin(create_app(*arguments, **keywords)))
    server.create_app = guarded


def migrate_a_copy() -> None:
    """Bring a SQLite database up to this Prefect's version, wholly or not at all, however this process ends."""
    import prefect
    from prefect.server.database.alembic_commands import alembic_upgrade
    from prefect.server.database.configurations import AioSqliteConfiguration
    from prefect.server.database.dependencies import provide_database_interface, temporary_database_config
    from prefect.utilities.asyncutils import run_sync_in_worker_thread
    from sqlalchemy import make_url

    url = make_url(provide_database_interface().database_config.connection_url)
    if url.get_backend_name() != "sqlite" or not url.database or ":memory:" in url.database:
        return
    file = Path(url.database)
    draft = file.with_name(f"{file.name}.part")
    version = zlib.crc32(prefect.__version__.encode()) >> 1
    # Two servers that migrate one database at once corrupt it.
    with exclusive(file.with_name("start.lock"), "migrating Prefect's database", MIGRATION_TIMEOUT_S):
        with closing(sqlite3.connect(file)) as database:
            if database.execute("pragma user_version").fetchone() == (version,):
                return
            _remove_database(draft)
            with closing(sqlite3.connect(draft)) as copy:
                database.backup(copy)
                with temporary_database_config(AioSqliteConfiguration(f"sqlite+aiosqlite:///{draft}")):
                    asyncio.run(run_sync_in_worker_thread(alembic_upgrade))
                copy.execute(f"pragma user_version = {version}")
                copy.backup(database)
        _remove_database(draft)


def _remove_database(file: Path) -> None:
    for suffix in ("", "-wal", "-shm", "-journal"):
        file.with_name(file.name + suffix).unlink(missing_ok=True)


def main() -> None:
    collect_garbage_less_often()
    set_defaults(NO_ANALYTICS | {"PREFECT_LOGGING_EXTRA_LOGGERS": "execubench"})
    if sys.argv[1:3] == ["server", "start"]:
        os.environ["PY_KEY_VALUE_DISABLE_BEARTYPE"] = "true"  # A dependency's checks of its own types take 0.4 s.
        migrate_a_copy()
        for patch in PATCHES:
            patch()
        # The service has a password instead, so that a proxy can stand before it.
        if os.environ.get(LOOPBACK_ONLY) or not os.environ.get("PREFECT_SERVER_API_AUTH_STRING"):
            refuse_other_origins()
    runpy.run_module("prefect", run_name="__main__", alter_sys=True)


if __name__ == "__main__":
    main()
