"""Which requests belong together in a cell, and the values behind its metrics, each with its raw lines."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import NamedTuple
from weakref import WeakKeyDictionary

from execubench.analysis.metrics import GPU_ONLY, LLM_ONLY, MEDIA_ONLY, PER_JOB, PER_REQUEST, TENSOR_ONLY
from execubench.analysis.parse import MEMORY_COLUMNS, Peak, judged_requests, memory_peaks
from execubench.analysis.sustained import Figures, sustained_figures
from execubench.analysis.tables import BATCH_ROWS, TableRow, read_columns
from execubench.common.text import slug
from execubench.schemas.base import digest
from execubench.schemas.grid import GridJob
from execubench.schemas.job import JobRecord
from execubench.schemas.protocol import Thresholds
from execubench.schemas.summary import CellKey
from execubench.schemas.workload import Bucket, WorkloadSpec
from execubench.store.raw import JOB, REQUESTS, SAMPLES, RawJob
from execubench.workloads.registry import find_workload

# A campaign's tables would not all fit in memory as rows.
JOBS_IN_MEMORY = 128

ByBucket = dict[tuple[str, str], list[TableRow]]

SAMPLE_LINES = ("first_sample_line", "last_sample_line")
# For each peak: the metric of its growth, and the field of a job's `load` that it grew from.
GROWTHS = {
    "peak_rss_mib": ("model_memory_mib", "baseline_rss_kib"),
    "peak_footprint_mib": ("model_footprint_mib", "baseline_footprint_kib"),
}


@dataclass(frozen=True, eq=False)
class _Tables:
    """Known by identity, so that a later summary never gets rows that an earlier one read."""

    folder: Path
    raw_folder: Path
    thresholds: Thresholds


_in_memory = WeakKeyDictionary[_Tables, dict[str, ByBucket]]()


def _by_bucket(tables: _Tables, name: str) -> ByBucket:
    """Return a table's rows. They are kept until their cell parts go, or enough other jobs have been read."""
    read = _in_memory[tables] = _in_memory.pop(tables, {})
    if len(_in_memory) > JOBS_IN_MEMORY:
        del _in_memory[next(iter(_in_memory))]
    if name not in read:
        read[name] = _read_by_bucket(tables, name)
    return read[name]


def _read_by_bucket(tables: _Tables, name: str) -> ByBucket:
    grouped = defaultdict(list)
    raw = RawJob(tables.raw_folder, tables.thresholds)
    table = judged_requests(tables.folder, raw) if name == "requests" else read_columns(tables.folder, name)
    texts = dict[str, str]()  # Most texts stand in many rows.
    for row in (row for batch in table.to_batches(BATCH_ROWS) for row in batch.to_pylist()):
        shared = {key: texts.setdefault(each, each) if isinstance(each, str) else each for key, each in row.items()}
        grouped[row["workload"], row["bucket"]].append(shared)
    return grouped


@dataclass(frozen=True)
class CellPart:
    """One job's part of one cell. Its rows are read from the job's tables when they are asked for."""

    key: CellKey
    entry: GridJob
    job: JobRecord
    bucket: Bucket
    rows_planned: int
    """Of the whole, if the job is a part."""
    finished: frozenset[str]
    tables: _Tables
    peaks: dict[str, Peak]
    """The job's highest memory, by metric."""

    @property
    def requests(self) -> list[TableRow]:
        """A part's unfinished rows are run again in another."""
        asked = _by_bucket(self.tables, "requests")[self.key.workload, self.key.bucket]
        return [each for each in asked if each["row"] in self.finished] if self.job.spec.part else asked

    @property
    def scores(self) -> list[TableRow]:
        return _by_bucket(self.tables, "scores")[self.key.workload, self.key.bucket]

    @cached_property
    def sustained(self) -> Figures:
        return sustained_figures(RawJob(self.tables.raw_folder, self.tables.thresholds))

    @property
    def whole(self) -> str:
        return replicate_of(self.job)

    @property
    def caveats(self) -> list[str]:
        """The job's own, and those that depend on the thresholds."""
        found = list(self.job.caveats)
        share = self.job.idle_clock_share
        if share and share < 1 - self.tables.thresholds.clock_capped_share:
            found.append(f"Even when idle, the device holds its fastest cores to {share:.0%} of their top clock.")
        app_threads = self.job.load and self.job.load.app_threads
        if (
            app_threads
            and app_threads != self.key.runtime.threads
            and self.bucket.kind in ("speed", "tensor", "sustained")
        ):
            found.append(f"An app's thread count for this model is {app_threads} here. Set threads to `app` for that.")
        changed = self.entry.thresholds.model_dump(exclude_defaults=True) if self.entry.thresholds else {}
        if changed:
            found.append(f"Judged with {', '.join(f'{name} {value:g}' for name, value in changed.items())}.")
        return found


