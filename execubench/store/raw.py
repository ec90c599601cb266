"""A job's raw folder."""

from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from execubench.hashing import sha256_file
from execubench.schemas.job import JobRecord
from execubench.schemas.request import RequestRecord
from execubench.schemas.sample import SampleRecord
from execubench.store.records import read_lines, read_record
from execubench.store.seal import MANIFEST

JOB = "job.json"
REQUESTS = "requests.jsonl"
SAMPLES = "samples.jsonl"
PROBE = "probe"
SERVER_LOG = "server.log"


@dataclass(frozen=True)
class RawJob:
    """Each part is read when first used, and raises ``EvidenceError`` if it is no valid record."""

    folder: Path

    @cached_property
    def job(self) -> JobRecord:
        return read_record(self.folder / JOB, JobRecord)

    @cached_property
    def requests(self) -> list[RequestRecord]:
        return read_lines(self.folder / REQUESTS, RequestRecord)

    @cached_property
    def samples(self) -> list[SampleRecord]:
        return read_lines(self.folder / SAMPLES, SampleRecord)

    @property
    def manifest_sha256(self) -> str:
        return sha256_file(self.folder / MANIFEST)
