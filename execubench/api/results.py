"""What the calls return."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from execubench.errors import ExecubenchError

if TYPE_CHECKING:
    import pyarrow as pa

    from execubench.pipeline.outcome import Outcome
    from execubench.schemas.comparison import ComparisonResults


@dataclass(frozen=True, repr=False, kw_only=True)
class _Result:
    folder: Path | None
    """With the report and the results' files. None after a dry run."""
    error: ExecubenchError | None
    """Why the command would not exit with 0."""
    warnings: Sequence[str] = ()
    """What the command would have warned of."""

    @property
    def exit_code(self) -> int:
        return self.error.exit_code if self.error else 0

    def __repr__(self) -> str:
        head = f"<{type(self).__name__} with exit code {self.exit_code}, in {self.folder or 'no folder'}>"
        return "\n".join([head, *map(str, filter(None, [self.error, *self.warnings]))])


@dataclass(frozen=True, repr=False)
class RunResult(_Result):
    outcome: Outcome
    """For the command line. It is not public."""

    @property
    def ranking(self) -> pa.Table:
        """A row for each model and device, as in `models.csv`."""
        return _table(self.outcome.ranking())

    @property
    def cells(self) -> pa.Table:
        """A row for each metric of each cell, as in `cells.parquet`."""
        from execubench.analysis.tables import cells_table

        return cells_table(self.outcome.summary)

    def as_json(self) -> dict[str, Any]:
        """Return what `run --json` prints."""
        return self.outcome.as_json()


@dataclass(frozen=True, repr=False)
class ComparisonResult(_Result):
    results: ComparisonResults
    """The record in `compare.json`."""

    @property
    def models(self) -> pa.Table:
        """A row for each model and device, with its verdict, and B's time over A's."""
        return _table(
            row.model_dump(include={"model", "device", "verdict", "reason", "pairs"})
            | {f"ratio{end}": row.ratio and getattr(row.ratio, end[1:] or "value") for end in ("", "_low", "_high")}
            for row in self.results.models
        )

    @property
    def gates(self) -> pa.Table:
        """A row for each gate of each model and device."""
        rows = self.results.models
        return _table({"model": row.model, "device": row.device, **dict(gate)} for row in rows for gate in row.gates)

    def as_json(self) -> dict[str, Any]:
        """Return what `compare run --json` prints."""
        from execubench.compare.pages import as_json

        return as_json(self.results, self.folder)


class Inspection(dict[str, Any]):
    """What a file holds, and how much memory it will need. It prints as the command does."""

    def as_json(self) -> dict[str, Any]:
        return dict(self)

    def __repr__(self) -> str:
        from execubench.inspection.describe import describe

        return describe(self)


def _table(rows: Iterable[dict[str, Any]]) -> pa.Table:
    import pyarrow as pa

    return pa.Table.from_pylist(list(rows))
