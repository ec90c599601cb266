"""Numbers as people read them."""

import re
from collections.abc import Iterable

from execubench.schemas.summary import Cell, Estimate, Metric

# Each form of figure is known by its last character.
LEGEND = {
    "]": "[low, high] is a 95% interval.",
    ")": "(p25 to p75) is only the spread of the requests: for an interval, run five replicates or more.",
    "*": "* marks a median of under five values.",
}
TIMES = ("ttft_ms", "prefill_tps", "decode_tps", "latency_ms", "real_time_factor")
CONTENDED = re.compile(r", [0-9]+ contended$")


def number(value: float, unit: str) -> str:
    if unit == "cosine":
        return f"{value:.6f}"
    if unit in ("share", "rate"):
        return f"{100 * value:.1f}%"
    if unit == "difference":
        return f"{100 * value:+.1f} pt"
    return f"{value:,.0f}" if abs(value) >= 100 or unit in ("tokens", "level") else f"{value:.3g}"


def figure(estimate: Estimate | None, unit: str) -> str:
    """Format a value with its uncertainty."""
    if estimate is None:
        return "-"
    if estimate.value is None:
        medians = estimate.by_job.values() if isinstance(estimate, Metric) else ()
        return ", ".join(f"{number(value, unit)}*" for value in medians) or "-"
    value = number(estimate.value, unit)
    if interval := estimate.interval:
        return f"{value} [{number(interval.low, unit)}, {number(interval.high, unit)}]"
    quartiles = estimate.percentiles if isinstance(estimate, Metric) and estimate.statistic == "median" else {}
    low = quartiles.get("p25")
    high = quartiles.get("p75")
    return value if low is None or high is None else f"{value} ({number(low, unit)} to {number(high, unit)})"


def marked(cell: Cell, name: str | None, text: str) -> str:
    """Return a metric's text, with how many requests behind a time were contended, or where a score is from."""
    if cell.shared_from and name == cell.headline:
        return f"{text}, derived from {cell.shared_from.device}"
    count = cell.flags.get("contended")
    return f"{text}, {count} contended" if count and name in TIMES and text != "-" else text


def explain(texts: Iterable[str]) -> str:
    """Return a sentence for each form of figure that occurs."""
    figures = (CONTENDED.sub("", text) for text in texts if text.lstrip("+-★≈ ")[:1].isdigit())
    endings = {text[-1] for text in figures}
    return " ".join(sentence for ending, sentence in LEGEND.items() if ending in endings)
