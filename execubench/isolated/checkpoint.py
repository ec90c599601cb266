"""Runs a checkpoint with transformers, in float32. It knows token ids, and never text."""

import time
from typing import Any

import numpy as np
import torch
from transformers import AutoModelForCausalLM

from execubench.common.child import serve


class CheckpointCommands:
    def load(self, folder: str, threads: int | None) -> dict[str, int]:
        if threads:
            torch.set_num_threads(threads)
        started_ns = time.monotonic_ns()
        model, loading = AutoModelForCausalLM.from_pretrained(
            folder,
            dtype=torch.float32,
            use_safetensors=True,
            local_files_only=True,
            trust_remote_code=False,
            output_loading_info=True,
        )
        if loading["missing_keys"]:  # transformers has filled them in at random.
            raise ValueError(f"Its weights lack {min(loading['missing_keys'])}.")
        self._model = model.eval()
        return {"load_ns": time.monotonic_ns() - started_ns, "threads": torch.get_num_threads()}

    def logits(self, prompt: list[int], tokens: list[int], file: str) -> None:
        """Save the logits before each of the tokens that follow a prompt."""
        text = torch.tensor([[*prompt, *tokens[:-1]]])
        logits = self._model(text, use_cache=False, logits_to_keep=len(tokens)).logits
        np.save(file, logits[0, -len(tokens) :].numpy())

    def generate(self, prompt: list[int], cap: int, end_tokens: list[int]) -> dict[str, Any]:
        """Decode greedily. transformers' `generate` would apply the checkpoint's penalties, as no engine does."""
        start_ns = time.monotonic_ns()
        tokens = []
        times_ns = []
        unseen = prompt
        cache = None
        for _ in range(cap):
            step = self._model(torch.tensor([unseen]), past_key_values=cache, use_cache=True, logits_to_keep=1)
            cache = step.past_key_values
            token = int(step.logits[0, -1].argmax())
            tokens.append(token)
            times_ns.append(time.monotonic_ns())
            if token in end_tokens:
                break
            unseen = [token]
        return {"tokens": tokens, "start_ns": start_ns, "times_ns": times_ns}


if __name__ == "__main__":
    torch.set_grad_enabled(False)
    commands = CheckpointCommands()
    serve(lambda request: getattr(commands, request.pop("command"))(**request))