def replicate_of(job: JobRecord) -> str:
    """Return a name that is equal for the jobs that shared one replicate's rows among them."""
    return f"{job.spec.part.of}-r{job.spec.replicate}" if job.spec.part else job.job_id


def cell_parts_of(entry: GridJob, raw: RawJob, tables: Path) -> Iterator[CellPart]:
    peaks = memory_peaks(read_columns(tables, "samples", MEMORY_COLUMNS))
    job = without_rows(raw.job)
    rows = _Tables(tables, raw.folder, entry.thresholds or job.spec.protocol.thresholds)
    finished = raw.finished_rows
    part = raw.job.spec.part
    for workload in raw.job.spec.workloads:
        for bucket in workload.buckets:
            name = (workload.name, bucket.name)
            planned = part.rows.get(bucket.name, 0) if part else sum(row.bucket == bucket.name for row in workload.rows)
            done = frozenset(row.id for of, row in finished if (of, row.bucket) == name)
            yield CellPart(_cell_key(raw.job, workload, bucket), entry, job, bucket, planned, done, rows, peaks)


def without_rows(job: JobRecord) -> JobRecord:
    """Return a job's record without its rows. A campaign's rows would not all fit in memory."""
    workloads = [each.model_copy(update={"rows": []}) for each in job.spec.workloads]
    return job.model_copy(update={"spec": job.spec.model_copy(update={"workloads": workloads})})


def pool(cell_parts: Iterable[CellPart]) -> list[list[CellPart]]:
    cells: dict[CellKey, list[CellPart]] = defaultdict(list)
    for cell_part in cell_parts:
        cells[cell_part.key].append(cell_part)
    return list(cells.values())


def rows_of(cell_parts: Iterable[CellPart]) -> tuple[int, int]:
    """Return how many rows were finished, and how many planned."""
    planned = {}
    finished = set[tuple[str, str]]()
    for cell_part in cell_parts:
        planned[cell_part.whole] = cell_part.rows_planned
        finished.update((cell_part.whole, row) for row in cell_part.finished)
    return len(finished), sum(planned.values())


def cell_id(key: CellKey) -> str:
    # A key's defaults stand for fields that older results lack. Without them, those results' cells keep their ids.
    values = key.model_dump(mode="json", exclude_defaults=True)
    return f"{slug(key.workload)}-{slug(key.bucket)}-{digest(values)[:8]}"


def _cell_key(job: JobRecord, workload: WorkloadSpec, bucket: Bucket) -> CellKey:
    model = job.spec.model
    return CellKey(
        model_sha256=model.sha256,
        data_sha256=model.data_sha256,
        method=model.method,
        tokenizer_sha256=model.tokenizer_sha256,
        chat_template_sha256=model.chat_template_sha256 if workload.uses_chat_template else None,
        device_id=job.device.id if job.device and job.runtime else job.spec.device_id,
        workload=workload.name,
        bucket=bucket.name,
        dataset_sha256=bucket.dataset.sha256 if bucket.dataset else None,
        method_sha256=bucket.method_sha256,
        protocol_sha256=job.spec.protocol_sha256,
        runtime=job.runtime or job.spec.runtime,
        measurement_version=job.spec.measurement_version,
    )


class Observation(NamedTuple):
    job_id: str
    file: str
    lines: Sequence[int]
    value: float
    of: float = 1
    row: str = ""
    cluster: str = ""
    flags: Sequence[str] = ()
    detail: str | None = None
    scope: str | None = None
    """Of energy. Its `detail` is the source."""


@dataclass
class Evidence:
    observations: list[Observation] = field(default_factory=list)
    why_none: str = "no request gave a value"


def collect(cell_parts: Sequence[CellPart]) -> dict[str, Evidence]:
    """Gather a cell's observations by metric, with the scores first."""
    metrics: dict[str, Evidence] = defaultdict(Evidence)
    for cell_part in cell_parts:
        for name, found in _observe(cell_part):
            evidence = metrics[name]
            if isinstance(found, Observation):
                evidence.observations.append(found)
            elif found:
                evidence.why_none = found
    for name, score in find_workload(cell_parts[0].key.workload).scores.items() if cell_parts else ():
        if score.or_else and name in metrics:
            own = metrics[name].observations
            given = {each.job_id for each in own}
            own += [each for each in metrics[score.or_else].observations if each.job_id not in given]
    return dict(metrics)


