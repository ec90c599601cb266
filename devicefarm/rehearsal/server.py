"""The rehearsal's HTTP server: Device Farm's wire format, and presigned files."""

import json
import logging
import shutil
import tempfile
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

from execubench.devicefarm.aws.api import Json
from execubench.devicefarm.aws.site import REGION, Site
from execubench.devicefarm.package.libraries import PYTHON
from execubench.devicefarm.rehearsal.host import LocalHost, find_python
from execubench.devicefarm.rehearsal.service import FarmService, ServiceError
from execubench.devices.phones import FarmPhone, farm_phones
from execubench.devices.registry import kind_of

log = logging.getLogger(__name__)

TARGET = "DeviceFarm_20150623."
BLOCK_BYTES = 2**20


class FarmServer(ThreadingHTTPServer):
    service: FarmService

    def handle_error(self, *_: object) -> None:
        log.debug("A request to the rehearsal broke", exc_info=True)


class FarmHandler(BaseHTTPRequestHandler):
    server: FarmServer
    timeout = 120

    def do_POST(self) -> None:
        try:
            request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
            if f"/{REGION}/devicefarm/aws4_request" not in self.headers.get("Authorization", ""):
                raise ServiceError("MissingAuthenticationTokenException", "The request is not signed for Device Farm.")
            self._send(200, self.server.service.answer(self.headers["X-Amz-Target"].removeprefix(TARGET), request))
        except ServiceError as error:
            self._send(error.status, {"__type": error.code, "message": str(error)})

    def do_PUT(self) -> None:
        if file := self._file():
            with file.open("wb") as kept:
                while left := int(self.headers["Content-Length"]) - kept.tell():
                    if not kept.write(self.rfile.read(min(left, BLOCK_BYTES))):
                        return
            self.server.service.uploaded(file)
            self._send(200, {})

    def do_GET(self) -> None:
        if file := self._file():
            self._start(200, file.stat().st_size)
            with file.open("rb") as source:
                shutil.copyfileobj(source, self.wfile)

    def log_message(self, *_: object) -> None:
        """Log nothing. A request's line holds its signature."""

    def _file(self) -> Path | None:
        file = self.server.service.addresses.get(self.path.partition("X-Amz-Signature=")[2])
        if file is None:
            self._send(403, {"message": "Request has expired"})
        return file

    def _send(self, status: int, body: Json) -> None:
        self._start(status, len(data := json.dumps(body).encode()))
        self.wfile.write(data)

    def _start(self, status: int, length: int) -> None:
        self.send_response(status)
        self.send_header("Content-Type", "application/x-amz-json-1.1")
        self.send_header("Content-Length", str(length))
        self.end_headers()


@contextmanager
def serving(service: FarmService, handler: type[FarmHandler] = FarmHandler) -> Iterator[None]:
    with FarmServer(("127.0.0.1", 0), handler) as server:
        server.service = service
        service.url = f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=[0.05], daemon=True).start()
        try:
            yield
        finally:
            server.shutdown()
            service.lane.close()


@contextmanager
def rehearsal(device: str, names: Sequence[str], store: Path) -> Iterator[tuple[Site, FarmService]]:
    """Serve a rehearsal for the block.

    Every phone of the registry and of ``names`` is in its catalogue, and ``device`` plays them all.
    """
    phones: list[FarmPhone] = [
        phone for name in ("farm:all", *names) if kind_of(name) == "farm" for phone in farm_phones(name)
    ]
    python = find_python()
    on_host = kind_of(device) == "host"
    if python is None:
        log.warning("There is no Python %s for x86-64 Linux here, so the test package is built for this one.", PYTHON)
    if on_host:
        log.info("Rehearsing on this machine, with its engine in place of the phone's")
    with tempfile.TemporaryDirectory(prefix="execubench-rehearsal-") as folder:
        service = FarmService(Path(folder), list(dict.fromkeys(phones)), LocalHost(device, python, [store]))
        with serving(service):
            yield Site(service.project_arn, service.url, on_host, native=python is None), service
