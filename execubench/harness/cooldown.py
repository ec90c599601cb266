"""The gate that lets a device cool before it is measured."""

import logging
import time
from collections.abc import Callable

from execubench.engines.base import Clock
from execubench.schemas.job import Cooldown
from execubench.schemas.protocol import Protocol
from execubench.schemas.sample import SampleRecord

log = logging.getLogger(__name__)


def cool_down(
    read: Callable[[], SampleRecord], protocol: Protocol, clock: Clock, sleep: Callable[[float], None] = time.sleep
) -> Cooldown:
    """Wait until the device is cool. A sensor that read warm and then falls silent still counts as warm."""
    started = clock()
    verdicts = _cool_sensors(read(), protocol)
    if not verdicts:
        return Cooldown(started_ns=started, waited_s=(clock() - started) / 1e9, outcome="no_sensor")
    if not all(verdicts.values()):
        log.info("Waiting up to %.0f s for the device to cool", protocol.cooldown_limit_s)
    while (
        not (cool := all(verdicts.values())) and (left_s := protocol.cooldown_limit_s - (clock() - started) / 1e9) > 0
    ):
        sleep(min(left_s, protocol.heat_period_ms / 1000))
        verdicts |= _cool_sensors(read(), protocol)
    if not cool:
        log.warning("The device did not cool in time. The requests that follow are flagged not_cooled.")
    return Cooldown(started_ns=started, waited_s=(clock() - started) / 1e9, outcome="cool" if cool else "timed_out")


def heat_limits(protocol: Protocol) -> dict[str, float]:
    """Return the readings that count as warm.

    Status alone is not enough: a phone can lose most of its speed at status 0.
    """
    return {"thermal_status": 1, "skin_c": protocol.max_skin_c, "battery_c": protocol.max_battery_c}


def _cool_sensors(sample: SampleRecord, protocol: Protocol) -> dict[str, bool]:
    limits = heat_limits(protocol).items()
    return {name: reading < limit for name, limit in limits if (reading := getattr(sample, name)) is not None}
