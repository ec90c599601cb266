"""A generation in the shapes of OpenAI's API, with the contract's fields under ``x_execuserve``."""

import secrets
import time
from typing import Any

from execubench.engines.server.generation import Generation

Json = dict[str, Any]


class Response:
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
