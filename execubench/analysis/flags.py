"""Flags say what was seen during a request, not why."""

from collections.abc import Sequence

from execubench.analysis.readings import fastest_domain
from execubench.schemas.job import Cooldown
from execubench.schemas.protocol import Protocol
from execubench.schemas.request import Exchange
from execubench.schemas.sample import SampleRecord

LOOP_REPEATS = 3
LOOP_MIN_CHARACTERS = 120
LOOP_MAX_PERIOD = 1000


def is_degenerate(text: str) -> bool:
    """The text ends in a passage that it has said three times in a row, over 120 characters or more."""
    for period in range(1, min(LOOP_MAX_PERIOD, len(text) // LOOP_REPEATS) + 1):
        length = max(LOOP_REPEATS * period, LOOP_MIN_CHARACTERS)
        if length <= len(text) and text[-1] == text[-1 - period] and text[-length:-period] == text[period - length :]:
            return True
    return False


def not_cooled(cooldowns: Sequence[Cooldown], request: Exchange) -> bool:
    """The last wait before the request ran out."""
    before = [cooldown for cooldown in cooldowns if cooldown.started_ns <= request.started_ns]
    return bool(before) and before[-1].outcome == "timed_out"


def clock_dropped(clock_mhz: float | None, first_of_cell_mhz: float | None, protocol: Protocol) -> bool:
    return bool(clock_mhz and first_of_cell_mhz and clock_mhz < first_of_cell_mhz * (1 - protocol.clock_drop_share))


def clock_capped(samples: Sequence[SampleRecord], request: Exchange, protocol: Protocol) -> bool:
    return any(
        clock.ceiling_khz < clock.hardware_max_khz * (1 - protocol.clock_capped_share)
        for clock in fastest_domain(samples, request)
        if clock.ceiling_khz and clock.hardware_max_khz
    )
