"""Numbers, cells and metrics as people read them, and what the terms mean."""

import re
from collections.abc import Iterable

from execubench.analysis.ranking import MEMORY, PLAIN_BUCKETS
from execubench.pte.encoders import NOUNS
from execubench.schemas.summary import Cell, Estimate, Metric
from execubench.schemas.workload import Shape, TensorFacts, Tensors

# Each form of figure is known by its last character.
LEGEND = {
    "]": "[low, high] is a 95% interval.",
    ")": "(p25 to p75) is only the spread of the requests: for an interval, run five replicates or more.",
    "*": "* marks a median of under five values.",
}
TIMES = (
    "ttft_ms",
    "prefill_tps",
    "decode_tps",
    "latency_ms",
    "real_time_factor",
    "sustained_tps",
    "sustained_latency_ms",
    "sustained_share",
)
CONTENDED = re.compile(r", [0-9]+ contended$")
SEEDED = {"ids": "ids", "mask": "mask", "pixels": "pixels", "0 or 1": "of 0 or 1"}
MAX_INPUTS = 4

METRICS = {
    "ttft_ms": "first token, ms",
    "encoder_ms": "encoder, ms",
    "prefill_ms": "prefill, ms",
    "prefill_tps": "prefill, tokens/s",
    "decode_tps": "decode, tokens/s",
    "latency_ms": "latency, ms",
    "load_ms": "load, ms",
    "first_run_ms": "first run, ms",
    "cold_load_ms": "cold load, ms",
    "sustained_tps": "sustained decode, tokens/s",
    "sustained_latency_ms": "sustained latency, ms",
    "sustained_share": "speed kept",
    "seconds_to_throttle": "slows after, s",
    "missed_frames": "frames missed",
    "power_mw": "power, mW",
    "power_above_idle_mw": "power above idle, mW",
    "energy_mj": "mJ an execution",
    "energy_above_idle_mj": "mJ an execution, above idle",
    "energy_mj_per_token": "mJ a token",
    "energy_above_idle_mj_per_token": "mJ a token, above idle",
    "battery_share": "battery used",
    MEMORY: "peak memory, MiB",
    "peak_rss_mib": "peak memory, MiB",
    "launch_peak_mib": "peak memory of a launch, MiB",
    "model_memory_mib": "added by the model, MiB",
    "gpu_memory_mib": "GPU memory, MiB",
    "predicted_memory_mib": "predicted, MiB",
    "peak_footprint_mib": "peak footprint, MiB",
    "model_footprint_mib": "footprint added by the model, MiB",
    "truncated": "cut off",
    "accuracy": "right answers",
    "contains": "right answers",
    "prompt_strict": "all instructions followed",
    "kl_nats": "distance from the source, nats",
    "top1_agreement": "same top token",
    "wer": "word error rate",
    "wer_whisper": "word error rate by Whisper's rule",
}
OF_AN_OUTPUT = {
    "cosine": "cosine",
    "sqnr_db": "SQNR, dB",
    "largest_difference": "largest difference",
    "equal": "equal",
    "pixel_agreement": "pixels that agree",
    "top1_agreement": "same top class",
}
TERMS = {
    METRICS["ttft_ms"]: "the wait from sending the prompt to the first token of the reply.",
    METRICS["prefill_tps"]: "how fast the prompt is read.",
    METRICS["decode_tps"]: "how fast the reply is written. A token is about three quarters of a word.",
    METRICS["latency_ms"]: "the time of one call of the model.",
    METRICS["load_ms"]: "the time to load the model.",
    METRICS["first_run_ms"]: "the first execution after the load. For an LLM, that is one token.",
    METRICS["cold_load_ms"]: "the time to load the model when none of its file is in memory, as after a restart.",
    METRICS["sustained_tps"]: "the decode rate in the last fifth of the minutes.",
    METRICS["sustained_latency_ms"]: "the mean latency in the last fifth of the minutes.",
    METRICS["sustained_share"]: "the last fifth's rate over the first's, on equal work.",
    METRICS["seconds_to_throttle"]: "when the rate fell under 90% of the cold one, and stayed there.",
    METRICS["missed_frames"]: "those that were dropped, since the model was still busy.",
    METRICS[
        "energy_mj_per_token"
    ]: "the energy of the conversation, prompts and pauses too, for each token of a reply.",
    METRICS["gpu_memory_mib"]: "the most that was allocated through Vulkan. Some of it may be in the peak memory too.",
    METRICS[MEMORY]: "the most that the process which ran the model held at once.",
    METRICS["model_memory_mib"]: "that peak, less what the process held before it loaded the model.",
    METRICS["kl_nats"]: "the KL divergence of the model's predictions from its reference's. 0 means the same.",
    METRICS["wer_whisper"]: "as Whisper's authors count it, without vowel signs and other marks.",
    "cut off": "the share of rows in which a reply reached the cap on its length.",
    "rows": "questions or conversations.",
    "requests": "timed calls of the model.",
    "jobs": "separate launches of the model. A time gets its interval from five up.",
    "threads": "the count with the fastest decode or latency. The row's other figures are from that count.",
    "contended": "other processes took the cores during the request.",
    "outputs_differ": "a GPU or an NPU gave other outputs than it mostly did for that input.",
    "compiled_shaders": "the GPU's driver compiled shaders during the request.",
    "swapped": "some of the process was in swap. The peak counts it, and the speed may include fetching it back.",
    "degenerate": "the reply repeats itself in a loop.",
    "not_cooled": "the device was still warm when the request began.",
    "thermal_event": "the phone reported that it was hot.",
    "clock_drop": "the processor's clock fell during the request.",
    "clock_capped": "the system held the processor's clock down.",
    "clock_disagreement": "two clocks gave different times, so the request has no speed.",
}


