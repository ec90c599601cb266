"""Finds the stored comparisons that need not run again."""

from contextlib import suppress
from pathlib import Path

from execubench.analysis.intervals import in_sweep_of
from execubench.common.text import slug
from execubench.errors import EvidenceError
from execubench.harness.measurement import is_spoiled
from execubench.harness.pairs import RECORD, is_settled, launches_in, transient_failure
from execubench.plans.units import reuses_contended
from execubench.schemas.comparison import SIDES, ComparisonRecord, ComparisonSpec
from execubench.store.base import Store
from execubench.store.records import read_record

KIND = "comparisons"


def stored(spec: ComparisonSpec, store: Store) -> dict[int, str]:
    """Return the folder of each replicate that answers for this comparison.

    One that was measured in a sweep of another size counts too, unless this sweep's wider intervals need more launches.
    """
    found = {}
    for key in [*_keys_in_other_sweeps(spec, store), spec.work_key()]:  # The later folder wins.
        for folder in store.sound_folders(KIND, key):
            with suppress(EvidenceError):
                record = read_record(folder / RECORD, ComparisonRecord)
                if record.spec.work_key() == key and _answers(record, folder, spec):
                    found[record.spec.replicate] = f"{KIND}/{folder.name}"
    return found


def _keys_in_other_sweeps(spec: ComparisonSpec, store: Store) -> list[str]:
    """Return the keys that this comparison would have in the other sweeps that measured its model."""
    prefix = f"{slug(spec.arms[0].launch.model.name)}-"
    designs = {}
    for folder in store.folders(KIND, prefix):
        with suppress(EvidenceError):
            design = read_record(folder / RECORD, ComparisonRecord).spec.design
            if design != spec.design and design == in_sweep_of(design.comparisons, spec.design):
                designs[design.comparisons] = design
    return [spec.model_copy(update={"design": design}).work_key() for design in designs.values()]


def _answers(record: ComparisonRecord, folder: Path, spec: ComparisonSpec) -> bool:
    """Say whether a stored comparison is a result under this spec's design and thresholds."""
    design = spec.design
    if record.state == "interrupted":  # A paid one that reached a look before its time ran out counts.
        launch_count = len(list(folder.glob("[0-9]*/")))
        return bool(record.farm) and launch_count > 2 * min(design.critical_t)
    if record.state != "complete":
        return False
    a, b = (launches_in(folder, side, spec.arms[0].launch.protocol.thresholds) for side in SIDES)
    if any(launch.error for launch in (*a, *b)):
        return transient_failure(a, b) is None
    spoiled = sum(is_spoiled(launch.raw) for launch in (*a, *b))
    if 2 * spoiled > len(a) + len(b) and not reuses_contended():
        return False
    return is_settled(a, b, design)
