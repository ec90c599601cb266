"""Adds phones to a store, from folders of dumps."""

import logging
from collections.abc import Iterable
from pathlib import Path

from execubench.devices.android.dumps import dump_folders, read_dumps
from execubench.devices.android.record import MOMENTARY, device_record
from execubench.devices.phones import records_folder
from execubench.errors import EvidenceError, ExecubenchError
from execubench.schemas.device import DeviceRecord
from execubench.store.opening import open_store
from execubench.store.records import read_record, write_record

log = logging.getLogger(__name__)


def build_records(roots: Iterable[Path], store: Path) -> list[DeviceRecord]:
    """Build and keep a record for each folder. Nothing is written unless every folder gives one."""
    folders = {folder.resolve(): folder for root in roots for folder in dump_folders(root)}
    records = [_record_of(folder) for folder in folders.values()]
    for record in records:
        keep_record(record, store)
    return records


def keep_record(record: DeviceRecord, store: Path) -> None:
    records_folder(store).mkdir(parents=True, exist_ok=True)
    path = record_path(store, record)
    if changed := _changed_facts(path, record):
        log.warning("Replacing the record of %s, which differed in: %s", record.id, ", ".join(changed))
    write_record(path, record)
    open_store(store).share(path)


def record_path(store: Path, record: DeviceRecord) -> Path:
    return records_folder(store) / f"{record.id}.json"


def _record_of(folder: Path) -> DeviceRecord:
    record = device_record(read_dumps(folder))
    if not record.cores and all(fact.value is None for fact in record.facts.values()):
        raise ExecubenchError(
            f"The dumps in {folder} say nothing of a phone. If they hold an error of adb, take them again "
            "with `execubench devices probe`."
        )
    if record.facts["fingerprint"].value is None:
        log.warning("%s has no getprop dump with ro.build.fingerprint, so its id stands for no firmware", folder)
    if record.facts["arm64_userspace"].value is False:
        log.warning("The system in %s can't run arm64 programs", folder)
    return record


def _changed_facts(path: Path, record: DeviceRecord) -> list[str]:
    """List the facts in which a record differs from the stored one.

    One id can have several sizes of RAM, and later dumps can be fewer.
    """
    try:
        before = read_record(path, DeviceRecord).facts
    except EvidenceError:
        return []
    known = {name: fact.value for name, fact in before.items() if fact.value is not None and name not in MOMENTARY}
    return [name for name, fact in record.facts.items() if known.get(name, fact.value) != fact.value]
