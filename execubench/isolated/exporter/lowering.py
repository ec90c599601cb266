"""Turns the compact graph into a .pte whose linear layers run on XNNPACK."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any
from unittest.mock import patch

import torch
from executorch.backends.xnnpack.partition.config.gemm_configs import LinearConfig
from executorch.backends.xnnpack.partition.xnnpack_partitioner import (
    XnnpackDynamicallyQuantizedPartitioner,
    XnnpackPartitioner,
)
from executorch.exir import EdgeCompileConfig, ExecutorchBackendConfig, lowered_backend_module, to_edge
from executorch.exir.backend.compile_spec_schema import CompileSpec
from executorch.exir.backend.partitioner import DelegationSpec
from executorch.exir.passes import MemoryPlanningPass
from executorch.exir.passes.sym_shape_eval_pass import ConstraintBasedSymShapeEvalPass
from torch.fx.passes.tools_common import legalize_graph

from execubench.isolated.native import bindings

# Without this key XNNPACK runs all its passes, for convolutions, upsampling and so on, over each linear layer.
LINEAR_PASSES_ONLY = DelegationSpec("XnnpackBackend", [CompileSpec("dqlinear_partitioner", b"")])


def trace(model: torch.nn.Module, prefill_chunk: int) -> Any:
    example = (torch.zeros(1, 3, dtype=torch.int64), torch.zeros(1, dtype=torch.int64))
    shapes = ({1: torch.export.Dim("tokens", min=1, max=prefill_chunk)}, None)
    return torch.export.export(model, example, dynamic_shapes=shapes, strict=False)


def lower(program: Any, metadata: Mapping[str, object], *, quantized: bool) -> Any:
    partitioner = (
        XnnpackDynamicallyQuantizedPartitioner() if quantized else XnnpackPartitioner([LinearConfig], per_op_mode=True)
    )
    partitioner.delegation_spec = LINEAR_PASSES_ONLY
    # to_edge_transform_and_lower, which ExecuTorch recommends, gives the same bytes but retraces the graph more often.
    kept, _ = partitioner.ops_to_not_decompose(program)
    config = EdgeCompileConfig(_check_ir_validity=False, _skip_dim_order=True, preserve_ops=kept)
    edge = to_edge(program, constant_methods=dict(metadata), compile_config=config)
    with patch.object(lowered_backend_module, "legalize_graph", _sort_without_compiling):
        return edge.to_backend(partitioner)


def _sort_without_compiling(module: Any) -> Any:
    """Sort a graph after a partition is cut out of it.

    torch would also generate the whole graph's Python code each time. Nothing runs that before it is generated again.
    """
    with patch.object(module, "recompile"):
        return legalize_graph(module)


def write(lowered: Any, pte: Path) -> None:
    bindings()  # The embedding's out variant comes with the quantized kernels.
    config = ExecutorchBackendConfig(
        memory_planning_pass=MemoryPlanningPass(alloc_graph_input=False),
        sym_shape_eval_pass=ConstraintBasedSymShapeEvalPass(),
    )
    program = lowered.to_executorch(config)
    with pte.open("wb") as file:
        program.write_to_file(file)
