"""executor_runner's flags and log lines around the real runtime. Like an Android build, it logs to logcat."""

import argparse
import os
import sys
import time
from pathlib import Path

from execubench.engines.wire.frames import joined
from execubench.engines.wire.runner import RunnerError
from execubench.pte.program import read_program
from inside.runtime import start_runtime


def log(level, text):
    with Path(f"/data/stand-in/logcat.{os.getpid()}").open("a") as logcat:
        print(f"12-25 10:00:00.000 {os.getpid():5} {os.getpid():5} {level} ExecuTorch: {text}", file=logcat)


def execute(runner, inputs, executions):
    """Write the outputs to files, and return the times in milliseconds."""
    runner.send("execute", input=inputs, executions=executions, method=0)
    replies = [runner.receive(600)]
    while "times_ns" not in replies[-1].values:
        replies.append(runner.receive(600))
    for index, reply in enumerate(replies[:-1]):
        Path(f"output-{index}.bin").write_bytes(reply.payload)
    return [each / 1e6 for each in replies[-1].values["times_ns"]]


def main():
    parser = argparse.ArgumentParser()
    for name in ("model_path", "data_path", "inputs", "output_file", "method_name"):
        parser.add_argument(f"--{name}")
    for name in ("num_executions", "cpu_threads"):
        parser.add_argument(f"--{name}", type=int, default=1)
    flags = parser.parse_args()
    methods = read_program(Path(flags.model_path)).methods
    method = methods[flags.method_name or next(iter(methods))]
    files = zip(flags.inputs.split(","), method.inputs, strict=True)
    inputs = [f"tensor:{joined(each.shape)}:{path}" for path, each in files]
    runner = start_runtime()
    runner.call("configure", threads=flags.cpu_threads)
    log("I", f"Resetting threadpool with num threads = {flags.cpu_threads}")
    try:
        data = [flags.data_path] if flags.data_path else []
        loaded = runner.call("load", program=flags.model_path, data=data, method=method.name, profile=0)
        log("I", f"Model loaded in {loaded.values['load_ns'] / 1e6:f} ms.")
    except RunnerError as error:
        log("F", f"Loading of method {method.name} failed with status {error.code:#x}")
        os.abort()
    # STAND_IN_EXTRA_MS makes a build that is slower by a known time.
    extra = float(os.environ.get("STAND_IN_EXTRA_MS", 0))
    times = [each + extra for each in execute(runner, inputs, flags.num_executions)]
    time.sleep(extra * len(times) / 1000)
    for number, each in enumerate(times, 1):
        log("I", f"Iteration {number} of {len(times)}: {each:f} ms")
    log("I", f"Model executed successfully {len(times)} time(s) in {sum(times):f} ms.")
    if os.environ.get("STAND_IN_TRACER"):  # Such a build writes a dump at every launch, asked or not.
        log("I", "ETDump written to file 'model.etdump'.")
    sys.exit(0 if flags.output_file == "output" else "Only --output_file=output is supported.")


if __name__ == "__main__":
    main()