def number(value: float, unit: str) -> str:
    if unit == "cosine":
        return f"{value:.6f}"
    if unit in ("share", "rate"):
        return f"{100 * value:.1f}%"
    if unit == "difference":
        return f"{100 * value:+.1f} pt"
    return f"{value:,.0f}" if abs(value) >= 100 or unit in ("tokens", "level") else f"{value:.3g}"


def times(ratio: float) -> str:
    """Write B's figure over A's. Near 1, the third decimal can decide a verdict."""
    return f"{ratio:.3f}" if ratio < 10 else number(ratio, "ratio")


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


def metric_label(name: str) -> str:
    return METRICS.get(name, name)


def work_label(workload: str, bucket: str | None, shape: Shape | None) -> str:
    """Name a workload's bucket, as in "128-token prompt, 64 new tokens" or "bfcl multiple"."""
    if shape:
        media = f" with a {NOUNS[shape.media]}" if shape.media else ""
        return f"{shape.prompt_tokens:,}-token prompt{media}, {shape.steps:,} new tokens"
    return workload if bucket in (None, *PLAIN_BUCKETS) else f"{workload} {bucket}"


def cell_label(cell: Cell) -> str:
    is_named_file = cell.key is not None and cell.key.workload != cell.workload
    return cell.workload if is_named_file else work_label(cell.workload, cell.bucket, cell.shape)


def inputs_label(tensors: Tensors | None) -> str | None:
    """Say what a method ran on, as in "seeded int64[1, 511] ids, int64[1, 511] mask" or "your uint8[3, 8, 8]"."""
    if tensors is None:
        return None
    if not tensors.inputs:
        return "no tensors"
    shown = [
        " ".join(filter(None, [tensor_label(each), SEEDED.get(each.seeded_with or "")])) for each in tensors.inputs
    ]
    more = f" and {len(shown) - MAX_INPUTS} more" if len(shown) > MAX_INPUTS else ""
    return f"{'seeded' if tensors.seeded else 'your'} {', '.join(shown[:MAX_INPUTS])}{more}"


def tensor_label(tensor: TensorFacts) -> str:
    axes = zip(tensor.smallest or tensor.shape, tensor.shape, strict=True)
    return f"{tensor.dtype}[{', '.join(str(most) if least == most else f'{least} to {most}' for least, most in axes)}]"


def cap_label(cell: Cell) -> str | None:
    has_cap = cell.kind == "quality" and cell.headline != "kl_nats" and (cell.max_tokens or 1) > 1
    return f"replies of up to {cell.max_tokens:,} tokens" if has_cap else None


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}" if count == 1 else f"{count:,} {noun}s"
