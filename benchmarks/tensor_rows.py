"""Whether a run's time and memory grow no faster than its rows: 1,000 images and 10,000 sentences, and a quarter.

The models are tiny, so that all that is measured is execubench's own work.
"""

import json
import os
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable
from itertools import cycle
from pathlib import Path

import numpy as np
from PIL import Image

from execubench.common.files import MIB
from execubench.common.locations import cache_dir
from execubench.errors import ExecubenchError

from .real_models import sentences

FIXTURES = Path(__file__).parents[1] / "tests/fixtures"
MODELS = FIXTURES / "cases/tensors"
GROWTH = 4
TIMEOUT_S = 1800


def main() -> bool:
    images = {"model": MODELS / "photo_a.pte", "reference": MODELS / "photo_b.pte", "preprocess": {"resize": 256}}
    texts = dict.fromkeys(("model", "reference"), MODELS / "embedder.pte")
    texts["tokenizer"] = FIXTURES / "tiny_llm/tokenizer.json"
    _run(_texts, texts, 1)  # Builds what a new machine lacks, which would count against the fewer rows.
    is_met = True
    for name, write, model, rows in (("images", _images, images, 1000), ("sentences", _texts, texts, 10_000)):
        (few_s, few_mib), (all_s, all_mib) = (_run(write, model, count) for count in (rows // GROWTH, rows))
        is_linear = max(all_s / few_s, all_mib / few_mib) <= GROWTH
        is_met &= is_linear
        print(
            f"  {rows:,} {name}: {all_s:.1f} s and {all_mib:.0f} MiB, {all_s / few_s:.2f} and {all_mib / few_mib:.2f} "
            f"times those of {rows // GROWTH:,}; target {GROWTH}: {'met' if is_linear else 'MISSED'}",
            flush=True,
        )
    return is_met


def _images(folder: Path, count: int) -> None:
    random = np.random.RandomState(0)
    for number in range(count):
        colours = Image.fromarray(random.randint(256, size=(24, 32, 3), dtype=np.uint8))
        colours.resize((500, 375), Image.Resampling.BILINEAR).save(folder / f"{number}.jpg")


def _texts(folder: Path, count: int) -> None:
    for number, sentence in zip(range(count), cycle(sentences())):
        (folder / f"{number}.txt").write_text(f"{number}. {sentence}", encoding="utf-8")


def _run(write: Callable[[Path, int], None], model: object, rows: int) -> tuple[float, float]:
    """Return the seconds of `run` on new rows, and the peak MiB of its largest process."""
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        (folder / "data").mkdir()
        write(folder / "data", rows)
        plan = {"models": [model], "workloads": "fidelity", "threads": 1}
        (folder / "plan.json").write_text(json.dumps(plan, default=str))
        (folder / "cache").mkdir()  # No input or reference is in it.
        (folder / "cache/environments").symlink_to(cache_dir("environments"))
        (folder / "cache/prefect").symlink_to(cache_dir("prefect"))
        env = os.environ | {"EXECUBENCH_STORE": str(folder / "store"), "EXECUBENCH_CACHE": str(folder / "cache")}
        command = [sys.executable, "-m", "execubench", "run", "plan.json", "--data-dir", "data", "--json"]
        started = time.perf_counter()
        with (
            (folder / "out").open("w") as out,
            (folder / "log").open("w") as log,
            subprocess.Popen(command, cwd=folder, env=env, stdout=out, stderr=log) as process,
        ):
            deadline = threading.Timer(TIMEOUT_S, process.kill)
            deadline.start()
            _, status, usage = os.wait4(process.pid, 0)
            deadline.cancel()
        seconds = time.perf_counter() - started
        if status or json.loads((folder / "out").read_text())["ranking"][0]["tensor-fidelity_n"] != rows:
            raise ExecubenchError(f"The run of {rows} rows failed:\n{(folder / 'log').read_text()[-2000:]}")
        return seconds, usage.ru_maxrss / (MIB if sys.platform == "darwin" else 1024)
