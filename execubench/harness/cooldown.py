"""The gate that lets a device cool before it is measured."""

import logging
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Literal

from execubench.engines.base import Clock
from execubench.schemas.job import Cooldown
from execubench.schemas.protocol import Protocol
from execubench.schemas.sample import SampleRecord

log = logging.getLogger(__name__)

STATUS = "thermal_status"
# A device has stopped cooling when no reading has fallen by more than this in a minute. A chip's reading jitters.
STEADY_S = 60
STEADY_FALL = {STATUS: 0, "skin_c": 0.2, "battery_c": 0.2, "soc_c": 1.0}
# How far over a limit a device may idle. Of 45 idle phones, the warmest was 2 C over, at status 1.
IDLE_EXCESS = {STATUS: 1, "skin_c": 4.0, "battery_c": 4.0, "soc_c": 4.0}
# How far over its idle reading a device counts as back there.
IDLE_TOLERANCE = {STATUS: 1, "skin_c": 0.5, "battery_c": 0.5, "soc_c": 2.0}

Readings = Mapping[str, float]
Outcome = Literal["cool", "idle", "timed_out"]


@dataclass
class CooldownGate:
    """One job's gate. It learns how warm the device idles, so that it waits to find that out only once."""

    read: Callable[[], SampleRecord]
    protocol: Protocol
    clock: Clock
    sleep: Callable[[float], None] = time.sleep
    idle: Readings | None = None
    """The readings of a device that idles over a limit."""
    idle_sample: SampleRecord | None = None
    """The first sample in which the device was cool or idle."""

    def wait(self) -> Cooldown:
        """Wait until the device is cool, or stops cooling. A sensor that falls silent keeps its last reading."""
        started_ns = self.clock()
        history: list[tuple[float, Readings]] = []
        readings: dict[str, float] = {}
        while True:
            sample = self.read()
            waited_s = (self.clock() - started_ns) / 1e9
            readings = readings | sample.model_dump(include=set(STEADY_FALL), exclude_none=True)
            if not readings:
                return Cooldown(started_ns=started_ns, waited_s=waited_s, outcome="no_sensor")
            history.append((waited_s, readings))
            if outcome := self._outcome(history):
                break
            if len(history) == 1:
                log.info("Waiting up to %.0f s for the device to cool", self.protocol.cooldown_limit_s)
            self.sleep(min(self.protocol.cooldown_limit_s - waited_s, self.protocol.heat_period_ms / 1000))
        if outcome == "timed_out":
            log.warning("The device did not cool. The requests that follow are flagged not_cooled.")
            return Cooldown(started_ns=started_ns, waited_s=waited_s, outcome=outcome)
        self.idle_sample = self.idle_sample or sample
        if outcome == "idle":
            self.idle = self.idle or readings
        return Cooldown(started_ns=started_ns, waited_s=waited_s, outcome=outcome, idle_sample_ns=sample.t_ns)

    def _outcome(self, history: list[tuple[float, Readings]]) -> Outcome | None:
        """Say how the wait ends, if it ends now."""
        waited_s, readings = history[-1]
        limits = heat_limits(readings, self.protocol)
        warm = [name for name, limit in limits.items() if readings[name] >= limit]
        if not warm:
            return "cool"
        if self.idle and all(readings[name] < self.idle.get(name, 0) + IDLE_TOLERANCE[name] for name in warm):
            return "idle"
        earlier = next((each for at_s, each in reversed(history) if waited_s - at_s >= STEADY_S), None)
        if earlier and all(earlier.get(name, 0) - readings[name] <= STEADY_FALL[name] for name in limits):
            is_near = all(readings[name] < limits[name] + IDLE_EXCESS[name] for name in warm)
            # A device that was cool or idle earlier in the job has been warmed since.
            return "idle" if is_near and not self.idle_sample else "timed_out"
        return "timed_out" if waited_s >= self.protocol.cooldown_limit_s else None


def heat_limits(readings: Readings, protocol: Protocol) -> dict[str, float]:
    """Return the values from which these readings count as warm.

    Status alone is not enough: a phone can lose most of its speed at status 0.
    """
    limits = {STATUS: 1, "skin_c": protocol.max_skin_c, "battery_c": protocol.max_battery_c}
    if "skin_c" not in readings:
        limits["soc_c"] = protocol.max_soc_c
    return {name: limit for name, limit in limits.items() if name in readings}
