"""A grid and its jobs' tables to a summary, and results again from raw folders alone, with no model loaded."""

import logging
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from execubench import __version__
from execubench.analysis.estimates import against_references, agreements, estimate_metric
from execubench.analysis.metrics import definition
from execubench.analysis.pooling import CellPart, Evidence, cell_id, cell_parts_of, collect, pool, rows_of
from execubench.analysis.precision import best_threads, looks_of
from execubench.analysis.profiles import profiles_of
from execubench.analysis.sharing import common_fingerprint, shared_cells
from execubench.analysis.stages import analysis_sha256, raw_problems, run_stages
from execubench.common.hashing import sha256_json
from execubench.common.text import slug, without_local_names
from execubench.errors import EvidenceError, ExecubenchError, in_words
from execubench.models.files import is_name_of
from execubench.schemas.grid import Grid, GridPosition
from execubench.schemas.profile import CellProfile
from execubench.schemas.summary import Cell, CellState, Metric, Source, Summary, task_of
from execubench.store.base import Store
from execubench.store.raw import RawJob
from execubench.workloads.base import GRADING_VERSION

NO_COMMON_ROWS = "it lacks rows that the others ran"
WORST_ROWS = 3
HEADLINES = {"speed": "decode_tps", "tensor": "latency_ms", "sustained": "sustained_share"}
ELSEWHERE = "The other rows belong to jobs that are not among these results, or that ran on another firmware."

log = logging.getLogger(__name__)


def summarise(grid: Grid, store: Store, rejected: Mapping[str, str], tables: Callable[[str], Path]) -> Summary:
    """Pool a grid's jobs into cells. ``rejected`` has the jobs with no usable raw folder, each with the reason."""
    rejected = {job_id: without_local_names(why.replace(f"{store.root}/", "")) for job_id, why in rejected.items()}
    used = [job for job in grid.jobs if job.job_id not in rejected]
    cell_parts = [
        cell_part for job in used for cell_part in cell_parts_of(job, RawJob(store.raw(job.job_id)), tables(job.job_id))
    ]
    # An audit's few rows are evidence for a shared score, and no score of their own.
    audits = [each for each in cell_parts if each.job.spec.audit]
    pools = pool(each for each in cell_parts if not each.job.spec.audit)
    lost = [
        _empty_cell(job, state="failed", reason=rejected[job.job_id]) for job in grid.jobs if job.job_id in rejected
    ]
    gaps = [_empty_cell(gap, **gap.model_dump(exclude=set(GridPosition.model_fields))) for gap in grid.gaps]
    models = {
        each.entry.model: each.job.spec.model.model_copy(update={"name": each.entry.model}) for each in cell_parts
    }
    cells = [_with_fingerprint(summarise_cell(each, looks_of(grid.precision)), store) for each in pools]
    shared = shared_cells(audits, [each for parts in pools for each in parts], cells, store)
    return Summary(
        run_id=grid.run_id,
        created=grid.created,
        execubench=__version__,
        analysis_sha256=analysis_sha256(),
        grading=GRADING_VERSION,
        median_method="order_statistics_over_jobs",
        precision=grid.precision,
        label=grid.label,
        title=grid.title,
        device_names=grid.device_names,
        plan_limits=grid.plan_limits,
        sources=[
            Source(job_id=job.job_id, manifest_sha256=RawJob(store.raw(job.job_id)).manifest_sha256) for job in used
        ],
        rejected=dict(rejected),
        models=list(models.values()),
        devices=list({(device.id, device.unit): device for each in cell_parts if (device := each.job.device)}.values()),
        cells=[*cells, *shared, *lost, *gaps],
        agreements=list(agreements(pools)),
        best_threads=list(best_threads(cells)),
        on_common_rows=dict(_on_common_rows(cells, pools)),
        profiles=list(_profiles(cells, store)),
        against_references=list(against_references(pools, grid.references)),
    )


