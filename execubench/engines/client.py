"""Talks to an OpenAI-compatible server, and takes the benchmark contract's fields where it gives them."""

import http.client
import json
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any
from urllib.parse import urlsplit

from pydantic import ValidationError

from execubench.engines.requests import Clock, Generate, opening
from execubench.errors import ExecubenchError
from execubench.schemas.request import Exchange, Message, Status

CONTROL_TIMEOUT_S = 30
MAX_EVENT_BYTES = 32 * 2**20
CONNECTIONS: dict[str, type[http.client.HTTPConnection]] = {
    "http": http.client.HTTPConnection,
    "https": http.client.HTTPSConnection,
}
# All that a server without the contract says of a request.
PLAIN_STATS = ("id", "usage", "timings")
OVERFLOW_CODES = ("context_overflow", "context_length_exceeded")
THINKING_OFF = {"chat_template_kwargs": {"enable_thinking": False}}
REQUIRED_FEATURES = (
    "cache_off",
    "native_max_new_tokens",
    "capacity_guard",
    "raw_runner_stats",
    "native_monotonic",
    "prompt_echo",
)


class ServerError(ExecubenchError):
    def __init__(self, message: str, status: Status = "error", http_status: int | None = None) -> None:
        super().__init__(message)
        self.http_status = http_status
        self.status = status


@dataclass
class _Stream:
    """What has arrived of one reply."""

    pieces: list[str] = field(default_factory=list)
    thoughts: list[str] = field(default_factory=list)
    first_text_ns: int | None = None
    facts: dict[str, Any] = field(default_factory=dict)

    @property
    def text(self) -> str:
        """ExecuServe sends a leading <think> block apart, and without its tags."""
        thinking = f"<think>{''.join(self.thoughts)}{'</think>' if self.pieces else ''}" if self.thoughts else ""
        return thinking + "".join(self.pieces)

    def take(self, event: dict[str, Any], now_ns: int) -> None:
        if event.get("error"):
            raise ServerError(f"The server failed in mid-reply: {event['error'].get('message')}")
        for choice in event.get("choices") or []:
            delta = choice.get("delta") or {}
            said = choice.get("text") or delta.get("content")
            for piece, kept in ((delta.get("reasoning_content"), self.thoughts), (said, self.pieces)):
                if piece:
                    kept.append(str(piece))
                    self.first_text_ns = self.first_text_ns or now_ns
            if choice.get("finish_reason"):
                self.facts["finish_reason"] = choice["finish_reason"]
        if usage := event.get("usage"):
            self.facts["prompt_tokens"] = usage.get("prompt_tokens")
            self.facts.setdefault("engine_stats", {key: event[key] for key in PLAIN_STATS if key in event})
        if stats := event.get("x_execuserve"):
            counts = {name: stats.get(name) for name in ("cached_tokens", "sampled_tokens")}
            self.facts.update(counts, prompt=stats.pop("prompt_text", None), engine_stats=stats)


