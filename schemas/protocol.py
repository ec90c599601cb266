"""How a job measures, and the thresholds by which its records are judged."""

from typing import Annotated, Any, Literal

from pydantic import Field

from execubench.schemas.base import AnyCase, Celsius, Count, Duration, Model

MEASUREMENT_VERSION = 4
"""Stands for the harness, the server and the runners in a job's key. docs/contributing.md says when to raise it."""

Share = Annotated[float, Field(ge=0, le=1)]
Period = Annotated[int, Field(ge=10, le=60_000)]

# The values of release 0.2. A protocol's hash is of its differences from these, so they must never change, whatever
# becomes of the defaults. A setting that is not listed counts unless it is null.
BASELINE: dict[str, Any] = {
    "warmups": 3,
    "cooldown": "each",
    "cooldown_limit_s": 300,
    "fixed_performance": False,
    "max_skin_c": 35,
    "max_battery_c": 35,
    "max_soc_c": 70,
    "sample_period_ms": 250,
    "heat_period_ms": 1000,
    "cache_mode": "conversation",
    "request_timeout_s": 600,
    "seed": 0,
    "min_prefill_ms": 50,
    "min_decode_ms": 250,
    "min_decode_steps": 16,
    "clock_tolerance_ms": 5,
    "clock_tolerance_share": 0.01,
    "clock_drop_share": 0.15,
    "clock_capped_share": 0.15,
    "contended_wait_share": 0.15,
    "contended_load_share": 0.6,
}


class Procedure(Model):
    """What the harness does. Results taken under different procedures never pool."""

    warmups: Annotated[int, Field(ge=0, le=100)] = 3
    """Requests that are sent first and left out of every figure."""
    cooldown: Annotated[Literal["each", "once", "never"], AnyCase] = "each"
    """Cool down before each repetition of the speed workload, once a job (sustained speed), or never."""
    cooldown_limit_s: Duration = 300.0
    """The longest wait for a device to cool."""
    fixed_performance: bool = False
    """Hold Android's fixed-performance mode during the job."""
    max_skin_c: Celsius = 35.0
    max_battery_c: Celsius = 35.0
    max_soc_c: Celsius = 70.0
    """The chip's limit. It counts only on a device with no skin sensor."""
    sample_period_ms: Period | None = 250
    """How often memory and clocks are read. With null, they are read only at both ends of a request."""
    heat_period_ms: Period = 1000
    cache_mode: Annotated[Literal["conversation", "off"], AnyCase] = "conversation"
    """Whether the later turns of a conversation reuse the KV cache. A first turn never does."""
    request_timeout_s: Annotated[float, Field(gt=0, le=86_400)] = 600.0
    killed_after_minutes: Annotated[int, Field(ge=5, le=150)] | None = None
    """An experiment for Device Farm: give the job this time limit, and let the service end it."""
    seed: Count = 0
    """Seeds the choice of rows and the generated tasks."""


class TimingThresholds(Model):
    """Which times count. A comparison decides by these when to stop, so they are in its key."""

    min_prefill_ms: Duration = 50.0
    """With a millisecond clock, a shorter prefill gives no rate."""
    min_decode_ms: Duration = 250.0
    """With a millisecond clock, a shorter decode gives no rate."""
    min_decode_steps: Count = 16
    """With a millisecond clock, fewer steps give no rate."""
    clock_tolerance_ms: Duration = 5.0
    """The runner's clock and the monotonic one may differ by this, plus clock_tolerance_share of the stage."""
    clock_tolerance_share: Share = 0.01


class Thresholds(TimingThresholds):
    """How the analysis judges a job's records. They change nothing that a job does, and are not in its key."""

    clock_drop_share: Share = 0.15
    clock_capped_share: Share = 0.15
    contended_wait_share: Share = 0.15
    """A request is contended if other processes ran, and the engine waited for a core this much of its time."""
    contended_load_share: Share = 0.6
    """Or if they took this much of all the cores."""


class Protocol(Thresholds, Procedure):
    @property
    def thresholds(self) -> Thresholds:
        return Thresholds(**self.model_dump(include=set(Thresholds.model_fields)))

    def differences(self, part: type[Model]) -> dict[str, Any]:
        """Return those values of one of its parts that are not the baseline's."""
        values = self.model_dump(mode="json", include=set(part.model_fields))
        return {name: value for name, value in values.items() if value != BASELINE.get(name)}
