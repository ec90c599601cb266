"""Reads its settings from stdin, then writes one line to stdout: its port once the model is loaded, or why not."""

import json
import os
import sys

from execubench.errors import ExecubenchError
from execubench.host.server.handler import Handler, Server
from execubench.host.server.service import Service
from execubench.host.server.settings import ServerSettings


def start(settings: ServerSettings) -> Server:
    try:
        server = Server(("127.0.0.1", settings.port), Handler)
    except OSError as error:
        raise ExecubenchError(
            f"Can't listen on port {settings.port}: {error.strerror}. Pass another --port."
        ) from error
    server.service = Service(settings)
    return server


def main() -> None:
    # Native code prints to descriptor 1, so the announcement gets a descriptor of its own.
    with os.fdopen(os.dup(1), "w") as announcement:
        os.dup2(2, 1)
        try:
            server = start(ServerSettings.model_validate_json(sys.stdin.readline()))
        except ExecubenchError as error:
            print(error, file=sys.stderr)
            print(json.dumps({"error": str(error)}), file=announcement)
            sys.exit(1)
        print(json.dumps({"port": server.server_port}), file=announcement)
    server.serve_forever(poll_interval=60)


if __name__ == "__main__":
    main()
