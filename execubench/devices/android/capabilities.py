"""What the shell user may do: a ``== heading`` for each command that was tried, then its output."""

from dataclasses import dataclass

from execubench.devices.android.lines import integer, pairs, sections

FIXED_PERFORMANCE = "cmd power set-fixed-performance-mode-enabled true"


@dataclass(frozen=True)
class Capabilities:
    """None where the command was not tried."""

    fixed_performance_mode: bool | None
    """Whether the command was accepted, which does not show that it has an effect."""
    simpleperf: bool | None
    perf_event_paranoid: int | None
    readproc: bool | None
    """Whether the shell is in the group that may see other processes in /proc."""


def parse_capabilities(text: str) -> Capabilities:
    found = sections(text)
    fixed, simpleperf, user = (found.get(heading, []) for heading in (FIXED_PERFORMANCE, "simpleperf", "id"))
    return Capabilities(
        # Some commands print their refusal and still exit 0.
        fixed_performance_mode=fixed == ["exit=0"] if "exit" in pairs(fixed, "=") else None,
        simpleperf=any("simpleperf version" in line.lower() for line in simpleperf) if simpleperf else None,
        perf_event_paranoid=integer("".join(found.get("perf_event_paranoid", []))),
        readproc=any("(readproc)" in line for line in user) if "uid" in pairs(user, "=") else None,
    )
