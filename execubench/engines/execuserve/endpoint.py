"""Asks the app in a way that gives the model's own prompt, its untouched reply and true counts."""

import logging
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

from pydantic import ValidationError

from execubench.engines.base import Clock, Generate, failed
from execubench.engines.client import ServerClient, ServerError
from execubench.engines.execuserve.app import wait_until
from execubench.engines.prompts import Prompts, before_end_mark
from execubench.schemas.request import Exchange, Message

log = logging.getLogger(__name__)

RUN_TIMEOUT_S = 5
PAUSED = {"paused_thermal": "the phone is too hot", "paused_battery": "the phone's battery is low"}
EVIDENCE = ("prompt", "finish_reason", "prompt_tokens", "cached_tokens", "sampled_tokens")


@dataclass(frozen=True)
class AppEndpoint:
    client: ServerClient
    prompts: Prompts
    has_contract: bool
    unaided: bool
    """For the contract's checks, which must see the app as it is."""
    pause_limit_s: float

    def generate(self, ask: Generate, timeout_s: float, clock: Clock) -> Exchange:
        if self.unaided:
            return _vouched(self.client.generate(ask, timeout_s, clock))
        prompt = self.prompts.text(ask)
        tokens = self.prompts.count(prompt)
        if overflow := self.prompts.overflow(tokens, ask):
            return failed(ask, clock(), clock, "overflow", overflow)
        sent = ask if self._can_chat(ask, prompt) else replace(ask, prompt=prompt, tools=None)
        exchange = self.client.generate(sent, timeout_s, clock)
        if exchange.status == "error" and self._pause_ended():
            exchange = self.client.generate(sent, timeout_s, clock)
        asked = {"prompt": exchange.prompt or prompt, "messages": None if isinstance(ask.prompt, str) else ask.prompt}
        exchange = exchange.model_copy(update=asked)
        if exchange.status == "ok" and not self.has_contract:
            exchange = self._without_end_mark(self._counted(exchange, tokens))
        return _vouched(exchange)

    def render(self, messages: Sequence[Message]) -> str:
        return self.client.render(messages)

    def status(self) -> dict[str, Any]:
        return self.client.status()

    def window(self) -> int:
        return self.prompts.window

    def paused(self) -> str | None:
        """Return why the app takes no requests for now."""
        with suppress(ServerError):
            return PAUSED.get(str(self.client.status().get("admission")))
        return None

    def _can_chat(self, ask: Generate, prompt: str) -> bool:
        """Say whether a request can go through the chat route.

        Only the chat route reuses the cache. But it has templates of its own, and rewrites tool calls.
        """
        if isinstance(ask.prompt, str) or ask.tools:
            return False
        if not (self.has_contract or ask.reuse_cache) and any(each.get("role") == "assistant" for each in ask.prompt):
            return False  # It could not be told to start cold.
        try:
            return self.client.render(ask.prompt) == prompt
        except ServerError:
            return False

    def _without_end_mark(self, exchange: Exchange) -> Exchange:
        """Cut the end token's text off. The app does that only if it knows the model's family by the file's name."""
        reply = before_end_mark(exchange.reply, self.prompts.end_marks)
        if reply == exchange.reply:
            return exchange
        return exchange.model_copy(update={"reply": reply, "finish_reason": "stop"})

    def _pause_ended(self) -> bool:
        if why := self.paused():
            log.warning("ExecuServe has paused because %s. Waiting up to %.0f s.", why, self.pause_limit_s)
            return wait_until(lambda: not self.paused(), self.pause_limit_s)
        return False

    def _counted(self, exchange: Exchange, prompt_tokens: int) -> Exchange:
        """Complete an exchange from the app's history.

        A streamed completion has no timings, and only the app's history says which counts it estimated.
        """
        run = self._run(str(exchange.engine_stats.get("id")).partition("-")[2])
        try:
            exact = not (run["estimated_prompt_tokens"] or run["cached_tokens"])
            # The cache's size inherits every earlier estimate.
            cache_sure = not run["cached_tokens"] or (
                run["prompt_tokens"] == prompt_tokens and not run["estimated_prompt_tokens"]
            )
            # The app counts pieces of text, and one piece holds all the tokens of a character.
            doubts = {
                "cached_tokens": not cache_sure,
                # Its cache holds earlier replies as they were generated, which a template may render otherwise.
                "prompt": not cache_sure,
                "sampled_tokens": self.prompts.splits_a_character(exchange.reply),
            }
            counts = {
                "prompt_tokens": run["prompt_tokens"] if exact else prompt_tokens,
                "cached_tokens": min(run["cached_tokens"], prompt_tokens),
                "sampled_tokens": run["completion_tokens"],
                "uncertain": [name for name, doubted in doubts.items() if doubted] or None,
            }
            return Exchange.model_validate(
                {**dict(exchange), **counts, "engine_stats": exchange.engine_stats | {"run": run}}
            )
        except (KeyError, TypeError, ValidationError):
            return _spoilt(exchange, "ExecuServe's history has no usable record of the request.")

    def _run(self, run_id: str) -> dict[str, Any]:
        found: list[dict[str, Any]] = []

        def listed() -> bool:
            with suppress(ServerError, AttributeError, TypeError):
                found.extend(
                    each
                    for each in self.client.call("/v1/execuserve/runs?limit=8").get("data", [])
                    if each.get("id") == run_id
                )
            return bool(found)

        return found[0] if wait_until(listed, RUN_TIMEOUT_S) else {}


def _vouched(exchange: Exchange) -> Exchange:
    if exchange.status == "ok" and (lacking := [name for name in EVIDENCE if getattr(exchange, name) is None]):
        return _spoilt(exchange, f"ExecuServe's answer lacks {', '.join(lacking)}.")
    return exchange


def _spoilt(exchange: Exchange, why: str) -> Exchange:
    return exchange.model_copy(update={"status": "error", "error": why})
