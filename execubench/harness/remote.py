"""The harness on a Device Farm test host. Records go straight to the log folder, and the delivery note comes last."""

import logging
import os
import shutil
import signal
import sys
import tempfile
import threading
import time
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path

from execubench.common.files import MIB
from execubench.common.hashing import sha256_file
from execubench.common.transfer import Pace, TooSlowError, TransferError, download
from execubench.devices.adb.device import AdbDevice
from execubench.devices.base import Device
from execubench.devices.registry import open_device
from execubench.engines.execuserve.app import clean_phone
from execubench.errors import ExecubenchError, in_words
from execubench.harness.assignments import Download, RunInstructions, run_assignment
from execubench.harness.job import OutOfTime
from execubench.schemas.farm import Delivery
from execubench.store.records import MANIFEST, seal, write_record

log = logging.getLogger(__name__)

OURS = "execubench"
DELIVERY = "delivery.json"
RETRY_DELAYS_S = (1, 5, 15)
# A sixth of the slowest download seen on a test host. Every second of it is billed.
PACE = Pace(silence_s=30, slowest_bytes_per_s=2 * MIB)
# Device Farm drops all of a job's files if they pass 1 GB.
MAX_RECORD_BYTES = 500 * MIB
LOOK_EVERY_S = 5
SIGNALS = (signal.SIGTERM, signal.SIGINT, signal.SIGHUP)


@dataclass
class RemoteRun:
    instructions: RunInstructions
    records: Path
    own_seconds: dict[str, float] = field(default_factory=lambda: defaultdict(float))
    failures: list[str] = field(default_factory=list)
    device: Device | None = None

    def work(self) -> None:
        with self._timed("probe"):
            self.device = open_device(self.instructions.device)
            self.device.probe()  # Before the download: a phone that is not there should cost no more.
        if self.instructions.downloads:  # Nor should one on which the engine can't run.
            with self._timed("self-test"):
                for setup in (setup for assignment in self.instructions.assignments for setup in assignment.setups):
                    setup.engine.prepare(self.device, Path(os.devnull))
        make_room_for(self.instructions.downloads, Path(tempfile.gettempdir()))
        for file in self.instructions.downloads:
            download_model(file)
        for assignment in self.instructions.assignments:
            log.info("%s", assignment.folder)
            folder = self.records / assignment.folder
            if failure := run_assignment(assignment, folder, self.device, self.instructions.origin):
                self.failures.append(failure)
            with self._timed("sealing"):
                seal(folder)

    def deliver(self, why_not: str) -> None:
        with self._timed("sealing"):
            folders = [assignment.folder for assignment in self.instructions.assignments]
            done = [folder for folder in folders if (self.records / folder).exists()]
            for folder in done:
                seal(self.records / folder)
        delivery = Delivery(
            run=self.instructions.origin.run,
            manifests={folder: sha256_file(self.records / folder / MANIFEST) for folder in done},
            not_done={folder: why_not for folder in folders if folder not in done},
            own_seconds=self.own_seconds,
        )
        write_record(self.records / DELIVERY, delivery)

    @contextmanager
    def _timed(self, name: str) -> Iterator[None]:
        started = time.monotonic()
        yield
        self.own_seconds[name] += time.monotonic() - started


def main() -> None:
    """Run a test package. The arguments are the instructions' file and the time at which the test spec started."""
    logging.basicConfig(level=logging.INFO, format="%(asctime)s %(message)s")
    instructions = RunInstructions.model_validate_json(Path(sys.argv[1]).read_bytes())
    remote_run = RemoteRun(instructions, Path(os.environ["DEVICEFARM_LOG_DIR"], OURS))
    elapsed_s = time.time() - float(sys.argv[2])
    remote_run.records.mkdir(parents=True)
    remote_run.own_seconds["start"] = max(elapsed_s, 0)
    os.environ["EXECUBENCH_UNIT_SALT"] = instructions.unit_salt
    try:
        with limited(instructions.stop_after_s and instructions.stop_after_s - elapsed_s, remote_run.records):
            remote_run.work()
    except (Exception, OutOfTime) as error:  # noqa: BLE001
        why = str(error) if isinstance(error, OutOfTime) else in_words(error)
        remote_run.failures.append(remote_run.device.scrubbed(why) if remote_run.device else why)
    remote_run.deliver(next(reversed(remote_run.failures), "It was not reached."))
    if isinstance(remote_run.device, AdbDevice):
        with suppress(ExecubenchError):  # Files can survive to the phone's next customer.
            clean_phone(remote_run.device)
    sys.exit("\n".join(remote_run.failures) or 0)


def make_room_for(downloads: Sequence[Download], temporary: Path) -> None:
    """Have the downloads' folders lie in a temporary one, which AWS promises a test may write to, if it has room."""
    if sum(file.bytes for file in downloads) > shutil.disk_usage(temporary).free:
        return
    for folder in {file.path.parent for file in downloads}:
        if not folder.exists():
            folder.parent.mkdir(parents=True, exist_ok=True)
            folder.symlink_to(tempfile.mkdtemp(dir=temporary), target_is_directory=True)


def download_model(file: Download) -> None:
    """Download a file and check its hash. A test host has no Prefect to retry for it."""
    name = file.path.name
    file.path.parent.mkdir(parents=True, exist_ok=True)
    for delay_s in (*RETRY_DELAYS_S, None):
        try:
            with file.path.open("wb") as kept:
                download(file.url, kept, file.bytes, PACE)
            break
        except TransferError as error:
            problem = f"The download of {name} to the test host failed ({error})."
            if delay_s is None or not error.transient or isinstance(error, TooSlowError):
                raise ExecubenchError(problem) from None
            log.warning("%s", problem)
            time.sleep(delay_s)
    if sha256_file(file.path) != file.sha256:
        raise ExecubenchError(f"{name} has another sha256 on the test host than the plan pinned.")


@contextmanager
def limited(seconds: float | None, records: Path) -> Iterator[None]:
    """End the block while there is still time to seal its records, by raising ``OutOfTime`` into it at most once.

    From then on, and after the block, signals are ignored.
    """
    reasons = ["Device Farm stopped the job."]
    done = threading.Event()
    deadline = time.monotonic() + (float("inf") if seconds is None else seconds)

    def stop(*_: object) -> None:
        if not done.is_set():
            done.set()
            raise OutOfTime(reasons[-1])

    def watch() -> None:
        while len(reasons) == 1 and not done.wait(min(LOOK_EVERY_S, max(deadline - time.monotonic(), 0))):
            if time.monotonic() >= deadline:
                reasons.append("The job reached its time limit.")
            elif _size(records) > MAX_RECORD_BYTES:
                reasons.append(f"The job's records passed {MAX_RECORD_BYTES // MIB} MiB.")
        signal.pthread_kill(threading.main_thread().ident or 0, signal.SIGTERM)

    for each in SIGNALS:
        signal.signal(each, stop)
    watcher = threading.Thread(target=watch, daemon=True)
    try:
        watcher.start()
        yield
    finally:
        done.set()
        watcher.join(LOOK_EVERY_S)


def _size(folder: Path) -> int:
    with suppress(FileNotFoundError):  # A draft can be renamed while it is looked at.
        return sum(file.stat().st_size for file in folder.rglob("*"))
    return 0
