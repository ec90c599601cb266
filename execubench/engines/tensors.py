"""Tensor work and profiles: their files on any engine, and doing them on a runner."""

import hashlib
import math
import shutil
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple

from execubench.common.files import MIB
from execubench.devices.base import Device, require_unchanged
from execubench.engines.requests import Clock, EncodeDecode, Execute, failed, opening
from execubench.engines.server.decoder import Decoder, Sampling
from execubench.engines.timing import NS_PER_MS
from execubench.engines.wire.frames import convention_fields, joined
from execubench.engines.wire.runner import LOAD_TIMEOUT_S, Reply, Runner, RunnerError
from execubench.models.files import ModelFiles
from execubench.models.tensor_task import Signature
from execubench.models.tokenizer import Tokenizer
from execubench.pte.etdump import describe_instructions
from execubench.pte.llm import Convention, LlmMetadata
from execubench.schemas.job import JobSpec
from execubench.schemas.profile import ProfiledStage, ProfileRecord
from execubench.schemas.request import Decoding, Exchange, Execution, Output
from execubench.schemas.workload import Row, WorkloadSpec
from execubench.store.raw import DECODE_ETDUMP, ETDUMP, OUTPUTS, PROFILE
from execubench.store.records import write_record

# Of a timed job.
MAX_KEPT_BYTES = 16 * MIB

# The bytes of a number, and its exponent's bits in the highest byte and in the next.
EXPONENTS = {
    "float16": (2, 0x7C, 0),
    "bfloat16": (2, 0x7F, 0x80),
    "float32": (4, 0x7F, 0x80),
    "float64": (8, 0x7F, 0xF0),
    "complex64": (4, 0x7F, 0x80),
    "complex128": (8, 0x7F, 0xF0),
}

# One execution of a fast method would time the processor's waking, which is slower and far less steady.
MIN_TURN_MS = 5
MAX_TURN_EXECUTIONS = 100

WARMUP_TOKENS = 2
BATCH_MS = 1000

Dump = tuple[ProfiledStage, bytes]
PREFILL_REPETITIONS = 5
DECODE_REPETITIONS = 10
# A call adds hundreds of kilobytes to a dump. Of a prompt that takes more calls, only the end is kept.
MAX_PREFILL_CALLS = 16


def stage_inputs(device: Device, files: ModelFiles, spec: JobSpec) -> dict[str, str]:
    """Put the inputs of all the job's rows on the device, and return their paths there by sha256."""
    return {sha256: device.stage(files.inputs[sha256], sha256) for sha256 in spec.workloads[0].input_hashes}


def request_of(row: Row, warmups: int) -> Execute:
    """Return the request that a row of tensor work holds."""
    inputs = [Signature(**each) for each in row.data["inputs"]]
    outputs = [Signature(**each) if each else None for each in row.data["outputs"]]
    reset = row.data.get("reset", False)
    if not row.data.get("warm_up", True):
        warmups = 0
    elif row.data.get("turn") and not reset:  # The first turn has warmed up. A later one only takes the caches back.
        warmups = min(warmups, 1)
    min_ms = MIN_TURN_MS if "turn" in row.data and not reset else 0
    return Execute(row.data["method"], inputs, outputs, row.data["executions"], warmups, reset, min_ms)


def profiled_request(spec: JobSpec) -> Execute | None:
    """Return the request to keep an ETDump of, if the job asks for one."""
    row = spec.workloads[0].profiled_row
    return request_of(row, warmups=0) if row else None


class OutputFolder:
    """Where a job keeps outputs under their hashes, so that graders and comparisons can read them."""

    def __init__(self, raw_folder: Path, work: WorkloadSpec) -> None:
        self._folder = raw_folder / OUTPUTS
        # Planning has made sure that there is room for what is to be graded.
        self._room = MAX_KEPT_BYTES if work.is_timed else math.inf
        self._not_finite: dict[tuple[str, str], int | None] = {}

    def keep(self, signature: Signature, data: bytes | bytearray) -> Output:
        """Hash an output, and keep it if there is room. An input that comes back is only hashed, like any input."""
        sha256 = hashlib.sha256(data).hexdigest()
        file = self._folder / f"{sha256}.bin"
        self._folder.mkdir(exist_ok=True)
        if signature.is_result and len(data) <= self._room and not file.exists():
            file.write_bytes(data)
            self._room -= len(data)
        if (key := (signature.dtype, sha256)) not in self._not_finite:
            self._not_finite[key] = count_not_finite(signature.dtype, data)
        facts = {"shape": list(signature.shape), "bytes": len(data), "not_finite": self._not_finite[key]}
        return Output.model_validate({"dtype": signature.dtype, "sha256": sha256, **facts})


