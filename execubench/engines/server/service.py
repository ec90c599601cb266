"""The one model that a server holds, and what it says about itself."""

import threading
import time
from collections import Counter
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

from execubench.devices.procfs import MEMORY_KEYS
from execubench.engines.client import REQUIRED_FEATURES
from execubench.engines.server.api import ApiError, ChatRequest, Options
from execubench.engines.server.decoder import CHECK_TEXT, Decoder, check_calling
from execubench.engines.server.generation import Generation, Generator, Listener
from execubench.engines.wire.runner import Runner, RunnerError
from execubench.models.chat_template import ChatTemplateError
from execubench.models.files import ModelFiles
from execubench.models.tokenizer import Tokenizer
from execubench.pte.llm import llm_metadata
from execubench.pte.program import read_program
from execubench.schemas.job import Load, RuntimeIdentity

QUEUE_TIMEOUT_S = 120
FEATURES = [*REQUIRED_FEATURES, "effective_threads", "ignore_eos", "token_times"]


@dataclass(frozen=True)
class ServerSettings:
    files: ModelFiles
    runtime: RuntimeIdentity
    load: Load
    key: str = field(repr=False)
    batch_ms: int
    """How long the runner may hold tokens back, once the first text is out."""


class Service:
    """``runner`` has the methods of the model's convention loaded."""

    def __init__(self, settings: ServerSettings, runner: Runner) -> None:
        self.settings = settings
        self.model_id = settings.files.name
        self.created = int(time.time())
        self._runner = runner
        self.generator = self._new_generator()
        self._runner_status = runner.call("status").values
        self._lane = threading.Lock()
        self._totals = Counter(completed=0, failed=0, refused=0, prompt_tokens=0, completion_tokens=0)

    def _new_generator(self) -> Generator:
        files = self.settings.files
        metadata = llm_metadata(read_program(files.pte), files.pte.name)
        tokenizer = Tokenizer(files.tokenizer_file)
        tokenizer.check_end_tokens(metadata, files.pte.name)
        decoder = Decoder(self._runner, metadata)
        decoder.learn_cache_rules()
        sample = [token for token in tokenizer.encode_raw(CHECK_TEXT) if token < metadata.vocabulary]
        self.load_check = check_calling(decoder, sample, files.pte.name)
        eos_ids = tokenizer.end_ids(metadata, files.chat_template)
        return Generator(decoder, tokenizer, metadata.vocabulary, eos_ids, self.settings.batch_ms)

    def require_model(self, name: str | None) -> None:
        known = self.model_id
        if name and name.casefold() not in (known.casefold(), self.settings.files.pte.name.casefold()):
            message = f"There is no model {name[:200]!r}. This server holds {known!r}."
            raise ApiError(404, message, code="model_not_found", param="model")

    def render(self, request: ChatRequest) -> str:
        if self.settings.files.chat_template is None:
            message = "This model has no chat template. Use /v1/completions, or start with --chat-template."
            raise ApiError(400, message, code="no_chat_template")
        messages = [message.for_template() for message in request.messages]
        try:
            return self.settings.files.chat_template.render(
                messages, request.offered_tools, request.chat_template_kwargs
            )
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
        memory = ["status_memory"] if "VmRSS" in self._runner_status else []
        return {"benchmark": {"contract": 1, "features": FEATURES + memory}}

    def model_entry(self) -> dict[str, Any]:
        return {
            "id": self.model_id,
            "object": "model",
            "created": self.created,
            "owned_by": "execubench",
            "context_length": self.generator.window,
            "loaded": True,
            "capabilities": ["completions", "chat"] if self.settings.files.chat_template else ["completions"],
        }

    def status(self) -> dict[str, Any]:
        decoder = self.generator.decoder
        convention = decoder.metadata.convention
        resident = {
            "id": self.model_id,
            "context_length": convention.window,
            "held_tokens": len(decoder.held),
            "prefill_chunk": convention.chunk,
            "kv_cache": convention.cache,
            "load_check": self.load_check,
        }
        runner = self._latest_runner_status()
        return {
            **self.settings.runtime.model_dump(include={"engine", "executorch", "torch", "threads"}),
            "lane": "generating" if self._lane.locked() else "idle",
            "resident": [resident],
            "totals": dict(self._totals),
            **self.settings.load.model_dump(),
            "runner": {name: value for name, value in runner.items() if name not in MEMORY_KEYS},
            **{name: value for name, value in runner.items() if name in MEMORY_KEYS},
        }

    def _latest_runner_status(self) -> dict[str, Any]:
        """Ask the runner, unless it is generating or has ended. Then its last answer stands."""
        if self._lane.acquire(blocking=False):
            try:
                with suppress(RunnerError):
                    self._runner_status = self._runner.call("status").values
            finally:
                self._lane.release()
        return self._runner_status
