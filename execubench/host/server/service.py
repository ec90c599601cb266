"""The one model that a server holds, and what it says about itself."""

import gc
import threading
import time
from collections import Counter
from pathlib import Path
from typing import Any

from execubench.devices.procfs import MEMORY_KEYS, parse_kib
from execubench.host.server import native
from execubench.host.server.api import ApiError, ChatRequest, Options
from execubench.host.server.decoder import Decoder, RunnerError
from execubench.host.server.generation import Generation, Generator, Listener
from execubench.host.server.settings import ServerSettings
from execubench.models.chat_template import ChatTemplateError
from execubench.models.tokenizer import Tokenizer
from execubench.pte.llm import LlmMetadata, llm_metadata, require_backends
from execubench.pte.program import read_program

QUEUE_TIMEOUT_S = 120
FEATURES = [
    "cache_off",
    "native_max_new_tokens",
    "capacity_guard",
    "raw_runner_stats",
    "native_monotonic",
    "prompt_echo",
    "effective_threads",
    "ignore_eos",
    "token_times",
]


def own_memory() -> dict[str, int]:
    """In KiB. Empty where there is no /proc."""
    try:
        return parse_kib(Path("/proc/self/status").read_text(), MEMORY_KEYS)
    except OSError:
        return {}


class Service:
    def __init__(self, settings: ServerSettings) -> None:
        self.settings = settings
        self.created = int(time.time())
        self.facts = native.facts()
        self.baseline_rss_kib = own_memory().get("VmRSS")
        self.generator, self.load_ms = self._load()
        self._lane = threading.Lock()
        self._totals = Counter(completed=0, failed=0, refused=0, prompt_tokens=0, completion_tokens=0)
        # A full collection over torch's objects takes tens of milliseconds, and would show as a stall in decoding.
        gc.freeze()

    def _load(self) -> tuple[Generator, float]:
        name, program = self.settings.pte.name, read_program(self.settings.pte)
        require_backends(program.backends, self.facts["backends"], name)
        metadata = llm_metadata(program, name)
        tokenizer = Tokenizer(self.settings.tokenizer)
        started = time.monotonic_ns()
        decoder = Decoder(self.settings.pte, self.settings.threads)
        load_ms = (time.monotonic_ns() - started) / 1e6
        vocabulary = decoder.learn_cache_rules(program)
        tokenizer.check_fits(LlmMetadata(metadata.window, vocabulary, metadata.eos_ids), name)
        template = self.settings.chat_template
        end_of_turn = tokenizer.token_id(template.special_tokens.get("eos_token", "")) if template else None
        eos_ids = metadata.eos_ids if end_of_turn is None else metadata.eos_ids | {end_of_turn}
        return Generator(decoder, tokenizer, metadata.window, vocabulary, eos_ids), load_ms

    def require_model(self, name: str | None) -> None:
        known = self.settings.model_id
        if name and name.casefold() not in (known.casefold(), self.settings.pte.name.casefold()):
            message = f"There is no model {name[:200]!r}. This server holds {known!r}."
            raise ApiError(404, message, code="model_not_found", param="model")

    def render(self, request: ChatRequest) -> str:
        if self.settings.chat_template is None:
            message = "This model has no chat template. Use /v1/completions, or start with --chat-template."
            raise ApiError(400, message, code="no_chat_template")
        messages = [message.for_template() for message in request.messages]
        try:
            return self.settings.chat_template.render(messages, request.offered_tools, request.chat_template_kwargs)
        except ChatTemplateError as error:
            raise ApiError(400, str(error), param="messages") from error

    def generate(self, prompt: str, raw: bool, options: Options, listener: Listener) -> Generation:
        if not self._lane.acquire(timeout=QUEUE_TIMEOUT_S):
            raise ApiError(503, f"Other requests held the model for {QUEUE_TIMEOUT_S} s.", code="server_overloaded")
        outcome = "failed"
        try:
            result = self.generator.generate(prompt, raw, options, listener)
            outcome = "completed"
            self._totals.update(prompt_tokens=result.prompt_tokens, completion_tokens=len(result.sampled))
            return result
        except ApiError:
            outcome = "refused"
            raise
        except RunnerError as error:
            raise ApiError(500, str(error), code="internal_error") from error
        finally:
            self._totals[outcome] += 1
            self._lane.release()

    def capabilities(self) -> dict[str, Any]:
        return {"benchmark": {"contract": 1, "features": FEATURES + (["status_memory"] if own_memory() else [])}}

    def model_entry(self) -> dict[str, Any]:
        return {
            "id": self.settings.model_id,
            "object": "model",
            "created": self.created,
            "owned_by": "execubench",
            "context_length": self.generator.window,
            "loaded": True,
            "capabilities": ["completions", "chat"] if self.settings.chat_template else ["completions"],
        }

    def status(self) -> dict[str, Any]:
        decoder = self.generator.decoder
        resident = {"id": self.settings.model_id, "context_length": self.generator.window}
        return {
            "executorch": self.facts["executorch"],
            "torch": self.facts["torch"],
            "threads": decoder.threads,
            "lane": "generating" if self._lane.locked() else "idle",
            "resident": [{**resident, "held_tokens": len(decoder.held), "prefill_chunk": decoder.chunk}],
            "totals": dict(self._totals),
            "load_ms": self.load_ms,
            "baseline_rss_kib": self.baseline_rss_kib,
            **own_memory(),
        }
