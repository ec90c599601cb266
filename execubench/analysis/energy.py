"""From a meter's readings to power. Whatever puts them in doubt makes it unknown, with the reason and what to do."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import pairwise
from statistics import fmean, median

from execubench.common.hashing import sha256_json
from execubench.schemas.job import Meter
from execubench.schemas.sample import EnergyReading

Span = tuple[int, int]
Readings = Sequence[EnergyReading]

MIN_READINGS = 10
# Of a window, the share that its readings must span.
MIN_COVERAGE = 0.7
# A gauge still shows the warm-ups in the first part of the idle window.
IDLE_SETTLING = 0.1
MIN_STEPS = 20
MIN_ONE_SIGN = 0.9
# A phone under load draws between these, in mA. So a typical reading is either that, or a thousand times as much.
LEAST_MA, MOST_MA = 20, 12_000
# Between the charge that the current adds up to and the counter's, besides two of its steps.
COUNTER_TOLERANCE = 0.25
# Over this, the voltage is that of both cells already.
ONE_CELL_MV = 5500
# A counter that seems to have wrapped at more power than this was reset.
MAX_MW = 2_000_000
NS_PER_HOUR = 3600e9
AGAIN = "Measure a fresh job"


class UnknownEnergyError(Exception):
    """Its text is the reason."""


@dataclass(frozen=True)
class Power:
    mw: float
    idle_mw: float | None
    """None from a charge counter, which moves too little while the phone idles."""
    source: str
    scope: str
    """Equal only where the same parts of a device are measured."""


def power_of(meter: Meter, readings: Readings, load: Span) -> Power:
    """Return the mean power over a span, and over the meter's idle one."""
    assert meter.idle_ns
    start_ns, end_ns = meter.idle_ns
    idle = (start_ns + round(IDLE_SETTLING * (end_ns - start_ns)), end_ns)
    if len({each.screen for each in readings if each.screen}) > 1:
        raise UnknownEnergyError(f"the screen went on or off. Leave the phone alone. {AGAIN}")
    if meter.source == "battery":
        power = _from_battery(meter, readings, load, idle)
    else:
        busy, quiet = (_within(readings, span, lambda each: each.counters_uj) for span in (load, idle))
        names = sorted(busy[0].counters_uj or ())
        source = "RAPL" if meter.source == "rapl" else f"the rails {', '.join(names)}"
        scope = "package" if meter.source == "rapl" else f"rails-{sha256_json(names)[:4]}"
        power = Power(_counters_mw(meter, busy), _counters_mw(meter, quiet), source, scope)
    if power.idle_mw is not None and power.mw <= power.idle_mw:
        raise UnknownEnergyError(
            "the job drew no more than the idle device. Give it more work, or close other programs"
        )
    return power


def battery_share(readings: Readings, load: Span) -> float:
    """Return the share of a full battery that was drawn over a span."""
    _require_discharge(readings)
    drawn_uah = _discharge(readings, load).mean_ma * 1000 * (load[1] - load[0]) / NS_PER_HOUR
    capacities = [each.charge_uah / each.level for each in readings if each.charge_uah and each.level]
    if not capacities:
        raise UnknownEnergyError("the phone does not say how much charge its battery holds")
    return drawn_uah / median(capacities)


def _within(readings: Readings, span: Span, value: Callable[[EnergyReading], object]) -> list[EnergyReading]:
    found = [each for each in readings if span[0] <= each.t_ns < span[1] and value(each) is not None]
    if len(found) < MIN_READINGS or found[-1].t_ns - found[0].t_ns < MIN_COVERAGE * (span[1] - span[0]):
        raise UnknownEnergyError(f"the meter gave under {MIN_READINGS} readings, or stopped. {AGAIN}")
    return found


def _counters_mw(meter: Meter, readings: Readings) -> float:
    total_uj = 0
    for earlier, later in pairwise(readings):
        before, after = earlier.counters_uj or {}, later.counters_uj or {}
        steps = [after.get(name, 0) - count for name, count in before.items()]
        wraps = [(meter.wraps_uj or {}).get(name, 0) for name in before]
        steps = [step + wrap * (step < 0) for step, wrap in zip(steps, wraps, strict=True)]
        if min(steps, default=-1) < 0 or 1e6 * sum(steps) > MAX_MW * max(later.t_ns - earlier.t_ns, 1):
            raise UnknownEnergyError(f"an energy counter was reset. {AGAIN}")
        total_uj += sum(steps)
    if not total_uj:
        raise UnknownEnergyError("the energy counters stand still, so this device does not keep them")
    return 1e6 * total_uj / (readings[-1].t_ns - readings[0].t_ns)


