"""The cost model: how long work takes on a paid phone, how many runs that needs, and their price.

The gate and `budget` both ask here. The gate knows each model's file and each row's tokens. `budget` has neither, and
gets the figures that stand in for them. docs/devicefarm.md gives the grounds.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from execubench.common.files import MIB
from execubench.devices.farm import FarmPhone
from execubench.engines.registry import find_engine
from execubench.schemas.job import JobSpec, ModelIdentity
from execubench.schemas.workload import Row, WorkloadSpec
from execubench.workloads.registry import find_workload

GB = 10**9
# Tokens a second times the model's size in GB, on a fast phone after a long prompt; and the most for any model.
DECODE_BY_GB = 12
MAX_DECODE = 100
PREFILL_BY_GB = 160
MAX_PREFILL = 1000
LOAD_BYTES_PER_S = 150 * MIB
DOWNLOAD_BYTES_PER_S = 12 * MIB
PUSH_BYTES_PER_S = 25 * MIB
RUN_START_S = 30
JOB_START_S = 10
REQUEST_S = 0.5
COOLING_S = 30
WARMUP_TOKENS = 16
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

    The file is hashed on the phone, and then loaded.
    """
    warmups = spec.protocol.warmups * _request_seconds(spec, rates, WARMUP_TOKENS, WARMUP_TOKENS)
    return JOB_START_S + 2 * spec.model.bytes / LOAD_BYTES_PER_S + _cooling_seconds(spec) + warmups


def row_seconds(spec: JobSpec, work: WorkloadSpec, rates: Rates) -> list[float]:
    caps = {bucket.name: bucket.max_tokens for bucket in work.buckets}
    workload = find_workload(work.name)

    def of(row: Row) -> float:
        if work.is_tensor:
            executions = spec.protocol.warmups + int(row.data["executions"])
            return REQUEST_S + _on_engine(spec, executions * EXECUTION_TOKENS / rates.prefill_tps)
        cap = caps[row.bucket]
        reply = min(cap, REPLY_SPARE * rates.replies.get((work.name, row.bucket), cap))
        prompt = row.prompt_tokens or spec.model.window
        # A later turn may have to prefill the whole conversation again.
        generations = 1 if work.is_outline else workload.generations(row)
        turns = [min(prompt + turn * reply, spec.model.window) for turn in range(generations)]
        cooling = _cooling_seconds(spec) if row.cool_first and spec.protocol.cooldown == "each" else 0
        return cooling + sum(_request_seconds(spec, rates, tokens, reply) for tokens in turns)

    seconds = list(map(of, work.rows))
    if seconds and work.profiled_row:
        seconds[0] += _profile_seconds(spec, work.profiled_row, rates)
    return seconds


def _profile_seconds(spec: JobSpec, row: Row, rates: Rates) -> float:
    """Return the seconds of the launch that traces. An LLM's prompt is prefilled several times."""
    tokens = (
        row.data["executions"] * EXECUTION_TOKENS if spec.is_tensor else PROFILE_PREFILLS * len(row.data["profile"])
    )
    return JOB_START_S + 2 * spec.model.bytes / LOAD_BYTES_PER_S + float(tokens) / rates.prefill_tps


def _request_seconds(spec: JobSpec, rates: Rates, prompt_tokens: float, reply_tokens: float) -> float:
    compute_s = prompt_tokens / rates.prefill_tps + reply_tokens / rates.decode_tps
    return REQUEST_S + min(_on_engine(spec, compute_s), spec.protocol.request_timeout_s)


def _on_engine(spec: JobSpec, compute_s: float) -> float:
    """Return the seconds of a request with what its engine adds, such as loading the model again."""
    engine = find_engine(spec.runtime.engine)
    return engine.request_seconds(spec.workloads[0], compute_s, spec.model.bytes / LOAD_BYTES_PER_S)


def _cooling_seconds(spec: JobSpec) -> float:
    return 0 if spec.protocol.cooldown == "never" else min(COOLING_S, spec.protocol.cooldown_limit_s)
