"""How long an engine takes to be ready for its first request on the tiny LLM, and its memory before it has a model."""

import tempfile
import time
from pathlib import Path
from statistics import median

from execubench.devices.host import Host
from execubench.engines.wire.self_test import MODEL
from execubench.plans.jobs import PlannedJob

from .baseline import ANDROID_RUNTIME
from .jobs import planned_job

LAUNCHES = 9
TARGET_S = 0.3
TARGET_MIB = 15
TOKENIZER = Path(__file__).parents[1] / "tests/fixtures/tiny_llm/tokenizer.json"


def _launch(job: PlannedJob, log: Path) -> tuple[float, float]:
    """Return the seconds from checking the files' hashes until the server listens, and the runner's idle MiB."""
    started = time.perf_counter()
    with job.target.engine.start(Host(), job.files, job.spec, log) as running:
        return time.perf_counter() - started, (running.load.baseline_rss_kib or 0) / 1024


def main() -> bool:
    model = {"model": str(MODEL), "tokenizer": str(TOKENIZER)}
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        settings = [{"engine": "python"}, {"engine": "builtin"}, {"aar": str(ANDROID_RUNTIME)}]
        jobs = [planned_job(folder, models=[model], workloads="speed", **each) for each in settings]
        turns = [[_launch(job, folder / "log") for job in jobs] for _ in range(LAUNCHES)]
    (python_seconds, python_mib), *ours = (
        (median(each[0] for each in launches), max(each[1] for each in launches))
        for launches in zip(*turns, strict=True)
    )
    verdicts = {True: "met", False: "MISSED"}
    for job, (seconds, mib) in zip(jobs[1:], ours, strict=True):
        print(f"  {job.target.engine.name}")
        print(
            f"    launch: {seconds:.3f} s, {seconds / python_seconds:.3f} of the Python worker's {python_seconds:.2f} s"
        )
        print(f"      target {TARGET_S} s: {verdicts[seconds < TARGET_S]}")
        print(f"    with no model: {mib:.1f} MiB, {mib / python_mib:.3f} of the Python worker's {python_mib:.0f} MiB")
        print(f"      target {TARGET_MIB} MiB: {verdicts[0 < mib < TARGET_MIB]}")
    return all(seconds < TARGET_S and 0 < mib < TARGET_MIB for seconds, mib in ours)
