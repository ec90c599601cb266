"""Sustained jobs whose times and energy follow a formula, as raw folders."""

import random
from datetime import UTC, datetime, timedelta

from execubench.analysis.merging import merged_grid
from execubench.analysis.summarise import rebuild
from execubench.devices.host import Host
from execubench.engines.timing import MONOTONIC_MARKS, derive
from execubench.models.resolve import resolve_model
from execubench.plans.rows import choose_rows
from execubench.schemas.job import JobRecord, JobSpec, Load, Meter
from execubench.schemas.plan import ModelEntry, WorkloadEntry
from execubench.schemas.protocol import Protocol
from execubench.schemas.request import Exchange, RequestRecord
from execubench.schemas.sample import EnergyReading, SampleRecord
from execubench.store.base import new_job_id
from execubench.store.raw import ENERGY, JOB, REQUESTS, SAMPLES, RawJob
from execubench.store.records import journal, seal, write_record
from execubench.workloads.sustained import Sustained
from tests.support import TINY
from tests.support.scripted_engine import RUNTIME

S = 10**9
IDLE_S = 60
PACKAGE = Meter(source="rapl", idle_ns=(0, IDLE_S * S))


class FormulaSession:
    """Plays a device for the real workload. ``speed`` takes the seconds since the first request."""

    def __init__(self, spec, job_id, requests, speed, turn_s, growth, noise):
        self.now_ns = IDLE_S * S
        self.turn = self.step = 0
        self.spec, self.job_id, self.requests = spec, job_id, requests
        self.speed, self.turn_s, self.growth, self.noise = speed, turn_s, growth, noise
        self.random = random.Random(spec.replicate)

    def ask(self, ask):
        self.turn = 0 if ask.prompt else self.turn + 1
        seconds = self.turn_s * (1 + self.growth * self.turn**1.2) / self.speed(self.now_ns / S - IDLE_S)
        took_ns = int(S * seconds * self.random.lognormvariate(0, self.noise))
        held = 2 * ask.max_tokens * self.turn
        exchange = Exchange(
            status="ok",
            max_tokens=ask.max_tokens,
            reuse_cache=not ask.prompt,
            started_ns=self.now_ns,
            ended_ns=self.now_ns + took_ns,
            prompt=ask.prompt or ask.added,
            reply="light " * ask.max_tokens,
            finish_reason="length",
            prompt_tokens=held + ask.max_tokens,
            cached_tokens=held,
            sampled_tokens=ask.max_tokens,
            engine_stats={"monotonic": dict(zip(MONOTONIC_MARKS, (0, took_ns // 10, took_ns), strict=True))},
        )
        spec = self.spec
        derived = derive(exchange, spec.runtime.timing_source, spec.protocol)
        row = spec.workloads[0].rows[0]
        place = {"job_id": self.job_id, "phase": "measure", "workload": "sustained", "bucket": row.bucket}
        about = {"model_sha256": spec.model.sha256, "runtime": spec.runtime, "protocol_sha256": spec.protocol_sha256}
        self.requests.append(
            RequestRecord(**place, row=row.id, step=self.step, **about, **dict(derived), **dict(exchange))
        )
        self.step += 1
        self.now_ns += took_ns
        return exchange


def spec_of(model, work, replicate=1):
    """With no engine, which would have to be built."""
    resolved = resolve_model(ModelEntry.model_validate(model if isinstance(model, dict) else str(model)), None)
    rows = choose_rows(WorkloadEntry(**work), resolved, 0, None)
    about = {"device_id": Host().probe().id, "runtime": RUNTIME.model_copy(update={"engine": "builtin"})}
    return JobSpec(model=resolved.identity, **about, protocol=Protocol(), workloads=[rows], replicate=replicate)


def sustained_job(
    store, minutes=10, speed=lambda at_s: 1, turn_s=3, growth=0, noise=0, load_mw=None, meter=PACKAGE, others=0, **spec
):
    """Add a sealed job, by default of the tiny LLM. With ``load_mw`` it has a meter, which idles at 500 mW."""
    spec = spec_of(**{"model": TINY, "work": {"name": "sustained", "minutes": minutes}} | spec)
    folder = store.raw(new_job_id(spec))
    folder.mkdir(parents=True)
    (work,) = spec.workloads
    with journal(folder / REQUESTS) as requests:
        session = FormulaSession(spec, folder.name, requests, speed, turn_s, growth, noise)
        Sustained().converse(work.rows[0], work.buckets[0], session)
    with journal(folder / SAMPLES) as samples, journal(folder / ENERGY) as energy:
        for tick, t_ns in enumerate(range(0, session.now_ns + S, S // 4)):
            busy_s = max(t_ns / S - IDLE_S, 0)
            clocks = [{"domain": "policy0", "current_khz": int(3e6 * speed(busy_s)), "hardware_max_khz": 3_000_000}]
            read = {"rss_kib": 9000, "hwm_kib": 9000, "clocks": clocks, "skin_c": 45 - 15 * speed(busy_s)}
            trigger = "tick" if tick % 4 else ("request_start", "request_end")[tick % 8 > 0]
            times = {"engine_run_ms": int(1000 * busy_s), "engine_wait_ms": 0, "cores": 8}
            times["busy_ms"] = int(1000 * busy_s * (1 + others))
            samples.append(SampleRecord(t_ns=t_ns, trigger=trigger, **read, **({} if tick % 4 else times)))
            if load_mw and tick % 2:
                used_uj = int(1000 * (500 * t_ns / S + (load_mw - 500) * busy_s))
                energy.append(EnergyReading(t_ns=t_ns, counters_uj={"package-0": used_uj}))
    started = datetime.now(UTC)
    record = JobRecord(
        job_id=folder.name,
        cache_key=spec.cache_key(),
        execubench="0.0.0",
        state="complete",
        started=started,
        ended=started + timedelta(minutes=minutes),
        device=Host().probe(),
        runtime=spec.runtime,
        load=Load(load_ms=1, baseline_rss_kib=1000),
        meter=meter if load_mw else None,
        missing_sensors={} if load_mw else {"energy": "there is no meter"},
        rows_finished=1,
        spec=spec,
    )
    write_record(folder / JOB, record)
    seal(folder)
    return RawJob(folder)


def summary_of_store(store, **grid):
    return rebuild(merged_grid(store, []).model_copy(update=grid), store, None)
