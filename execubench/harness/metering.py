"""Reads a device's energy while it idles, and then while a sustained job runs."""

import logging
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from execubench.devices.base import Device, DeviceError, EnergyMeter, NoMeterError
from execubench.engines.requests import Clock
from execubench.harness.recorder import STOP_TIMEOUT_S, Sampler
from execubench.schemas.job import Meter
from execubench.schemas.sample import EnergyReading
from execubench.store.records import Journal, journal

log = logging.getLogger(__name__)

PERIOD_S = 0.5
# A battery's gauge averages over a second or so.
MIN_WINDOW_S = 10
MAX_IDLE_S = 60
TOO_SHORT = f"the job is under {MIN_WINDOW_S} s long. Run it for more minutes"


def idle_seconds(job_s: float) -> float:
    """Return how long the idle draw is read before a job of this length."""
    return 0 if job_s < MIN_WINDOW_S else min(max(job_s / 10, MIN_WINDOW_S), MAX_IDLE_S)


@contextmanager
def metering(
    device: Device, job_s: float, file: Path, sampler: Sampler, clock: Clock, is_rented: bool
) -> Iterator[Meter]:
    """Yield once the idle draw is read, and go on reading until the block ends.

    Raises:
        NoMeterError: It is plain from the start that there will be no energy.
    """
    if not (idle_s := idle_seconds(job_s)):
        raise NoMeterError(TOO_SHORT)
    with device.energy_meter(clock, is_rented) as meter, journal(file) as readings:
        stop = threading.Event()
        thread = threading.Thread(target=_poll, args=[meter, readings, clock, stop], daemon=True)
        thread.start()
        try:
            log.info("Reading the idle power for %.0f s", idle_s)
            start_ns = sampler.take("cooldown").t_ns
            time.sleep(idle_s)
            yield meter.meter.model_copy(update={"idle_ns": (start_ns, sampler.take("cooldown").t_ns)})
        finally:
            stop.set()
            thread.join(STOP_TIMEOUT_S)
        with suppress(DeviceError):  # The speeds still count. The analysis finds too few readings.
            for values in meter.finish():
                readings.append(EnergyReading(**values))


def _poll(meter: EnergyMeter, readings: Journal, clock: Clock, stop: threading.Event) -> None:
    while not stop.wait(PERIOD_S - clock() / 1e9 % PERIOD_S):
        with suppress(OSError, ValueError):  # One reading is lost.
            t_ns = clock()
            if values := meter.read():
                readings.append(EnergyReading(t_ns=t_ns, **values))
