"""Adds layers that change nothing to a Llama checkpoint: LAYERS SOURCE FOLDER. Runs in the ExecuTorch environment.

Each is a copy of the last layer whose two projections back into the stream are zero. It costs a layer's work.
"""

import json
import shutil
import sys
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file

INTO_THE_STREAM = ("o_proj.weight", "down_proj.weight")

if __name__ == "__main__":
    added = int(sys.argv[1])
    source, folder = map(Path, sys.argv[2:])
    shutil.copytree(source, folder, ignore=shutil.ignore_patterns("*.safetensors"), dirs_exist_ok=True)
    config = json.loads((folder / "config.json").read_text())
    count = config["num_hidden_layers"]
    (folder / "config.json").write_text(json.dumps(config | {"num_hidden_layers": count + added}))
    weights = load_file(source / "model.safetensors")
    last = f"model.layers.{count - 1}."
    for name, tensor in [each for each in weights.items() if each[0].startswith(last)]:
        for layer in range(count, count + added):
            copy = torch.zeros_like(tensor) if name.endswith(INTO_THE_STREAM) else tensor.clone()
            weights[name.replace(last, f"model.layers.{layer}.")] = copy
    save_file(weights, folder / "weights.part", {"format": "pt"})
    (folder / "weights.part").replace(folder / "model.safetensors")
