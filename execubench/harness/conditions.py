"""What the state of a device means for a job: the caveats, and the clock that counts."""

from collections.abc import Iterator

from execubench.schemas.device import DeviceRecord
from execubench.schemas.job import Conditions
from execubench.schemas.sample import Clock, SampleRecord


def state_caveats(conditions: Conditions, device: DeviceRecord) -> Iterator[str]:
    if conditions.screen == "off" and conditions.power == "battery":
        yield (
            "The phone was on battery with its screen off, and may have slept during requests. "
            "Plug it in, or keep its screen on."
        )
    elif conditions.screen == "off":
        yield "The phone's screen was off. Some phones run slower then."
    elif conditions.power == "battery" and not device.is_phone:
        yield "The machine was on battery."
    if conditions.low_power_mode:
        yield "Low Power Mode was on."
    if device.clock_domains and conditions.clock_domains:
        fastest = device.clock_domains[0]
        if fastest.name not in conditions.clock_domains:
            cpus = ", ".join(map(str, fastest.cpus))
            yield f"The system kept the engine off its fastest cores (CPU {cpus}). Clocks are those of the others."


def ceiling_share(sample: SampleRecord, conditions: Conditions) -> float | None:
    """Return the ceiling of the fastest cores' clock, as a share of their top clock."""
    clock = fastest_clock(sample, conditions)
    if clock and clock.ceiling_khz and clock.hardware_max_khz:
        return clock.ceiling_khz / clock.hardware_max_khz
    return None


def fastest_clock(sample: SampleRecord, conditions: Conditions) -> Clock | None:
    allowed = conditions.clock_domains
    clocks = [clock for clock in sample.clocks or () if not allowed or clock.domain in allowed]
    return max(clocks, key=lambda clock: clock.hardware_max_khz or 0, default=None)
