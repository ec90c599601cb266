"""The cost model: how long work takes on a paid phone, how many runs that needs, and their price.

The gate and `budget` both ask here. The gate knows each model's file and each row's tokens. `budget` has neither, and
gets the figures that stand in for them.
"""

import math
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cache
from statistics import fmean

from execubench.common.files import MIB
from execubench.common.text import slug
from execubench.devices.phones import FarmPhone
from execubench.engines.registry import find_engine
from execubench.errors import EvidenceError
from execubench.harness.metering import idle_seconds
from execubench.schemas.job import JobRecord, JobSpec, ModelIdentity
from execubench.schemas.request import RequestRecord
from execubench.schemas.workload import Row, WorkloadSpec
from execubench.store.base import Store
from execubench.store.raw import RawJob
from execubench.store.records import is_sealed
from execubench.workloads.registry import find_workload

GB = 10**9
# Tokens a second times the model's size in GB, on a fast phone after a long prompt; and the most for any model.
# They are from ExecuServe's published rates after a 2,000-token prompt on a Dimensity 9500s.
DECODE_BY_GB = 12
MAX_DECODE = 100
PREFILL_BY_GB = 160
MAX_PREFILL = 1000
LOAD_BYTES_PER_S = 150 * MIB
# These two are the slow end of what ExperimentalMachines/execubench saw in Device Farm.
DOWNLOAD_BYTES_PER_S = 12 * MIB
PUSH_BYTES_PER_S = 25 * MIB
RUN_START_S = 30
JOB_START_S = 10
REQUEST_S = 0.5
COOLING_S = 30  # A guess
WARMUP_TOKENS = 16
# The encoder of a picture or a clip is taken to cost as much as prefilling this many tokens.
ENCODER_TOKENS = 2048
# A file does not say what an execution costs. It is taken to cost as much as prefilling this many tokens.
EXECUTION_TOKENS = 200
# Measured replies stand in for the cap, with this much to spare.
REPLY_SPARE = 1.3
PROBE_S = 30
PROFILE_PREFILLS = 6

# Where the tokens of a generation, and the size of a run's model, are not known.
GENERATION_S = 15
RUN_OVERHEAD_MINUTES = 8
RETRY_SHARE = 0.2

MIN_MINUTES = 5
MAX_MINUTES = 150
MARGIN = 0.2
USABLE_S = 60 * MAX_MINUTES * (1 - MARGIN)
# The harness stops this long before the timeout: for what comes before the test spec, and for sealing.
CLOSING_S = 90
# Jobs have been metered a third of a minute past their timeout.
OVERRUN_MINUTES = 1

SLOT_DOLLARS = 250
SLOT_MINUTES = 30 * 24 * 60

# Fewer replies than this say too little of their length.
MIN_REPLIES = 20
MAX_JOBS_READ = 12


@dataclass(frozen=True)
class Rates:
    prefill_tps: float
    decode_tps: float
    replies: Mapping[tuple[str, str], float] = field(default_factory=dict)
    """The mean tokens of a reply, by workload and bucket."""


def assumed_rates(model: ModelIdentity, phone: FarmPhone) -> Rates:
    return Rates(
        min(PREFILL_BY_GB * GB / model.bytes, MAX_PREFILL) / phone.slowness,
        min(DECODE_BY_GB * GB / model.bytes, MAX_DECODE) / phone.slowness,
    )


def runs_needed(work_s: float) -> int:
    """Return how many runs it takes to hold some work."""
    return math.ceil(round(work_s / USABLE_S, 6))


def timeout_minutes(work_s: float) -> int:
    """Return the timeout of a run that holds this work."""
    minutes = math.ceil((work_s / (1 - MARGIN) + CLOSING_S) / 60)
    return min(max(minutes, MIN_MINUTES), MAX_MINUTES)


def likely_minutes(work_minutes: float, runs: int) -> int:
    """Return what some runs are likely to be metered, with their overhead and their retries."""
    return math.ceil(round((work_minutes + runs * RUN_OVERHEAD_MINUTES) * (1 + RETRY_SHARE), 6))


