"""Closes the raw folder of a job that was killed, so that the rows it finished are kept."""

import os
from datetime import timedelta
from pathlib import Path

from execubench.errors import EvidenceError
from execubench.schemas.job import JobRecord
from execubench.store.raw import JOB, REQUESTS, SAMPLES, RawJob
from execubench.store.records import write_record
from execubench.store.seal import seal

WHY = "The job was killed, and its records were sealed afterwards. Finished requests are kept."


def salvage(folder: Path) -> None:
    if (job := RawJob(folder).job).state != "running":
        raise EvidenceError("It has ended, but has no manifest to be checked against.")
    for name in (REQUESTS, SAMPLES):
        (folder / name).touch()
        os.truncate(folder / name, (folder / name).read_bytes().rfind(b"\n") + 1)
    requests = RawJob(folder).requests
    answered = requests[: max((n for n, each in enumerate(requests, 1) if each.status == "ok"), default=0)]
    asked = {(each.workload, each.bucket, each.row) for each in answered if each.phase == "measure"}
    # The last row that was begun may have had further turns to come.
    finished = job.spec.whole_rows(max(len(asked) - 1, 0))
    ended = timedelta(microseconds=requests[-1].ended_ns // 1000 if requests else 0)
    closing = {"state": "interrupted", "failure": WHY, "ended": job.started + ended, "rows_finished": finished}
    write_record(folder / JOB, JobRecord.model_validate({**dict(job), **closing}))
    seal(folder)
