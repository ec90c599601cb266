"""How long work takes on a phone, from token counts and rates. docs/devicefarm.md gives the grounds."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from statistics import fmean

from execubench.devices.farm import FarmPhone
from execubench.errors import EvidenceError
from execubench.files import MIB
from execubench.schemas.job import JobSpec, ModelIdentity
from execubench.schemas.workload import Row, WorkloadSpec
from execubench.store.local import Store
from execubench.store.raw import RawJob
from execubench.store.seal import is_sealed
from execubench.text import slug
from execubench.workloads.registry import find_workload

GB = 10**9
# Tokens a second times the model's size in GB, on a fast phone after a long prompt; and the most for any model.
DECODE_BY_GB, MAX_DECODE = 12, 100
PREFILL_BY_GB, MAX_PREFILL = 160, 1000
LOAD_BYTES_PER_S = 150 * MIB
DOWNLOAD_BYTES_PER_S, PUSH_BYTES_PER_S = 12 * MIB, 25 * MIB
RUN_START_S, JOB_START_S, REQUEST_S, COOLING_S = 30, 10, 0.5, 30
WARMUP_TOKENS = 16
# A file does not say what an execution costs. It is taken to cost as much as prefilling this many tokens.
EXECUTION_TOKENS = 200
# Measured replies stand in for the cap from this many up, with this much to spare.
MIN_REPLIES, REPLY_SPARE = 20, 1.3
MAX_JOBS_READ = 12


@dataclass(frozen=True)
class Rates:
    prefill_tps: float
    decode_tps: float
    replies: Mapping[tuple[str, str], float] = field(default_factory=dict)
    """The mean tokens of a reply, by workload and bucket."""


def rates_for(model: ModelIdentity, phone: FarmPhone, store: Store) -> Rates:
    jobs = [raw for raw in jobs_on(phone, model.name, store) if raw.job.spec.model.sha256 == model.sha256]
    return _measured(jobs[-MAX_JOBS_READ:]) or Rates(
        min(PREFILL_BY_GB * GB / model.bytes, MAX_PREFILL) / phone.slowness,
        min(DECODE_BY_GB * GB / model.bytes, MAX_DECODE) / phone.slowness,
    )


def jobs_on(phone: FarmPhone, model_name: str, store: Store) -> Iterator[RawJob]:
    """Those of a real phone of this model, in Device Farm or on a desk."""
    for folder in filter(is_sealed, sorted(store.root.glob(f"raw/{slug(model_name)}-*/"))):
        with suppress(EvidenceError):
            job = (raw := RawJob(folder)).job
            if job.device and job.device.kind == "phone" and job.rows_finished:
                named = job.device.facts.get("name")
                if job.spec.device_id == phone.device_id(rehearsal=False) or (named and named.value == phone.name):
                    yield raw


def _measured(jobs: Sequence[RawJob]) -> Rates | None:
    try:
        requests = [each for raw in jobs for each in raw.requests if each.phase == "measure" and each.status == "ok"]
    except EvidenceError:
        return None
    prefills = [((each.prompt_tokens or 0) - (each.cached_tokens or 0), each.prefill_tps) for each in requests]
    prefill, decode = _overall(prefills), _overall([(each.decode_steps or 0, each.decode_tps) for each in requests])
    lengths = defaultdict(list)
    for request in requests:
        lengths[request.workload, request.bucket].append(request.sampled_tokens or 0)
    replies = {cell: fmean(found) for cell, found in lengths.items() if len(found) >= MIN_REPLIES}
    return Rates(prefill, decode, replies) if prefill and decode else None


def _overall(counts_and_rates: Sequence[tuple[int, float | None]]) -> float | None:
    timed = [(count, count / rate) for count, rate in counts_and_rates if rate and count]
    return sum(count for count, _ in timed) / sum(seconds for _, seconds in timed) if timed else None


def arrival_seconds(model_bytes: int) -> float:
    return model_bytes / DOWNLOAD_BYTES_PER_S + model_bytes / PUSH_BYTES_PER_S


def launch_seconds(spec: JobSpec, rates: Rates) -> float:
    """From the probe to the end of the warm-ups. The file is hashed on the phone, and then loaded."""
    warmups = spec.protocol.warmups * _request_seconds(spec, rates, WARMUP_TOKENS, WARMUP_TOKENS)
    return JOB_START_S + 2 * spec.model.bytes / LOAD_BYTES_PER_S + _cooling_seconds(spec) + warmups


def row_seconds(spec: JobSpec, work: WorkloadSpec, rates: Rates) -> list[float]:
    caps, workload = {bucket.name: bucket.max_tokens for bucket in work.buckets}, find_workload(work.name)

    def of(row: Row) -> float:
        if work.is_tensor:
            executions = spec.protocol.warmups + int(row.data["executions"])
            return REQUEST_S + spec.model.bytes / LOAD_BYTES_PER_S + executions * EXECUTION_TOKENS / rates.prefill_tps
        cap = caps[row.bucket]
        reply = min(cap, REPLY_SPARE * rates.replies.get((work.name, row.bucket), cap))
        prompt = row.prompt_tokens or spec.model.window
        # A later turn may have to prefill the whole conversation again.
        turns = [min(prompt + turn * reply, spec.model.window) for turn in range(workload.generations(row))]
        cooling = _cooling_seconds(spec) if row.cool_first and spec.protocol.cooldown == "each" else 0
        return cooling + sum(_request_seconds(spec, rates, tokens, reply) for tokens in turns)

    return list(map(of, work.rows))


def _request_seconds(spec: JobSpec, rates: Rates, prompt_tokens: float, reply_tokens: float) -> float:
    seconds = prompt_tokens / rates.prefill_tps + reply_tokens / rates.decode_tps
    if spec.runtime.engine == "llama_main":  # It loads for each request, and runs a timed one twice.
        seconds = seconds * (2 if spec.workloads[0].name == "speed" else 1) + spec.model.bytes / LOAD_BYTES_PER_S
    return REQUEST_S + min(seconds, spec.protocol.request_timeout_s)


def _cooling_seconds(spec: JobSpec) -> float:
    return 0 if spec.protocol.cooldown == "never" else min(COOLING_S, spec.protocol.cooldown_limit_s)
