"""The predicted peak beside the growth that a fresh process shows, on real files. Linux only."""

import os
import resource
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

from execubench.common.files import MIB
from execubench.devices.host import Host, HostSensors
from execubench.engines.tensors import request_of
from execubench.host import local_model
from execubench.inspection.facts import inspect_file
from execubench.schemas.plan import ModelEntry

from .jobs import planned_jobs
from .models import SMOL_135M, SMOL_360M, by_export_llm, compact, resnet_18, resnet_50, smol_by_optimum, whisper

TARGET_SHARE = 0.05
TARGET_BYTES = 16 * MIB
STEPS = 16
FITTED: list[Callable[[], Path]] = [
    partial(compact, SMOL_135M, "8da4w", 2048),
    partial(compact, SMOL_135M, "8da4w", 8192),
    by_export_llm,
    resnet_18,
]
HELD_OUT: list[Callable[[], Path]] = [
    partial(compact, SMOL_135M, "fp32", 2048),
    partial(compact, SMOL_360M, "8da4w", 2048),
    resnet_50,
    smol_by_optimum,
]
WHISPER_ROLES = {"sampler": "fitted", "encoder": "held out", "text_decoder": "held out", "all": "held out"}


def _llm_growth(pte: Path) -> int:
    """As a run reports it: the built-in runner, after a prefill of full chunks."""
    with local_model(ModelEntry(model=str(pte)), None, 1) as model:
        chunk = model.client.status()["resident"][0]["prefill_chunk"]
        tokens = min(2 * chunk, model.model.identity.window - STEPS - 1)
        model.generate(" the" * tokens, STEPS, raw=True, ignore_eos=True)
        status = model.client.status()
    return 1024 * int(status["VmHWM"] - status["baseline_rss_kib"])


def tensor_growth(pte: Path, method: str | None) -> tuple[int, int]:
    """Return the prediction, and the growth after each method's first row. With several, all are loaded."""
    with tempfile.TemporaryDirectory() as folder:
        workload = {"name": "tensor", "rows": 1, "executions": 2}
        *_, job = planned_jobs(
            Path(folder), models={"model": str(pte), "method": method}, workloads=workload, threads=1
        )
        with job.target.engine.start(Host(), job.files, job.spec, Path(folder, "log")) as running:
            for row in job.spec.workloads[0].rows:
                running.send(request_of(row, warmups=0), 600, time.monotonic_ns)
            peak_kib = HostSensors(running.process).memory_and_clocks()["hwm_kib"]
    assert job.spec.model.memory
    return job.spec.model.memory.peak_bytes or 0, 1024 * int(peak_kib - (running.load.baseline_rss_kib or 0))


def _check(pte: Path, role: str, method: str | None = None) -> bool:
    found = inspect_file(str(pte))
    if found["llm"]:
        predicted = int(found["predicted_peak_bytes"])
        measured = _llm_growth(pte)
    else:
        predicted, measured = tensor_growth(pte, method)
    error = predicted - measured
    allowed = max(TARGET_SHARE * measured, TARGET_BYTES)
    print(
        f"  {pte.stem} {method or ''} ({role}): predicted {predicted / MIB:.1f} MiB, measured {measured / MIB:.1f}, "
        f"error {error / MIB:+.1f} ({error / measured:+.1%}); target {allowed / MIB:.1f}: "
        f"{'met' if abs(error) <= allowed else 'MISSED'}",
        flush=True,
    )
    return abs(error) <= allowed


def main() -> bool:
    if os.geteuid() and resource.getrlimit(resource.RLIMIT_MEMLOCK)[0] != resource.RLIM_INFINITY:
        print("  Locked memory is limited, so embedding rows that are never used won't count. Raise `ulimit -l`.")
    met = [_check(make(), role) for role, files in (("fitted", FITTED), ("held out", HELD_OUT)) for make in files]
    met += [_check(whisper(), role, method) for method, role in WHISPER_ROLES.items()]
    return all(met)