def count_not_finite(dtype: str, data: bytes | bytearray) -> int | None:
    """Count the values whose exponent has every bit set. A test host has no numpy."""
    if dtype not in EXPONENTS:
        return None
    width, *masks = EXPONENTS[dtype]
    high, low = (
        int.from_bytes(data[width - place :: width].translate(bytes(byte & mask == mask for byte in range(256))))
        for place, mask in enumerate(masks, 1)
    )
    return (high & low).bit_count()


def keep_expected(files: ModelFiles, work: WorkloadSpec, raw_folder: Path) -> None:
    """Put the reference's outputs beside those that are to come, so that grading needs only the raw folder."""
    for sha256 in work.expected_hashes:
        (raw_folder / OUTPUTS).mkdir(exist_ok=True)
        require_unchanged(files.inputs[sha256], sha256)
        shutil.copyfile(files.inputs[sha256], raw_folder / OUTPUTS / f"{sha256}.bin")


def tensor_input(shape: Sequence[int], path: str) -> str:
    """Return the field for a tensor whose bytes are in a file on the device."""
    return f"tensor:{joined(shape)}:{path}"


class Executed(NamedTuple):
    times_ns: list[int]
    outputs: list[Reply]
    """Of the last execution."""
    differing: int
    """How many executions gave other outputs than the commonest. 0 unless they were compared."""


def execute(
    runner: Runner, inputs: Sequence[str], executions: int, timeout_s: float, method: int = 0, compare: bool = False
) -> Executed:
    deadline = time.monotonic() + timeout_s
    runner.send("execute", input=inputs, executions=executions, method=method, compare=1 if compare else [])
    outputs = []
    while "output" in (reply := runner.receive(deadline - time.monotonic())).values:
        outputs.append(reply)
    return Executed(reply.values["times_ns"], outputs, reply.values.get("differing", 0))


@dataclass
class RunnerExecutions:
    runner: Runner
    methods: Sequence[str]
    """Those that are loaded."""
    staged: Mapping[str, str]
    """The inputs' paths on the device, by sha256."""
    outputs: OutputFolder
    tokenizer: Tokenizer | None
    """Only for work that turns tensors into text."""
    needs_warmup: bool
    is_off_cpu: bool
    """A GPU can give a wrong answer now and then, so there the outputs of a request's executions are compared."""
    needs_reset: bool = False
    last_latency_ms: float = math.inf

    def clear(self) -> None:
        if self.needs_reset:
            self.runner.call("reset", LOAD_TIMEOUT_S)
            self.needs_reset = False

    def execute(self, request: Execute, timeout_s: float, clock: Clock) -> Exchange:
        if request.duration_s:
            return self._repeat(request, request.duration_s, timeout_s, clock)
        enough = min(int(request.min_ms / self.last_latency_ms), MAX_TURN_EXECUTIONS)
        compares = self.is_off_cpu and not request.reset
        request = replace(request, executions=max(request.executions, enough, 2 * compares - request.warmups))
        started_ns = clock()
        try:
            if request.reset and self.needs_reset:
                self.clear()
                started_ns = clock()
            self.needs_reset |= request.reset
            ran = run_request(self.runner, self.methods, request, self.staged, timeout_s, compares)
        except RunnerError as error:
            return failed(request, started_ns, clock, error.status, str(error))
        ended_ns = clock()
        outputs = [
            self.outputs.keep(replace(signature, shape=reply.values["shape"]), reply.payload)
            for signature, reply in zip(request.outputs, ran.outputs, strict=True)
            if signature
        ]
        latencies = [each / NS_PER_MS for each in ran.times_ns]
        self.last_latency_ms = max(min(latencies), 1 / NS_PER_MS)
        run = Execution(
            warmups=request.warmups,
            executions=request.executions,
            latencies_ms=latencies,
            total_ms=sum(latencies),
            outputs=outputs,
            differing=ran.differing if compares else None,
        )
        return Exchange(**opening(request, started_ns), ended_ns=ended_ns, status="ok", execution=run)

    def _repeat(self, request: Execute, duration_s: float, timeout_s: float, clock: Clock) -> Exchange:
        period_s = 1 / request.fps if request.fps else 0
        started_ns = clock()
        try:
            values = self.runner.call(
                "repeat",
                duration_s + period_s + timeout_s,
                input=[input_field(each, self.staged) for each in request.inputs],
                method=self.methods.index(request.method),
                duration_ns=round(duration_s * 1e9),
                period_ns=round(period_s * 1e9),
                compare=1 if self.is_off_cpu else [],
            ).values
        except RunnerError as error:
            return failed(request, started_ns, clock, error.status, str(error))
        run = Execution(
            warmups=0,
            executions=values["executions"],
            latencies_ms=[],
            total_ms=values["total_ns"] / NS_PER_MS,
            outputs=[],
            differing=values["differing"] if self.is_off_cpu else None,
            frames=values["frames"] if request.fps else None,
        )
        return Exchange(**opening(request, started_ns), ended_ns=clock(), status="ok", execution=run)

    def encode_decode(self, request: EncodeDecode, timeout_s: float, clock: Clock) -> Exchange:
        """Run an encoder and then its decoder, which is the first of the loaded methods."""
        assert self.tokenizer
        started_ns = clock()
        try:
            if self.needs_warmup:
                self._decode(replace(request, max_tokens=WARMUP_TOKENS), timeout_s)
                self.needs_warmup = False
                started_ns = clock()
            tokens, decoding = self._decode(request, timeout_s)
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

    def _decode(self, request: EncodeDecode, timeout_s: float) -> tuple[list[int], Decoding]:
        deadline = time.monotonic() + timeout_s
        inputs = [input_field(each, self.staged) for each in request.inputs]
        encoded = self.runner.call("encode", timeout_s, method=self.methods.index(request.encoder), input=inputs)
        calling = convention_fields(Convention(window=len(request.prompt) + request.max_tokens, chunk=1))
        sampling = Sampling(end_tokens=[request.end_token], batch_ms=BATCH_MS).fields
        sampling |= {"banned": joined(request.banned), "banned_first": joined(request.banned_first)}
        self.runner.send(
            "generate", **calling, position=0, tokens=joined(request.prompt), cap=request.max_tokens, **sampling
        )
        self.runner.send("batch")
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


