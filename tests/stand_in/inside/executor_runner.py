"""executor_runner's flags and log lines around the real runtime. Like an Android build, it logs to logcat."""

import argparse
import os
import sys
import time
from pathlib import Path

from execubench.host.tensor_worker import Worker
from execubench.pte.program import read_program


def log(level, text):
    with Path(f"/data/stand-in/logcat.{os.getpid()}").open("a") as logcat:
        print(f"12-25 10:00:00.000 {os.getpid():5} {os.getpid():5} {level} ExecuTorch: {text}", file=logcat)


def main():
    parser = argparse.ArgumentParser()
    for name in ("model_path", "data_path", "inputs", "output_file", "method_name"):
        parser.add_argument(f"--{name}")
    for name in ("num_executions", "cpu_threads"):
        parser.add_argument(f"--{name}", type=int, default=1)
    flags, worker = parser.parse_args(), Worker()
    methods = read_program(Path(flags.model_path)).methods
    method = methods[flags.method_name or next(iter(methods))]
    files = zip(flags.inputs.split(","), method.inputs, strict=True)
    inputs = [{"path": path, "dtype": each.dtype, "shape": each.shape} for path, each in files]
    worker.start(without_torch=any(Path("/opt/packages").glob("executorch-1.6*")), threads=flags.cpu_threads)
    try:
        log("I", f"Model loaded in {worker.load(flags.model_path, flags.data_path, method.name, inputs, False):f} ms.")
    except RuntimeError:
        log("F", f"Loading of method {method.name} failed with status 0x20")
        os.abort()
    # STAND_IN_EXTRA_MS makes a build that is slower by a known time.
    extra = float(os.environ.get("STAND_IN_EXTRA_MS", 0))
    times = [each + extra for each in worker.run(flags.num_executions, ".")]
    time.sleep(extra * len(times) / 1000)
    for number, each in enumerate(times, 1):
        log("I", f"Iteration {number} of {len(times)}: {each:f} ms")
    log("I", f"Model executed successfully {len(times)} time(s) in {sum(times):f} ms.")
    sys.exit(0 if flags.output_file == "output" else "Only --output_file=output is supported.")


if __name__ == "__main__":
    main()