def run_opening_seconds(models: Sequence[ModelIdentity]) -> float:
    """Return the time from the start of a run until its models are on the phone."""
    model_bytes = sum({model.sha256: model.bytes for model in models}.values())
    return RUN_START_S + model_bytes / DOWNLOAD_BYTES_PER_S + model_bytes / PUSH_BYTES_PER_S


def launch_seconds(spec: JobSpec, rates: Rates) -> float:
    """Return the seconds from the probe to the end of the warm-ups.

    The file is hashed on the phone, and then loaded. A timed job loads it once more, from cold.
    """
    warmups = spec.protocol.warmups * _request_seconds(spec, rates, WARMUP_TOKENS, WARMUP_TOKENS)
    for shape in (each.shape for each in spec.workloads[0].buckets if each.shape and not each.not_applicable):
        warmups += bool(spec.model.is_off_cpu or shape.media) * _request_seconds(
            spec, rates, shape.prompt_tokens, shape.steps
        )
    work = spec.workloads[0]
    loads = 3 if work.is_timed and not work.is_in_turns else 2
    return JOB_START_S + loads * spec.model.bytes / LOAD_BYTES_PER_S + _cooling_seconds(spec) + warmups


def row_seconds(spec: JobSpec, work: WorkloadSpec, rates: Rates) -> list[float]:
    caps = {bucket.name: bucket.max_tokens for bucket in work.buckets}
    workload = find_workload(work.name)

    def of(row: Row) -> float:
        if work.pace:  # Its last request begins just before the end.
            return sustained_seconds(work.pace.seconds) + _request_seconds(
                spec, rates, EXECUTION_TOKENS, caps[row.bucket]
            )
        if work.is_tensor:
            executions = spec.protocol.warmups + int(row.data["executions"])
            reload_s = spec.model.bytes / LOAD_BYTES_PER_S if row.data.get("reset") else 0
            return REQUEST_S + reload_s + _on_engine(spec, executions * EXECUTION_TOKENS / rates.prefill_tps)
        if "stage" in row.data:
            return _request_seconds(spec, rates, row.prompt_tokens or 0, row.data["max_tokens"])
        cap = caps[row.bucket]
        reply = min(cap, REPLY_SPARE * rates.replies.get((work.name, row.bucket), cap))
        prompt = row.prompt_tokens or spec.model.window
        # A later turn may have to prefill the whole conversation again.
        generations = 1 if work.is_outline else workload.generations(row)
        turns = [min(prompt + turn * reply, spec.model.window) for turn in range(generations)]
        cooling = _cooling_seconds(spec) if row.cool_first and spec.protocol.cooldown == "each" else 0
        encoding = _on_engine(spec, len(row.media) * ENCODER_TOKENS / rates.prefill_tps) if row.media else 0
        return cooling + encoding + sum(_request_seconds(spec, rates, tokens, reply) for tokens in turns)

    seconds = list(map(of, work.rows))
    if seconds and work.profiled_row:
        seconds[0] += _profile_seconds(spec, work.profiled_row, rates)
    return seconds


def sustained_seconds(job_s: float) -> float:
    return job_s + idle_seconds(job_s)


def _profile_seconds(spec: JobSpec, row: Row, rates: Rates) -> float:
    """Return the seconds of the launch that traces. An LLM's prompt is prefilled several times."""
    tokens = (
        row.data["executions"] * EXECUTION_TOKENS if spec.is_tensor else PROFILE_PREFILLS * len(row.data["profile"])
    )
    return JOB_START_S + 2 * spec.model.bytes / LOAD_BYTES_PER_S + float(tokens) / rates.prefill_tps


def _request_seconds(spec: JobSpec, rates: Rates, prompt_tokens: float, reply_tokens: float) -> float:
    compute_s = prompt_tokens / rates.prefill_tps + reply_tokens / rates.decode_tps
    if spec.model.keeps_state:
        compute_s += spec.model.bytes / LOAD_BYTES_PER_S
    return REQUEST_S + min(_on_engine(spec, compute_s), spec.protocol.request_timeout_s)


