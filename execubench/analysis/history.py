"""Follows metrics across a store's runs, and finds where they changed."""

import logging
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from statistics import median

from execubench.analysis.metrics import ENERGIES
from execubench.analysis.ranking import MEMORY, MEMORY_NOISE_MIB, Figure, figure_of, peak_of
from execubench.common.files import MIB
from execubench.common.hashing import sha256_file
from execubench.errors import EvidenceError
from execubench.models.files import without_version
from execubench.schemas.manifest import Manifest
from execubench.schemas.summary import Cell, CellKey, Change, MetricHistory, Point, Series, Summary
from execubench.store.base import SUMMARY, Store
from execubench.store.records import MANIFEST, is_sealed, read_record

log = logging.getLogger(__name__)

# Runs are not paired, so a machine's drift between them is in no interval. A smaller change is put down to that.
TIME_MARGIN = 0.05
TIME_UNITS = ("ms", "tok/s")
MEMORY_MARGIN = 0.1
# How much of the runtime's own code is resident depends on the page cache. It has differed by 3.8 MiB between two runs.
MEMORY_DRIFT_MIB = 8
SCORE_MARGIN = 0.02
# What a report looks back over.
REPORT_RUNS = 30
REPORT_BYTES = 32 * MIB


def stored_summaries(store: Store, for_a_report: bool = False) -> list[Summary]:
    """Read the summaries of a store's finished runs, oldest first. One that was altered is left out with a warning."""
    folders = sorted(each for each in store.folders("results") if is_sealed(each) and (each / SUMMARY).exists())
    found: dict[str, Summary] = {}
    size = 0
    for folder in reversed(folders):
        size += (folder / SUMMARY).stat().st_size
        if for_a_report and (len(found) == REPORT_RUNS or size > REPORT_BYTES):
            break
        try:
            summary = sealed_summary(folder)
        except EvidenceError as error:
            log.warning("The history leaves out a run. %s", error)
        else:
            found[summary.run_id] = summary
    return sorted(found.values(), key=lambda each: each.run_id)


def sealed_summary(results: Path) -> Summary:
    sealed = {entry.path: entry.sha256 for entry in read_record(results / MANIFEST, Manifest).files}
    summary = read_record(results / SUMMARY, Summary)
    if sealed.get(SUMMARY) != sha256_file(results / SUMMARY):
        raise EvidenceError(f"{results / SUMMARY}: was changed after sealing")
    return summary


def history_of(summaries: Sequence[Summary], metric: str | None = None) -> MetricHistory:
    """Follow one metric, or by default each cell's headline and each timed cell's first token and memory."""
    followed: dict[object, _Followed] = {}
    for summary in summaries:
        for cell in sorted(summary.cells, key=lambda cell: cell.executorch):
            if not cell.key or cell.shared_from or cell.kind in ("check", "fingerprint"):
                continue
            for name, figure in _figures(cell, metric):
                series = _series(cell, cell.key, name, figure)
                key = (
                    series.model_dump_json(),
                    cell.key.device_id,
                    cell.key.protocol_sha256,
                    cell.key.dataset_sha256,
                    figure.metric.scope,
                )
                followed.setdefault(key, _Followed(series)).add(summary, cell.key, figure)
    return MetricHistory(runs=[each.run_id for each in summaries], series=[each.series for each in followed.values()])


def history_up_to(summary: Summary, earlier: Sequence[Summary]) -> MetricHistory | None:
    """Return what a run's report shows: the series of its own models and work that have more than one point."""
    history = history_of([*(each for each in earlier if each.run_id < summary.run_id), summary])
    own = {(without_version(cell.model), cell.device, cell.workload, cell.bucket) for cell in summary.cells}
    series = [s for s in history.series if len(s.points) > 1 and (s.model, s.device, s.workload, s.bucket) in own]
    return history.model_copy(update={"series": series}) if series else None


def _figures(cell: Cell, metric: str | None) -> Iterator[tuple[str, Figure]]:
    usual = [cell.headline, "ttft_ms", MEMORY] if cell.kind in ("speed", "tensor") else [cell.headline]
    usual += ["sustained_tps", "sustained_latency_ms", *ENERGIES] if cell.pace else []
    for name in [metric] if metric else usual:
        if name and (figure := peak_of([cell]) if name == MEMORY else figure_of(cell, name)):
            yield name, figure


