"""A scan's difference in words, for the terminal and for Prefect's UI."""

from execubench.common.text import for_markdown
from execubench.models.inventory.scan import KINDS, Change, ScanOutcome
from execubench.report.tables import Table, markdown_table
from execubench.schemas.inventory import ModelPin

SHORT = 12


def changes_table(outcome: ScanOutcome) -> Table:
    changes = [change for kind in ("added", "replaced", "removed") for change in outcome.of(kind)]
    rows = [[change.kind, change.pin.name, change.pin.repo, _detail(change)] for change in changes]
    return Table("Changes", ["change", "name", "repository", "detail"], rows)


def closing_lines(outcome: ScanOutcome) -> list[str]:
    lines = [f"Not pinned, since no export report describes it: {file}" for file in outcome.unreported]
    lines += [f"Left as it was: {line}" for line in outcome.kept]
    if not outcome.problems:
        lines.append(f"Exports: {', '.join(f'{len(outcome.of(kind))} {kind}' for kind in KINDS)}")
    return [*lines, f"Inventory: {outcome.path}" + ("" if outcome.written else " (not written)")]


def scan_markdown(outcome: ScanOutcome) -> str:
    blocks = [f"## Scan of {for_markdown(outcome.organisation)}"]
    table = changes_table(outcome)
    if table.rows:
        blocks.append(markdown_table(table))
    lines = [*(f"Problem: {problem}" for problem in outcome.problems), *closing_lines(outcome)]
    return "\n\n".join([*blocks, *(f"- {for_markdown(line)}" for line in lines)])


def _detail(change: Change) -> str:
    now = _facts(change.pin)
    if change.before is None:
        return f"sha256 {now['sha256']}, executorch {now['executorch']}"
    before = _facts(change.before)
    return ", ".join(f"{key} {before[key]} -> {now[key]}" for key in now if before[key] != now[key])


def _facts(pin: ModelPin) -> dict[str, str]:
    return {
        "name": pin.name,
        "sha256": "+".join(part.sha256[:SHORT] for part in pin.all_parts),
        "tokenizer": pin.tokenizer_sha256[:SHORT],
        "executorch": pin.executorch or "unknown",
    }