def _on_common_rows(cells: Sequence[Cell], pools: Sequence[Sequence[CellPart]]) -> Iterator[tuple[str, Metric]]:
    """Score the cells of each task again on the rows that they share, so that none gains by skipping hard ones."""
    by_task = defaultdict(list)
    for cell, cell_parts in zip(cells, pools, strict=True):
        if cell.kind == "quality" and cell.headline:
            by_task[task_of(cell)].append(
                (cell, cell_parts, frozenset[str]().union(*(each.finished for each in cell_parts)))
            )
    for alike in by_task.values():
        if len({rows for _, _, rows in alike}) == 1:
            continue
        # One job that broke off early must not take the rows from all the others.
        finished = [rows for cell, _, rows in alike if cell.state == "measured"] or [rows for _, _, rows in alike]
        common = frozenset.intersection(*finished)
        for cell, cell_parts, rows in alike:
            name, key = str(cell.headline), cell_parts[0].key
            every = collect([each for each in cell_parts if each.requests])[name].observations if common <= rows else []
            evidence = Evidence([each for each in every if each.row in common], NO_COMMON_ROWS)
            yield cell.id, estimate_metric(name, definition(key.workload, name, key.runtime.timing_source), evidence)


def _with_fingerprint(cell: Cell, store: Store) -> Cell:
    if cell.kind != "fingerprint":
        return cell
    return cell.model_copy(update={"fingerprint": common_fingerprint(RawJob(store.raw(each)) for each in cell.jobs)})


def _profiles(cells: Sequence[Cell], store: Store) -> Iterator[CellProfile]:
    """Yield the profiles. Each belongs to a job, and is listed with the first cell that the job has."""
    seen = set[str]()
    for cell in cells:
        for profile in profiles_of(store.raw(job_id) for job_id in cell.jobs if job_id not in seen):
            yield CellProfile(cell=cell.id, **dict(profile))
        seen.update(cell.jobs)


def summarise_cell(cell_parts: Sequence[CellPart], looks: int = 1) -> Cell:
    first = cell_parts[0]
    if any(cell_part.key != first.key for cell_part in cell_parts):
        raise ExecubenchError("Requests of different cells can't be pooled. Summarise each cell by itself.")
    ran = [cell_part for cell_part in cell_parts if cell_part.requests]
    requests = [request for cell_part in ran for request in cell_part.requests]
    metrics = {
        name: estimate_metric(
            name, definition(first.key.workload, name, first.key.runtime.timing_source), evidence, looks
        )
        for name, evidence in collect(ran).items()
    }
    state, reason = _state(cell_parts)
    finished, planned = rows_of(cell_parts)
    # The job cache goes by a model's bytes alone, so a job may know the model by another name.
    other_names = [
        f"{first.entry.model} was measured under the name {cell_part.job.spec.model.name}."
        for cell_part in cell_parts
        if not is_name_of(first.entry.model, cell_part.job.spec.model)
    ]
    return Cell(
        **first.entry.model_dump(include={"model", "device", "executorch"}),
        workload=first.key.workload,
        id=cell_id(first.key),
        bucket=first.bucket.name,
        state=state,
        reason=reason,
        kind=first.bucket.kind,
        max_tokens=first.bucket.max_tokens,
        shape=first.bucket.shape,
        tensors=first.bucket.tensors,
        pace=first.bucket.pace,
        key=first.key,
        dataset=first.bucket.dataset,
        rows_planned=planned,
        rows_finished=finished,
        ineligible=list({row.row: row for cell_part in cell_parts for row in cell_part.bucket.ineligible}.values()),
        jobs=[cell_part.job.job_id for cell_part in ran],
        units=len({cell_part.job.device.unit for cell_part in ran if cell_part.job.device}),
        days=len({cell_part.job.started.date() for cell_part in ran}),
        caveats=list(dict.fromkeys([*(caveat for cell_part in ran for caveat in cell_part.caveats), *other_names])),
        thresholds=first.entry.thresholds,
        flags=Counter(flag for request in requests for flag in request["flags"]),
        left_out=Counter(request["left_out"] for request in requests if request["left_out"]),
        outputs=[list(each) for each in dict.fromkeys(tuple(r["outputs"]) for r in requests if r["outputs"])],
        worst_rows=_worst_rows(ran, metrics),
        headline=_headline(ran),
        metrics=metrics,
    )


