"""What measuring costs: the built-in engine's decode rate under the harness, beside a bare loop's and TextLLMRunner's.

A round launches every process anew, and the arms then take turns, forwards and backwards. A round's ratio is one
observation, since requests of one launch resemble each other.
"""

import math
import tempfile
import time
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from statistics import fmean, median, stdev

from scipy.stats import t as student_t

from execubench.common.child import Channel
from execubench.devices.host import Host, HostSensors, default_threads
from execubench.engines.aar.engine import Aar
from execubench.engines.requests import Generate, RunningEngine
from execubench.environments import ensure_runtime
from execubench.harness.recorder import Recorder, Sampler
from execubench.models.tokenizer import Tokenizer
from execubench.plans.jobs import PlannedJob
from execubench.schemas.protocol import Protocol
from execubench.schemas.request import Placement
from execubench.store.records import Journal, journal

from .baseline import ANDROID_RUNTIME, bare_jni_loop, bare_loop, build_bare_jni_loop, build_bare_loop, text_llm_runner
from .jobs import planned_job

ROUNDS = 16
TURNS = 3
PROMPT_TOKENS = 32
STEPS = 96
TIMEOUT_S = 600

Arm = Callable[[], float]
"""Gives one request's decode rate."""
Round = dict[str, list[float]]

HARNESS = "harness"
UNSAMPLED = "harness without sampling"
BARE = "bare loop"
TEXT_RUNNER = "TextLLMRunner"
# What the harness's rate is divided by, and the least that the ratio may be.
TARGETS = {BARE: 0.99, UNSAMPLED: 0.97, TEXT_RUNNER: None}


def main(on_android_library: bool = False) -> bool:
    met = []
    with tempfile.TemporaryDirectory() as folder:
        program = (build_bare_jni_loop if on_android_library else build_bare_loop)(Path(folder))
        aar = str(ANDROID_RUNTIME) if on_android_library else None
        for threads in sorted({1, default_threads()}):
            speed = {"name": "speed", "prompt_tokens": [PROMPT_TOKENS], "steps": [STEPS], "rows": 1}
            job = planned_job(Path(folder), models="default", workloads=[speed], threads=threads, aar=aar)
            rounds = [_round(job, program, threads, Path(folder)) for _ in range(ROUNDS)]
            print(f"  {job.spec.model.name}, {STEPS} steps after {PROMPT_TOKENS} tokens, threads {threads}")
            for arm in rounds[0]:
                print(f"    {arm}: median {median(rate for each in rounds for rate in each[arm]):.1f} tok/s")
            met += [_compare(rounds, against, target) for against, target in TARGETS.items() if against in rounds[0]]
    return all(met)


def _round(job: PlannedJob, program: Path, threads: int, scratch: Path) -> Round:
    prompt = job.spec.workloads[0].rows[0].data["prompt"]
    tokens = Tokenizer(job.files.tokenizer_file).encode_raw(prompt)
    ask = Generate(prompt, STEPS + 1, ignore_eos=True)
    (scratch / "records.jsonl").unlink(missing_ok=True)
    with ExitStack() as stack:
        engine = stack.enter_context(job.target.engine.start(Host(), job.files, job.spec, scratch / "server.log"))
        records = stack.enter_context(journal(scratch / "records.jsonl"))
        work = (job.files.pte, threads, STEPS, scratch / "loop.log")
        arms: dict[str, Arm] = {
            BARE: lambda: float(1000 * STEPS / loop.call(tokens, TIMEOUT_S)),
            HARNESS: _harness_arm(engine, job, ask, records, Protocol()),
        }
        if isinstance(job.target.engine, Aar):
            loop = stack.enter_context(bare_jni_loop(program, job.target.engine, *work))
        else:
            loop = stack.enter_context(bare_loop(program, *work))
            runner = stack.enter_context(text_llm_runner(ensure_runtime(), job.files, threads, scratch / "runner.log"))
            arms[UNSAMPLED] = _harness_arm(engine, job, ask, records, Protocol(sample_period_ms=None))
            arms[TEXT_RUNNER] = partial(_text_runner_rate, runner, prompt)
        for warm_up in arms.values():
            warm_up()
        found: Round = {name: [] for name in arms}
        for turn in range(TURNS):
            for name in reversed(arms) if turn % 2 else arms:
                found[name].append(arms[name]())
        return found


def _text_runner_rate(runner: Channel, prompt: str) -> float:
    stats = runner.call({"prompt": prompt, "max_tokens": STEPS + 1}, TIMEOUT_S)
    if stats["steps"] != STEPS:
        raise SystemExit("TextLLMRunner ended early, so the arms did unequal work.")
    return float(1000 * STEPS / stats["decode_ms"])


def _harness_arm(engine: RunningEngine, job: PlannedJob, ask: Generate, records: Journal, protocol: Protocol) -> Arm:
    sampler = Sampler(HostSensors(engine.process), records, protocol, time.monotonic_ns)
    recorder = Recorder(engine, sampler, records, protocol, time.monotonic_ns)
    identity = {
        "model_sha256": job.spec.model.sha256,
        "runtime": engine.runtime,
        "protocol_sha256": job.spec.protocol_sha256,
    }
    placement = Placement.model_validate(
        {"job_id": "bench", "phase": "measure", "workload": "speed", "bucket": "-", "row": "-", "step": 0, **identity}
    )

    def arm() -> float:
        with sampler.ticking():
            record = recorder.send(ask, placement)
        if record.decode_tps is None:
            raise SystemExit(f"A request gave no speed: {record.error or 'its clocks disagree'}")
        return record.decode_tps

    return arm


def _compare(rounds: list[Round], against: str, target: float | None) -> bool:
    logs = [
        median(math.log(ours / theirs) for ours, theirs in zip(each[HARNESS], each[against], strict=True))
        for each in rounds
    ]
    centre = fmean(logs)
    half_width = student_t.ppf(0.975, len(logs) - 1) * stdev(logs) / math.sqrt(len(logs))
    ratio, low, high = (math.exp(value) for value in (centre, centre - half_width, centre + half_width))
    line = f"    harness / {against}: {ratio:.3f} [{low:.3f}, {high:.3f}]"
    if target is None:
        print(line, flush=True)
        return True
    verdict = "met" if low >= target else "met, but the interval reaches below" if ratio >= target else "MISSED"
    print(f"{line}, target {target}: {verdict}", flush=True)
    return ratio >= target
