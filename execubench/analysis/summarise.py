"""A grid and its jobs' tables to a summary."""

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

from execubench.analysis.agreement import agreements
from execubench.analysis.estimates import estimate_metric
from execubench.analysis.metrics import definition
from execubench.analysis.observations import collect
from execubench.analysis.pooling import Share, cell_id, pool, rows_of, shares_of
from execubench.analysis.version import analysis_sha256
from execubench.errors import ExecubenchError
from execubench.hashing import sha256_json
from execubench.schemas.grid import Grid, Place
from execubench.schemas.summary import Cell, CellState, Source, Summary
from execubench.store.local import Store
from execubench.store.raw import RawJob
from execubench.text import slug

ELSEWHERE = "The other rows belong to jobs that are not among these results, or that ran on another firmware."


def summarise(grid: Grid, store: Store, rejected: Mapping[str, str], tables: Callable[[str], Path]) -> Summary:
    """``rejected`` holds the grid's jobs that have no usable raw folder, with the reason."""
    used = [job for job in grid.jobs if job.job_id not in rejected]
    shares = [share for job in used for share in shares_of(job, RawJob(store.raw(job.job_id)), tables(job.job_id))]
    pools = pool(shares)
    lost = [
        _empty_cell(job, state="failed", reason=rejected[job.job_id]) for job in grid.jobs if job.job_id in rejected
    ]
    gaps = [_empty_cell(gap, **gap.model_dump(exclude=set(Place.model_fields))) for gap in grid.gaps]
    models = {each.place.model: each.job.spec.model.model_copy(update={"name": each.place.model}) for each in shares}
    return Summary(
        run_id=grid.run_id,
        created=grid.created,
        analysis_sha256=analysis_sha256(),
        sources=[
            Source(job_id=job.job_id, manifest_sha256=RawJob(store.raw(job.job_id)).manifest_sha256) for job in used
        ],
        rejected=dict(rejected),
        models=list(models.values()),
        devices=list({(device.id, device.unit): device for each in shares if (device := each.job.device)}.values()),
        cells=[*map(summarise_cell, pools), *lost, *gaps],
        agreements=list(agreements(pools)),
    )


def summarise_cell(shares: Sequence[Share]) -> Cell:
    first = shares[0]
    if any(share.key != first.key for share in shares):
        raise ExecubenchError("Requests of different cells can't be pooled. Summarise each cell by itself.")
    ran = [share for share in shares if share.requests]
    requests = [request for share in ran for request in share.requests]
    metrics = {
        name: estimate_metric(name, definition(first.key.workload, name, first.key.runtime.timing_source), evidence)
        for name, evidence in collect(ran).items()
    }
    (state, reason), (finished, planned) = _state(shares), rows_of(shares)
    return Cell(
        **first.place.model_dump(include={"model", "device", "executorch"}),
        workload=first.key.workload,
        id=cell_id(first.key),
        bucket=first.bucket.name,
        state=state,
        reason=reason,
        kind=first.bucket.kind,
        max_tokens=first.bucket.max_tokens,
        key=first.key,
        dataset=first.bucket.dataset,
        rows_planned=planned,
        rows_finished=finished,
        ineligible=list({row.row: row for share in shares for row in share.bucket.ineligible}.values()),
        jobs=[share.job.job_id for share in ran],
        units=len({share.job.device.unit for share in ran if share.job.device}),
        days=len({share.job.started.date() for share in ran}),
        caveats=list(dict.fromkeys(caveat for share in ran for caveat in share.job.caveats)),
        flags=Counter(flag for request in requests for flag in request["flags"]),
        left_out=Counter(request["left_out"] for request in requests if request["left_out"]),
        outputs=[list(each) for each in dict.fromkeys(tuple(r["outputs"]) for r in requests if r["outputs"])],
        headline=_headline(ran),
        metrics=metrics,
    )


def _headline(ran: Sequence[Share]) -> str | None:
    if ran and ran[0].bucket.kind in ("speed", "tensor"):
        return "decode_tps" if ran[0].bucket.kind == "speed" else "latency_ms"
    return next((share.scores[0]["metric"] for share in ran if share.scores), None)


def _state(shares: Sequence[Share]) -> tuple[CellState, str | None]:
    bucket, requests = shares[0].bucket, [request for share in shares for request in share.requests]
    if not any(share.rows_planned for share in shares):
        return "not_applicable", bucket.not_applicable
    finished, planned = rows_of(shares)
    failure = next((share.job.failure for share in shares if _was_cut_short(share, shares)), None)
    failure = failure or (ELSEWHERE if finished < planned else None)
    if bucket.kind == "check" and requests and not failure:
        return "measured", next(
            (score["detail"] for share in shares for score in share.scores if score["detail"]), None
        )
    if all(request["left_out"] for request in requests):
        reasons = ", ".join(sorted({request["left_out"] for request in requests}))
        return "failed", failure or f"No request ran as planned ({reasons}). See requests.jsonl."
    if failure:
        return "partial", f"{finished} of {planned} rows were run. {failure}"
    return "measured", None


def _was_cut_short(share: Share, shares: Sequence[Share]) -> bool:
    if not share.job.failure:
        return False
    finished, planned = rows_of(each for each in shares if each.whole == share.whole)
    last_failed = bool(share.requests) and share.requests[-1]["status"] != "ok"
    return finished < planned or last_failed


def _empty_cell(place: Place, **about: Any) -> Cell:
    name = f"{slug(place.workload)}-{sha256_json(place.model_dump(mode='json'))[:8]}"
    return Cell(**place.model_dump(include=set(Place.model_fields)), id=name, **about)
