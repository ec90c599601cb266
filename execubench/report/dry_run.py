"""What a dry run found."""

from execubench.execution.outcome import Outcome
from execubench.report.tables import Table

COLUMNS = ("model", "device", "executorch", "workload", "replicate", "state", "reason")


def grid_table(outcome: Outcome) -> Table:
    listed = outcome.jobs + outcome.as_json()["not_run"]
    return Table("Grid", COLUMNS, [[str(job.get(name) or "") for name in COLUMNS] for job in listed])


def cost_lines(outcome: Outcome) -> list[str]:
    worst = f"Paid device minutes, at worst: {outcome.device_minutes:g}"
    if outcome.unshared_minutes is None:
        return [worst]
    return [f"{worst} if the classes hold", f"If no class holds: {outcome.unshared_minutes:g}"]
