"""Tells the kinds of tokenizer file apart by what they hold, since `tokenizer.model` is the name of two."""

import re
from pathlib import Path
from typing import Literal

from execubench.common.files import MIB, read_user_bytes, read_user_text
from execubench.errors import ExecubenchError
from execubench.models.vocabularies.base import Vocabulary

Kind = Literal["tokenizer.json", "SentencePiece", "tiktoken", "Tekken"]

MAX_TOKENIZER_BYTES = 128 * MIB
NEXT_STEP = "Pass the source model's tokenizer.json with --tokenizer."
# A protobuf whose first field is a piece, whose own first field is its text.
SENTENCEPIECE_START = re.compile(rb"\n[\x03-\x7f]\n[\x01-\x7f][^\x15]{1,64}\x15")
TIKTOKEN_START = re.compile(r"\s*[A-Za-z0-9+/]+=* \d+\s*\n")
# tokenizer.json has this key too, but only after its "model".
TEKKEN_KEYS = re.compile(r'\s*\{\s*"(config|vocab|special_tokens)"\s*:')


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
            raise ExecubenchError(f"{path.name} is not a tokenizer.json ({problem}). {NEXT_STEP}") from error
        raise ExecubenchError(
            f"{path.name} is a {kind} tokenizer that can't be used: {problem}. {NEXT_STEP}"
        ) from error


def _read(path: Path) -> tuple[Kind, bytes | str]:
    data = read_user_bytes(path, MAX_TOKENIZER_BYTES)
    if SENTENCEPIECE_START.match(data):
        return "SentencePiece", data
    if path.suffix.lower() == ".bin":
        raise ExecubenchError(
            f"{path.name} is in llama2.c's format, which execubench does not read. Pass the tokenizer.model that it "
            "was made from with --tokenizer."
        )
    text = tokenizer_text(path)
    if text.startswith("version https://git-lfs"):
        raise ExecubenchError(f"{path.name} is a Git LFS pointer. Fetch the real file with `git lfs pull`.")
    if TIKTOKEN_START.match(text):
        return "tiktoken", text
    return "Tekken" if TEKKEN_KEYS.match(text) else "tokenizer.json", text


def _open(kind: Kind, content: bytes | str) -> Vocabulary:
    """Import only the library that is needed. A test host has only those."""
    if isinstance(content, bytes):
        from execubench.models.vocabularies.sentencepiece_model import SentencePieceVocabulary

        return SentencePieceVocabulary(content)
    if kind == "tiktoken":
        from execubench.models.vocabularies.tiktoken_ranks import TiktokenVocabulary

        return TiktokenVocabulary(content)
    if kind == "Tekken":
        from execubench.models.vocabularies.tekken import TekkenVocabulary

        return TekkenVocabulary(content)
    from execubench.models.vocabularies.hugging_face import HuggingFaceVocabulary

    return HuggingFaceVocabulary(content)
