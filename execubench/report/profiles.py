"""Profiles as tables."""

from collections.abc import Sequence

from execubench.report.figures import number
from execubench.report.tables import Section, Table
from execubench.schemas.profile import Profile, ProfileRow

SHOWN_ROWS = 8
TRACED = "Tracing slows a model, so take shares from a profile, and times from the timed launches."


def profile_section(title: str, profile: Profile, shown: int | None = SHOWN_ROWS) -> Section:
    """Return a stage's tables. Each has its largest rows, and the rest as one."""
    groups = {"operator": profile.operators, "shape": profile.shapes, "delegate call": profile.delegate_calls}
    tables = [
        Table(f"By {name}", [name, "calls", "ms", "share"], _rows(rows, shown)) for name, rows in groups.items() if rows
    ]
    whole = (
        f"It took {number(profile.total_ms, 'ms')} ms, of which {profile.undelegated_share:.1%} was in kernels that no "
        f"delegate took. {TRACED}"
    )
    return Section(title, tables, [whole])


def _rows(rows: Sequence[ProfileRow], shown: int | None) -> list[list[str]]:
    listed = list(rows[:shown])
    if rest := rows[len(listed) :]:
        sums = {name: sum(getattr(row, name) for row in rest) for name in ("calls", "ms", "share")}
        listed.append(ProfileRow(name=f"{len(rest)} more", **sums))
    return [[row.name, str(row.calls), number(row.ms, "ms"), number(row.share, "share")] for row in listed]
