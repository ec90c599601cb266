"""Brings a run's evidence into a store. Nothing is put in place before it is checked, and PASSED proves nothing."""

import tempfile
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

from execubench.common.text import slug
from execubench.devicefarm.aws.api import Farm, Json
from execubench.devicefarm.aws.site import Site, masked
from execubench.devicefarm.budget.ledger import LedgerFile
from execubench.devicefarm.pull import archive
from execubench.devicefarm.pull.evidence import Inspection, inspect_delivery
from execubench.errors import EvidenceError, ExecubenchError, TransientError
from execubench.schemas.farm import PullReport, Shard
from execubench.store.base import Store
from execubench.store.records import write_record
from execubench.store.seal import MANIFEST, seal_problems

SHORT_MINUTES = 2
NEVER_RAN = {
    "SKIPPED": "Device Farm skipped the job",
    "ERRORED": "Device Farm had an error of its own, and the job gave no files",
    "STOPPED": "The job was stopped, and Device Farm lists no files of it",
}


def pull_run(farm: Farm, arn: str, store: Store, claims: Sequence[Shard] | None, last_attempt: bool) -> PullReport:
    """Pull a run, and keep a report of it in pulls/.

    Without the ledger's claims, the run's own delivery note says what to expect. A fault that may pass is raised,
    unless this is the last attempt: then it goes into the report.
    """
    run = farm.call("get_run", arn=arn)["run"]
    if run.get("status") != "COMPLETED":
        raise EvidenceError(f"The run is still {run.get('status')}. Pull it once it has ended.")
    pull = _Pull(farm, store, run, claims, last_attempt)
    jobs = farm.listed("list_jobs", "jobs", arn=arn)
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


@dataclass(frozen=True)
class RunByArn:
    """A run to pull by hand. If the store's ledger knows it, what the ledger ordered is expected."""

    site: Site
    arn: str = field(repr=False)
    store: Store

    @property
    def label(self) -> str:
        """The end of its ARN, whose start holds the account's number."""
        return f"run {slug(self.arn.rpartition('/')[2][-12:])}"

    def pull(self, last_attempt: bool) -> PullReport:
        runs = LedgerFile(self.store, self.site.rehearsal).read().runs.values()
        claims = next((run.claims for run in runs if run.arn == self.arn), None)
        return pull_run(Farm(self.site), self.arn, self.store, claims, last_attempt)


def report_path(store: Store, run: str) -> Path:
    return store.root / "pulls" / f"{slug(run[:-12])}-{slug(run[-12:])}.json"


def _message(record: Json) -> str:
    return masked(record.get("message") or "no reason is given.")


@dataclass
class _Pull:
    farm: Farm
    store: Store
    run: Json
    claims: Sequence[Shard] | None
    last_attempt: bool
    kept: list[str] = field(default_factory=list)
    missing: dict[str, str] = field(default_factory=dict)
    own_seconds: dict[str, float] = field(default_factory=dict)
    final: bool = True

    def job(self, job: Json, label: str) -> None:
        (staging := self.store.root / "pulls").mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=staging, prefix=".staging-") as name:
            staged = Path(name, "unpacked")
            result = job.get("result")
            try:
                found = self._fetch(job, staged)
            except ExecubenchError as error:
                if isinstance(error, TransientError) and not self.last_attempt:
                    raise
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
        lacking = {shard.folder: cause for shard in self.claims or () if shard.folder not in self.kept}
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
        """Download and unpack a job's archive. Return False if none is listed, even at the last attempt."""
        listed = self.farm.listed("list_artifacts", "artifacts", arn=job["arn"], type="FILE")
        urls = [each["url"] for each in listed if each.get("type") == "CUSTOMER_ARTIFACT"]
        if len(urls) > 1:
            raise EvidenceError(f"The job has {len(urls)} archives, and should have one.")
        if not urls:
            if self.last_attempt:
                return False
            raise TransientError("Device Farm lists no files of the job yet.")
        downloaded = to.with_name("archive.zip")
        archive.download_archive(urls[0], downloaded)
        archive.unpack(downloaded, to)
        return True

    def _place(self, staged: Path, folder: str, inspection: Inspection) -> None:
        new = staged / folder
        target = self.store.folder(folder)
        target.parent.mkdir(exist_ok=True)
        if not target.exists():
            new.rename(target)
        elif seal_problems(target) or (target / MANIFEST).read_bytes() != (new / MANIFEST).read_bytes():
            inspection.reject(
                folder, f"Another folder of this name is in the store. Move {target} away, and pull again."
            )
            return
        self.store.seal(target)
