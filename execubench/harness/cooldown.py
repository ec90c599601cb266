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
    started = clock()
    cool = _is_cool(read(), protocol)
    if cool is False:
        log.info("Waiting up to %.0f s for the device to cool", protocol.cooldown_limit_s)
    while cool is False and (left_s := protocol.cooldown_limit_s - (clock() - started) / 1e9) > 0:
        sleep(min(left_s, protocol.heat_period_ms / 1000))
        cool = _is_cool(read(), protocol)
    waited_s = (clock() - started) / 1e9
    if cool is False:
        log.warning("The device did not cool in time. The requests that follow are flagged not_cooled.")
    if cool is None:
        return Cooldown(started_ns=started, waited_s=waited_s, outcome="no_sensor")
    return Cooldown(started_ns=started, waited_s=waited_s, outcome="cool" if cool else "timed_out")


def _is_cool(sample: SampleRecord, protocol: Protocol) -> bool | None:
    """Status alone is not enough: a phone can lose most of its speed at status 0."""
    limits = [
        (sample.thermal_status, 1),
        (sample.skin_c, protocol.max_skin_c),
        (sample.battery_c, protocol.max_battery_c),
    ]
    verdicts = [reading < limit for reading, limit in limits if reading is not None]
    return all(verdicts) if verdicts else None
