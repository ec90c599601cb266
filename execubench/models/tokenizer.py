"""A model's tokenizer. The planner and the host server both count with this, so their counts agree."""

from collections.abc import Sequence
from pathlib import Path

import tokenizers

from execubench.errors import ExecubenchError
from execubench.files import MIB, read_user_text
from execubench.hashing import sha256_file
from execubench.pte.llm import LlmMetadata

MAX_TOKENIZER_BYTES = 128 * MIB
# Embedding tables are padded past the last token, by a few hundred rows in the models seen.
MAX_PADDING_ROWS = 2048
MAX_PADDING_SHARE = 0.25


def tokenizer_text(path: Path) -> str:
    return read_user_text(path, MAX_TOKENIZER_BYTES)


class Tokenizer:
    def __init__(self, path: Path) -> None:
        self.name = path.name
        if path.suffix.lower() in (".model", ".bin"):
            raise ExecubenchError(f"{path.name} is not a tokenizer.json. Pass the source model's with --tokenizer.")
        text = tokenizer_text(path)
        self.sha256 = sha256_file(path)
        try:
            self._inner = tokenizers.Tokenizer.from_str(text)
        except Exception as error:  # The library raises nothing narrower.
            raise ExecubenchError(
                f"{path.name} is not a tokenizer.json ({error}). Pass the source model's with --tokenizer."
            ) from error
        self._inner.no_truncation()
        self._inner.no_padding()

    def encode(self, text: str) -> list[int]:
        """For text that a chat template has rendered, and that so has its special tokens already."""
        return list(self._inner.encode(text, add_special_tokens=False).ids)

    def encode_raw(self, text: str) -> list[int]:
        """For a raw prompt: the family's start token is added if it is missing."""
        encoding = self._inner.encode(text, add_special_tokens=True)
        added = encoding.sequence_ids.index(0) if 0 in encoding.sequence_ids else 0
        start = list(encoding.ids[:added])
        own = [token for token, source in zip(encoding.ids, encoding.sequence_ids, strict=True) if source is not None]
        return own if own[:added] == start else start + own

    def with_start(self, text: str) -> str:
        """A raw prompt with its start token spelled out, for an engine that adds none or guesses it."""
        tokens = self.encode_raw(text)
        return self.decode(tokens[: len(tokens) - len(self.encode(text))]) + text

    def decode(self, ids: Sequence[int]) -> str:
        return str(self._inner.decode(ids, skip_special_tokens=False))

    def token_id(self, token: str) -> int | None:
        found: int | None = self._inner.token_to_id(token)
        return found

    def token(self, token_id: int) -> str | None:
        found: str | None = self._inner.id_to_token(token_id) if 0 <= token_id < 2**32 else None
        return found

    def token_ends(self, text: str) -> list[int]:
        """Where in the text each of its tokens ends."""
        return [end for _, end in self._inner.encode(text, add_special_tokens=False).offsets]

    def check_fits(self, model: LlmMetadata, model_name: str) -> None:
        """A wrong tokenizer runs without an error and gives nonsense, so what can be checked is checked first."""
        ordinary = self._inner.get_vocab_size(with_added_tokens=False)
        total = self._inner.get_vocab_size(with_added_tokens=True)
        rows = total if model.vocabulary is None else model.vocabulary
        if ordinary > rows or rows - total > min(MAX_PADDING_ROWS, MAX_PADDING_SHARE * rows):
            problem = f"it has {total:,} tokens and the model has {rows:,}"
        elif model.eos_ids and not model.eos_ids & self._inner.get_added_tokens_decoder().keys():
            problem = f"the model ends its replies with token {min(model.eos_ids)}, which is no special token there"
        else:
            return
        raise ExecubenchError(
            f"{self.name} is the wrong tokenizer for {model_name}: {problem}. "
            "Pass the source model's tokenizer.json with --tokenizer."
        )
