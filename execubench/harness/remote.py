"""The harness on a Device Farm test host. Records go straight to the log folder, and the delivery note comes last."""

import logging
import os
import sys
import time
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path

from execubench.devices.adb.device import AdbDevice
from execubench.devices.base import Device, as_rehearsal
from execubench.devices.registry import open_device
from execubench.engines.execuserve.clean import clean_phone
from execubench.errors import ExecubenchError, in_words
from execubench.harness.comparison import run_comparison
from execubench.harness.download import download
from execubench.harness.job import OutOfTime, run_job
from execubench.harness.order import Errand, Order
from execubench.harness.time_limit import limited
from execubench.hashing import sha256_file
from execubench.schemas.farm import Delivery
from execubench.store.raw import PROBE
from execubench.store.records import write_record
from execubench.store.seal import MANIFEST, seal

log = logging.getLogger(__name__)

OURS = "execubench"
DELIVERY = "delivery.json"
DEVICE = "device.json"


@dataclass
class Visit:
    order: Order
    records: Path
    own_seconds: dict[str, float] = field(default_factory=lambda: defaultdict(float))
    failures: list[str] = field(default_factory=list)
    device: Device | None = None

    def work(self) -> None:
        with self._timed("probe"):
            self.device = open_device(self.order.device)
            self.device.probe()  # Before the download: a phone that is not there should cost no more.
        for file in self.order.downloads:
            download(file)
        for errand in self.order.errands:
            log.info("%s", errand.folder)
            self._run(errand, self.device)

    def deliver(self, why_not: str) -> None:
        with self._timed("sealing"):
            done = [errand.folder for errand in self.order.errands if (self.records / errand.folder).exists()]
            for folder in done:
                seal(self.records / folder)
        delivery = Delivery(
            run=self.order.origin.run,
            manifests={folder: sha256_file(self.records / folder / MANIFEST) for folder in done},
            not_done={errand.folder: why_not for errand in self.order.errands if errand.folder not in done},
            own_seconds=self.own_seconds,
        )
        write_record(self.records / DELIVERY, delivery)

    def _run(self, errand: Errand, device: Device) -> None:
        folder, origin = self.records / errand.folder, self.order.origin
        if errand.spec:
            (kit,) = errand.kits
            self.failures += filter(None, [run_job(errand.spec, folder, kit.files, device, kit.engine, origin).failure])
        elif errand.comparison:
            self.failures += filter(
                None, [run_comparison(errand.comparison, folder, errand.kits, device, origin).failure]
            )
        else:
            folder.mkdir(parents=True)
            record = device.probe(folder / PROBE)
            write_record(folder / DEVICE, as_rehearsal(record) if origin.rehearsal else record)
        with self._timed("sealing"):
            seal(folder)

    @contextmanager
    def _timed(self, name: str) -> Iterator[None]:
        started = time.monotonic()
        yield
        self.own_seconds[name] += time.monotonic() - started


def main() -> None:
    """Its arguments are the order's file and the time at which the test spec started."""
    logging.basicConfig(level=logging.INFO, format="%(asctime)s %(message)s")
    order = Order.model_validate_json(Path(sys.argv[1]).read_bytes())
    visit, elapsed_s = Visit(order, Path(os.environ["DEVICEFARM_LOG_DIR"], OURS)), time.time() - float(sys.argv[2])
    visit.records.mkdir(parents=True)
    visit.own_seconds["start"] = max(elapsed_s, 0)
    os.environ["EXECUBENCH_UNIT_SALT"] = order.unit_salt
    try:
        with limited(order.stop_after_s and order.stop_after_s - elapsed_s, visit.records):
            visit.work()
    except (Exception, OutOfTime) as error:  # noqa: BLE001
        why = str(error) if isinstance(error, OutOfTime) else in_words(error)
        visit.failures.append(visit.device.scrubbed(why) if visit.device else why)
    visit.deliver(next(reversed(visit.failures), "It was not reached."))
    if isinstance(visit.device, AdbDevice):
        with suppress(ExecubenchError):  # Files can survive to the phone's next customer.
            clean_phone(visit.device)
    sys.exit("\n".join(visit.failures) or 0)
