"""Loads and runs a tensor model, and prints how far memory grew, in KiB. Runs in the ExecuTorch environment."""

import sys
from pathlib import Path

from execubench.devices.procfs import MEMORY_KEYS, parse_kib
from execubench.host.server.native import bindings

RUNS = 3


def own_memory() -> dict[str, int]:
    return parse_kib(Path("/proc/self/status").read_text(), MEMORY_KEYS)


def peak_growth_kib(pte: str) -> int:
    native = bindings()
    import torch

    native._unsafe_reset_threadpool(1)
    baseline = own_memory()["VmRSS"]
    program = native._load_program(pte)
    method, meta = program.load_method("forward"), program.method_meta("forward")
    inputs = [torch.ones(meta.input_tensor_meta(index).sizes()) for index in range(meta.num_inputs())]
    for _ in range(RUNS):
        method(inputs)
    return own_memory()["VmHWM"] - baseline


if __name__ == "__main__":
    print(peak_growth_kib(sys.argv[1]))
