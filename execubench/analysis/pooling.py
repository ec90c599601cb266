"""Which requests belong together."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path

import pyarrow.compute as pc

from execubench.analysis.grade import finished_rows
from execubench.analysis.tables import TableRow, read_columns, read_table
from execubench.schemas.base import digest
from execubench.schemas.grid import GridJob
from execubench.schemas.job import JobRecord
from execubench.schemas.summary import CellKey
from execubench.schemas.workload import Bucket, WorkloadSpec
from execubench.store.raw import RawJob
from execubench.text import slug

# A campaign's tables would not all fit in memory as rows.
JOBS_IN_MEMORY = 128

ByBucket = dict[tuple[str, str], list[TableRow]]


@dataclass(frozen=True, eq=False)
class _Tables:
    """Known by identity, so that a later summary never gets rows that an earlier one read."""

    folder: Path


@lru_cache(maxsize=2 * JOBS_IN_MEMORY)
def _by_bucket(tables: _Tables, name: str) -> ByBucket:
    grouped = defaultdict(list)
    for row in read_table(tables.folder, name):
        grouped[row["workload"], row["bucket"]].append(row)
    return grouped


@dataclass(frozen=True)
class Share:
    """One job's part of one cell. Its rows are read from the job's tables when they are asked for."""

    key: CellKey
    place: GridJob
    job: JobRecord
    bucket: Bucket
    rows_planned: int
    """Of the whole, if the job is a part."""
    finished: frozenset[str]
    tables: _Tables
    peak_sample: TableRow | None
    """The sample with the job's highest memory."""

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
        """Equal for the jobs that shared one replicate's rows among them."""
        spec = self.job.spec
        return f"{spec.part.of}-r{spec.replicate}" if spec.part else self.job.job_id


def shares_of(place: GridJob, raw: RawJob, tables: Path) -> Iterator[Share]:
    peak, job, rows = _peak_sample(tables), without_rows(raw.job), _Tables(tables)
    finished, part = list(finished_rows(raw)), raw.job.spec.part
    for workload in raw.job.spec.workloads:
        for bucket in workload.buckets:
            name = (workload.name, bucket.name)
            planned = part.rows.get(bucket.name, 0) if part else sum(row.bucket == bucket.name for row in workload.rows)
            done = frozenset(row.id for of, row in finished if (of, row.bucket) == name)
            yield Share(_cell_key(raw.job, workload, bucket), place, job, bucket, planned, done, rows, peak)


def _peak_sample(tables: Path) -> TableRow | None:
    memory = read_columns(tables, "samples", ["line", "rss_kib", "hwm_kib"])
    memory = memory.filter(pc.is_valid(memory["rss_kib"]))
    highest = pc.coalesce(memory["hwm_kib"], memory["rss_kib"])
    return memory.slice(pc.index(highest, pc.max(highest)).as_py(), 1).to_pylist()[0] if memory.num_rows else None


def without_rows(job: JobRecord) -> JobRecord:
    """A campaign's rows would not all fit in memory."""
    workloads = [each.model_copy(update={"rows": []}) for each in job.spec.workloads]
    return job.model_copy(update={"spec": job.spec.model_copy(update={"workloads": workloads})})


def pool(shares: Iterable[Share]) -> list[list[Share]]:
    cells: dict[CellKey, list[Share]] = defaultdict(list)
    for share in shares:
        cells[share.key].append(share)
    return list(cells.values())


def rows_of(shares: Iterable[Share]) -> tuple[int, int]:
    """Finished and planned."""
    planned, finished = {}, set[tuple[str, str]]()
    for share in shares:
        planned[share.whole] = share.rows_planned
        finished.update((share.whole, row) for row in share.finished)
    return len(finished), sum(planned.values())


def cell_id(key: CellKey) -> str:
    return f"{slug(key.workload)}-{slug(key.bucket)}-{digest(key)[:8]}"


def _cell_key(job: JobRecord, workload: WorkloadSpec, bucket: Bucket) -> CellKey:
    model = job.spec.model
    return CellKey(
        model_sha256=model.sha256,
        tokenizer_sha256=model.tokenizer_sha256,
        chat_template_sha256=model.chat_template_sha256 if workload.uses_chat_template else None,
        device_id=job.device.id if job.device and job.runtime else job.spec.device_id,
        workload=workload.name,
        bucket=bucket.name,
        dataset_sha256=bucket.dataset.sha256 if bucket.dataset else None,
        method_sha256=bucket.method_sha256,
        protocol_sha256=digest(job.spec.protocol),
        runtime=job.runtime or job.spec.runtime,
    )
