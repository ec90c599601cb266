"""Which requests belong together."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path

from execubench.analysis.grade import finished_rows
from execubench.analysis.parsing.parse import judged_requests
from execubench.analysis.parsing.readings import peak_footprint_sample, peak_sample
from execubench.analysis.tables import TableRow, read_columns
from execubench.common.text import slug
from execubench.schemas.base import digest
from execubench.schemas.grid import GridJob
from execubench.schemas.job import JobRecord
from execubench.schemas.protocol import Thresholds
from execubench.schemas.summary import CellKey
from execubench.schemas.workload import Bucket, WorkloadSpec
from execubench.store.raw import RawJob

# A campaign's tables would not all fit in memory as rows.
JOBS_IN_MEMORY = 128

ByBucket = dict[tuple[str, str], list[TableRow]]


@dataclass(frozen=True, eq=False)
class _Tables:
    """Known by identity, so that a later summary never gets rows that an earlier one read."""

    folder: Path
    raw_folder: Path
    thresholds: Thresholds


@lru_cache(maxsize=2 * JOBS_IN_MEMORY)
def _by_bucket(tables: _Tables, name: str) -> ByBucket:
    grouped = defaultdict(list)
    raw = RawJob(tables.raw_folder, tables.thresholds)
    table = judged_requests(tables.folder, raw) if name == "requests" else read_columns(tables.folder, name)
    for row in table.to_pylist():
        grouped[row["workload"], row["bucket"]].append(row)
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
    peak_sample: TableRow | None
    """The sample with the job's highest memory."""
    footprint_sample: TableRow | None
    """On a Mac, the one with its highest physical footprint."""

    @property
    def requests(self) -> list[TableRow]:
        """A part's unfinished rows are run again in another."""
        asked = _by_bucket(self.tables, "requests")[self.key.workload, self.key.bucket]
        return [each for each in asked if each["row"] in self.finished] if self.job.spec.part else asked

    @property
    def scores(self) -> list[TableRow]:
        return _by_bucket(self.tables, "scores")[self.key.workload, self.key.bucket]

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
        changed = self.entry.thresholds.model_dump(exclude_defaults=True) if self.entry.thresholds else {}
        if changed:
            found.append(f"Judged with {', '.join(f'{name} {value:g}' for name, value in changed.items())}.")
        return found


def replicate_of(job: JobRecord) -> str:
    """Return a name that is equal for the jobs that shared one replicate's rows among them."""
    return f"{job.spec.part.of}-r{job.spec.replicate}" if job.spec.part else job.job_id


def cell_parts_of(entry: GridJob, raw: RawJob, tables: Path) -> Iterator[CellPart]:
    samples = read_columns(tables, "samples", ["line", "rss_kib", "hwm_kib", "peak_footprint_kib"])
    peaks = peak_sample(samples), peak_footprint_sample(samples)
    job = without_rows(raw.job)
    rows = _Tables(tables, raw.folder, entry.thresholds or job.spec.protocol.thresholds)
    finished = list(finished_rows(raw))
    part = raw.job.spec.part
    for workload in raw.job.spec.workloads:
        for bucket in workload.buckets:
            name = (workload.name, bucket.name)
            planned = part.rows.get(bucket.name, 0) if part else sum(row.bucket == bucket.name for row in workload.rows)
            done = frozenset(row.id for of, row in finished if (of, row.bucket) == name)
            yield CellPart(_cell_key(raw.job, workload, bucket), entry, job, bucket, planned, done, rows, *peaks)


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
