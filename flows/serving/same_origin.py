"""Keeps web pages away from a Prefect server on loopback, whose API starts runs and approves paid ones."""

import re
from dataclasses import dataclass

from starlette.datastructures import Headers
from starlette.responses import PlainTextResponse
from starlette.types import ASGIApp, Receive, Scope, Send
from starlette.websockets import WebSocketClose

# Any other name for this machine may be a web site's. The port is free, for an SSH tunnel's sake.
LOOPBACK = re.compile(r"(127\.0\.0\.1|localhost|\[::1])(:[0-9]+)?", re.IGNORECASE)
REFUSAL = "This server answers only its own pages, and programs on this machine. Open it as http://127.0.0.1."


@dataclass(frozen=True)
class SameOrigin:
    """An ASGI app around another."""

    app: ASGIApp

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "lifespan" or is_allowed(scope.get("method"), Headers(scope=scope)):
            await self.app(scope, receive, send)
        elif scope["type"] == "websocket":
            await WebSocketClose()(scope, receive, send)
        else:
            await PlainTextResponse(REFUSAL, 403)(scope, receive, send)


def is_allowed(method: str | None, headers: Headers) -> bool:
    """Another page may link to ours, and no more. In a frame, it could have the operator click Approve."""
    host = headers.get("host", "")
    own = f"http://{host}"
    is_link = method == "GET" and headers.get("sec-fetch-dest") == "document"
    is_from_elsewhere = headers.get("sec-fetch-site") in ("cross-site", "same-site") and not is_link
    return bool(LOOPBACK.fullmatch(host)) and headers.get("origin", own) == own and not is_from_elsewhere
