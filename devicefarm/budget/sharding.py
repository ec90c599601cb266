"""Packs missing work into runs that fit Device Farm's time limit."""

import secrets
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import groupby

from execubench.common.text import slug
from execubench.devicefarm.budget.cost import OVERRUN_MINUTES, run_opening_seconds, runs_needed, timeout_minutes
from execubench.devicefarm.budget.work import PaidWork
from execubench.errors import ExecubenchError
from execubench.schemas.farm import PaidRun, Shard


@dataclass
class _RunDraft:
    seconds: float
    rows: dict[PaidWork, list[int]] = field(default_factory=lambda: defaultdict(list))


def new_runs(missing: Mapping[PaidWork, set[int]], project_arn: str, campaign: str | None) -> list[PaidRun]:
    """Pack the missing rows into new runs.

    A run has one phone, one model and one replicate, so the model travels once and replicates get other units.
    """
    groups: dict[object, list[PaidWork]] = defaultdict(list)
    for work in filter(missing.get, missing):
        alone = work.key if work.killed_after_minutes else None
        groups[tuple(model.sha256 for model in work.models), work.phone, work.replicate, alone].append(work)
    # One model after another, so that each package is uploaded once and used while it is fresh.
    ordered = sorted(groups.values(), key=lambda works: [model.name for model in works[0].models])
    return [_run(draft, project_arn, campaign) for works in ordered for draft in _drafts(works, missing)]


def _drafts(works: Sequence[PaidWork], missing: Mapping[PaidWork, set[int]]) -> Iterator[_RunDraft]:
    opening = run_opening_seconds(works[0].models)
    draft = _RunDraft(opening)
    for work in works:
        for piece in work.pieces:
            if not (rows := [at for at in piece if at in missing[work]]):
                continue
            seconds = sum(piece[at] for at in rows)
            if runs_needed(opening + work.launch_seconds + seconds) > 1:
                raise ExecubenchError(
                    f"One row is expected to take {seconds / 60:.0f} minutes on the {work.phone.name}, which no job "
                    "has. Lower its max_tokens, or choose a faster phone."
                )
            if runs_needed(draft.seconds + seconds + work.launch_seconds) > 1 and not work.killed_after_minutes:
                yield draft
                draft = _RunDraft(opening)
            draft.seconds += seconds + (0 if work in draft.rows else work.launch_seconds)
            draft.rows[work] += rows
    yield draft


def _run(draft: _RunDraft, project_arn: str, campaign: str | None) -> PaidRun:
    first = next(iter(draft.rows))
    timeout = first.killed_after_minutes or timeout_minutes(draft.seconds)
    subject = slug(first.models[0].name) if first.models else "probe"
    return PaidRun(
        name=f"execubench-{subject}-{first.phone.slug}-{secrets.token_hex(6)}",
        state="reserved",
        project_arn=project_arn,
        device=first.phone.spelling,
        campaign=campaign,
        claims=[
            Shard(folder=work.new_folder(), work=work.key, replicate=work.replicate, rows=ranges(rows))
            for work, rows in draft.rows.items()
        ],
        timeout_minutes=timeout,
        reserved_minutes=timeout + OVERRUN_MINUTES,
    )


def ranges(ascending: Iterable[int]) -> list[tuple[int, int]]:
    runs = (list(run) for _, run in groupby(enumerate(ascending), lambda each: each[1] - each[0]))
    return [(run[0][1], run[-1][1] + 1) for run in runs]


def positions(shard: Shard) -> set[int]:
    return {at for start, stop in shard.rows for at in range(start, stop)}
