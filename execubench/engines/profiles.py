"""Takes a job's ETDumps, and keeps them in its raw folder with all that reading them needs."""

import math
from collections.abc import Mapping, Sequence
from pathlib import Path

from execubench.engines.base import Execute
from execubench.engines.server.decoder import Decoder
from execubench.engines.tensors import profiled_request, run_request
from execubench.engines.wire.runner import Runner
from execubench.pte.etdump import describe_instructions
from execubench.pte.llm import LlmMetadata
from execubench.schemas.job import JobSpec
from execubench.schemas.profile import ProfiledStage, ProfileRecord
from execubench.store.raw import DECODE_ETDUMP, ETDUMP, PROFILE
from execubench.store.records import write_record

Dump = tuple[ProfiledStage, bytes]
PREFILL_REPETITIONS = 5
DECODE_REPETITIONS = 10
# A call adds hundreds of kilobytes to a dump. Of a prompt that takes more calls, only the end is kept.
MAX_PREFILL_CALLS = 16


def stage_of(request: Execute) -> ProfiledStage:
    return ProfiledStage(name=request.method, file=ETDUMP, method=request.method, repetitions=request.executions)


def keep_profile(dumps: Sequence[Dump], pte: Path, raw_folder: Path) -> None:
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
    prefill = ProfiledStage(name=name, file=ETDUMP, method=convention.methods[-1], repetitions=repetitions)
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
