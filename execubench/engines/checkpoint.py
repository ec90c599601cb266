"""Runs a model's source checkpoint on this machine, so that its answers can stand beside those of its exports.

It takes no .pte, so it is not in the registry, and no plan can name it as its engine.
"""

import tempfile
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NoReturn

from execubench.common.child import Channel, describe_exit, open_channel
from execubench.common.hashing import sha256_json
from execubench.devices.base import Device, Watched
from execubench.engines.base import Engine, Platform
from execubench.engines.requests import Clock, Death, Generate, RunningEngine, failed, opening
from execubench.engines.timing import MONOTONIC, NS_PER_MS
from execubench.environments import HostRuntime
from execubench.errors import ExecubenchError
from execubench.models.chat_template import ChatTemplate, ChatTemplateError, media_in
from execubench.models.files import ModelFiles
from execubench.models.tensor_task import input_file
from execubench.models.tokenizer import TextStream, Tokenizer
from execubench.options import Option
from execubench.schemas.job import JobSpec, Load, RuntimeIdentity
from execubench.schemas.plan import Plan
from execubench.schemas.protocol import Protocol
from execubench.schemas.request import Exchange

LOAD_TIMEOUT_S = 3600
OFFLINE = {"HF_HUB_OFFLINE": "1", "HF_HUB_DISABLE_PROGRESS_BARS": "1"}
CAVEAT = "The source runs in transformers, in float32. Its speed and memory say nothing of ExecuTorch."


@dataclass(frozen=True)
class CheckpointFiles:
    """All that transformers gets to read, by file name."""

    texts: Mapping[str, str]
    weights: Mapping[str, Path]


def source_tensors(media: Sequence[Mapping[str, Any]]) -> list[dict[str, Any]]:
    """Return where the checkpoint finds each picture or clip, in float32."""
    tensors = (part.get("source", part["tensor"]) for part in media)
    return [{"shape": each["shape"], "file": str(input_file(each["sha256"]))} for each in tensors]


@contextmanager
def loaded_checkpoint(
    files: CheckpointFiles, python: Path, threads: int | None
) -> Iterator[tuple[Channel, dict[str, int]]]:
    """Load a checkpoint in a child process. Yield the channel to it, with the time of loading and the threads."""
    with tempfile.TemporaryDirectory(prefix="execubench-checkpoint-") as name:
        folder = Path(name)
        for file, text in files.texts.items():
            (folder / file).write_text(text)
        for file, path in files.weights.items():
            (folder / file).symlink_to(path)
        with open_channel(python, "execubench.isolated.checkpoint", "transformers", OFFLINE) as channel:
            yield channel, channel.call({"command": "load", "folder": name, "threads": threads}, LOAD_TIMEOUT_S)


@dataclass(frozen=True)
class Transformers(Engine):
    name = "transformers"
    timings = (MONOTONIC,)
    holds_tokenizer = False

    runtime: HostRuntime
    checkpoint: CheckpointFiles
    end_tokens: Sequence[int]
    """The export's, so that both stop alike."""
    default_threads: int
    weight_hashes: Mapping[str, str]
    """By file name."""

    @classmethod
    def open(cls, plan: Plan, platform: Platform, version: str | None) -> NoReturn:
        raise ExecubenchError(f"transformers runs only a model's source. Name that with {Option.REFERENCE}.")

    def identity(self, threads: int | None, protocol: Protocol) -> RuntimeIdentity:
        return RuntimeIdentity(
            executorch="none",
            torch=self.runtime.torch,
            engine=self.name,
            engine_sha256=sha256_json([self.runtime.lock_sha256, self.end_tokens]),
            threads=threads or self.default_threads,
            timing_source=MONOTONIC.source,
            cache_mode="off",
        )

    @contextmanager
    def start(self, device: Device, files: ModelFiles, spec: JobSpec, log: Path) -> Iterator[RunningEngine]:
        tokenizer = Tokenizer(files.tokenizer_file)
        for name, path in self.checkpoint.weights.items():
            device.stage(path, self.weight_hashes[name])
        with loaded_checkpoint(self.checkpoint, self.runtime.python, spec.runtime.threads) as (channel, loaded):
            endpoint = _Endpoint(channel, tokenizer, files.chat_template, spec.model.window, self.end_tokens)
            runtime = spec.runtime.model_copy(update={"threads": loaded["threads"]})
            load = Load(load_ms=loaded["load_ns"] / NS_PER_MS, baseline_rss_kib=None)
            yield RunningEngine(endpoint, Watched(lambda: channel.process.pid), runtime, load, endpoint.death, [CAVEAT])


@dataclass(frozen=True)
class _Endpoint:
    channel: Channel
    tokenizer: Tokenizer
    template: ChatTemplate | None
    window: int
    end_tokens: Sequence[int]

    def generate(self, ask: Generate, timeout_s: float, clock: Clock) -> Exchange:
        started_ns = clock()
        try:
            text, prompt = self._prompt(ask)
            if len(prompt) + ask.max_tokens > self.window:
                return failed(ask, started_ns, clock, "overflow", f"It exceeds the window of {self.window}.")
            ends = [] if ask.ignore_eos else self.end_tokens
            request = {"command": "generate", "prompt": prompt, "cap": ask.max_tokens, "end_tokens": ends}
            request["media"] = source_tensors([] if isinstance(ask.prompt, str) else media_in(ask.prompt))
            answer = self.channel.call(request, timeout_s)
        except ExecubenchError as error:
            return failed(ask, started_ns, clock, "timeout" if self.channel.timed_out.is_set() else "error", str(error))
        tokens = answer["tokens"]
        has_ended = tokens[-1] in ends
        stream = TextStream(self.tokenizer, context=prompt[-1:] if isinstance(ask.prompt, str) else ())
        pieces = [stream.add(token) for token in (tokens[:-1] if has_ended else tokens)]
        readings = {
            "call_start_ns": answer["start_ns"],
            "first_sampled_token_ns": answer["times_ns"][0],
            "call_end_ns": answer["times_ns"][-1],
        }
        return Exchange(
            **(opening(ask, started_ns) | {"prompt": text}),
            ended_ns=clock(),
            status="ok",
            reply="".join(pieces) + stream.finish(),
            finish_reason="stop" if has_ended else "length",
            prompt_tokens=len(prompt),
            cached_tokens=0,
            sampled_tokens=len(tokens),
            engine_stats={"monotonic": readings},
        )

    def death(self) -> Death | None:
        if self.channel.timed_out.is_set():
            return Death("transformers ran out of time and was stopped", "Raise protocol.request_timeout_s.")
        code = self.channel.process.poll()
        return None if code is None else Death(f"transformers {describe_exit(code)}")

    def _prompt(self, ask: Generate) -> tuple[str, list[int]]:
        if isinstance(ask.prompt, str):
            return ask.prompt, self.tokenizer.encode_raw(ask.prompt)
        if self.template is None:
            raise ChatTemplateError(f"The model has no chat template. Pass one with {Option.CHAT_TEMPLATE}.")
        text = self.template.render(ask.prompt, ask.tools)
        return text, self.tokenizer.encode_chat(text, self.template)