def run_request(
    runner: Runner,
    methods: Sequence[str],
    request: Execute,
    staged: Mapping[str, str],
    timeout_s: float,
    compare: bool = False,
) -> Executed:
    inputs = [input_field(each, staged) for each in request.inputs]
    return execute(
        runner, inputs, request.warmups + request.executions, timeout_s, methods.index(request.method), compare
    )


def input_field(signature: Signature, staged: Mapping[str, str]) -> str:
    if signature.sha256:
        return tensor_input(signature.shape, staged[signature.sha256])
    return f"{signature.dtype}:{signature.scalar}"


def stage_of(request: Execute) -> ProfiledStage:
    return ProfiledStage(name=request.method, file=ETDUMP, method=request.method, repetitions=request.executions)


def keep_profile(dumps: Sequence[Dump], pte: Path, raw_folder: Path) -> None:
    """Keep a job's ETDumps in its raw folder, with all that reading them needs."""
    stages = [stage for stage, _ in dumps]
    for stage, data in dumps:
        (raw_folder / stage.file).write_bytes(data)
    instructions = describe_instructions(pte, {stage.method for stage in stages})
    write_record(raw_folder / PROFILE, ProfileRecord(stages=stages, instructions=instructions))


def profile_method(runner: Runner, staged: Mapping[str, str], spec: JobSpec) -> list[Dump]:
    request = profiled_request(spec)
    assert request
    run_request(runner, spec.workloads[0].methods, request, staged, spec.protocol.request_timeout_s)
    return [(stage_of(request), _take_dump(runner))]


def profile_llm(runner: Runner, metadata: LlmMetadata, spec: JobSpec) -> list[Dump]:
    """Profile the prefill of the row's tokens but the last, and the decode step of that one."""
    row = spec.workloads[0].profiled_row
    assert row
    tokens: Sequence[int] = row.data["profile"]
    position = len(tokens) - 1
    convention = metadata.convention
    decoder = Decoder(runner, metadata)

    calls = 1 if convention.cache == "none" else math.ceil(position / convention.chunk)
    start = max(calls - MAX_PREFILL_CALLS, 0) * convention.chunk
    decoder.logits_after(tokens[:position], 0)  # It warms up, and fills the cache.
    _take_dump(runner)
    repetitions = min(max(MAX_PREFILL_CALLS // calls, 1), PREFILL_REPETITIONS)
    for _ in range(repetitions):
        decoder.logits_after(tokens[start:position], start)
    name = f"prefill of tokens {start} to {position}" if start else f"prefill of {position} tokens"
    prefill = ProfiledStage(name=name, file=ETDUMP, method=convention.prefill_method, repetitions=repetitions)
    prefill_dump = _take_dump(runner)

    start = 0 if convention.cache == "none" else position
    for _ in range(DECODE_REPETITIONS):
        decoder.logits_after(tokens[start:], start)
    name = f"decode step at position {position}"
    decode = ProfiledStage(name=name, file=DECODE_ETDUMP, method=convention.methods[0], repetitions=DECODE_REPETITIONS)
    return [(prefill, prefill_dump), (decode, _take_dump(runner))]


def _take_dump(runner: Runner) -> bytes:
    """Return the events since the last dump."""
    return bytes(runner.call("etdump").payload)
