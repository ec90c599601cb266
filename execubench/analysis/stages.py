"""The stages that follow a job's seal: parse, validate and grade.

A stamp marks each as done, so one more job in a campaign costs only itself.

Validation checks what a schema can't see: whether a job's records agree with each other. Nothing derived is taken on
trust.
"""

import hmac
import math
from collections import Counter, defaultdict, deque
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np

from execubench.analysis.parse import parse_job, sample_table
from execubench.analysis.tables import TableRow, write_table
from execubench.common.files import write_text
from execubench.common.hashing import sha256_file, sha256_files, sha256_json
from execubench.common.locations import machine_secret, source_files
from execubench.devices.android.readings import parse_readings
from execubench.devices.base import device_id
from execubench.engines.registry import ENGINES, find_engine
from execubench.engines.timing import Stages, derive, exceeds_what_was_seen, monotonic_stages, token_times_ns
from execubench.environments import lock_file
from execubench.errors import EvidenceError
from execubench.schemas.job import JobRecord
from execubench.schemas.request import Exchange, RequestRecord
from execubench.schemas.sample import EnergyReading, SampleRecord
from execubench.schemas.summary import Source
from execubench.store.base import Store
from execubench.store.raw import ENERGY, JOB, OUTPUTS, REQUESTS, SAMPLES, RawJob
from execubench.store.records import MANIFEST, each_line, seal_problems
from execubench.workloads.registry import find_workload
from execubench.workloads.verdicts import Conversation, Tally, Unscored, Verdict

NEXT_STEP = "The job is left out. Move its folder away and run again."
TABLES = {"parse": ("requests", "samples"), "validate": (), "grade": ("scores",)}
# Engines own their clocks and formulas.
ANALYSIS_SOURCES = (
    "analysis/**/*.py",
    "isolated/graders/*.py",
    "workloads/**/*.py",
    "engines/**/*.py",
    "harness/measurement.py",
    "models/arrays.py",
    "models/interface.py",
    "models/tensor_task.py",
    "pte/etdump.py",
)

MAX_PROBLEMS_SHOWN = 10


def parse_stage(raw: RawJob, tables: Path) -> None:
    once("parse", raw, tables, lambda: parse_job(raw, tables))


def validate_stage(raw: RawJob, tables: Path) -> None:
    """Validate a job. The hashes are checked every time."""
    require_none(seal_problems(raw.folder), NEXT_STEP)
    once("validate", raw, tables, lambda: require_none(record_problems(raw, reread_sensors=False), NEXT_STEP))


def grade_stage(raw: RawJob, tables: Path, data_dir: Path | None) -> None:
    once("grade", raw, tables, lambda: write_table(tables, "scores", score_rows(raw, data_dir)))


def make_tables(raw: RawJob, tables: Path, data_dir: Path | None) -> None:
    """Parse and grade a job that the caller has validated."""
    parse_stage(raw, tables)
    grade_stage(raw, tables, data_dir)


def run_stages(raw: RawJob, tables: Path, data_dir: Path | None) -> None:
    """Run the stages in the order in which the flows chain their tasks."""
    parse_stage(raw, tables)
    validate_stage(raw, tables)
    grade_stage(raw, tables, data_dir)


def once(stage: str, raw: RawJob, tables: Path, work: Callable[[], None]) -> bool:
    """Do a stage's work unless it is stamped, and say whether it was done.

    A stamp is valid for one sealed folder, one analysis with its thresholds, and the tables as written. It is keyed
    with a secret that is not in the store, so whoever alters a table there can't make a stamp for it.
    """
    stamp = tables / f"{stage}.stamp"
    with suppress(OSError, ValueError):
        if stamp.read_text() == _state(stage, raw, tables):
            return False
    work()
    tables.mkdir(parents=True, exist_ok=True)
    with suppress(FileNotFoundError):  # A folder that is not sealed gets none.
        write_text(stamp, _state(stage, raw, tables))
    return True


def _state(stage: str, raw: RawJob, tables: Path) -> str:
    written = (sha256_file(tables / f"{name}.parquet") for name in TABLES[stage])
    thresholds = raw.thresholds.model_dump_json() if stage == "parse" else ""  # No other stage reads them.
    state = " ".join([raw.manifest_sha256, analysis_sha256(), thresholds, *written])
    return hmac.new(machine_secret("stamp-key").encode(), state.encode(), "sha256").hexdigest()


@cache
def analysis_sha256() -> str:
    """Hash the code that turns raw files into numbers, and the pins of the official graders.

    Results name it, since a fixed grader gives other numbers from the same raw files, which is no forgery.
    """
    return sha256_files([*source_files(ANALYSIS_SOURCES), lock_file("graders")])


