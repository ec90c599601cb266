"""An encoder and its decoder on a runner. The decoder is the first of the loaded methods."""

import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from execubench.engines.base import Clock, EncodeDecode, failed, opening
from execubench.engines.server.decoder import convention_fields
from execubench.engines.timing import NS_PER_MS
from execubench.engines.wire.execution import input_field
from execubench.engines.wire.frames import joined
from execubench.engines.wire.runner import Runner, RunnerError
from execubench.models.tokenizer import Tokenizer
from execubench.pte.llm import Convention
from execubench.schemas.request import Decoding, Exchange

WARMUP_TOKENS = 2
BATCH_MS = 1000


@dataclass
class RunnerEncoderDecoder:
    runner: Runner
    methods: Sequence[str]
    staged: Mapping[str, str]
    """The inputs' paths on the device, by sha256."""
    tokenizer: Tokenizer
    needs_warmup: bool

    def __call__(self, request: EncodeDecode, timeout_s: float, clock: Clock) -> Exchange:
        started_ns = clock()
        try:
            if self.needs_warmup:
                self._run(replace(request, max_tokens=WARMUP_TOKENS), timeout_s)
                self.needs_warmup = False
                started_ns = clock()
            tokens, decoding = self._run(request, timeout_s)
        except RunnerError as error:
            return failed(request, started_ns, clock, error.status, str(error))
        has_ended = tokens[-1] == request.end_token
        return Exchange(
            **opening(request, started_ns),
            ended_ns=clock(),
            status="ok",
            reply=self.tokenizer.decode(tokens[:-1] if has_ended else tokens),
            finish_reason="stop" if has_ended else "length",
            decoding=decoding,
        )

    def _run(self, request: EncodeDecode, timeout_s: float) -> tuple[list[int], Decoding]:
        deadline = time.monotonic() + timeout_s
        inputs = [input_field(each, self.staged) for each in request.inputs]
        encoded = self.runner.call("encode", timeout_s, method=self.methods.index(request.encoder), input=inputs)
        self._start_decoding(request)
        tokens = []
        times_ns = []
        values = {}
        while "finish" not in values:
            values = self.runner.receive(deadline - time.monotonic()).values
            tokens += values["tokens"]
            times_ns += values["monotonic_ns"]
        return tokens, Decoding(
            encoder_ms=encoded.values["time_ns"] / NS_PER_MS,
            first_token_ms=(times_ns[0] - values["start_ns"]) / NS_PER_MS,
            other_tokens_ms=(times_ns[-1] - times_ns[0]) / NS_PER_MS,
            sampled_tokens=len(tokens),
        )

    def _start_decoding(self, request: EncodeDecode) -> None:
        convention = Convention(window=len(request.prompt) + request.max_tokens, chunk=1)
        self.runner.send(
            "generate",
            **convention_fields(convention),
            position=0,
            tokens=joined(request.prompt),
            cap=request.max_tokens,
            end_tokens=request.end_token,
            banned=joined(request.banned),
            banned_first=joined(request.banned_first),
            temperature=0,
            top_p=1,
            seed=0,
            batch_ms=BATCH_MS,
        )
        self.runner.send("batch")
