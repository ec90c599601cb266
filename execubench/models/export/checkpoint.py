"""A Hugging Face checkpoint that was found fit to export, before any of its weights is fetched."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from tokenizers import Tokenizer

from execubench.common.files import MIB, read_user_text
from execubench.common.hashing import sha256_file, sha256_json
from execubench.models.chat_template import embedded_template
from execubench.models.export.checkpoint_config import NotExportableError, SpecialIds, read_config, validated
from execubench.models.export.checkpoint_source import Source

TOKENIZER = "tokenizer.json"
TOKENIZER_CONFIG = "tokenizer_config.json"
CHAT_TEMPLATE = "chat_template.jinja"
COMPANIONS = (TOKENIZER, TOKENIZER_CONFIG, CHAT_TEMPLATE)
WEIGHTS = "model.safetensors"
WEIGHTS_INDEX = "model.safetensors.index.json"
TEXT_LIMIT_BYTES = 128 * MIB
CONFIG_LIMIT_BYTES = 16 * MIB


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
        weights = [sha256_file(self.source.get(name)) for name in self.weights]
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