@dataclass(frozen=True)
class _Discharge:
    mean_ma: float
    ma_for_each: float | None
    """What one of the phone's units of current is in mA of discharge. None if the mean is from the counter."""


def _from_battery(meter: Meter, readings: Readings, load: Span, idle: Span) -> Power:
    _require_discharge(readings)
    discharge = _discharge(readings, load)

    def volts(each: EnergyReading) -> float:
        voltage_mv = each.voltage_mv or 0
        return voltage_mv / 1000 * (meter.cells or 1 if voltage_mv < ONE_CELL_MV else 1)

    if (scale := discharge.ma_for_each) is None:
        mean_volts = fmean(map(volts, _within(readings, load, lambda each: each.voltage_mv)))
        return Power(discharge.mean_ma * mean_volts, None, "the battery's charge counter", "battery")
    busy, quiet = (
        _time_mean(
            _within(readings, span, lambda each: each.voltage_mv and each.current),
            lambda each: scale * (each.current or 0) * volts(each),
        )
        for span in (load, idle)
    )
    if quiet <= 0:
        raise UnknownEnergyError("the current had the other sign while the phone idled. Unplug its charger")
    return Power(busy, quiet, f"the battery's current, from {meter.current_from}", "battery")


def _require_discharge(readings: Readings) -> None:
    if any(each.is_frozen for each in readings):
        raise UnknownEnergyError("the battery's reports were frozen. Run `adb shell dumpsys battery reset`")
    if any(each.is_powered for each in readings):
        raise UnknownEnergyError("the phone was on a charger. Unplug it, and use adb over Wi-Fi")


def _discharge(readings: Readings, load: Span) -> _Discharge:
    counted = [each for each in readings if load[0] <= each.t_ns <= load[1] and each.charge_uah]
    steps = [(b.t_ns, (a.charge_uah or 0) - (b.charge_uah or 0)) for a, b in pairwise(counted)]
    steps = [(t_ns, uah) for t_ns, uah in steps if uah]
    drawn_uah = sum(uah for _, uah in steps)
    if drawn_uah < 0:
        raise UnknownEnergyError("the charge counter rose, so the phone was charging, or the counter was reset")
    if len({each.current for each in readings if each.current is not None}) < 3:
        return _from_counter(steps)
    busy = _within(readings, load, lambda each: each.current)
    scale = _ma_for_each([each.current or 0 for each in busy])
    mean_ma = _time_mean(busy, lambda each: scale * (each.current or 0))
    if steps:
        by_current_uah = 1000 * mean_ma * (counted[-1].t_ns - counted[0].t_ns) / NS_PER_HOUR
        if abs(by_current_uah - drawn_uah) > COUNTER_TOLERANCE * drawn_uah + 2 * min(abs(uah) for _, uah in steps):
            raise UnknownEnergyError("the battery's current and its charge counter disagree. Use a phone with rails")
    return _Discharge(mean_ma, scale)


def _from_counter(steps: Sequence[tuple[int, int]]) -> _Discharge:
    """Go from the first step to the last, since the counter is right only as it moves."""
    if len(steps) <= MIN_STEPS:
        raise UnknownEnergyError(
            f"the current is hidden or stands still, and the charge counter moved under {MIN_STEPS} steps. "
            "Run it for more minutes"
        )
    drawn_uah = [uah for _, uah in steps[1:]]
    if max(map(abs, drawn_uah)) > MIN_STEPS * median(drawn_uah):
        raise UnknownEnergyError(f"the charge counter was reset. {AGAIN}")
    return _Discharge(sum(drawn_uah) / 1000 / ((steps[-1][0] - steps[0][0]) / NS_PER_HOUR), None)


def _ma_for_each(currents: Sequence[int]) -> float:
    """Learn the unit and the sign from a phone that discharges under load. Neither follows from its maker."""
    typical = median(currents)
    sign = 1 if typical > 0 else -1
    if sum(sign * each > 0 for each in currents) < MIN_ONE_SIGN * len(currents):
        raise UnknownEnergyError("the current changes its sign, as on a charger. Unplug it, and use adb over Wi-Fi")
    for unit_ma in (1, 0.001):
        if LEAST_MA <= abs(typical) * unit_ma <= MOST_MA:
            return sign * unit_ma
    raise UnknownEnergyError(f"a current of {typical:,.0f} fits neither mA nor uA. Use a phone with rails")


def _time_mean(readings: Readings, value: Callable[[EnergyReading], float]) -> float:
    area = sum((value(a) + value(b)) / 2 * (b.t_ns - a.t_ns) for a, b in pairwise(readings))
    return area / (readings[-1].t_ns - readings[0].t_ns)
