"""Judges what one job delivered, before any of it reaches the store."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

from pydantic import ValidationError

from execubench.analysis.compare.rows import comparison_problems
from execubench.analysis.validate import raw_problems
from execubench.common.hashing import sha256_file
from execubench.common.privacy import identifier_problems
from execubench.errors import EvidenceError
from execubench.harness.assignments import DEVICE
from execubench.harness.pairs import RECORD
from execubench.harness.remote import DELIVERY
from execubench.schemas.comparison import ComparisonRecord
from execubench.schemas.device import DeviceRecord
from execubench.schemas.farm import Delivery, Shard
from execubench.store.raw import RawJob, salvage
from execubench.store.records import read_record
from execubench.store.seal import MANIFEST, is_sealed, seal_problems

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
