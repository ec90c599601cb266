"""Packs missing work into runs that fit Device Farm's time limit."""

import math
import secrets
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import groupby

from execubench.devicefarm.rates import RUN_START_S, arrival_seconds
from execubench.devicefarm.work import Work
from execubench.errors import ExecubenchError
from execubench.schemas.farm import Claim, PaidRun
from execubench.text import slug

MIN_MINUTES, MAX_MINUTES = 5, 150
MARGIN = 0.2
USABLE_S = 60 * MAX_MINUTES * (1 - MARGIN)
# The harness stops this long before the timeout: for what comes before the test spec, and for sealing.
CLOSING_S = 90
# Jobs have been metered a third of a minute past their timeout.
OVERRUN_MINUTES = 1


@dataclass
class _Shard:
    seconds: float
    rows: dict[Work, list[int]] = field(default_factory=lambda: defaultdict(list))


def new_runs(missing: Mapping[Work, set[int]], project_arn: str, campaign: str | None) -> list[PaidRun]:
    """A run has one phone, one model and one replicate, so the model travels once and replicates get other units."""
    groups: dict[object, list[Work]] = defaultdict(list)
    for work in filter(missing.get, missing):
        alone = work.key if work.killed_after_minutes else None
        groups[tuple(model.sha256 for model in work.models), work.phone, work.replicate, alone].append(work)
    # One model after another, so that each package is uploaded once and used while it is fresh.
    ordered = sorted(groups.values(), key=lambda works: [model.name for model in works[0].models])
    return [_run(shard, project_arn, campaign) for works in ordered for shard in _shards(works, missing)]


def _shards(works: Sequence[Work], missing: Mapping[Work, set[int]]) -> Iterator[_Shard]:
    opening = RUN_START_S + arrival_seconds(sum({model.sha256: model.bytes for model in works[0].models}.values()))
    shard = _Shard(opening)
    for work in works:
        for piece in work.pieces:
            if not (rows := [at for at in piece if at in missing[work]]):
                continue
            seconds = sum(piece[at] for at in rows)
            if opening + work.launch_seconds + seconds > USABLE_S:
                raise ExecubenchError(
                    f"One row is expected to take {seconds / 60:.0f} minutes on the {work.phone.name}, which no job "
                    "has. Lower its max_tokens, or choose a faster phone."
                )
            if shard.seconds + seconds + work.launch_seconds > USABLE_S and not work.killed_after_minutes:
                yield shard
                shard = _Shard(opening)
            shard.seconds += seconds + (0 if work in shard.rows else work.launch_seconds)
            shard.rows[work] += rows
    yield shard


def _run(shard: _Shard, project_arn: str, campaign: str | None) -> PaidRun:
    first = next(iter(shard.rows))
    minutes = math.ceil((shard.seconds / (1 - MARGIN) + CLOSING_S) / 60)
    timeout = first.killed_after_minutes or min(max(minutes, MIN_MINUTES), MAX_MINUTES)
    subject = slug(first.models[0].name) if first.models else "probe"
    return PaidRun(
        name=f"execubench-{subject}-{first.phone.slug}-{secrets.token_hex(6)}",
        state="reserved",
        project_arn=project_arn,
        device=first.phone.spelling,
        campaign=campaign,
        claims=[
            Claim(folder=work.new_folder(), work=work.key, replicate=work.replicate, rows=ranges(rows))
            for work, rows in shard.rows.items()
        ],
        timeout_minutes=timeout,
        reserved_minutes=timeout + OVERRUN_MINUTES,
    )


def ranges(ascending: Iterable[int]) -> list[tuple[int, int]]:
    runs = (list(run) for _, run in groupby(enumerate(ascending), lambda each: each[1] - each[0]))
    return [(run[0][1], run[-1][1] + 1) for run in runs]


def positions(claim: Claim) -> set[int]:
    return {at for start, stop in claim.rows for at in range(start, stop)}
