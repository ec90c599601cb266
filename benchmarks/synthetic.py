"""Seeded raw folders in the shape of a Device Farm campaign. No model ran, and every device is a synthetic stand-in.

A job has 210 generations in 23,000 samples, each with the sensor text that a phone's would keep. One in six is a speed
job of ten cells, and each of the others is a GSM8K-like cell of its own.
"""

import os
import random
from collections.abc import Iterator
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from functools import cached_property
from pathlib import Path

from execubench import __version__
from execubench.common.hashing import sha256_text
from execubench.devices.android.readings import parse_readings
from execubench.devices.base import device_id
from execubench.engines.timing import derive
from execubench.schemas.base import Record
from execubench.schemas.device import DeviceRecord
from execubench.schemas.job import JobRecord, JobSpec, Load, ModelIdentity, RuntimeIdentity
from execubench.schemas.protocol import Protocol
from execubench.schemas.request import Exchange, RequestRecord
from execubench.schemas.sample import SampleRecord
from execubench.schemas.workload import Bucket, DatasetIdentity, Row, WorkloadSpec
from execubench.store.base import Store
from execubench.store.raw import JOB, REQUESTS, SAMPLES
from execubench.store.records import write_record
from execubench.workloads.selection import new_bucket

MODELS = 16
PHONES = 11
SPEED_EVERY = 6
TICK_NS = 250_000_000
SHAPES = [(length, steps) for length in (128, 512, 1024, 2048, 4096) for steps in (64, 256)]
STARTED = datetime(2026, 1, 1, tzinfo=UTC)
RUNTIME = RuntimeIdentity(
    executorch="none", engine="synthetic", engine_sha256="0" * 64, timing_source="native_monotonic", cache_mode="off"
)
WORDS = "so then each of the apples costs twice as much and she has left over in total per day we add 3 12 40 = +"