def _series(cell: Cell, key: CellKey, name: str, figure: Figure) -> Series:
    return Series(
        model=without_version(cell.model),
        device=cell.device,
        workload=cell.workload,
        bucket=key.bucket,
        max_tokens=cell.max_tokens,
        threads=key.runtime.threads,
        engine=", ".join([key.runtime.engine, *key.runtime.settings]),
        metric=name,
        unit=figure.metric.unit,
        shape=cell.shape,
        tensors=cell.tensors,
        points=[],
    )


@dataclass
class _Followed:
    series: Series
    _keys: list[CellKey] = field(default_factory=list)
    """Of each point."""
    _seen: set[str] = field(default_factory=set)
    """The jobs that some point stands for."""

    def add(self, summary: Summary, key: CellKey, figure: Figure) -> None:
        """Add a run's point, unless it has neither a new job nor a new label."""
        metric = figure.metric
        new = metric.by_job.keys() - self._seen
        earlier = list(zip(self.series.points, self._keys, strict=True))
        same_runtime = [each for each in earlier if each[0].executorch == figure.cell.executorch]
        if not new and summary.label in (None, *(point.label for point, _ in same_runtime)):
            return
        # A run pools the earlier jobs of the same work, which would hide a change.
        is_whole = not new or new == metric.by_job.keys()
        interval = metric.interval if is_whole else None
        point = Point(
            run=summary.run_id,
            created=summary.created,
            label=summary.label,
            executorch=figure.cell.executorch,
            model_sha256=key.model_sha256,
            value=figure.value if is_whole else median(metric.by_job[each] for each in new),
            low=interval.low if interval else None,
            high=interval.high if interval else None,
            n=metric.n if is_whole else None,
            contended=metric.unit in TIME_UNITS and "contended" in figure.cell.flags,
        )
        if earlier:
            before, its_key = (same_runtime or earlier)[-1]
            change = "same_jobs" if not new and its_key == key else _change(before, point, figure)
            if change == "same_jobs":  # The pool of all the jobs is no new measurement.
                point = point.model_copy(update=before.model_dump(include={"value", "low", "high", "n"}))
            point = point.model_copy(update={"change": change, "before": before.value, "causes": _causes(its_key, key)})
        self.series.points.append(point)
        self._keys.append(key)
        self._seen |= new


def _change(before: Point, now: Point, figure: Figure) -> Change:
    step = now.value - before.value
    unit = figure.metric.unit
    if unit == "MiB":
        is_apart = abs(step) > max(MEMORY_NOISE_MIB, MEMORY_MARGIN * before.value)
        if is_apart and abs(step) <= MEMORY_DRIFT_MIB:
            return "noise_unknown"
    elif not step or (unit in TIME_UNITS and abs(step) <= TIME_MARGIN * before.value):
        is_apart = False
    elif (
        before.contended
        or now.contended
        or before.low is None
        or before.high is None
        or now.low is None
        or now.high is None
    ):
        return "noise_unknown"
    else:
        is_apart = now.low > before.high or now.high < before.low
    if not is_apart:
        return "within_noise"
    return "better" if (step < 0) == (figure.metric.better == "lower") else "worse"


def is_over_margin(point: Point, unit: str) -> bool:
    """Say whether a point has moved enough to be listed, be that beyond the noise or not."""
    if point.before is None or point.change == "same_jobs":
        return False
    if unit == "MiB" or point.change in ("better", "worse"):
        return point.change != "within_noise"
    margin = SCORE_MARGIN if unit in ("share", "rate") else TIME_MARGIN * abs(point.before)
    return abs(point.value - point.before) > margin


def _causes(before: CellKey, now: CellKey) -> list[str]:
    differs = {
        "the model's file": (before.model_sha256, before.data_sha256) != (now.model_sha256, now.data_sha256),
        "the tokenizer": before.tokenizer_sha256 != now.tokenizer_sha256,
        "the chat template": before.chat_template_sha256 != now.chat_template_sha256,
        "the prompts": before.method_sha256 != now.method_sha256,
        "the runtime": before.runtime != now.runtime,
        "the measurement version": before.measurement_version != now.measurement_version,
    }
    return [name for name, is_other in differs.items() if is_other]
