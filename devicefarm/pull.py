"""Brings a run's evidence into a store. Nothing is put in place before it is checked, and PASSED proves nothing."""

import re
import shutil
import stat
import tempfile
import zipfile
import zlib
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

from pydantic import ValidationError

from execubench.analysis.stages import raw_problems
from execubench.common.files import MIB
from execubench.common.hashing import sha256_file
from execubench.common.text import identifier_problems, slug
from execubench.common.transfer import TooLargeError, TransferError, download
from execubench.compare.rows import comparison_problems
from execubench.devicefarm.aws.api import Farm, Json
from execubench.devicefarm.aws.site import Site, masked
from execubench.devicefarm.aws.uploads import PACE
from execubench.devicefarm.budget.ledger import LedgerFile
from execubench.errors import EvidenceError, ExecubenchError, TransientError
from execubench.harness.assignments import DEVICE
from execubench.harness.pairs import RECORD
from execubench.harness.remote import DELIVERY, OURS
from execubench.schemas.device import DeviceRecord
from execubench.schemas.farm import Delivery, PullReport, Shard
from execubench.schemas.pairs import ComparisonRecord
from execubench.store.base import Store
from execubench.store.raw import RawJob, salvage
from execubench.store.records import MANIFEST, is_sealed, read_record, seal_problems, write_record

SHORT_MINUTES = 2
NEVER_RAN = {
    "SKIPPED": "Device Farm skipped the job",
    "ERRORED": "Device Farm had an error of its own, and the job gave no files",
    "STOPPED": "The job was stopped, and Device Farm lists no files of it",
}

# Device Farm keeps no more than 1 GB.
MAX_BYTES = 1024 * MIB
MAX_MEMBERS = 20_000
MAX_DEPTH = 12
# The log folder is named by its variable, unexpanded.
INSIDE = re.compile(rf"Host_Machine_Files/(?:[^/]*/)*?{OURS}/(.+)")

KINDS = ("raw", "comparisons", "probes")
NO_NOTE = (
    "The harness left no delivery note, so it was killed or never started. See the job's `Test spec output` in AWS."
)


@dataclass
class Inspection:
    sound: list[str] = field(default_factory=list)
    missing: dict[str, str] = field(default_factory=dict)
    final: bool = True
    own_seconds: dict[str, float] = field(default_factory=dict)

    @classmethod
    def refused(cls, what: str, why: str) -> "Inspection":
        return cls(missing={what: why}, final=False)

    def reject(self, folder: str, why: str) -> None:
        self.sound = [each for each in self.sound if each != folder]
        self.missing[folder] = why
        self.final = False


def inspect_delivery(staged: Path, run: str, claims: Sequence[Shard] | None, passed: bool, label: str) -> Inspection:
    ordered = None if claims is None else {shard.folder: shard for shard in claims}
    if not (staged / DELIVERY).exists():
        if passed:
            return Inspection.refused(label, "Device Farm says PASSED, but the archive has no delivery note.")
        return _of_killed_job(staged, ordered, label)
    try:
        delivery = read_record(staged / DELIVERY, Delivery)
    except EvidenceError as error:
        return Inspection.refused(label, _relative(error, staged))
    if delivery.run != run or (ordered is not None and ordered.keys() != {*delivery.manifests, *delivery.not_done}):
        return Inspection.refused(label, "The archive's delivery note is for other work than this run's.")
    found = Inspection(missing=dict(delivery.not_done), own_seconds=dict(delivery.own_seconds))
    for folder, sha256 in delivery.manifests.items():
        if not is_sealed(staged / folder) or sha256_file(staged / folder / MANIFEST) != sha256:
            found.reject(folder, "The archive lacks its manifest, or has another than the delivery note names.")
        else:
            _judge(staged, folder, (ordered or {}).get(folder), found)
    return found


def _of_killed_job(staged: Path, ordered: dict[str, Shard] | None, label: str) -> Inspection:
    """Inspect the files of a job that left no delivery note.

    Each folder that was sealed in time stands by its own manifest. The one under way is kept as partial.
    """
    found = Inspection(missing={label: NO_NOTE})
    for path in sorted(path for kind in KINDS for path in staged.glob(f"{kind}/*/")):
        folder = path.relative_to(staged).as_posix()
        if ordered is not None and folder not in ordered:
            continue
        try:
            if not is_sealed(path) and path.parent.name == "raw":
                salvage(path)
        except (EvidenceError, ValidationError) as error:
            found.missing[folder] = _relative(error, staged)
        if is_sealed(path):
            _judge(staged, folder, (ordered or {}).get(folder), found)
    return found


