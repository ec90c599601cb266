"""HTTP: listening, access, routes, and replies in the shapes of OpenAI's API."""

import hmac
import json
import re
import secrets
import select
import socket
import sys
import threading
import time
import traceback
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler
from socketserver import ThreadingTCPServer
from typing import Any, TypeVar
from urllib.parse import unquote

from pydantic import ValidationError

from execubench.common.text import printable
from execubench.engines.server.service import ApiError, ChatRequest, Generation, Options, Prompt, Service
from execubench.errors import ExecubenchError

# Parameters that would change the reply, with the values that don't. Ignoring one silently would mislead.
UNSUPPORTED: dict[str, tuple[Any, ...]] = {
    "n": (1,),
    "best_of": (1,),
    "logprobs": (False,),
    "echo": (False,),
    "suffix": (),
    "logit_bias": ({},),
    "frequency_penalty": (0,),
    "presence_penalty": (0,),
    "response_format": ({"type": "text"},),
    "tool_choice": ("auto", "none"),
}

MAX_BODY_BYTES = 4 * 2**20
MAX_MEDIA_BODY_BYTES = 64 * 2**20
# A web page can make a browser call loopback under a name of its own; such names are refused.
LOOPBACK_HOST = re.compile(r"(([\w-]+\.)*localhost|127(\.\d{1,3}){3}|\[::1\])(:\d+)?", re.IGNORECASE)
STOP_TIMEOUT_S = 10
Json = dict[str, Any]


class CompletionRequest(Options):
    prompt: str


Request = TypeVar("Request", bound=Options)


def parse_request(kind: type[Request], body: bytes) -> Request:
    try:
        request = kind.model_validate_json(body)
    except ValidationError as error:
        first = error.errors()[0]
        param = ".".join(map(str, first["loc"])) or None
        raise ApiError(400, f"{param or 'The body'}: {first['msg']}.", param=param) from None
    for name, value in (request.model_extra or {}).items():
        if name in UNSUPPORTED and value is not None and value not in UNSUPPORTED[name]:
            message = f"This value of `{name}` is not supported. Leave it out."
            raise ApiError(400, message, code="unsupported_parameter", param=name)
    return request


class Response:
    """One generation's reply, with the contract's fields under ``x_execuserve``."""

    def __init__(self, model_id: str, chat: bool, threads: int | None) -> None:
        self._chat = chat
        self._threads = threads
        self._role = {"role": "assistant"}
        prefix = "chatcmpl" if chat else "cmpl"
        self._head = {"id": f"{prefix}-{secrets.token_hex(12)}", "created": int(time.time()), "model": model_id}

    def whole(self, result: Generation) -> Json:
        text = "".join(result.pieces)
        content = {"message": {**self._role, "content": text}} if self._chat else {"text": text}
        body = self._envelope("chat.completion", [_choice(content, result.finish_reason)])
        return {**body, "usage": _usage(result), "x_execuserve": self._evidence(result)}

    def chunk(self, piece: str, finish_reason: str | None = None) -> Json:
        content = {"delta": {**self._role, "content": piece}} if self._chat else {"text": piece}
        self._role = {}
        return self._envelope("chat.completion.chunk", [_choice(content, finish_reason)])

    def closing_chunks(self, result: Generation, include_usage: bool) -> list[Json]:
        chunks = [self.chunk("", result.finish_reason)]
        if include_usage:
            chunks.append({**self._envelope("chat.completion.chunk", []), "usage": _usage(result)})
        chunks[-1]["x_execuserve"] = self._evidence(result)
        return chunks

    def _envelope(self, chat_object: str, choices: list[Json]) -> Json:
        return {**self._head, "object": chat_object if self._chat else "text_completion", "choices": choices}

    def _evidence(self, result: Generation) -> Json:
        start = result.started
        first = result.sampled[0]
        last = result.sampled[-1]
        return {
            "prompt_text": result.prompt,
            "cached_tokens": result.cached_tokens,
            "sampled_tokens": len(result.sampled),
            "effective_threads": self._threads,
            "tokenize_ns": result.tokenize_ns,
            **({"encoder_ns": result.encoder_ns} if result.encoder_ns else {}),
            "runner_stats": {
                "prompt_tokens": result.prompt_tokens - result.cached_tokens,
                "generated_tokens": len(result.sampled) - 1,
                "inference_start_ms": start.wall_ms,
                "prompt_eval_end_ms": first.wall_ms,
                "first_token_ms": first.wall_ms,
                "inference_end_ms": last.wall_ms,
            },
            "monotonic": {
                "call_start_ns": start.monotonic_ns,
                "first_sampled_token_ns": first.monotonic_ns,
                "first_callback_ns": result.first_text_ns,
                "call_end_ns": last.monotonic_ns,
            },
            "token_times_ns": [instant.monotonic_ns - start.monotonic_ns for instant in result.sampled],
        }