def score_rows(raw: RawJob, data_dir: Path | None) -> Iterator[TableRow]:
    lines: dict[tuple[str, str, str], list[int]] = defaultdict(list)
    for line, request in enumerate(raw.requests, 1):
        lines[request.workload, request.bucket, request.row].append(line)
    for workload in raw.job.spec.workloads:
        rows = [row for name, row in raw.finished_rows if name == workload.name]
        row_lines = [lines[workload.name, row.bucket, row.id] for row in rows]
        talks = [
            Conversation(row, [raw.requests[n - 1] for n in at], raw.folder / OUTPUTS)
            for row, at in zip(rows, row_lines, strict=True)
        ]
        verdicts = find_workload(workload.name).grade(talks, data_dir) if talks else []
        quality = {bucket.name for bucket in workload.buckets if bucket.kind == "quality"}
        for talk, verdict, at in zip(talks, verdicts, row_lines, strict=True):
            common = _common_scores(talk) if talk.row.bucket in quality else {}
            for metric, score in {**verdict.scores, **common}.items():
                yield {"workload": workload.name, "lines": at, "metric": metric, **_score_columns(talk, verdict, score)}


def _common_scores(conversation: Conversation) -> dict[str, Tally]:
    return {
        "truncated": Tally(any(exchange.finish_reason == "length" for exchange in conversation.exchanges)),
        "errors": Tally(any(exchange.status != "ok" for exchange in conversation.exchanges)),
    }


def _answer(exchange: Exchange) -> str | list[str]:
    """Return what tells whether two devices answered alike."""
    return [output.sha256 for output in exchange.execution.outputs] if exchange.execution else exchange.reply


def _score_columns(conversation: Conversation, verdict: Verdict, score: Tally | Unscored) -> TableRow:
    row = conversation.row
    value = (
        {"hits": float(score.hits), "of": float(score.of)} if isinstance(score, Tally) else {"unscored": score.reason}
    )
    text_sha256 = sha256_json(list(map(_answer, conversation.exchanges)))
    about = {"bucket": row.bucket, "row": row.id, "cluster": row.cluster or row.id, "detail": verdict.detail}
    return {"hits": None, "of": None, **about, **value, "text_sha256": text_sha256}


def raw_problems(raw: RawJob) -> list[str]:
    """List everything wrong with a raw folder, each with its file."""
    return seal_problems(raw.folder) + (record_problems(raw) if raw.folder.is_dir() else [])


def source_problems(store: Store, source: Source) -> list[str]:
    """List what is wrong with a job that some results were made from."""
    raw = RawJob(store.raw(source.job_id))
    problems = raw_problems(raw)
    if not problems and raw.manifest_sha256 != source.manifest_sha256:
        return [f"{raw.folder / MANIFEST}: is not the manifest that these results were made from"]
    return problems


def record_problems(raw: RawJob, reread_sensors: bool = True) -> list[str]:
    """List what is wrong with a job's records.

    Reading a phone's sensor text again takes far longer than all the rest, so a run leaves it to `verify`.
    """
    try:
        return [
            *(f"{raw.folder / JOB}: {problem}" for problem in _job_problems(raw)),
            *(f"{raw.folder / REQUESTS}:{line}: {problem}" for line, problem in _request_problems(raw)),
            *(f"{raw.folder / SAMPLES}:{line}: {problem}" for line, problem in _sample_problems(raw, reread_sensors)),
        ]
    except EvidenceError as error:
        return [str(error)]


def require_none(problems: list[str], next_step: str) -> None:
    if problems:
        more = [f"and {len(problems) - MAX_PROBLEMS_SHOWN} more"] if len(problems) > MAX_PROBLEMS_SHOWN else []
        raise EvidenceError("\n".join([*problems[:MAX_PROBLEMS_SHOWN], *more, next_step]))


def same(stored: Any, computed: Any) -> bool:
    """Say whether two values are equal, but for the last digits of a float, which can differ between machines."""
    if isinstance(stored, float) and isinstance(computed, float):
        return math.isclose(stored, computed, rel_tol=1e-12, abs_tol=1e-15)
    return bool(stored == computed)


def _differences(*checks: tuple[str, Any, Any]) -> Iterator[str]:
    for name, stored, computed in checks:
        if not same(stored, computed):
            yield f"{name} is {stored!r:.200}, but the evidence gives {computed!r:.200}"


def _job_problems(raw: RawJob) -> Iterator[str]:
    job = raw.job
    yield from _differences(("job_id", job.job_id, raw.folder.name), ("cache_key", job.cache_key, job.spec.cache_key()))
    if job.state == "running":
        yield "the job has not ended"
    if device := job.device:
        yield from _differences(
            ("device.id", device.id, device_id(device.model, device.os_version, device.fingerprint_sha256))
        )
    if job.device and job.runtime:
        yield from _differences(
            ("spec.device_id", job.spec.device_id, job.spec.device_id if job.farm else job.device.id),
            ("spec.runtime.executorch", job.spec.runtime.executorch, job.runtime.executorch),
        )
    if job.farm and job.farm.rehearsal and job.device and job.device.kind != "stand-in":
        yield "a rehearsal's device must be labelled as a stand-in"
    if job.meter:
        deque(each_line(raw.folder / ENERGY, EnergyReading), maxlen=0)  # It raises at a line that is no reading.
        yield from _differences(("whether its meter has an idle time", bool(job.meter.idle_ns), True))
    asked = {(request.workload, request.bucket, request.row) for request in raw.requests}
    for workload, row in raw.finished_rows:
        if (workload, row.bucket, row.id) not in asked:
            yield f"row {row.id!r} of {workload} {row.bucket} counts as finished, but has no request"


