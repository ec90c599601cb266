"""The predicted peak beside the growth that a fresh process shows, on real files. Linux only."""

import os
import resource
from collections.abc import Callable
from functools import partial
from pathlib import Path

from execubench.files import MIB
from execubench.host.local import local_model
from execubench.pte.inspection import inspect_file
from execubench.schemas.plan import ModelEntry

from .models import SMOL_135M, SMOL_360M, by_export_llm, compact, resnet_18, resnet_50, run_in_runtime

TARGET_SHARE, TARGET_BYTES = 0.05, 16 * MIB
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
]


def _llm_growth(pte: Path) -> int:
    """As a run reports it: the host server with its tokenizer, after a prefill of full chunks."""
    with local_model(ModelEntry(model=str(pte)), None, 1) as model:
        chunk = model.client.status()["resident"][0]["prefill_chunk"]
        tokens = min(2 * chunk, model.model.identity.window - STEPS - 1)
        model.generate(" the" * tokens, STEPS, raw=True, ignore_eos=True)
        status = model.client.status()
    return 1024 * int(status["VmHWM"] - status["baseline_rss_kib"])


def _tensor_growth(pte: Path) -> int:
    return 1024 * int(run_in_runtime("memory_tensor_run", pte, timeout_s=600))


def _check(pte: Path, role: str) -> bool:
    found = inspect_file(str(pte))
    predicted: int = found["predicted_peak_bytes"]
    measured = (_llm_growth if found["methods"][0]["kv_cache"] else _tensor_growth)(pte)
    error, allowed = predicted - measured, max(TARGET_SHARE * measured, TARGET_BYTES)
    print(
        f"  {pte.stem} ({role}): predicted {predicted / MIB:.1f} MiB, measured {measured / MIB:.1f}, "
        f"error {error / MIB:+.1f} ({error / measured:+.1%}); target {allowed / MIB:.1f}: "
        f"{'met' if abs(error) <= allowed else 'MISSED'}",
        flush=True,
    )
    return abs(error) <= allowed


def main() -> bool:
    if os.geteuid() and resource.getrlimit(resource.RLIMIT_MEMLOCK)[0] != resource.RLIM_INFINITY:
        print("  Locked memory is limited, so embedding rows that are never used won't count. Raise `ulimit -l`.")
    met = [_check(make(), role) for role, files in (("fitted", FITTED), ("held out", HELD_OUT)) for make in files]
    return all(met)
