"""The source model, as transformers reads it."""

from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from transformers import LlamaForCausalLM

from execubench.errors import ExecubenchError


def load_source(checkpoint: Path) -> Any:
    """Load a checkpoint.

    transformers would fill in missing weights at random and drop extra ones, so both are refused.
    """
    try:
        model, loading = LlamaForCausalLM.from_pretrained(
            checkpoint,
            dtype=torch.float32,
            use_safetensors=True,
            local_files_only=True,
            ignore_mismatched_sizes=True,
            output_loading_info=True,
        )
    except SafetensorError as error:
        raise ExecubenchError(
            f"Its weights can't be read ({error}). Fetch them again; in a Git clone, with git lfs pull."
        ) from error
    problems = {
        "are missing": loading["missing_keys"],
        "are not part of a Llama model of this configuration": loading["unexpected_keys"],
        "have another shape": [name for name, *_ in loading["mismatched_keys"]],
    }
    for problem, names in problems.items():
        if names:
            raise ExecubenchError(
                f"Its weights don't match its config.json: {len(names)} tensors {problem}, such as {min(names)}. "
                "Check that both come from the same model."
            )
    return model.eval().requires_grad_(False)
