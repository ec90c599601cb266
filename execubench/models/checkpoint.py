"""A Hugging Face checkpoint, in a folder or on the Hub.

Its small files tell whether the exporter can reproduce it, before any of its weights is fetched.
"""

import json
import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, TypeVar

from pydantic import BaseModel, ConfigDict, NonNegativeInt, PositiveFloat, PositiveInt, ValidationError

from execubench.common.files import MIB, read_user_text
from execubench.common.hashing import remembered_sha256, sha256_json
from execubench.errors import ExecubenchError
from execubench.hub.files import HubFile, fetch, list_files, parse_hf_url, resolve_revision
from execubench.models.chat_template import embedded_template

REPO = re.compile(r"\w[\w.-]*/\w[\w.-]*(@[^/]+)?")
SPELLINGS = "Give a checkpoint's folder, owner/repo or hf://owner/repo@revision."

Shape = TypeVar("Shape", bound=BaseModel)

ROPE_KEYS = {"default": (), "linear": ("factor",), "llama3": ("factor", "low_freq_factor", "high_freq_factor")}
OTHER_EXPORTER = "Export it with ExecuTorch's export_llm or optimum-executorch; execubench can run that file."

TOKENIZER = "tokenizer.json"
TOKENIZER_CONFIG = "tokenizer_config.json"
CHAT_TEMPLATE = "chat_template.jinja"
COMPANIONS = (TOKENIZER, TOKENIZER_CONFIG, CHAT_TEMPLATE)
WEIGHTS = "model.safetensors"
WEIGHTS_INDEX = "model.safetensors.index.json"
TEXT_LIMIT_BYTES = 128 * MIB
CONFIG_LIMIT_BYTES = 16 * MIB


@dataclass(frozen=True)
class Source:
    id: str
    place: Path | HubFile
    """A folder, or a repository at one commit."""
    commit: str | None = None

    @cached_property
    def names(self) -> frozenset[str]:
        if isinstance(self.place, Path):
            return frozenset(path.name for path in self.place.iterdir() if path.is_file())
        return frozenset(name for name in list_files(self.place) if "/" not in name)

    def get(self, name: str) -> Path:
        return self.place / name if isinstance(self.place, Path) else fetch(self.place.sibling(name))


def find_source(text: str) -> Source:
    """Find a checkpoint.

    A folder wins over a repository of the same name. An address with a commit costs no request.
    """
    if not text.startswith("hf://"):
        path = Path(text).expanduser()
        if text and path.is_dir():
            return Source(path.resolve().name, path.resolve())
        if path.is_file():
            raise ExecubenchError(f"{text} is a file. {SPELLINGS}")
        if not REPO.fullmatch(text):
            raise ExecubenchError(f"There is no folder {text!r}. {SPELLINGS}")
    repo = parse_hf_url(f"hf://{text.removeprefix('hf://').rstrip('/')}")
    if repo.path:
        raise ExecubenchError(f"{text} names something inside a repository. {SPELLINGS}")
    repo = resolve_revision(repo)
    return Source(repo.repo, repo, repo.revision)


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


@dataclass(frozen=True)
class Checkpoint:
    source: Source
    model_files: dict[str, str]
    """config.json and the index of the shards, by name, as clean text."""
    companions: dict[str, str]
    """The files that go beside the .pte, likewise."""
    weights: list[str]
    bos_id: int
    eos_ids: list[int]

    def digest(self) -> str:
        weights = [remembered_sha256(self.source.get(name)) for name in self.weights]
        return sha256_json([self.model_files, self.companions, weights, self.bos_id, self.eos_ids])

    def lay_out(self, folder: Path) -> None:
        """Fetch the weights, and fill ``folder`` with what transformers is to read and nothing else."""
        folder.mkdir()
        for name, text in {**self.model_files, TOKENIZER: self.companions[TOKENIZER]}.items():
            (folder / name).write_bytes(text.encode())
        for name in self.weights:
            (folder / name).symlink_to(self.source.get(name))