Finding = tuple[str, Observation | str | None]
"""A metric's name with a value, or with the reason for having none."""


def _observe(cell_part: CellPart) -> Iterator[Finding]:
    yield from _scores(cell_part)
    if cell_part.bucket.pace:
        yield from _sustained(cell_part)
    if cell_part.bucket.kind != "check" and not (cell_part.job.load and cell_part.job.load.is_simulated):
        yield from _requests(cell_part)
        yield from _job(cell_part)
    if cell_part.bucket.kind == "quality":
        chosen = cell_part.rows_planned + len(cell_part.bucket.ineligible)
        yield "eligible", Observation(cell_part.job.job_id, JOB, (), cell_part.rows_planned, chosen)


def _scores(cell_part: CellPart) -> Iterator[Finding]:
    flags_at = {request["line"]: request["flags"] for request in cell_part.requests}
    for score in cell_part.scores:
        if not score["of"]:
            yield score["metric"], score["unscored"]
            continue
        flags = sorted({flag for line in score["lines"] for flag in flags_at[line]})
        about = (score["row"], score["cluster"], flags, score["detail"])
        yield (
            score["metric"],
            Observation(cell_part.job.job_id, REQUESTS, score["lines"], score["hits"], score["of"], *about),
        )


def _sustained(cell_part: CellPart) -> Iterator[Finding]:
    for name, found in cell_part.sustained.items():
        if isinstance(found, str):
            yield name, found
        else:
            about = (cell_part.job.job_id, found.file, found.lines, found.value)
            yield name, Observation(*about, detail=found.source, scope=found.scope)


def _requests(cell_part: CellPart) -> Iterator[Finding]:
    job_id = cell_part.job.job_id
    requests = cell_part.requests
    has_gpu = cell_part.job.load and cell_part.job.load.gpu
    for name, metric in PER_REQUEST.items():
        if name in (LLM_ONLY if cell_part.bucket.is_tensor else TENSOR_ONLY) or (name in GPU_ONLY and not has_gpu):
            continue
        if name in MEDIA_ONLY and (cell_part.bucket.modality != "text" or not any(each.get(name) for each in requests)):
            continue
        yield name, cell_part.job.missing_sensors.get(metric.sensor or "")
        file, first, last = (SAMPLES, *SAMPLE_LINES) if metric.from_samples else (REQUESTS, "line", "line")
        for request in requests:
            if not request["left_out"] and request[name] is not None:
                lines = range(request[first], request[last] + 1)
                yield name, Observation(job_id, file, lines, request[name], 1, request["row"], "", request["flags"])
    for request in requests if cell_part.bucket.kind == "speed" else ():
        reason = request["left_out"]
        yield (
            "kept",
            Observation(job_id, REQUESTS, [request["line"]], float(not reason), row=request["row"], detail=reason),
        )


def _job(cell_part: CellPart) -> Iterator[Finding]:
    job = cell_part.job
    yield from ((name, job.missing_sensors.get(metric.sensor or "")) for name, metric in PER_JOB.items())
    if job.load and job.load.load_ms is not None:
        yield "load_ms", Observation(job.job_id, JOB, (), job.load.load_ms)
    if job.load and job.load.first_run_ms is not None:
        yield "first_run_ms", Observation(job.job_id, JOB, (), job.load.first_run_ms)
    if job.load and job.load.cold_load_ms is not None:
        yield "cold_load_ms", Observation(job.job_id, JOB, (), job.load.cold_load_ms)
    elif why := job.missing_sensors.get("cold_load_ms"):
        yield "cold_load_ms", why
    if (memory := job.spec.model.memory) and memory.peak_bytes:
        yield "predicted_memory_mib", Observation(job.job_id, JOB, (), memory.peak_bytes / 2**20)
    else:
        yield "predicted_memory_mib", memory.reason if memory else "the job recorded no prediction"
    for name, peak in cell_part.peaks.items():
        yield name, Observation(job.job_id, SAMPLES, [peak.line], peak.mib)
        growth, baseline = GROWTHS[name]
        if peak.is_mark and (kib := getattr(job.load, baseline, None)):
            yield (
                growth,
                Observation(job.job_id, SAMPLES, [peak.line], peak.mib - kib / 1024, detail=f"{baseline} {kib}"),
            )
