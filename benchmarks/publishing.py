"""`publish` of a run of 3,000 of one's own questions, and of 30,000. The records are made up, and no model ran."""

import os
import random
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from datetime import timedelta
from multiprocessing import get_context
from pathlib import Path

from execubench import __version__
from execubench.analysis.merging import merged_grid
from execubench.analysis.summarise import rebuild
from execubench.common.hashing import sha256_text
from execubench.devices.host import Host
from execubench.engines.timing import derive
from execubench.report.results import write_grid, write_results
from execubench.schemas.job import JobRecord, JobSpec, Load
from execubench.schemas.protocol import Protocol
from execubench.schemas.request import Exchange, RequestRecord
from execubench.schemas.sample import SampleRecord
from execubench.schemas.workload import DatasetIdentity, Row, WorkloadSpec
from execubench.store.opening import LocalStore
from execubench.store.raw import JOB, REQUESTS, SAMPLES
from execubench.store.records import write_record
from execubench.workloads.registry import USER_FILE
from execubench.workloads.selection import new_bucket

from .synthetic import RUNTIME, STARTED, model_identity, some_text, write_lines

SIZES = (3000, 30_000)
MAX_RATIO = 12
MAX_MIB = 1024
REQUEST_NS = 100_000_000
TOKENS = 50


def main() -> bool:
    found = []
    for size in SIZES:
        with tempfile.TemporaryDirectory() as folder:
            # A child's peak starts at its parent's, so this process stays small.
            with ProcessPoolExecutor(1, get_context("spawn")) as pool:
                pool.submit(make_run, Path(folder, "store"), size).result()
            found.append(_publish(Path(folder)))
        print(f"  {size:,} questions: {found[-1][0]:.1f} s, {found[-1][1]:.0f} MiB", flush=True)
    ratio = found[1][0] / found[0][0]
    print(f"  ratio {ratio:.1f} (at most {MAX_RATIO}); {found[1][1]:.0f} MiB (under {MAX_MIB})")
    return ratio <= MAX_RATIO and found[1][1] < MAX_MIB


def _publish(folder: Path) -> tuple[float, float]:
    """Return the command's seconds and its peak MiB."""
    command = [sys.executable, "-m", "execubench", "publish", "latest", "--store", "store", "--out", "out"]
    started = time.monotonic()
    with subprocess.Popen(command, cwd=folder, stdout=subprocess.DEVNULL) as process:
        _, status, usage = os.wait4(process.pid, 0)
    if status:
        sys.exit("`publish` failed.")
    return time.monotonic() - started, usage.ru_maxrss / (2**20 if sys.platform == "darwin" else 2**10)


def make_run(root: Path, size: int) -> None:
    rng = random.Random(0)
    dataset = DatasetIdentity(name=USER_FILE, sha256=sha256_text(str(size)), origin="generated", licence="unknown")
    bucket = new_bucket(dataset.sha256[:12], 256, None, dataset)
    data = ({"prompt": f"{some_text(rng, 15)} ({n})?", "system": "", "answers": [str(n % 40)]} for n in range(size))
    rows = [Row(id=f"question-{n}", bucket=bucket.name, data=each) for n, each in enumerate(data)]
    work = WorkloadSpec(name=USER_FILE, uses_chat_template=True, buckets=[bucket], rows=rows)
    device = Host().probe()  # A stand-in's records are refused.
    spec = JobSpec(
        model=model_identity(0),
        device_id=device.id,
        runtime=RUNTIME,
        protocol=Protocol(),
        workloads=[work],
        replicate=1,
    )
    store = LocalStore(root)
    (folder := store.raw("questions")).mkdir(parents=True)
    about = {"job_id": folder.name, "cache_key": spec.cache_key(), "execubench": __version__, "state": "complete"}
    ran = {"device": device, "runtime": RUNTIME, "load": Load(load_ms=900, baseline_rss_kib=90_000), "spec": spec}
    times = {"started": STARTED, "ended": STARTED + timedelta(hours=1)}
    write_record(folder / JOB, JobRecord.model_validate({**about, **ran, **times, "rows_finished": size}))
    placed = {"job_id": folder.name, "phase": "measure", "workload": USER_FILE, "bucket": bucket.name, "step": 0}
    placed |= {"model_sha256": spec.model.sha256, "protocol_sha256": spec.protocol_sha256, "runtime": RUNTIME}
    exchanges = (_exchange(row, number * REQUEST_NS + 1, rng) for number, row in enumerate(rows))
    write_lines(
        folder / REQUESTS,
        (
            RequestRecord.model_validate(
                {**placed, "row": row.id, **dict(each), **dict(derive(each, RUNTIME.timing_source, spec.protocol))}
            )
            for row, each in zip(rows, exchanges, strict=True)
        ),
    )
    write_lines(folder / SAMPLES, map(_sample, range(2 * size)))
    store.seal(folder)
    write_grid(grid := merged_grid(store, []), store)
    write_results(rebuild(grid, store, None), store)


def _exchange(row: Row, started_ns: int, rng: random.Random) -> Exchange:
    times = [started_ns + (number + 1) * REQUEST_NS // (2 * TOKENS) for number in range(TOKENS)]
    marks = {"call_start_ns": started_ns, "first_sampled_token_ns": times[0], "call_end_ns": times[-1]}
    return Exchange.model_validate(
        {
            "status": "ok",
            "max_tokens": 256,
            "reuse_cache": False,
            "messages": [{"role": "user", "content": row.data["prompt"]}],
            "started_ns": started_ns,
            "ended_ns": times[-1],
            "prompt": f"<|user|>{row.data['prompt']}<|assistant|>",
            "reply": some_text(rng, TOKENS),
            "finish_reason": "stop",
            "prompt_tokens": 30,
            "cached_tokens": 0,
            "sampled_tokens": TOKENS,
            "engine_stats": {"sampled_tokens": TOKENS, "monotonic": marks, "token_times_ns": times},
        }
    )


def _sample(number: int) -> SampleRecord:
    request, is_end = divmod(number, 2)
    t_ns = request * REQUEST_NS + is_end * (REQUEST_NS - 1)
    return SampleRecord(t_ns=t_ns, trigger="request_end" if is_end else "request_start", rss_kib=10**5, hwm_kib=10**5)
