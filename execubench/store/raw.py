"""A job's raw folder."""

import hashlib
import os
from dataclasses import dataclass, field
from datetime import timedelta
from functools import cached_property
from pathlib import Path
from typing import Any

from execubench.common.hashing import sha256_file
from execubench.errors import EvidenceError, ExecubenchError
from execubench.schemas.job import JobRecord
from execubench.schemas.protocol import Thresholds
from execubench.schemas.request import RequestRecord
from execubench.schemas.sample import SampleRecord
from execubench.schemas.workload import Row
from execubench.store.records import MANIFEST, each_line, read_bytes, read_record, seal, write_record

JOB = "job.json"
REQUESTS = "requests.jsonl"
SAMPLES = "samples.jsonl"
ENERGY = "energy.jsonl"
PROBE = "probe"
SERVER_LOG = "server.log"
OUTPUTS = "outputs"
PROFILE = "profile.json"
ETDUMP = "profile.etdump"
DECODE_ETDUMP = "profile-decode.etdump"
KILLED = "The job was killed, and its records were sealed afterwards. Finished requests are kept."


@dataclass(frozen=True)
class RawJob:
    """Each part is read when first used, and raises ``EvidenceError`` if it is no valid record."""

    folder: Path
    judged_by: Thresholds | None = None
    """The thresholds that a run asked for."""
    derived: dict[str, Any] = field(default_factory=dict, compare=False, repr=False)
    """What the analysis makes of it, for as long as this object lasts."""

    @cached_property
    def thresholds(self) -> Thresholds:
        return self.judged_by or self.job.spec.protocol.thresholds

    @cached_property
    def job(self) -> JobRecord:
        return read_record(self.folder / JOB, JobRecord)

    @cached_property
    def requests(self) -> list[RequestRecord]:
        return list(each_line(self.folder / REQUESTS, RequestRecord))

    @cached_property
    def samples(self) -> list[SampleRecord]:
        return list(each_line(self.folder / SAMPLES, SampleRecord))

    @property
    def finished_rows(self) -> list[tuple[str, Row]]:
        """With their workload's name. A row that the job never took to its end is not graded."""
        planned = [(workload.name, row) for workload in self.job.spec.workloads for row in workload.rows]
        return planned[: self.job.rows_finished]

    def sample_bytes(self) -> bytes:
        return read_bytes(self.folder / SAMPLES)

    @property
    def manifest_sha256(self) -> str:
        return sha256_file(self.folder / MANIFEST)


def read_output(folder: Path, sha256: str) -> bytes:
    """Return the bytes of a tensor that a job kept in its folder of outputs."""
    data = read_bytes(file := folder / f"{sha256}.bin")
    if hashlib.sha256(data).hexdigest() != sha256:
        raise EvidenceError(f"{file}: does not have the sha256 that it is named by")
    return data


def raw_jobs_under(folder: Path) -> list[RawJob]:
    """Return the jobs of a store, of its ``raw`` folder, or the one job whose folder it is."""
    folder = (folder / "raw" if (folder / "raw").is_dir() else folder).resolve()
    if any((folder / name).exists() for name in (JOB, REQUESTS)):
        return [RawJob(folder)]
    jobs = sorted(folder.glob("*/"))
    if not any((job / name).exists() for job in jobs for name in (JOB, REQUESTS, MANIFEST)):
        raise ExecubenchError(f"{folder} holds no raw folders. Give a store, or a folder under its raw/.")
    return [RawJob(job) for job in jobs]


def salvage(folder: Path) -> None:
    """Close and seal the folder of a job that was killed, so that the rows it finished are kept."""
    if (job := RawJob(folder).job).state != "running":
        raise EvidenceError("It has ended, but has no manifest to be checked against.")
    for name in (REQUESTS, SAMPLES, *([ENERGY] if (folder / ENERGY).exists() else [])):
        (folder / name).touch()
        os.truncate(folder / name, (folder / name).read_bytes().rfind(b"\n") + 1)
    requests = RawJob(folder).requests
    answered = requests[: max((n for n, each in enumerate(requests, 1) if each.status == "ok"), default=0)]
    asked = {(each.workload, each.bucket, each.row) for each in answered if each.phase == "measure"}
    # The last row that was begun may have had further turns to come.
    finished = job.spec.whole_rows(max(len(asked) - 1, 0))
    ended = timedelta(microseconds=requests[-1].ended_ns // 1000 if requests else 0)
    closing = {"state": "interrupted", "failure": KILLED, "ended": job.started + ended, "rows_finished": finished}
    write_record(folder / JOB, JobRecord.model_validate({**dict(job), **closing}))
    seal(folder)
