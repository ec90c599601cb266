"""How a local export was made, and how it compared with its source."""

from typing import Annotated, Literal, Self

from pydantic import Field, model_validator

from execubench.schemas.base import Count, Model, Positive, Record, Sha256, Text, require

Quantization = Literal["8da4w", "8da8w", "fp32"]


class Recipe(Model):
    window: Annotated[int, Field(ge=16, le=2**24)] = 8192
    """Tokens that the KV cache holds."""
    prefill_chunk: Annotated[int, Field(ge=8)] = 512
    """The most tokens that one call takes."""
    quantization: Quantization = "8da4w"
    """8da4w: int4 weights in groups of 32. 8da8w: int8 weights per channel. Both have int8 dynamic activations and
    int8 embeddings. The KV cache is always fp32."""

    @model_validator(mode="after")
    def _chunk_fits(self) -> Self:
        require(self.prefill_chunk <= self.window, f"a prefill chunk of {self.prefill_chunk} is over the window")
        return self


class ExportSource(Model):
    id: Text
    """A Hub repository, or the name of a local folder."""
    sha: Annotated[str, Field(pattern=r"^([0-9a-f]{40}|[0-9a-f]{64})$")]
    """The Hub commit, or a sha256 over the folder's configuration, tokenizer and weights."""


class ExportVersions(Model):
    execubench: Text
    exporter: Positive
    """Rises whenever the same source and recipe would give another file."""
    executorch: Text
    torch: Text
    torchao: Text
    transformers: Text


class ExportedFile(Model):
    path: Annotated[str, Field(pattern=r"^[^/\\]+$")]
    """The name of a file beside the report."""
    bytes: Count
    sha256: Sha256


class ExportMetadata(Model):
    """The file's constant methods, as the runtime read them back."""

    get_max_seq_len: Positive
    """The prefill chunk, not the window."""
    get_max_context_len: Positive
    get_vocab_size: Positive
    get_n_layers: Positive
    get_bos_id: Count
    get_eos_ids: list[Count]
    use_kv_cache: bool
    use_sdpa_with_kv_cache: bool
    enable_dynamic_shape: bool


class Limits(Model):
    max_mean_kl: float
    min_mean_cosine: float


class LogitAgreement(Model):
    """The file's logits against a reference's, over the compared positions."""

    top1: float
    """Share of positions with the same most likely token."""
    mean_kl: float
    """KL(reference, file), in nats."""
    mean_cosine: float
    """Between logits from which each position's mean was taken."""
    max_abs_diff: float
    limits: Limits

    @property
    def passed(self) -> bool:
        return self.mean_kl <= self.limits.max_mean_kl and self.mean_cosine >= self.limits.min_mean_cosine


class LogitCheck(Model):
    """The file in the ExecuTorch runtime against transformers' LlamaForCausalLM in fp32."""

    positions: Positive
    """How many positions were compared."""
    tokens: Positive
    """The length of the text that they lie in."""
    source: LogitAgreement
    """Against the checkpoint as it is."""
    rounded_source: LogitAgreement | None
    """Against the checkpoint with its weights rounded like the file's. Null for fp32."""


class ExportReport(Record):
    backend: Literal["xnnpack"] = "xnnpack"
    graph: Literal["compact"] = "compact"
    source: ExportSource
    toolchain: ExportVersions
    recipe: Recipe
    files: Annotated[list[ExportedFile], Field(min_length=2)]
    """The .pte first."""
    metadata: ExportMetadata
    check: LogitCheck