def read_checkpoint(source: Source, window: int) -> Checkpoint:
    if "config.json" not in source.names:
        raise NotExportableError("It has no config.json. Give a checkpoint as transformers' save_pretrained writes it.")
    raw_config = read_json(source, "config.json")
    config = read_config(raw_config, window)
    weights, index = weight_files(source)
    if TOKENIZER not in source.names:
        raise NotExportableError(
            f"It has no {TOKENIZER}. Load its tokenizer with transformers' AutoTokenizer; save_pretrained writes one."
        )
    companions = {name: read_user_text(source.get(name), TEXT_LIMIT_BYTES) for name in source.names & {*COMPANIONS}}
    tokenizer_config = read_json(source, TOKENIZER_CONFIG)
    if template := embedded_template(tokenizer_config):
        companions.setdefault(CHAT_TEMPLATE, template)
    generation = validated(SpecialIds, read_json(source, "generation_config.json"), "generation_config.json")
    of_tokenizer = _tokenizer_ids(companions[TOKENIZER], tokenizer_config, config.vocab_size)
    bos_id, eos_ids = _special_ids([config, generation, of_tokenizer], config.vocab_size)
    return Checkpoint(source, {"config.json": json.dumps(raw_config), **index}, companions, weights, bos_id, eos_ids)


def read_json(source: Source, name: str) -> dict[str, Any]:
    """Read a JSON file. An absent file reads as an empty object."""
    if name not in source.names:
        return {}
    try:
        value = json.loads(read_user_text(source.get(name), CONFIG_LIMIT_BYTES))
    except (ValueError, RecursionError) as error:
        raise NotExportableError(f"Its {name} is not valid JSON ({error}). Correct the file.") from None
    if not isinstance(value, dict):
        raise NotExportableError(f"Its {name} holds no JSON object. Correct the file.")
    return value


def weight_files(source: Source) -> tuple[list[str], dict[str, str]]:
    """Return the safetensors files, and the text of their index if they have one."""
    if WEIGHTS in source.names:
        return [WEIGHTS], {}
    index = read_json(source, WEIGHTS_INDEX)
    if isinstance(weight_map := index.get("weight_map"), dict) and weight_map:
        shards = sorted({str(shard) for shard in weight_map.values()})
        if absent := [shard for shard in shards if shard not in source.names or not shard.endswith(".safetensors")]:
            raise NotExportableError(f"Its index lists {absent[0]}, but it has no such safetensors file. Fetch it.")
        return shards, {WEIGHTS_INDEX: json.dumps({"metadata": {}, "weight_map": weight_map})}
    if any(name.endswith((".bin", ".pt", ".pth")) for name in source.names):
        raise NotExportableError(
            "Its weights are only in pickle files, which can run code when read. Convert them to safetensors."
        )
    raise NotExportableError(f"It has no {WEIGHTS} and no {WEIGHTS_INDEX} that lists shards. Add its weights.")


def _tokenizer_ids(text: str, tokenizer_config: dict[str, Any], vocab_size: int) -> SpecialIds:
    from tokenizers import Tokenizer

    try:
        vocabulary: dict[str, int] = Tokenizer.from_str(text).get_vocab()
    except Exception as error:  # noqa: BLE001 (tokenizers raises nothing narrower)
        raise NotExportableError(f"Its {TOKENIZER} can't be read ({error}). Fetch the file again.") from None
    if not 0 < (size := max(vocabulary.values(), default=-1) + 1) <= vocab_size:
        raise NotExportableError(
            f"Its tokenizer has {size} tokens and its model {vocab_size}. Check that they belong together."
        )

    def id_of(key: str) -> int | None:
        token = tokenizer_config.get(key)
        return vocabulary.get(str(token.get("content") if isinstance(token, dict) else token)) if token else None

    return SpecialIds(bos_token_id=id_of("bos_token"), eos_token_id=id_of("eos_token"))


def _special_ids(statements: list[SpecialIds], vocab_size: int) -> tuple[int, list[int]]:
    """Return the first BOS id that is stated, or else an EOS id, as the runner wants one; and every EOS id."""
    eos_ids = sorted({token for statement in statements for token in statement.eos_ids})
    if not eos_ids:
        raise NotExportableError("It names no end-of-sequence token. Set eos_token_id in its config.json.")
    bos_id = next((each.bos_token_id for each in statements if each.bos_token_id is not None), eos_ids[0])
    if (highest := max(bos_id, *eos_ids)) >= vocab_size:
        raise NotExportableError(f"Its BOS or EOS id {highest} is outside its vocabulary. Correct its configuration.")
    return bos_id, eos_ids


@contextmanager
def refusing(source: Source) -> Iterator[None]:
    """Put the checkpoint's name before the reason for a refusal."""
    try:
        yield
    except NotExportableError as error:
        raise NotExportableError(f"Can't export {source.id}. {error}") from None
