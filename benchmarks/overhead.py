"""What measuring costs: the harness with and without sampling, against a bare TextLLMRunner, on one thread.

A round launches both processes anew, and the three arms then take turns in every order. A round's ratio is one
observation, since requests of one launch resemble each other.
"""

import math
import tempfile
import time
from collections.abc import Callable
from contextlib import ExitStack
from itertools import permutations
from pathlib import Path
from statistics import fmean, median, stdev
from typing import NamedTuple

from execubench.devices.host_sensors import HostSensors
from execubench.engines.base import Ask, RunningEngine
from execubench.engines.host_server import HostServer
from execubench.harness.recorder import Recorder
from execubench.harness.sampler import Sampler
from execubench.host.runtime import ensure_runtime
from execubench.models.resolve import ResolvedModel, resolve_model
from execubench.plans.grid import choose_rows
from execubench.schemas.base import digest
from execubench.schemas.plan import ModelEntry, WorkloadEntry
from execubench.schemas.protocol import Protocol
from execubench.schemas.request import Placement
from execubench.store.records import Journal, journal

from .baseline import bare_runner

ROUNDS = 12
T_975 = 2.201  # Student's t with ROUNDS - 1 degrees of freedom
PROMPT_TOKENS, STEPS = 128, 96


class Speeds(NamedTuple):
    decode: float
    whole_request: float


Arm = Callable[[], Speeds]
Round = dict[str, list[Speeds]]

COMPARISONS = [
    ("decode, sampling on / off", "sampling", "quiet", "decode", 0.97),
    ("decode, harness / bare runner", "sampling", "bare", "decode", 0.95),
    ("whole request, harness / bare runner", "sampling", "bare", "whole_request", 0.95),
]


def main() -> bool:
    engine = HostServer(ensure_runtime())
    model = resolve_model(ModelEntry(model="default"), engine.backends)
    entry = WorkloadEntry(name="speed", prompt_tokens=[PROMPT_TOKENS], steps=[STEPS], rows=1)
    ask = Ask(choose_rows(entry, model, 0, None).rows[0].data["prompt"], STEPS + 1, ignore_eos=True)
    rounds = [_round(engine, model, ask) for _ in range(ROUNDS)]
    print(f"{model.identity.name}, {PROMPT_TOKENS} prompt tokens and {STEPS} steps, {ROUNDS} rounds")
    for arm in rounds[0]:
        print(f"  {arm}: median decode {median(s.decode for each in rounds for s in each[arm]):.1f} tok/s")
    return all([_compare(rounds, *comparison) for comparison in COMPARISONS])  # noqa: C419


def _round(engine: HostServer, model: ResolvedModel, ask: Ask) -> Round:
    with ExitStack() as stack:
        scratch = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        server = stack.enter_context(engine.launch(model.files, engine.identity(1, Protocol()), scratch / "server.log"))
        runner = stack.enter_context(bare_runner(engine.runtime, model.files, scratch / "runner.log"))
        records = stack.enter_context(journal(scratch / "records.jsonl"))

        def bare() -> Speeds:
            stats = runner.call({"prompt": ask.prompt, "max_tokens": ask.max_tokens}, 600)
            if stats["steps"] != STEPS:
                raise SystemExit("The bare runner ended early, so the arms did unequal work.")
            return Speeds(1000 * STEPS / stats["decode_ms"], 1000 / stats["call_ms"])

        arms = {
            "bare": bare,
            "sampling": _harness_arm(server, model, ask, records, Protocol()),
            "quiet": _harness_arm(server, model, ask, records, Protocol(sample_period_ms=None)),
        }
        for warm_up in arms.values():
            warm_up()
        found: Round = {name: [] for name in arms}
        for name in (name for order in permutations(arms) for name in order):
            found[name].append(arms[name]())
        return found


def _harness_arm(server: RunningEngine, model: ResolvedModel, ask: Ask, records: Journal, protocol: Protocol) -> Arm:
    sampler = Sampler(HostSensors(server.process), records, protocol, time.monotonic_ns)
    recorder = Recorder(server, sampler, records, protocol, time.monotonic_ns)
    identity = {"model_sha256": model.identity.sha256, "runtime": server.runtime, "protocol_sha256": digest(protocol)}
    placement = Placement.model_validate(
        {"job_id": "bench", "phase": "measure", "workload": "speed", "bucket": "-", "row": "-", "step": 0, **identity}
    )

    def arm() -> Speeds:
        with sampler.ticking():
            started = time.perf_counter()
            record = recorder.send(ask, placement)
            seconds = time.perf_counter() - started
        if record.decode_tps is None:
            raise SystemExit(f"A request gave no speed: {record.error or 'its clocks disagree'}")
        return Speeds(record.decode_tps, 1 / seconds)

    return arm


def _compare(rounds: list[Round], label: str, arm: str, against: str, speed: str, target: float) -> bool:
    logs = [
        median(math.log(getattr(a, speed) / getattr(b, speed)) for a, b in zip(each[arm], each[against], strict=True))
        for each in rounds
    ]
    centre, half = fmean(logs), T_975 * stdev(logs) / math.sqrt(len(logs))
    ratio, low, high = (math.exp(value) for value in (centre, centre - half, centre + half))
    verdict = "met" if low >= target else "met, but the interval reaches below" if ratio >= target else "MISSED"
    print(f"  {label}: {ratio:.3f} [{low:.3f}, {high:.3f}], target {target}: {verdict}")
    return ratio >= target
