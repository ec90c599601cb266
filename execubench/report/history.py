"""A history as tables."""

from collections.abc import Mapping

from execubench.report.figures import counted, inputs_label, metric_label, number, work_label
from execubench.report.tables import Section, Table
from execubench.schemas.summary import Point, Series

CHANGES = {
    "better": "BETTER",
    "worse": "WORSE",
    "within_noise": "within the noise",
    "noise_unknown": "noise not known",
    "same_jobs": "the same jobs",
}


def series_subject(series: Series, file_names: Mapping[str, str]) -> str:
    """Say what a series follows, as in "smoke: right answers"."""
    work = file_names.get(series.bucket) or work_label(series.workload, series.bucket, series.shape)
    work += f" on {inputs_label(series.tensors)}" if series.tensors else ""
    return f"{work}: {metric_label(series.metric)}"


def series_section(series: Series, file_names: Mapping[str, str]) -> Section:
    where = [f"{series.model} on {series.device}", series.engine]
    if series.threads:
        where.append(counted(series.threads, "thread"))
    rows = [
        [
            f"{each.created:%Y-%m-%d %H:%M}",
            each.label or "-",
            each.executorch,
            _value(each, series),
            change_text(each, series),
        ]
        for each in series.points
    ]
    table = Table("History", ["date, UTC", "label", "ExecuTorch", "value", "change"], rows)
    return Section(f"{series_subject(series, file_names)} ({', '.join(where)})", [table], [])


def change_text(point: Point, series: Series) -> str:
    if point.change is None or point.before is None:
        return ""
    said = CHANGES[point.change]
    if point.change != "same_jobs" and series.unit == "share":
        said = f"{number(point.value - point.before, 'difference')}, {said}"
    elif point.change != "same_jobs" and point.before:
        said = f"{point.value / point.before - 1:+.1%}, {said}"
    return f"{said}; {' and '.join(point.causes)} changed" if point.causes else said


def _value(point: Point, series: Series) -> str:
    value = number(point.value, series.unit)
    if point.low is not None and point.high is not None:
        value += f" [{number(point.low, series.unit)}, {number(point.high, series.unit)}]"
    return f"{value}, contended" if point.contended else value
