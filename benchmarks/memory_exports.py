"""Makes the files that execubench's own exporter can't. Runs in the ExecuTorch environment: ``KIND CHECKPOINT PTE``."""

import json
import runpy
import sys
import tempfile
from pathlib import Path
from typing import Any

import torch
from executorch.backends.xnnpack.partition.xnnpack_partitioner import XnnpackPartitioner
from executorch.exir import to_edge_transform_and_lower
from safetensors.torch import load_file
from transformers import ResNetForImageClassification

WINDOW = 2048
META_NAMES = {
    "model.embed_tokens": "tok_embeddings",
    "model.": "",
    "self_attn.q_proj": "attention.wq",
    "self_attn.k_proj": "attention.wk",
    "self_attn.v_proj": "attention.wv",
    "self_attn.o_proj": "attention.wo",
    "input_layernorm": "attention_norm",
    "post_attention_layernorm": "ffn_norm",
    "mlp.gate_proj": "feed_forward.w1",
    "mlp.down_proj": "feed_forward.w2",
    "mlp.up_proj": "feed_forward.w3",
}
META_PARAMS = {
    "dim": "hidden_size",
    "hidden_dim": "intermediate_size",
    "n_heads": "num_attention_heads",
    "n_kv_heads": "num_key_value_heads",
    "n_layers": "num_hidden_layers",
    "norm_eps": "rms_norm_eps",
    "rope_theta": "rope_theta",
    "vocab_size": "vocab_size",
}


def meta_weights(checkpoint: Path, head_size: int) -> dict[str, Any]:
    """A tied Llama checkpoint under Meta's names, with the halves of each q and k head interleaved."""
    weights = {}
    for name, weight in load_file(checkpoint / "model.safetensors").items():
        if "q_proj" in name or "k_proj" in name:
            weight = weight.view(-1, 2, head_size // 2, weight.shape[1]).transpose(1, 2).reshape(weight.shape)
        for old, new in META_NAMES.items():
            name = name.replace(old, new)
        weights[name] = weight
    return {**weights, "output.weight": weights["tok_embeddings.weight"]}


def export_llm(checkpoint: Path, pte: Path) -> None:
    """SmolLM2 in fp32, by ExecuTorch's own exporter."""
    config = json.loads((checkpoint / "config.json").read_text())
    params = {ours: config[theirs] for ours, theirs in META_PARAMS.items()}
    metadata = json.dumps({"get_bos_id": config["bos_token_id"], "get_eos_ids": [config["eos_token_id"]]})
    with tempfile.TemporaryDirectory(dir=pte.parent) as scratch:
        torch.save(meta_weights(checkpoint, params["dim"] // params["n_heads"]), f"{scratch}/weights.pth")
        Path(scratch, "params.json").write_text(json.dumps({**params, "use_scaled_rope": False}))
        sys.argv[1:] = [
            "++base.model_class=smollm2",
            f"++base.checkpoint='{scratch}/weights.pth'",
            f"++base.params='{scratch}/params.json'",
            f"++base.metadata='{metadata}'",
            "++model.use_kv_cache=True",
            "++model.use_sdpa_with_kv_cache=True",
            "++model.dtype_override=fp32",
            f"++export.max_seq_length={WINDOW}",
            f"++export.max_context_length={WINDOW}",
            f"++export.output_name='{scratch}/out.pte'",
            "++backend.xnnpack.enabled=True",
            "++backend.xnnpack.extended_ops=True",
            f"hydra.run.dir='{scratch}'",
        ]
        runpy.run_module("executorch.extension.llm.export.export_llm", run_name="__main__", alter_sys=True)
        Path(scratch, "out.pte").replace(pte)


def resnet(checkpoint: Path, pte: Path) -> None:
    model = ResNetForImageClassification.from_pretrained(checkpoint).eval()
    traced = torch.export.export(model, (torch.zeros(1, 3, 224, 224),))
    program = to_edge_transform_and_lower(traced, partitioner=[XnnpackPartitioner()]).to_executorch()
    draft = pte.with_suffix(".part")
    draft.write_bytes(program.buffer)
    draft.replace(pte)


if __name__ == "__main__":
    torch.set_num_threads(1)
    {"export_llm": export_llm, "resnet": resnet}[sys.argv[1]](Path(sys.argv[2]), Path(sys.argv[3]))
