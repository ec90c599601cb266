"""Serves reports and the raw files that they link to, on loopback. A page of Prefect's can't open a local file."""

import re
import shutil
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from http import HTTPStatus
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from io import BytesIO
from pathlib import Path
from typing import Any, BinaryIO
from urllib.parse import unquote, urlsplit

from execubench.common.files import write_text
from execubench.common.locations import cache_dir
from execubench.errors import EvidenceError
from execubench.report.plots import ranking_svg
from execubench.schemas.summary import Summary
from execubench.store.base import SUMMARY
from execubench.store.records import read_record
from execubench.tasks.report import ADDRESS, RANKING_PLOT, root_of

# Never the ledger, and no name that starts with a dot.
SERVED = re.compile(r"/([0-9a-f]{16})/((?:results|raw|comparisons)(?:/[^./\0][^/\0]*)+)")
PAGE_TYPES = {".html": "text/html", ".svg": "image/svg+xml"}
TIMEOUT_S = 60


class _Handler(BaseHTTPRequestHandler):
    timeout = TIMEOUT_S

    def do_GET(self) -> None:
        # Another name for this machine may be a web site's, whose scripts could then read the files.
        if self.headers.get("Host", "").rpartition(":")[0] not in ("127.0.0.1", "localhost"):
            self.send_error(HTTPStatus.FORBIDDEN, "Open this as 127.0.0.1")
            return
        asked = SERVED.fullmatch(unquote(urlsplit(self.path).path))
        root = root_of(asked[1]) if asked else None
        content = _opened(root / asked[2]) if asked and root else None
        if asked is None or content is None:
            self.send_error(HTTPStatus.NOT_FOUND, "No store of this machine has that file")
            return
        # What a model or a phone wrote is only ever text.
        kind = PAGE_TYPES.get(Path(asked[2]).suffix) if asked[2].startswith("results/") else None
        with content, suppress(ConnectionError, TimeoutError):
            self.send_response(HTTPStatus.OK)
            self.send_header("Content-Type", f"{kind or 'text/plain'}; charset=utf-8")
            self.send_header("X-Content-Type-Options", "nosniff")
            self.end_headers()
            shutil.copyfileobj(content, self.wfile)

    def log_message(self, *_arguments: Any) -> None:
        """Keep the terminal quiet."""


def _opened(file: Path) -> BinaryIO | None:
    """Open a file. A run's plot is drawn only when it is asked for."""
    try:
        if file.name != RANKING_PLOT:
            return file.open("rb")
        return BytesIO(ranking_svg(read_record(file.with_name(SUMMARY), Summary)).encode())
    except (OSError, EvidenceError):
        return None


@contextmanager
def serving_reports(port: int) -> Iterator[str]:
    """Serve where earlier links lead, or else at a port, or at any that is free. Yield the address."""
    note = cache_dir("prefect") / ADDRESS
    for each in (urlsplit(note.read_text()).port or port if note.exists() else port, port, 0):
        with suppress(OSError, OverflowError):
            server = ThreadingHTTPServer(("127.0.0.1", each), _Handler)
            break
    address = f"http://127.0.0.1:{server.server_port}"
    write_text(note, address)
    threading.Thread(target=server.serve_forever, daemon=True).start()
    try:
        yield address
    finally:
        server.shutdown()
        server.server_close()
