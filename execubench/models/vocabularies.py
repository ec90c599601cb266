"""The four kinds of tokenizer file, behind one interface.

Each kind imports its library when it is used. A test host has only the libraries that its models need.
"""

import base64
import re
import struct
import tempfile
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from functools import lru_cache, partial
from itertools import groupby
from pathlib import Path
from typing import Literal

from execubench.common.files import MIB, read_user_bytes, read_user_text
from execubench.errors import ExecubenchError
from execubench.options import Option

LLAMA_3_RANKS = 128_000
LLAMA_3_PATTERN = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}"
    r"| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
LLAMA_3_SPECIAL_TOKENS = (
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

Encoder = Callable[[str], list[int]]
Kind = Literal["tokenizer.json", "SentencePiece", "tiktoken", "Tekken"]

MAX_TOKENIZER_BYTES = 128 * MIB
# A protobuf whose first field is a piece, whose own first field is its text.
SENTENCEPIECE_START = re.compile(rb"\n[\x03-\x7f]\n[\x01-\x7f][^\x15]{1,64}\x15")
# The fields of a piece: its text after its length, its score, and the type 4.
USER_DEFINED_PIECE = b"\n%c%b\x15%b\x18\x04"
TIKTOKEN_START = re.compile(r"\s*[A-Za-z0-9+/]+=* \d+\s*\n")
# tokenizer.json has this key too, but only after its "model".
TEKKEN_KEYS = re.compile(r'\s*\{\s*"(config|vocab|special_tokens)"\s*:')


class Vocabulary(ABC):
    size: int
    """All its tokens."""
    ordinary_size: int
    """Without any special tokens that a model may have no rows for."""
    special_ids: Collection[int]
    start_ids: Sequence[int]
    """What the family puts before a raw prompt."""
    closing_ids: Sequence[int] = ()
    """What it puts after an encoder's text, such as BERT's [SEP]."""
    padding_id: int | None = None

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

    def is_mark(self, token_id: int) -> bool:
        """Say whether a token was put into the vocabulary and not learned, as one that ends a reply is."""
        return token_id in self.special_ids


class SplittingVocabulary(Vocabulary):
    """For a library that encodes only ordinary text, and so is given the text between the special tokens."""

    def __init__(self, special_tokens: Mapping[str, int], encode: Encoder, decode: Callable[[list[int]], str]) -> None:
        self._encode_ordinary = encode
        self._decode_ordinary = decode
        self._ids = special_tokens
        self._names = {token_id: name for name, token_id in special_tokens.items()}
        self.special_ids = self._names.keys()
        longest_first = sorted(special_tokens, key=len, reverse=True)
        self._special = re.compile(f"({'|'.join(map(re.escape, longest_first))})")

    @abstractmethod
    def _ordinary_ends(self, text: str) -> list[int]: ...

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


class HuggingFaceVocabulary(Vocabulary):
    """Hugging Face's tokenizer.json."""

    def __init__(self, text: str) -> None:
        import tokenizers

        self._inner = tokenizers.Tokenizer.from_str(text)
        self.padding_id = (self._inner.padding or {}).get("pad_id")
        self._inner.no_truncation()
        self._inner.no_padding()
        self.size = self._inner.get_vocab_size(with_added_tokens=True)
        self.ordinary_size = self._inner.get_vocab_size(with_added_tokens=False)
        self.special_ids = self._inner.get_added_tokens_decoder().keys()
        encoding = self._inner.encode("a", add_special_tokens=True)
        self.start_ids = encoding.ids[: encoding.sequence_ids.index(0)] if 0 in encoding.sequence_ids else []
        self.closing_ids = encoding.ids[len(self.start_ids) + encoding.sequence_ids.count(0) :]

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


class SentencePieceVocabulary(SplittingVocabulary):
    """SentencePiece's tokenizer.model, as Llama 2, Gemma and early Mistral models have it."""

    def __init__(self, data: bytes) -> None:
        from sentencepiece import SentencePieceProcessor

        self._data = data
        self._inner = inner = SentencePieceProcessor(model_proto=data)
        self.size = self.ordinary_size = inner.get_piece_size()
        self.start_ids = [inner.bos_id()] if inner.bos_id() >= 0 else []
        special = [each for each in range(self.size) if inner.is_control(each) or inner.is_unknown(each)]
        super().__init__({inner.id_to_piece(each): each for each in special}, inner.encode, inner.decode)

    def token_id(self, token: str) -> int | None:
        found: int = self._inner.piece_to_id(token)
        return found if self._inner.id_to_piece(found) == token else None

    def is_mark(self, token_id: int) -> bool:
        """A user-defined piece counts too. The library does not tell those, so its record is looked for in the file."""
        if not 0 <= token_id < self.size:
            return False
        text = self._inner.id_to_piece(token_id).encode()
        record = USER_DEFINED_PIECE % (len(text) % 256, text, struct.pack("<f", self._inner.get_score(token_id)))
        return super().is_mark(token_id) or record in self._data

    def _ordinary_ends(self, text: str) -> list[int]:
        return [end for _, end in self._inner.encode(text, return_type="offset_mapping")["offsets"]]


class TekkenVocabulary(SplittingVocabulary):
    """Mistral's tekken.json."""

    def __init__(self, text: str) -> None:
        from mistral_common.tokens.tokenizers.tekken import Tekkenizer

        # The library reads only a file, and only plain UTF-8.
        with tempfile.TemporaryDirectory() as folder:
            file = Path(folder, "tekken.json")
            file.write_text(text, encoding="utf-8")
            self._inner = inner = Tekkenizer.from_file(file)
        self.size = self.ordinary_size = inner.n_words
        self.start_ids = [inner.bos_id]
        special = {inner.id_to_piece(each): each for each in range(inner.num_special_tokens)}
        super().__init__(special, partial(inner.encode, bos=False, eos=False), inner.decode)

    def _ordinary_ends(self, text: str) -> list[int]:
        return character_ends([self._inner.id_to_byte_piece(each) for each in self._encode_ordinary(text)])


class TiktokenVocabulary(SplittingVocabulary):
    """Llama 3's tokenizer.model: a list of tiktoken's ranks.

    Such a file has neither the pattern that splits text nor the special tokens. Like ExecuTorch, this takes Llama 3's.
    """

    def __init__(self, text: str) -> None:
        import tiktoken

        # The library's own loader would keep a copy of the file under its path, and give that after the file changed.
        pairs = [line.split() for line in text.splitlines() if line.strip()]
        ranks = {base64.b64decode(token, validate=True): int(rank) for token, rank in pairs}
        if len(ranks) > LLAMA_3_RANKS:
            raise ValueError("it is not Llama 3's, and the file does not say how text is split")
        if sorted(ranks.values()) != list(range(len(ranks))) or any(bytes([each]) not in ranks for each in range(256)):
            raise ValueError("some of its ranks are missing")
        self._inner = tiktoken.Encoding("llama3", pat_str=LLAMA_3_PATTERN, mergeable_ranks=ranks, special_tokens={})
        self.ordinary_size = len(ranks)
        self.size = len(ranks) + len(LLAMA_3_SPECIAL_TOKENS)
        self.start_ids = [len(ranks)]
        special = {f"<|{name}|>": number for number, name in enumerate(LLAMA_3_SPECIAL_TOKENS, len(ranks))}
        super().__init__(special, self._inner.encode_ordinary, self._inner.decode)

    def _ordinary_ends(self, text: str) -> list[int]:
        return character_ends(self._inner.decode_tokens_bytes(self._encode_ordinary(text)))


def tokenizer_text(path: Path) -> str:
    return read_user_text(path, MAX_TOKENIZER_BYTES)


def tokenizer_kind(path: Path) -> Kind:
    return _read(path)[0]


def read_vocabulary(path: Path) -> tuple[Kind, Vocabulary]:
    kind, content = _read(path)
    try:
        return kind, _open(kind, content)
    except ImportError:
        raise
    except Exception as error:  # The libraries raise nothing narrower.
        problem = f"it lacks {error}" if isinstance(error, KeyError) else str(error) or "it is incomplete"
        if kind == "tokenizer.json":
            raise ExecubenchError(f"{path.name} is not a tokenizer.json ({problem}). {tokenizer_advice()}") from error
        raise ExecubenchError(
            f"{path.name} is a {kind} tokenizer that can't be used: {problem}. {tokenizer_advice()}"
        ) from error


def _read(path: Path) -> tuple[Kind, bytes | str]:
    """Tell a file's kind by its content, since `tokenizer.model` is the name of two."""
    data = read_user_bytes(path, MAX_TOKENIZER_BYTES)
    if SENTENCEPIECE_START.match(data):
        return "SentencePiece", data
    if path.suffix.lower() == ".bin":
        raise ExecubenchError(
            f"{path.name} is in llama2.c's format, which execubench does not read. Pass the tokenizer.model that it "
            f"was made from with {Option.TOKENIZER}."
        )
    text = tokenizer_text(path)
    if text.startswith("version https://git-lfs"):
        raise ExecubenchError(f"{path.name} is a Git LFS pointer. Fetch the real file with `git lfs pull`.")
    if TIKTOKEN_START.match(text):
        return "tiktoken", text
    return "Tekken" if TEKKEN_KEYS.match(text) else "tokenizer.json", text


@lru_cache(maxsize=2)  # Each of a run's jobs would take as long to build it again as to load a small model.
def _open(kind: Kind, content: bytes | str) -> Vocabulary:
    if isinstance(content, bytes):
        return SentencePieceVocabulary(content)
    if kind == "tiktoken":
        return TiktokenVocabulary(content)
    return TekkenVocabulary(content) if kind == "Tekken" else HuggingFaceVocabulary(content)


def tokenizer_advice() -> str:
    return f"Pass the source model's tokenizer.json with {Option.TOKENIZER}."
