"""Llama 3's tokenizer.model: a list of tiktoken's ranks.

Such a file holds neither the pattern that splits text nor the special tokens. Like ExecuTorch, this takes Llama 3's.
"""

import base64

import tiktoken

from execubench.models.vocabularies.base import SplittingVocabulary, character_ends

LLAMA_3_RANKS = 128_000
PATTERN = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}"
    r"| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
SPECIAL_TOKENS = (
    "begin_of_text",
    "end_of_text",
    "reserved_special_token_0",
    "reserved_special_token_1",
    "finetune_right_pad_id",
    "reserved_special_token_2",
    "start_header_id",
    "end_header_id",
    "eom_id",
    "eot_id",
    "python_tag",
    *(f"reserved_special_token_{number}" for number in range(3, 248)),
)


class TiktokenVocabulary(SplittingVocabulary):
    def __init__(self, text: str) -> None:
        # The library's own loader would keep a copy of the file under its path, and give that after the file changed.
        pairs = [line.split() for line in text.splitlines() if line.strip()]
        ranks = {base64.b64decode(token, validate=True): int(rank) for token, rank in pairs}
        if len(ranks) > LLAMA_3_RANKS:
            raise ValueError("it is not Llama 3's, and the file does not say how text is split")
        if sorted(ranks.values()) != list(range(len(ranks))) or any(bytes([each]) not in ranks for each in range(256)):
            raise ValueError("some of its ranks are missing")
        self._inner = tiktoken.Encoding("llama3", pat_str=PATTERN, mergeable_ranks=ranks, special_tokens={})
        self.ordinary_size = len(ranks)
        self.size = len(ranks) + len(SPECIAL_TOKENS)
        self.start_ids = [len(ranks)]
        super().__init__({f"<|{name}|>": number for number, name in enumerate(SPECIAL_TOKENS, len(ranks))})

    def _encode_ordinary(self, text: str) -> list[int]:
        return self._inner.encode_ordinary(text)

    def _ordinary_ends(self, text: str) -> list[int]:
        return character_ends(self._inner.decode_tokens_bytes(self._encode_ordinary(text)))

    def _decode_ordinary(self, ids: list[int]) -> str:
        return self._inner.decode(ids)
