"""Llama as a compact graph, and its lowering to a .pte whose linear layers run on XNNPACK.

Lowering takes time for every node and every delegated layer, so the graph has as few of both as it can: four linear
layers a block in place of seven, no mask and no rotary table.
"""

from collections.abc import Mapping
from pathlib import Path
from typing import Any
from unittest.mock import patch

import executorch.exir.passes._quant_patterns_and_replacements
import executorch.extension.llm.custom_ops.custom_ops  # noqa: F401 (these two define the operators used below)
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
from torch import Tensor, nn
from torch.fx.passes.tools_common import legalize_graph

from execubench.isolated.exporter.source import Rounded
from execubench.isolated.native import bindings

RoundedWeights = Mapping[nn.Module, Rounded]

# Without this key XNNPACK runs all its passes, for convolutions, upsampling and so on, over each linear layer.
LINEAR_PASSES_ONLY = DelegationSpec("XnnpackBackend", [CompileSpec("dqlinear_partitioner", b"")])


class Projection(nn.Module):
    """Linear layers that read the same input, as one."""

    def __init__(self, rounded: RoundedWeights, *layers: nn.Linear) -> None:
        super().__init__()
        if rounded:
            weight = Rounded.stack([rounded[layer] for layer in layers]).linear_weight()
        else:
            weight = torch.cat([layer.weight for layer in layers])
        self.weight = nn.Parameter(weight, requires_grad=False)
        self.bias = None if layers[0].bias is None else nn.Parameter(torch.cat([layer.bias for layer in layers]))
        self.padding = weight.shape[1] - layers[0].in_features

    def forward(self, x: Tensor) -> Tensor:
        if self.padding:
            x = nn.functional.pad(x, (0, self.padding))
        return nn.functional.linear(x, self.weight, self.bias)


class Int8Embedding(nn.Module):
    def __init__(self, rounded: Rounded) -> None:
        super().__init__()
        self.register_buffer("codes", rounded.codes)
        self.register_buffer("scales", rounded.scales.flatten())

    def forward(self, tokens: Tensor) -> Tensor:
        lookup = torch.ops.quantized_decomposed.embedding_byte.dtype
        return lookup(self.codes, self.scales, None, -128, 127, tokens, dtype=torch.float32)


class Norm(nn.Module):
    def __init__(self, source: Any) -> None:
        super().__init__()
        self.weight = source.weight
        self.register_buffer("epsilon", torch.tensor([source.variance_epsilon], dtype=torch.float32))

    def forward(self, x: Tensor) -> Tensor:
        return x * torch.rsqrt((x * x).mean(-1, keepdim=True) + self.epsilon) * self.weight


class Block(nn.Module):
    def __init__(self, source: Any, config: Any, rounded: RoundedWeights, window: int) -> None:
        super().__init__()
        attention = source.self_attn
        mlp = source.mlp
        self.heads = config.num_attention_heads
        self.kv_heads = config.num_key_value_heads
        self.head_dim = config.head_dim
        self.attention_norm = Norm(source.input_layernorm)
        self.qkv = Projection(rounded, attention.q_proj, attention.k_proj, attention.v_proj)
        self.out = Projection(rounded, attention.o_proj)
        self.mlp_norm = Norm(source.post_attention_layernorm)
        self.gate_up = Projection(rounded, mlp.gate_proj, mlp.up_proj)
        self.down = Projection(rounded, mlp.down_proj)
        for cache in ("keys", "values"):
            self.register_buffer(cache, torch.zeros(1, window, self.kv_heads, self.head_dim), persistent=False)

    def forward(self, x: Tensor, cos: Tensor, sin: Tensor, start: int) -> Tensor:
        x = x + self.attend(self.attention_norm(x), cos, sin, start)
        gate, up = _cut(self.gate_up(self.mlp_norm(x)), -1)
        return x + self.down(gate * torch.sigmoid(gate) * up)

    def attend(self, x: Tensor, cos: Tensor, sin: Tensor, start: int) -> Tensor:
        qkv = self.qkv(x).view(1, -1, self.heads + 2 * self.kv_heads, self.head_dim)
        qk, v = _cut(qkv, 2, self.heads + self.kv_heads)
        first, second = _cut(qk, -1)
        q, k = _cut(qk * cos + torch.cat([second, first], -1) * sin, 2, self.heads)
        torch.ops.llama.update_cache(k, self.keys, start)
        torch.ops.llama.update_cache(v, self.values, start)
        attended = torch.ops.llama.custom_sdpa(q, self.keys, self.values, start, None, 0, True)
        return self.out(attended.view(1, -1, self.heads * self.head_dim))


class CompactLlama(nn.Module):
    """Built from transformers' LlamaForCausalLM. With no ``rounded`` weights it stays in fp32."""

    def __init__(self, source: Any, rounded: RoundedWeights, window: int) -> None:
        super().__init__()
        body = source.model
        self.embed = Int8Embedding(rounded[body.embed_tokens]) if rounded else body.embed_tokens
        self.blocks = nn.ModuleList(Block(layer, source.config, rounded, window) for layer in body.layers)
        self.norm = Norm(body.norm)
        self.output = Projection(rounded, source.lm_head)
        # The sine is odd and the cosine even, so negative frequencies give the rotation its minus sign.
        frequencies = body.rotary_emb.inv_freq
        self.register_buffer("frequencies", torch.cat([-frequencies, frequencies]))

    def forward(self, tokens: Tensor, pos: Tensor) -> Tensor:
        start = pos[0].item()
        torch._check(start >= 0)
        positions = (torch.arange(tokens.shape[1]) + pos).float()
        angles = positions.view(1, -1, 1, 1) * self.frequencies
        cos = angles.cos()
        sin = angles.sin()
        x = self.embed(tokens)
        for block in self.blocks:
            x = block(x, cos, sin, start)
        return self.output(self.norm(x[:, -1]))


def _cut(x: Tensor, axis: int, at: int | None = None) -> tuple[Tensor, Tensor]:
    """Cut ``x`` in two: in halves, unless ``at`` says otherwise."""
    size = x.shape[axis]
    at = at or size // 2
    return x.narrow(axis, 0, at), x.narrow(axis, at, size - at)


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
