"""Hugging Face's tokenizer.json."""

from collections.abc import Sequence

import tokenizers

from execubench.models.vocabularies.base import Vocabulary


class HuggingFaceVocabulary(Vocabulary):
    def __init__(self, text: str) -> None:
        self._inner = tokenizers.Tokenizer.from_str(text)
        self._inner.no_truncation()
        self._inner.no_padding()
        self.size = self._inner.get_vocab_size(with_added_tokens=True)
        self.ordinary_size = self._inner.get_vocab_size(with_added_tokens=False)
        self.special_ids = self._inner.get_added_tokens_decoder().keys()
        encoding = self._inner.encode("a", add_special_tokens=True)
        self.start_ids = encoding.ids[: encoding.sequence_ids.index(0)] if 0 in encoding.sequence_ids else []

    def encode(self, text: str) -> list[int]:
        return list(self._inner.encode(text, add_special_tokens=False).ids)

    def token_ends(self, text: str) -> list[int]:
        return [end for _, end in self._inner.encode(text, add_special_tokens=False).offsets]

    def decode(self, ids: Sequence[int]) -> str:
        return str(self._inner.decode(ids, skip_special_tokens=False))

    def token_id(self, token: str) -> int | None:
        found: int | None = self._inner.token_to_id(token)
        return found

    def token(self, token_id: int) -> str | None:
        found: str | None = self._inner.id_to_token(token_id) if 0 <= token_id < 2**32 else None
        return found