def _on_engine(spec: JobSpec, compute_s: float) -> float:
    """Return the seconds of a request with what its engine adds, such as loading the model again."""
    engine = find_engine(spec.runtime.engine)
    return engine.request_seconds(spec.workloads[0], compute_s, spec.model.bytes / LOAD_BYTES_PER_S)


def _cooling_seconds(spec: JobSpec) -> float:
    return 0 if spec.protocol.cooldown == "never" else min(COOLING_S, spec.protocol.cooldown_limit_s)


class History:
    """What the store's jobs on real phones say about the cost of further ones.

    Each model's jobs are read once. Those of a phone on a desk count as those of its model in Device Farm.
    """

    def __init__(self, store: Store) -> None:
        self._store = store
        self._jobs_of = cache(self._read_jobs)
        self._measured = cache(self._measure)

    def rates(self, model: ModelIdentity, phone: FarmPhone) -> Rates:
        """Return the rates that this file has had on this phone, or else the assumed ones."""
        return self._measured(model.name, model.sha256, phone) or assumed_rates(model, phone)

    def generation_seconds(self, model_name: str, phone: FarmPhone) -> dict[str, float]:
        """Return the seconds that a generation has taken, by workload. Loading and cooling are in them."""
        seconds = defaultdict[str, float](float)
        generations = Counter[str]()
        for raw in self._jobs(model_name, phone):
            job = raw.job
            if job.ended and job.spec.model.name.casefold() == model_name.casefold():
                workload = job.spec.workloads[0].name
                seconds[workload] += (job.ended - job.started).total_seconds()
                generations[workload] += len(_measured_requests(raw))
        return {name: seconds[name] / count for name, count in generations.items() if count}

    def _measure(self, name: str, sha256: str, phone: FarmPhone) -> Rates | None:
        jobs = [raw for raw in self._jobs(name, phone) if raw.job.spec.model.sha256 == sha256]
        requests = [each for raw in jobs[-MAX_JOBS_READ:] for each in _measured_requests(raw) if each.status == "ok"]
        prefills = [((each.prompt_tokens or 0) - (each.cached_tokens or 0), each.prefill_tps) for each in requests]
        prefill = _overall_rate(prefills)
        decode = _overall_rate([(each.decode_steps or 0, each.decode_tps) for each in requests])
        lengths = defaultdict(list)
        for request in requests:
            lengths[request.workload, request.bucket].append(request.sampled_tokens or 0)
        replies = {cell: fmean(found) for cell, found in lengths.items() if len(found) >= MIN_REPLIES}
        return Rates(prefill, decode, replies) if prefill and decode else None

    def _jobs(self, model_name: str, phone: FarmPhone) -> list[RawJob]:
        return [raw for raw in self._jobs_of(model_name) if _ran_on(raw.job, phone)]

    def _read_jobs(self, model_name: str) -> list[RawJob]:
        jobs = []
        for folder in filter(is_sealed, self._store.folders("raw", f"{slug(model_name)}-")):
            with suppress(EvidenceError):
                raw = RawJob(folder)
                if raw.job.device and raw.job.device.kind == "phone" and raw.job.rows_finished:
                    jobs.append(raw)
        return jobs


def _ran_on(job: JobRecord, phone: FarmPhone) -> bool:
    name = job.device.facts.get("name") if job.device else None
    return job.spec.device_id == phone.device_id(rehearsal=False) or (name is not None and name.value == phone.name)


def _measured_requests(raw: RawJob) -> list[RequestRecord]:
    """Return a job's requests but its warm-ups. They are read anew, since a campaign's would not fit in memory."""
    try:
        return [each for each in RawJob(raw.folder).requests if each.phase == "measure"]
    except EvidenceError:
        return []


def _overall_rate(counts_and_rates: Sequence[tuple[int, float | None]]) -> float | None:
    timed = [(count, count / rate) for count, rate in counts_and_rates if rate and count]
    return sum(count for count, _ in timed) / sum(seconds for _, seconds in timed) if timed else None
