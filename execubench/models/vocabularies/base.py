"""What every kind of tokenizer file offers."""

import re
from abc import ABC, abstractmethod
from collections.abc import Collection, Iterator, Mapping, Sequence
from itertools import groupby


class Vocabulary(ABC):
    size: int
    """All its tokens."""
    ordinary_size: int
    """Without any special tokens that a model may have no rows for."""
    special_ids: Collection[int]
    start_ids: Sequence[int]
    """What the family puts before a raw prompt."""

    @abstractmethod
    def encode(self, text: str) -> list[int]:
        """Encode text as it is. A special token that is spelled out becomes that token."""

    @abstractmethod
    def token_ends(self, text: str) -> list[int]:
        """Return where in the text each of its tokens ends."""

    @abstractmethod
    def decode(self, ids: Sequence[int]) -> str:
        """Decode tokens, with the special ones spelled out. Any that it lacks are left out."""

    @abstractmethod
    def token_id(self, token: str) -> int | None:
        """Return the id of a special token."""

    @abstractmethod
    def token(self, token_id: int) -> str | None: ...


class SplittingVocabulary(Vocabulary):
    """For a library that encodes only ordinary text, and so is given the text between the special tokens."""

    def __init__(self, special_tokens: Mapping[str, int]) -> None:
        self._ids = special_tokens
        self._names = {token_id: name for name, token_id in special_tokens.items()}
        self.special_ids = self._names.keys()
        longest_first = sorted(special_tokens, key=len, reverse=True)
        self._special = re.compile(f"({'|'.join(map(re.escape, longest_first))})")

    @abstractmethod
    def _encode_ordinary(self, text: str) -> list[int]: ...

    @abstractmethod
    def _ordinary_ends(self, text: str) -> list[int]: ...

    @abstractmethod
    def _decode_ordinary(self, ids: list[int]) -> str: ...

    def encode(self, text: str) -> list[int]:
        ids = []
        for part in self._parts(text):
            ids += [self._ids[part]] if part in self._ids else self._encode_ordinary(part)
        return ids

    def token_ends(self, text: str) -> list[int]:
        ends = []
        start = 0
        for part in self._parts(text):
            ends += [start + end for end in ([len(part)] if part in self._ids else self._ordinary_ends(part))]
            start += len(part)
        return ends

    def decode(self, ids: Sequence[int]) -> str:
        runs = groupby((each for each in ids if 0 <= each < self.size), self._names.__contains__)
        texts = (
            "".join(self._names[each] for each in run) if is_special else self._decode_ordinary(list(run))
            for is_special, run in runs
        )
        return "".join(texts)

    def token_id(self, token: str) -> int | None:
        return self._ids.get(token)

    def token(self, token_id: int) -> str | None:
        return self.decode([token_id]) if 0 <= token_id < self.size else None

    def _parts(self, text: str) -> Iterator[str]:
        return filter(None, self._special.split(text))


def character_ends(pieces: Sequence[bytes]) -> list[int]:
    """Return where each piece of UTF-8 ends, in characters. A character counts from its first byte."""
    ends = []
    characters = 0
    for piece in pieces:
        characters += sum(byte & 0xC0 != 0x80 for byte in piece)
        ends.append(characters)
    return ends