def _headline(ran: Sequence[CellPart]) -> str | None:
    if ran and ran[0].bucket.kind in HEADLINES:
        return HEADLINES[ran[0].bucket.kind]
    return next((cell_part.scores[0]["metric"] for cell_part in ran if cell_part.scores), None)


def _worst_rows(ran: Sequence[CellPart], metrics: Mapping[str, Metric]) -> list[str]:
    name = _headline(ran) or ""
    if name not in metrics or metrics[name].unit == "share" or metrics[name].better != "lower":
        return []
    scores = {score["row"]: score for each in ran for score in each.scores if score["metric"] == name and score["of"]}
    ranked = sorted(scores.values(), key=lambda score: (-score["hits"] / score["of"], score["row"]))
    return [", ".join(filter(None, [score["row"], score["detail"]])) for score in ranked[:WORST_ROWS] if score["hits"]]


def _state(cell_parts: Sequence[CellPart]) -> tuple[CellState, str | None]:
    bucket = cell_parts[0].bucket
    requests = [request for cell_part in cell_parts for request in cell_part.requests]
    if not any(cell_part.rows_planned for cell_part in cell_parts):
        return "not_applicable", bucket.not_applicable
    finished, planned = rows_of(cell_parts)
    failure = next((cell_part.job.failure for cell_part in cell_parts if _was_cut_short(cell_part, cell_parts)), None)
    failure = failure or (ELSEWHERE if finished < planned else None)
    if bucket.kind == "check" and requests and not failure:
        return "measured", next(
            (score["detail"] for cell_part in cell_parts for score in cell_part.scores if score["detail"]), None
        )
    if all(request["left_out"] for request in requests):
        reasons = ", ".join(sorted({request["left_out"] for request in requests}))
        return "failed", failure or f"No request ran as planned ({reasons}). See requests.jsonl."
    if failure:
        return "partial", f"{finished} of {planned} rows were run. {failure}"
    return "measured", None


def _was_cut_short(cell_part: CellPart, cell_parts: Sequence[CellPart]) -> bool:
    if not cell_part.job.failure:
        return False
    finished, planned = rows_of(each for each in cell_parts if each.whole == cell_part.whole)
    last_failed = bool(cell_part.requests) and cell_part.requests[-1]["status"] != "ok"
    return finished < planned or last_failed


def _empty_cell(position: GridPosition, **about: Any) -> Cell:
    name = f"{slug(position.workload)}-{sha256_json(position.model_dump(mode='json'))[:8]}"
    return Cell(**position.model_dump(include=set(GridPosition.model_fields)), id=name, **about)


def rebuild(grid: Grid, store: Store, data_dir: Path | None) -> Summary:
    rejected = {}
    for job in grid.jobs:
        try:
            run_stages(RawJob(store.raw(job.job_id), job.thresholds), store.tables(job.job_id), data_dir)
        except Exception as error:
            log.debug("%s can't be analysed", job.job_id, exc_info=True)
            rejected[job.job_id] = in_words(error)
    return summarise(grid, store, rejected, store.tables)


def rejection(summary: Summary, store: Store) -> ExecubenchError | None:
    """Return the error for jobs that were left out. One that could not be graded still has its evidence."""
    if not summary.rejected:
        return None
    folders = filter(Path.exists, map(store.raw, summary.rejected))
    kind = EvidenceError if any(raw_problems(RawJob(folder)) for folder in folders) else ExecubenchError
    return kind("\n".join(f"{job_id} is left out of the results. {why}" for job_id, why in summary.rejected.items()))
