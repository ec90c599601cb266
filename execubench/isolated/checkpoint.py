"""Runs a checkpoint with transformers, in float32. It knows token ids, and never text."""

import time
from typing import Any

import numpy as np
import torch
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText, AutoModelForPreTraining

from execubench.common.child import serve

TILED = ("idefics3", "smolvlm")
CLASSES = dict.fromkeys(("gemma3", "llava", *TILED), AutoModelForImageTextToText) | {"voxtral": AutoModelForPreTraining}
Media = list[dict[str, Any]]


class CheckpointCommands:
    def load(self, folder: str, threads: int | None) -> dict[str, int]:
        if threads:
            torch.set_num_threads(threads)
        started_ns = time.monotonic_ns()
        family = AutoConfig.from_pretrained(folder, trust_remote_code=False).model_type
        model, loading = CLASSES.get(family, AutoModelForCausalLM).from_pretrained(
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

    def logits(self, prompt: list[int], tokens: list[int], media: Media, file: str) -> None:
        """Save the logits before each of the tokens that follow a prompt."""
        text = torch.tensor([[*prompt, *tokens[:-1]]])
        logits = self._model(text, **self._inputs(text, media), use_cache=False, logits_to_keep=len(tokens)).logits
        np.save(file, logits[0, -len(tokens) :].numpy())

    def generate(self, prompt: list[int], cap: int, end_tokens: list[int], media: Media) -> dict[str, Any]:
        """Decode greedily. transformers' `generate` would apply the checkpoint's penalties, as no engine does."""
        start_ns = time.monotonic_ns()
        tokens: list[int] = []
        times_ns = []
        unseen = prompt
        cache = None
        for _ in range(cap):
            text = torch.tensor([unseen])
            inputs = {} if tokens else self._inputs(text, media)
            step = self._model(text, **inputs, past_key_values=cache, use_cache=True, logits_to_keep=1)
            cache = step.past_key_values
            token = int(step.logits[0, -1].argmax())
            tokens.append(token)
            times_ns.append(time.monotonic_ns())
            if token in end_tokens:
                break
            unseen = [token]
        return {"tokens": tokens, "start_ns": start_ns, "times_ns": times_ns}

    def _inputs(self, text: Any, media: Media) -> dict[str, Any]:
        """Return pictures or clips as the model's own processor passes them."""
        if not media:
            return {}
        arrays = [np.fromfile(each["file"], np.float32).reshape(each["shape"]) for each in media]
        config = self._model.config
        if config.model_type == "voxtral":
            return {"input_features": torch.from_numpy(np.concatenate(arrays))}
        pixels = torch.from_numpy(np.stack([each.reshape(each.shape[-3:]) for each in arrays]))
        if config.model_type == "gemma3":
            return {"pixel_values": pixels, "token_type_ids": (text == config.image_token_id).long()}
        return {"pixel_values": pixels[None] if config.model_type in TILED else pixels}


if __name__ == "__main__":
    torch.set_grad_enabled(False)
    commands = CheckpointCommands()
    serve(lambda request: getattr(commands, request.pop("command"))(**request))