def _judge(staged: Path, folder: str, shard: Shard | None, found: Inspection) -> None:
    path = staged / folder
    try:
        if problems := identifier_problems(path) or seal_problems(path):
            raise EvidenceError(problems[0])
        failure = {"raw": _job, "comparisons": _comparison, "probes": _probe}[path.parent.name](path, shard)
    except EvidenceError as error:
        return found.reject(folder, _relative(error, staged))
    found.sound.append(folder)
    if failure:
        found.missing[folder] = failure
    return None


def _job(path: Path, shard: Shard | None) -> str | None:
    """Check a job's folder, and return why the job did not run to its end, if it did not."""
    if problems := raw_problems(raw := RawJob(path)):
        raise EvidenceError(problems[0])
    spec = raw.job.spec
    if not raw.job.farm or (shard and (spec.part and spec.part.of, spec.replicate) != (shard.work, shard.replicate)):
        raise EvidenceError("It is not the job that was ordered.")
    return raw.job.failure


def _comparison(path: Path, shard: Shard | None) -> str | None:
    if problems := comparison_problems(path):
        raise EvidenceError(problems[0])
    record = read_record(path / RECORD, ComparisonRecord)
    if shard and (record.spec.work_key(), record.spec.replicate) != (shard.work, shard.replicate):
        raise EvidenceError("It is not the comparison that was ordered.")
    return record.failure


def _probe(path: Path, _claim: Shard | None) -> str | None:
    if not (path / DEVICE).exists():
        return "The probe did not finish."
    read_record(path / DEVICE, DeviceRecord)
    return None


def _relative(error: Exception, staged: Path) -> str:
    return str(error).replace(f"{staged}/", "")[:500]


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
        _download(urls[0], downloaded)
        _unpack(downloaded, to)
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


def _download(url: str, to: Path) -> None:
    try:
        with to.open("wb") as file:
            download(url, file, MAX_BYTES, PACE)
    except TooLargeError:
        raise EvidenceError(f"The archive is over {MAX_BYTES // MIB:,} MiB, which no job writes.") from None
    except TransferError as error:  # An address that has expired gives 400 or 403, and is listed anew.
        raise TransientError(f"The download from AWS failed ({error}).") from None


def _unpack(archive_file: Path, to: Path) -> None:
    """Unpack only what the harness wrote. An archive with one odd member is not trusted at all."""
    try:
        with zipfile.ZipFile(archive_file) as archive:
            members = archive.infolist()
            _require_plain(members)
            to.mkdir()
            for member in members:
                if not member.is_dir() and (inside := INSIDE.fullmatch(member.filename)):
                    (target := to / inside[1]).parent.mkdir(parents=True, exist_ok=True)
                    # zipfile gives no more than the size that a member states, and checks its CRC.
                    with archive.open(member) as source, target.open("xb") as kept:
                        shutil.copyfileobj(source, kept)
    except (zipfile.BadZipFile, zlib.error, EOFError, ValueError):
        raise TransientError("The archive is cut short or damaged.") from None
    except (FileExistsError, NotADirectoryError, RuntimeError):  # The last is for encryption or unknown compression.
        raise EvidenceError("The archive has members that clash, or that can't be read.") from None


def _require_plain(members: list[zipfile.ZipInfo]) -> None:
    if len(members) > MAX_MEMBERS or sum(member.file_size for member in members) > MAX_BYTES:
        raise EvidenceError(
            f"The archive has over {MAX_MEMBERS:,} members or {MAX_BYTES // MIB:,} MiB, which no job writes."
        )
    for member in members:
        parts = member.orig_filename.removesuffix("/").split("/")
        odd_name = len(parts) > MAX_DEPTH or any(part in ("", ".", "..") or len(part) > 240 for part in parts)
        odd_kind = stat.S_IFMT(member.external_attr >> 16) not in (0, stat.S_IFREG, stat.S_IFDIR)
        if odd_name or odd_kind or re.search(r"[\\\x00-\x1f]|^\w:", member.orig_filename):
            raise EvidenceError(f"The archive's member {member.orig_filename[:100]!r} is no plain file in its folder.")
