"""Flags say what was seen during a request, not why."""

from collections.abc import Sequence

from execubench.schemas.job import Cooldown
from execubench.schemas.protocol import Protocol
from execubench.schemas.request import Exchange

HEAT_FLAGS = frozenset({"not_cooled", "thermal_event", "clock_drop", "clock_capped"})
LOOP_REPEATS = 3
LOOP_MIN_CHARACTERS = 120
LOOP_MAX_PERIOD = 1000
LOOP_TAIL = LOOP_MIN_CHARACTERS // LOOP_REPEATS


def is_degenerate(text: str) -> bool:
    """Say whether the text ends in a passage that it has said three times in a row, over 120 characters or more."""
    # Whatever the period, the text's last characters stand again one period earlier.
    tail = text[-LOOP_TAIL:]
    end = len(text) - 1
    while (at := text.rfind(tail, max(len(text) - LOOP_TAIL - LOOP_MAX_PERIOD, 0), end)) >= 0 and len(
        text
    ) >= LOOP_MIN_CHARACTERS:
        period = len(text) - LOOP_TAIL - at
        end = at + LOOP_TAIL - 1
        length = max(LOOP_REPEATS * period, LOOP_MIN_CHARACTERS)
        if length <= len(text) and text[-length:-period] == text[period - length :]:
            return True
    return False


def not_cooled(cooldowns: Sequence[Cooldown], request: Exchange) -> bool:
    """Say whether the last wait for cooling before the request ran out."""
    before = [cooldown for cooldown in cooldowns if cooldown.started_ns <= request.started_ns]
    return bool(before) and before[-1].outcome == "timed_out"


def clock_dropped(clock_mhz: float | None, first_of_cell_mhz: float | None, protocol: Protocol) -> bool:
    return bool(clock_mhz and first_of_cell_mhz and clock_mhz < first_of_cell_mhz * (1 - protocol.clock_drop_share))