@dataclass(frozen=True)
class ServerClient:
    url: str
    key: str = field(repr=False)
    model: str | None = None

    def generate(self, ask: Generate, timeout_s: float, clock: Clock) -> Exchange:
        stream = _Stream()
        started_ns = clock()
        outcome: dict[str, Any] = {"status": "ok"}
        try:
            for event in self._events(ask, timeout_s):
                stream.take(event, clock())
        except ServerError as error:
            outcome = {"status": error.status, "error": str(error)}
        except (AttributeError, TypeError):
            outcome = {"status": "error", "error": "The server sent an event that is not in the API's form."}
        known = {
            **opening(ask, started_ns),
            "first_text_ns": stream.first_text_ns,
            "ended_ns": clock(),
            "reply": stream.text,
        }
        try:
            return Exchange.model_validate({**known, **stream.facts, **outcome})
        except ValidationError as error:
            problem = f"The server's answer is impossible: {error.errors()[0]['msg']}"
            return Exchange.model_validate({**known, "status": "error", "error": problem})

    def pieces(self, ask: Generate, timeout_s: float) -> list[str]:
        """Return a reply as it was streamed."""
        stream = _Stream()
        for event in self._events(ask, timeout_s):
            stream.take(event, 0)
        return stream.pieces

    def render(self, messages: Sequence[Message]) -> str:
        body = {"model": self.model, "messages": messages, **THINKING_OFF}
        return str(self.call("/apply-template", body).get("prompt"))

    def status(self) -> dict[str, Any]:
        return self.call("/v1/execuserve/status")

    def models(self) -> list[dict[str, Any]]:
        return list(self.call("/v1/models").get("data", []))

    def window(self) -> int:
        for entry in self.models():
            if self.model in (None, entry.get("id")) and entry.get("context_length"):
                return int(entry["context_length"])
        raise ServerError("The server lists no context_length for this model. Check the model's id.")

    def _body(self, ask: Generate) -> dict[str, Any]:
        prompt = {"prompt": ask.prompt} if isinstance(ask.prompt, str) else {"messages": ask.prompt, **THINKING_OFF}
        extension = {"cache": "on" if ask.reuse_cache else "off", **({"ignore_eos": True} if ask.ignore_eos else {})}
        return {
            "model": self.model,
            **prompt,
            **({"tools": ask.tools} if ask.tools else {}),
            "max_tokens": ask.max_tokens,
            "temperature": 0,
            "stream": True,
            "stream_options": {"include_usage": True},
            "x_execuserve": extension,
        }

    def call(
        self, route: str, body: dict[str, Any] | None = None, timeout_s: float = CONTROL_TIMEOUT_S
    ) -> dict[str, Any]:
        """Send a GET, or with a body a POST, and return the JSON answer."""
        with self._open(route, body, timeout_s) as lines:
            return dict(json.loads(b"".join(lines)))

    def _events(self, ask: Generate, timeout_s: float) -> Iterator[dict[str, Any]]:
        route = "/v1/completions" if isinstance(ask.prompt, str) else "/v1/chat/completions"
        with self._open(route, self._body(ask), timeout_s) as lines:
            for line in lines:
                if line.startswith(b"data:"):
                    if line[5:].strip() == b"[DONE]":
                        return
                    yield dict(json.loads(line[5:]))
            raise ConnectionResetError

    @contextmanager
    def _open(self, route: str, body: dict[str, Any] | None, timeout_s: float) -> Iterator[Iterator[bytes]]:
        """Yield the lines of the answer, under one deadline for the whole.

        Closing the connection cancels the request.
        """
        deadline = time.monotonic() + timeout_s
        connection = self._connection(timeout_s)
        headers = {"Authorization": f"Bearer {self.key}", "Content-Type": "application/json"}
        try:
            payload = None if body is None else json.dumps(body)
            connection.request("POST" if payload else "GET", route, payload, headers)
            wire = connection.sock
            response = connection.getresponse()
            if response.status != 200:
                raise _refusal(route, response.status, response.read(MAX_EVENT_BYTES))

            def next_line() -> bytes:
                if (left := deadline - time.monotonic()) <= 0:
                    raise TimeoutError
                if response.isclosed():
                    return b""
                wire.settimeout(left)
                return response.readline(MAX_EVENT_BYTES)

            with response:
                yield iter(next_line, b"")
        except TimeoutError:
            raise ServerError(f"The server did not finish within {timeout_s:g} s.", "timeout") from None
        except ConnectionRefusedError:
            raise ServerError("The server refused the connection. Check that it is running.") from None
        except (OSError, http.client.HTTPException) as error:
            raise ServerError(f"The connection to the server broke ({type(error).__name__}).") from None
        except (ValueError, TypeError):
            raise ServerError(f"The server's answer to {route} is not the JSON that the API defines.") from None
        finally:
            connection.close()

    def _connection(self, timeout_s: float) -> http.client.HTTPConnection:
        try:
            address = urlsplit(self.url)
            return CONNECTIONS[address.scheme](address.hostname or "", address.port, timeout=timeout_s)
        except (KeyError, ValueError, http.client.InvalidURL):
            raise ExecubenchError("That is not a server's address. Write it as http://127.0.0.1:PORT.") from None


def _refusal(route: str, status: int, body: bytes) -> ServerError:
    try:
        error = json.loads(body)["error"]
        code = error["code"]
        message = error["message"]
    except (ValueError, KeyError, TypeError):
        code = None
        message = "no explanation"
    overflow = status == 400 and code in OVERFLOW_CODES
    said = f"HTTP {status} {code}" if code else f"HTTP {status}"
    return ServerError(f"{route} answered {said}: {message}", "overflow" if overflow else "error", status)


def lacking_of_contract(client: ServerClient) -> str | None:
    """Say in words what a server lacks of the contract. One that does not answer at all is an error instead."""
    try:
        offered = client.call("/v1/execuserve/capabilities").get("benchmark") or {}
    except ServerError as error:
        if error.http_status is None:
            raise
        return str(error)
    lacking = [] if offered.get("contract") == 1 else ["contract 1"]
    lacking += [feature for feature in REQUIRED_FEATURES if feature not in offered.get("features", [])]
    return f"it does not offer {', '.join(lacking)}" if lacking else None