def _request_problems(raw: RawJob) -> Iterator[tuple[int, str]]:
    planned = {(workload.name, row.bucket, row.id) for workload in raw.job.spec.workloads for row in workload.rows}
    steps: Counter[tuple[str, str, str]] = Counter()
    previous_end = 0
    protocol_sha256 = raw.job.spec.protocol_sha256
    for line, request in enumerate(raw.requests, 1):
        row = (request.workload, request.bucket, request.row)
        problems = [*_differences(("step", request.step, steps[row])), *derived_problems(request, raw.job)]
        if request.status == "ok":
            problems += _identity_problems(request, raw.job, protocol_sha256)
            problems += _engine_problems(request, raw.job)
        if request.phase == "measure" and row not in planned:
            problems.append("its row is not in the job's spec")
        if request.started_ns < previous_end:
            problems.append("it starts before the request above it has ended")
        steps[row] += 1
        previous_end = request.ended_ns
        yield from ((line, problem) for problem in problems)


def derived_problems(request: RequestRecord, job: JobRecord) -> Iterator[str]:
    derived = derive(request, (job.runtime or job.spec.runtime).timing_source, job.spec.protocol)
    return _differences(*((name, getattr(request, name), value) for name, value in derived))


def _identity_problems(request: RequestRecord, job: JobRecord, protocol_sha256: str) -> Iterator[str]:
    return _differences(
        ("job_id", request.job_id, job.job_id),
        ("model_sha256", request.model_sha256, job.spec.model.sha256),
        ("protocol_sha256", request.protocol_sha256, protocol_sha256),
        ("runtime", request.runtime, job.runtime),
    )


def _engine_problems(request: RequestRecord, job: JobRecord) -> Iterator[str]:
    stats = request.engine_stats
    times = token_times_ns(request)
    counts = ("cached_tokens", "sampled_tokens")
    yield from _differences(*((name, getattr(request, name), stats[name]) for name in counts if name in stats))
    if isinstance(runner := stats.get("runner_stats"), dict) and "prompt_tokens" in runner:
        prefilled = (request.prompt_tokens or 0) - (request.cached_tokens or 0)
        yield from _differences(("prompt_tokens less cached_tokens", prefilled, runner["prompt_tokens"]))
    if job.spec.runtime.engine in ENGINES:
        restated = find_engine(job.spec.runtime.engine).restated_counts(request)
        yield from _differences(*((name, getattr(request, name), value) for name, value in restated.items()))
    if isinstance(runner, dict) and isinstance(generated := runner.get("generated_tokens"), int):
        yield from _differences(("sampled_tokens", request.sampled_tokens, generated + 1))
    if times and (len(times) != request.sampled_tokens or times != sorted(times)):
        yield "token_times_ns must hold one rising time for each sampled token"
    if request.cached_tokens and not request.reuse_cache:
        yield "tokens were cached although the cache was switched off"
    if (request.prompt_tokens or 0) + (request.sampled_tokens or 0) > job.spec.model.window:
        yield "its prompt and reply exceed the model's window"
    claimed = Stages(0, request.decoding.total_ms) if request.decoding else monotonic_stages(request)
    if exceeds_what_was_seen(claimed, request, job.spec.protocol):
        yield "the engine's time exceeds the time that the harness saw"


def _sample_problems(raw: RawJob, reread_sensors: bool) -> Iterator[tuple[int, str]]:
    for index in np.flatnonzero(np.diff(sample_table(raw)["t_ns"].to_numpy()) < 0).tolist():
        yield index + 2, "its time lies before that of the sample above it"
    for line, sample in enumerate(each_line(raw.folder / SAMPLES, SampleRecord) if reread_sensors else (), 1):
        if sample.raw is not None:
            values = parse_readings(sample.raw)
            if not raw.job.spec.measurement_version and raw.job.sensor_rules != 2:
                values |= _also_in_the_text(sample, sample.raw, values)
            read = SampleRecord(t_ns=sample.t_ns, trigger=sample.trigger, raw=sample.raw, **values)
            yield from ((line, each) for each in _differences(*((k, getattr(sample, k), v) for k, v in read)))


def _also_in_the_text(sample: SampleRecord, text: dict[str, str], read: dict[str, Any]) -> dict[str, Any]:
    """Return the values of a sample from release 0.1 that its text supports, though they are not read so today.

    They are a status of 0 from a service with no sensor, and the chip's temperature from the thermal zones alone.
    """
    values: dict[str, Any] = {}
    if sample.thermal_status == 0 and "thermal_status" not in read:
        values["thermal_status"] = 0
    if sample.soc_c == parse_readings(text | {"thermalservice": ""}).get("soc_c"):
        values["soc_c"] = sample.soc_c
    return values
