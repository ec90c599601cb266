"""Brings a run's evidence into a store. Nothing is put in place before it is checked, and PASSED proves nothing."""

import logging
import shutil
import tempfile
import time
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

from execubench.devicefarm import archive
from execubench.devicefarm.api import Farm, Json
from execubench.devicefarm.evidence import Inspection, inspect_delivery
from execubench.devicefarm.ledger import LedgerBook
from execubench.devicefarm.site import Site, checked_arn, masked
from execubench.devicefarm.transfer import get
from execubench.errors import EvidenceError, ExecubenchError, TransientError
from execubench.schemas.farm import Claim, PullReport
from execubench.store.local import Store
from execubench.store.records import write_record
from execubench.store.seal import MANIFEST, seal_problems
from execubench.text import slug

log = logging.getLogger(__name__)

ATTEMPTS = 3
SHORT_MINUTES = 2
NEVER_RAN = {
    "SKIPPED": "Device Farm skipped the job",
    "ERRORED": "Device Farm had an error of its own, and the job gave no files",
    "STOPPED": "The job was stopped, and Device Farm lists no files of it",
}


def pull_run(farm: Farm, arn: str, store: Store, claims: Sequence[Claim] | None = None) -> PullReport:
    """Without the ledger's claims, the run's own delivery note says what to expect. The report is kept in pulls/."""
    run = farm.call("get_run", arn=arn)["run"]
    if run.get("status") != "COMPLETED":
        raise EvidenceError(f"The run is still {run.get('status')}. Pull it once it has ended.")
    pull, jobs = _Pull(farm, store, run, claims), farm.listed("list_jobs", "jobs", arn=arn)
    if len(jobs) != run.get("totalJobs") or (claims and len(jobs) > 1):
        pull.take(
            Inspection.refused("jobs", f"The run counts {run.get('totalJobs')} jobs, and {len(jobs)} are listed.")
        )
    elif not jobs:
        pull.missing["jobs"] = f"The run had no job, and ended {run.get('result')}: {_message(run)}"
    else:
        for number, job in enumerate(jobs):
            pull.job(job, f"job {number}")
    return pull.report()


def pull_by_hand(site: Site, arn: str, store: Store) -> PullReport:
    """If the store's ledger knows the run, what it ordered is expected."""
    arn, runs = checked_arn(arn, "run"), LedgerBook(store, site.rehearsal).read().runs.values()
    return pull_run(Farm(site), arn, store, next((run.claims for run in runs if run.arn == arn), None))


def report_path(store: Store, run: str) -> Path:
    return store.root / "pulls" / f"{slug(run[:-12])}-{slug(run[-12:])}.json"


def _message(record: Json) -> str:
    return masked(record.get("message") or "no reason is given.")


@dataclass
class _Pull:
    farm: Farm
    store: Store
    run: Json
    claims: Sequence[Claim] | None
    kept: list[str] = field(default_factory=list)
    missing: dict[str, str] = field(default_factory=dict)
    own_seconds: dict[str, float] = field(default_factory=dict)
    final: bool = True

    def job(self, job: Json, label: str) -> None:
        (staging := self.store.root / "pulls").mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=staging, prefix=".staging-") as name:
            staged, result = Path(name, "unpacked"), job.get("result")
            try:
                found = self._fetch(job, staged)
            except ExecubenchError as error:
                return self.take(Inspection.refused(label, str(error)))
            if not found:
                why = NEVER_RAN.get(str(result), f"The job ended {result}, and Device Farm lists no files of it")
                # A job that ran for long has written something, which may only be slow to be listed.
                final = result in NEVER_RAN and job.get("deviceMinutes", {}).get("total", 0) < SHORT_MINUTES
                return self.take(Inspection(missing={label: f"{why}: {_message(job)}"}, final=final))
            inspection = inspect_delivery(
                staged, self.run.get("name", ""), self.claims, passed=result == "PASSED", label=label
            )
            for folder in list(inspection.sound):
                self._place(staged, folder, inspection)
            return self.take(inspection)

    def take(self, inspection: Inspection) -> None:
        self.kept += inspection.sound
        self.missing |= inspection.missing
        self.own_seconds |= inspection.own_seconds
        self.final &= inspection.final

    def report(self) -> PullReport:
        cause = next(iter(self.missing.values()), "It was not delivered.")
        lacking = {claim.folder: cause for claim in self.claims or () if claim.folder not in self.kept}
        report = PullReport(
            run=self.run.get("name") or "unnamed",
            service_result=self.run.get("result", "unknown"),
            kept=self.kept,
            missing=lacking | self.missing,
            final=self.final,
            own_seconds=self.own_seconds,
        )
        (path := report_path(self.store, report.run)).parent.mkdir(parents=True, exist_ok=True)
        write_record(path, report)
        self.store.share(path)
        return report

    def _fetch(self, job: Json, to: Path) -> bool:
        """Each attempt lists the files again, since their addresses expire."""
        for attempt in range(1, ATTEMPTS + 1):
            shutil.rmtree(to, ignore_errors=True)
            try:
                listed = self.farm.listed("list_artifacts", "artifacts", arn=job["arn"], type="FILE")
                urls = [each["url"] for each in listed if each.get("type") == "CUSTOMER_ARTIFACT"]
                if len(urls) > 1:
                    raise EvidenceError(f"The job has {len(urls)} archives, and should have one.")
                if urls:
                    get(urls[0], to.with_name("archive.zip"), archive.MAX_BYTES)
                    archive.unpack(to.with_name("archive.zip"), to)
                    return True
            except TransientError as error:
                if attempt == ATTEMPTS:
                    raise
                log.warning("%s", error)
            time.sleep(self.farm.site.patience.poll * (attempt < ATTEMPTS))
        return False

    def _place(self, staged: Path, folder: str, inspection: Inspection) -> None:
        new, target = staged / folder, self.store.root / folder
        target.parent.mkdir(exist_ok=True)
        if not target.exists():
            new.rename(target)
        elif seal_problems(target) or (target / MANIFEST).read_bytes() != (new / MANIFEST).read_bytes():
            inspection.reject(
                folder, f"Another folder of this name is in the store. Move {target} away, and pull again."
            )
            return
        self.store.keep(target)
