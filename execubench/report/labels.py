"""Plain names for cells and metrics, and what the terms mean."""

from execubench.analysis.ranking import MEMORY, PLAIN_BUCKETS, SHAPE
from execubench.schemas.summary import Cell

METRICS = {
    "ttft_ms": "first token, ms",
    "prefill_tps": "prefill, tokens/s",
    "decode_tps": "decode, tokens/s",
    "latency_ms": "latency, ms",
    "load_ms": "load, ms",
    MEMORY: "peak memory, MiB",
    "peak_rss_mib": "peak memory, MiB",
    "launch_peak_mib": "peak memory of a launch, MiB",
    "model_memory_mib": "added by the model, MiB",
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
}
TERMS = {
    METRICS["ttft_ms"]: "the wait from sending the prompt to the first token of the reply.",
    METRICS["prefill_tps"]: "how fast the prompt is read.",
    METRICS["decode_tps"]: "how fast the reply is written. A token is about three quarters of a word.",
    METRICS["latency_ms"]: "the time of one call of the model.",
    METRICS["load_ms"]: "the time to load the model.",
    METRICS[MEMORY]: "the most that the process which ran the model held at once.",
    METRICS["model_memory_mib"]: "that peak, less what the process held before it loaded the model.",
    METRICS["kl_nats"]: "the KL divergence of the model's predictions from its reference's. 0 means the same.",
    "cut off": "the share of rows in which a reply reached the cap on its length.",
    "rows": "questions or conversations.",
    "requests": "timed calls of the model.",
    "jobs": "separate launches of the model. A time gets its interval from five up.",
    "threads": "the count with the fastest decode or latency. The row's other figures are from that count.",
    "contended": "other processes took the cores during the request.",
    "degenerate": "the reply repeats itself in a loop.",
    "not_cooled": "the device was still warm when the request began.",
    "thermal_event": "the phone reported that it was hot.",
    "clock_drop": "the processor's clock fell during the request.",
    "clock_capped": "the system held the processor's clock down.",
    "clock_disagreement": "two clocks gave different times, so the request has no speed.",
}


def metric_label(name: str) -> str:
    return METRICS.get(name, name)


def work_label(workload: str, bucket: str | None) -> str:
    """Name a workload's bucket, as in "128-token prompt, 64 new tokens" or "bfcl multiple"."""
    if workload == "speed" and (shape := SHAPE.fullmatch(bucket or "")):
        return f"{int(shape[1]):,}-token prompt, {int(shape[2]):,} new tokens"
    return workload if bucket in (None, *PLAIN_BUCKETS) else f"{workload} {bucket}"


def cell_label(cell: Cell) -> str:
    is_named_file = cell.key is not None and cell.key.workload != cell.workload
    return cell.workload if is_named_file else work_label(cell.workload, cell.bucket)


def cap_label(cell: Cell) -> str | None:
    has_cap = cell.kind == "quality" and cell.headline != "kl_nats" and (cell.max_tokens or 1) > 1
    return f"replies of up to {cell.max_tokens:,} tokens" if has_cap else None


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}" if count == 1 else f"{count:,} {noun}s"