def _choice(content: Json, finish_reason: str | None) -> Json:
    return {"index": 0, **content, "logprobs": None, "finish_reason": finish_reason}


def _usage(result: Generation) -> Json:
    return {
        "prompt_tokens": result.prompt_tokens,
        "completion_tokens": len(result.sampled),
        "total_tokens": result.prompt_tokens + len(result.sampled),
        "prompt_tokens_details": {"cached_tokens": result.cached_tokens},
    }


class Server(ThreadingTCPServer):
    """Not http.server's, which looks its own name up in DNS as it starts."""

    allow_reuse_address = True
    daemon_threads = True
    service: Service
    write_log: Callable[[str], None]

    def handle_error(self, request: Any, client_address: Any) -> None:
        """Log what a handler raised, unless its client merely left. The default would print it."""
        if not isinstance(sys.exception(), ConnectionError):
            self.write_log(traceback.format_exc())


class Handler(BaseHTTPRequestHandler):
    server: Server
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True
    timeout = 120

    def do_GET(self) -> None:
        self._streaming = False
        try:
            self._answer()
        except (ConnectionError, TimeoutError):
            self.close_connection = True

    do_POST = do_GET  # noqa: N815

    def log_request(self, code: int | str = "-", size: int | str = "-") -> None:
        """Log only the route, since a query could hold a key."""
        self.log_message("%s %s %s", self.command, getattr(self, "path", "").partition("?")[0][:200], code)

    def log_message(self, format: str, *args: Any) -> None:
        self.server.write_log(f"{printable(format % args)}\n")

    def _answer(self) -> None:
        try:
            self._route(self._read_body())
        except ApiError as error:
            self._fail(error)
        except (ConnectionError, TimeoutError):
            raise
        except Exception as error:  # noqa: BLE001
            self.server.write_log(traceback.format_exc())
            self._fail(ApiError(500, f"{type(error).__name__}: {error}", code="internal_error"))

    def _route(self, body: bytes) -> None:
        service = self.server.service
        path = self.path.partition("?")[0]
        self._check_access(needs_key=path != "/health")
        match self.command, [unquote(part) for part in path.strip("/").split("/")]:
            case "GET", ["health"]:
                self._send({"status": "ok"})
            case "GET", ["v1", "models"]:
                self._send({"object": "list", "data": [service.model_entry()]})
            case "GET", ["v1", "models", name]:
                service.require_model(name)
                self._send(service.model_entry())
            case "GET", ["v1", "execuserve", "capabilities"]:
                self._send(service.capabilities())
            case "GET", ["v1", "execuserve", "status"]:
                self._send(service.status())
            case "POST", ["apply-template"]:
                prompt = service.render(parse_request(ChatRequest, body)).text
                self._send({"model": service.model_id, "prompt": prompt, "characters": len(prompt)})
            case "POST", ["v1", "chat", "completions"]:
                chat = parse_request(ChatRequest, body)
                self._complete(service.render(chat), chat)
            case "POST", ["v1", "completions"]:
                completion = parse_request(CompletionRequest, body)
                self._complete(Prompt(completion.prompt), completion)
            case _:
                raise ApiError(404, f"There is no route {self.command} {path[:200]}.", code="unknown_route")

    def _read_body(self) -> bytes:
        length = self.headers.get("Content-Length", "0")
        if self.headers.get("Transfer-Encoding") or not re.fullmatch(r"[0-9]{1,18}", length):
            self.close_connection = True
            raise ApiError(411, "Send the body with a Content-Length.")
        limit = MAX_MEDIA_BODY_BYTES if self.server.service.files.processor else MAX_BODY_BYTES
        if int(length) > limit:
            self.close_connection = True
            # It is read and dropped. A client that is still sending would see a reset in place of the answer.
            unread = min(int(length), 16 * limit)
            while unread > 0 and (block := self.rfile.read(min(unread, 2**16))):
                unread -= len(block)
            raise ApiError(413, f"The body is over {limit:,} bytes.", code="request_too_large")
        return self.rfile.read(int(length))

    def _check_access(self, needs_key: bool) -> None:
        if not LOOPBACK_HOST.fullmatch(self.headers.get("Host", "")):
            raise ApiError(403, "Call this server as localhost or 127.0.0.1.", code="host_not_allowed")
        scheme, _, token = self.headers.get("Authorization", "").partition(" ")
        given = token.strip() if scheme.lower() == "bearer" else self.headers.get("x-api-key", "")
        if needs_key and not hmac.compare_digest(given.encode(), self.server.service.key.encode()):
            raise ApiError(401, "Send the server's key as `Authorization: Bearer KEY`.", code="invalid_api_key")

    def _complete(self, prompt: Prompt, options: Options) -> None:
        service = self.server.service
        chat = isinstance(options, ChatRequest)
        service.require_model(options.model)
        self._options = options
        self._response = Response(service.model_id, chat, service.runtime.threads)
        result = service.generate(prompt, not chat, options, listener=self)
        if options.stream:
            include_usage = bool(options.stream_options and options.stream_options.include_usage)
            self._end_stream(*self._response.closing_chunks(result, include_usage))
        else:
            self._send(self._response.whole(result))

    def text(self, pieces: Sequence[str]) -> None:
        if pieces and self._options.stream:
            self._send_events(*(json.dumps(self._response.chunk(piece)) for piece in pieces))

    def check_connected(self) -> None:
        readable, _, _ = select.select([self.connection], [], [], 0)
        if readable and not self.connection.recv(1, socket.MSG_PEEK):
            raise ConnectionError

    def _fail(self, error: ApiError) -> None:
        if self._streaming:
            self._end_stream(error.body)
        else:
            self._send(error.body, error.status)

    def _send(self, body: dict[str, Any], status: int = 200) -> None:
        data = json.dumps(body).encode()
        self._start(status, {"Content-Type": "application/json", "Content-Length": str(len(data))})
        self.wfile.write(data)

    def _send_events(self, *events: str) -> None:
        # Headers wait for the first event, so that a refusal can still have its own status.
        if not self._streaming:
            self._start(200, {"Content-Type": "text/event-stream", "Transfer-Encoding": "chunked"})
            self._streaming = True
        data = "".join(f"data: {event}\n\n" for event in events).encode()
        self.wfile.write(b"%x\r\n%b\r\n" % (len(data), data))

    def _end_stream(self, *events: dict[str, Any]) -> None:
        self._send_events(*map(json.dumps, events), "[DONE]")
        self.wfile.write(b"0\r\n\r\n")

    def _start(self, status: int, headers: dict[str, str]) -> None:
        self.send_response(status)
        for name, value in headers.items():
            self.send_header(name, value)
        if self.close_connection:
            self.send_header("Connection", "close")
        self.end_headers()


@contextmanager
def listening(service: Service, port: int, write_log: Callable[[str], None]) -> Iterator[str]:
    """Serve on loopback for the length of the block, and yield the server's URL. Port 0 takes a free one.

    The server runs in threads of this process. The clock is in the runner, so they can't disturb a measured time.
    """
    try:
        server = Server(("127.0.0.1", port), Handler)
    except OSError as error:
        raise ExecubenchError(f"Can't listen on port {port}: {error.strerror}. Pass another --port.") from error
    server.service = service
    server.write_log = write_log
    port = server.socket.getsockname()[1]
    stopping = threading.Event()

    def accept() -> None:
        # serve_forever would wake twice a second, and take as long to stop.
        while not stopping.is_set():
            server.handle_request()

    with server:
        thread = threading.Thread(target=accept, daemon=True)
        thread.start()
        try:
            yield f"http://127.0.0.1:{port}"
        finally:
            stopping.set()
            socket.create_connection(("127.0.0.1", port), STOP_TIMEOUT_S).close()
            thread.join(STOP_TIMEOUT_S)