@dataclass(frozen=True)
class Campaign:
    """Jobs share a few sample files as hard links, since 1,000 of their own would take 16 GB."""

    store: Store
    seed: int = 0
    generations: int = 210
    samples_each: int = 110
    sample_files: int = 10

    def add_job(self, number: int) -> str:
        rng = random.Random(f"{self.seed} {number}")
        folder = self.store.raw(f"synthetic-{number:04d}")
        is_speed = number % SPEED_EVERY == 0
        place = number // SPEED_EVERY if is_speed else number
        device = _phone(place // MODELS % PHONES)
        work = self._speed(rng) if is_speed else self._sums(rng, place // (MODELS * PHONES))
        spec = JobSpec(
            model=model_identity(place % MODELS),
            device_id=device.id,
            runtime=RUNTIME,
            protocol=Protocol(),
            workloads=[work],
            replicate=1,
        )
        about = {"job_id": folder.name, "cache_key": spec.cache_key(), "execubench": __version__, "state": "complete"}
        ran = {"device": device, "runtime": RUNTIME, "load": Load(load_ms=900, baseline_rss_kib=90_000)}
        times = {"started": STARTED + timedelta(hours=number), "ended": STARTED + timedelta(hours=number + 2)}
        folder.mkdir(parents=True)
        job = JobRecord.model_validate({**about, **ran, **times, "rows_finished": len(work.rows), "spec": spec})
        write_record(folder / JOB, job)
        write_lines(folder / REQUESTS, self._requests(job, rng))
        os.link(self._sample_files[number % self.sample_files], folder / SAMPLES)
        self.store.seal(folder)
        return folder.name

    def _speed(self, rng: random.Random) -> WorkloadSpec:
        buckets = [new_bucket(f"p{length}-d{steps}", steps + 1, None, kind="speed") for length, steps in SHAPES]
        data = [{"prompt": some_text(rng, length), "prompt_tokens": length} for length, _ in SHAPES]
        places = (divmod(index, len(SHAPES)) for index in range(self.generations))
        rows = [Row(id=str(turn), bucket=buckets[at].name, data=data[at]) for turn, at in places]
        return WorkloadSpec(name="speed", uses_chat_template=False, buckets=buckets, rows=rows)

    def _sums(self, rng: random.Random, edition: int) -> WorkloadSpec:
        name = f"synthetic-{edition}"
        dataset = DatasetIdentity(name=name, sha256=sha256_text(name), origin="generated", licence="public domain")
        data = ({"question": some_text(rng, 60), "answer": str(index % 2)} for index in range(self.generations))
        rows = [Row(id=str(index), bucket=name, data=each) for index, each in enumerate(data)]
        buckets = [new_bucket(name, 512, None, dataset)]
        return WorkloadSpec(name="gsm8k", uses_chat_template=True, buckets=buckets, rows=rows)

    def _requests(self, job: JobRecord, rng: random.Random) -> Iterator[RequestRecord]:
        (work,) = job.spec.workloads
        span_ns = self.samples_each * TICK_NS
        buckets = {bucket.name: bucket for bucket in work.buckets}
        shared = {"job_id": job.job_id, "phase": "measure", "workload": work.name, "step": 0, "runtime": RUNTIME}
        shared |= {"model_sha256": job.spec.model.sha256, "protocol_sha256": job.spec.protocol_sha256}
        for index, row in enumerate(work.rows):
            exchange = _exchange(row, buckets[row.bucket], index * span_ns + 1, span_ns - TICK_NS - 2, rng)
            derived = derive(exchange, RUNTIME.timing_source, job.spec.protocol)
            yield RequestRecord.model_validate(
                {**shared, "bucket": row.bucket, "row": row.id, **dict(exchange), **dict(derived)}
            )

    @cached_property
    def _sample_files(self) -> list[Path]:
        (folder := self.store.root / "synthetic").mkdir(parents=True, exist_ok=True)
        files = [folder / f"{number}.jsonl" for number in range(self.sample_files)]
        for file in (each for each in files if not each.exists()):
            write_lines(file, self._samples(random.Random(f"{self.seed} {file.name}")))
        return files

    def _samples(self, rng: random.Random) -> Iterator[SampleRecord]:
        triggers = {0: "request_start", self.samples_each - 1: "request_end"}
        for index in range(self.generations * self.samples_each):
            anon = rng.randrange(900_000, 1_000_000)
            trigger = triggers.get(index % self.samples_each, "tick")
            memory = {"VmHWM": 1_300_000, "VmRSS": anon + 200_000, "RssAnon": anon, "RssFile": 200_000, "VmSwap": 0}
            raw = {
                "status": "\n".join(f"{key}:\t{kib:8} kB" for key, kib in memory.items()),
                "clocks": "\n".join(
                    f"policy{cpu} {rng.randrange(top - 300, top) * 1000} {top * 1000} {top * 1000}"
                    for cpu, top in ((0, 2200), (4, 3000), (7, 3700))
                ),
            }
            if trigger != "tick" or index % 4 == 0:
                raw |= _heat(rng)
            yield SampleRecord.model_validate(
                {"t_ns": index * TICK_NS, "trigger": trigger, "raw": raw, **parse_readings(raw)}
            )


def _heat(rng: random.Random) -> dict[str, str]:
    sensors = "".join(
        f"\n\tTemperature{{mValue={rng.uniform(low, low + 4):.1f}, mType={kind}, mName={name}, mStatus=0}}"
        for name, kind, low in (("AP", 0, 55), ("SKIN", 3, 31))
    )
    return {
        "thermalservice": f"Thermal Status: 0\nCurrent temperatures from HAL:{sensors}",
        "battery": f"  temperature: {rng.randrange(300, 340)}",
    }


def _exchange(row: Row, bucket: Bucket, started_ns: int, lasts_ns: int, rng: random.Random) -> Exchange:
    is_speed = bucket.kind == "speed"
    prompt = row.data.get("prompt") or row.data["question"]
    tokens = bucket.max_tokens if is_speed else rng.randrange(100, 400)
    first_ns, end_ns = (started_ns + int(lasts_ns * rng.uniform(low, low + 0.1)) for low in (0.1, 0.85))
    marks = {"call_start_ns": started_ns, "first_sampled_token_ns": first_ns, "call_end_ns": end_ns}
    return Exchange(
        status="ok",
        max_tokens=bucket.max_tokens,
        reuse_cache=False,
        messages=None if is_speed else [{"role": "user", "content": prompt}],
        started_ns=started_ns,
        first_text_ns=first_ns,
        ended_ns=started_ns + lasts_ns,
        prompt=prompt,
        reply=f"{some_text(rng, tokens)}\n#### {rng.randrange(2)}",
        finish_reason="length" if is_speed else "stop",
        prompt_tokens=row.data.get("prompt_tokens", 90),
        cached_tokens=0,
        sampled_tokens=tokens,
        engine_stats={"cached_tokens": 0, "sampled_tokens": tokens, "monotonic": {**marks}},
    )


def model_identity(number: int) -> ModelIdentity:
    name = f"synthetic-model-{number}"
    hashes = dict.fromkeys(["sha256", "tokenizer_sha256", "chat_template_sha256"], sha256_text(name))
    return ModelIdentity.model_validate(
        {"name": name, "origin": "generated", "bytes": 1, "window": 8192, "backends": [], **hashes}
    )


def _phone(number: int) -> DeviceRecord:
    model = f"Synthetic {number}"
    build = sha256_text(str(number))
    named = {"id": device_id(model, "0", build), "model": model, "fingerprint_sha256": build, "unit": build[:16]}
    return DeviceRecord.model_validate({**named, "kind": "stand-in", "os": "none", "os_version": "0", "facts": {}})


def some_text(rng: random.Random, words: int) -> str:
    return " ".join(rng.choices(WORDS.split(), k=words))


def write_lines(path: Path, records: Iterator[Record]) -> None:
    with path.open("w", encoding="utf-8") as file:
        file.writelines(record.model_dump_json(exclude_none=True) + "\n" for record in records)
