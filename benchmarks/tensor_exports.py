"""Exports a net for comparisons: LAYERS PTE. Runs in the ExecuTorch environment."""

import sys
from pathlib import Path
from typing import Any

import torch
from executorch.backends.xnnpack.partition.xnnpack_partitioner import XnnpackPartitioner
from executorch.exir import to_edge_transform_and_lower

CHANNELS = 32
SIZE = 40


def convolutions(layers: int) -> tuple[Any, tuple[Any, ...]]:
    """Equal layers, so that eleven are a tenth more work than ten."""
    torch.manual_seed(0)
    blocks = [
        each for _ in range(layers) for each in (torch.nn.Conv2d(CHANNELS, CHANNELS, 3, padding=1), torch.nn.ReLU())
    ]
    return torch.nn.Sequential(*blocks), (torch.zeros(1, CHANNELS, SIZE, SIZE),)


if __name__ == "__main__":
    torch.set_num_threads(1)
    pte = Path(sys.argv[2])
    module, inputs = convolutions(int(sys.argv[1]))
    traced = torch.export.export(module.eval(), inputs)
    program = to_edge_transform_and_lower(traced, partitioner=[XnnpackPartitioner()]).to_executorch()
    pte.with_suffix(".part").write_bytes(program.buffer)
    pte.with_suffix(".part").replace(pte)
