"""Decides from config.json whether the compact graph computes what the checkpoint's own model does."""

from typing import Any, TypeVar

from pydantic import BaseModel, ConfigDict, NonNegativeInt, PositiveFloat, PositiveInt, ValidationError

from execubench.errors import ExecubenchError

Shape = TypeVar("Shape", bound=BaseModel)

ROPE_KEYS = {"default": (), "linear": ("factor",), "llama3": ("factor", "low_freq_factor", "high_freq_factor")}
OTHER_EXPORTER = "Export it with ExecuTorch's export_llm or optimum-executorch; execubench can run that file."


class NotExportableError(ExecubenchError):
    """The checkpoint can't be exported faithfully. The message follows "Can't export NAME."."""


class SpecialIds(BaseModel):
    """As config.json and generation_config.json give them."""

    model_config = ConfigDict(strict=True, allow_inf_nan=False)

    bos_token_id: NonNegativeInt | None = None
    eos_token_id: NonNegativeInt | list[NonNegativeInt] | None = None

    @property
    def eos_ids(self) -> list[int]:
        return [self.eos_token_id] if isinstance(self.eos_token_id, int) else self.eos_token_id or []


class LlamaConfig(SpecialIds):
    """The keys that the decision needs, with transformers' defaults."""

    vocab_size: PositiveInt
    hidden_size: PositiveInt
    intermediate_size: PositiveInt
    num_hidden_layers: PositiveInt
    num_attention_heads: PositiveInt
    num_key_value_heads: PositiveInt | None = None
    head_dim: PositiveInt | None = None
    max_position_embeddings: PositiveInt = 2048
    hidden_act: str = "silu"
    rope_theta: PositiveFloat = 10000
    rope_scaling: dict[str, Any] | None = None
    rope_parameters: dict[str, Any] | None = None
    partial_rotary_factor: float | None = None
    rope_interleaved: bool | None = None
    sliding_window: int | None = None

    @property
    def rope(self) -> dict[str, Any]:
        return self.rope_scaling or self.rope_parameters or {}


def read_config(raw: dict[str, Any], window: int) -> LlamaConfig:
    _require_llama(raw)
    config = validated(LlamaConfig, raw, "config.json")
    if feature := _unsupported_feature(config) or _unsupported_rope(config):
        raise NotExportableError(f"It uses {feature}, which this exporter can't reproduce. {OTHER_EXPORTER}")
    if window > (positions := config.max_position_embeddings):
        raise NotExportableError(
            f"A window of {window} tokens is more than its {positions} positions. Pass --window {positions} or less."
        )
    return config


def validated(shape: type[Shape], raw: dict[str, Any], name: str) -> Shape:
    try:
        return shape.model_validate(raw)
    except ValidationError as error:
        first = error.errors()[0]
        raise NotExportableError(f"In its {name}, {first['loc'][0]}: {first['msg']}. Correct the file.") from None


def _require_llama(raw: dict[str, Any]) -> None:
    kind = raw.get("model_type")
    classes = raw.get("architectures") or ["LlamaForCausalLM"]
    if kind != "llama" or classes not in (["LlamaForCausalLM"], ["LLaMAForCausalLM"]):
        found = f"model_type is {kind!r}" if kind != "llama" else f"architectures are {classes!r}"
        raise NotExportableError(
            f"Its {found}, and this exporter takes only the Llama architecture (LlamaForCausalLM). {OTHER_EXPORTER}"
        )
    if raw.get("quantization_config") or raw.get("quantization"):
        raise NotExportableError("Its weights are already quantized. Export the checkpoint that it was made from.")
    if "AutoModelForCausalLM" in str(raw.get("auto_map")):
        raise NotExportableError(f"It brings its own model code (auto_map), which is never run. {OTHER_EXPORTER}")


def _unsupported_feature(config: LlamaConfig) -> str | None:
    heads = config.num_attention_heads
    if config.hidden_act not in ("silu", "swish"):
        return f"the activation {config.hidden_act!r} in place of SiLU"
    if config.hidden_size % heads or heads % (config.num_key_value_heads or heads):
        return f"{heads} attention heads that don't fit its hidden size or its key-value heads"
    if (config.head_dim or config.hidden_size // heads) % 2:
        return "an odd head size"
    if config.sliding_window and config.sliding_window < config.max_position_embeddings:
        return "sliding-window attention"
    return None


def _unsupported_rope(config: LlamaConfig) -> str | None:
    rope = config.rope
    kind = str(rope.get("rope_type", rope.get("type", "default")))
    if kind not in ROPE_KEYS:
        return f"rope scaling of type {kind!r} (not linear or llama3)"
    if missing := [key for key in ROPE_KEYS[kind] if not isinstance(rope.get(key), int | float)]:
        return f"{kind} rope scaling without a {missing[0]}"
    if any(isinstance(value, dict) for value in rope.values()):
        return "rope parameters that differ by layer"
    if rope.get("partial_rotary_factor", config.partial_rotary_factor) not in (None, 1):
        return "a partial rotary embedding"
    return "an interleaved rotary embedding" if config.rope_interleaved else None
