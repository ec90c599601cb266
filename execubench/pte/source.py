"""A file that is read in pieces, so that memory and traffic don't grow with its weights.

Its first bytes tell a .pte and a .ptd from each other, and from what people get in their place.
"""

import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

from execubench.common.files import encoding_of
from execubench.errors import ExecubenchError
from execubench.pte.codes import INVALID_PROGRAM, describe_code

HEAD_BYTES = 256
PTE = ".pte"
PTD = ".ptd"
BUNDLE = ".bpte"
IDENTIFIERS = {b"ET12": PTE, b"FT01": PTD, b"BP08": BUNDLE}
BINARY_LOOKALIKES = {
    rb"GGUF": "a GGUF file, for llama.cpp. Export the source model with ExecuTorch",
    rb"PK\x03\x04": "a zip archive, such as a PyTorch checkpoint. Unpack it, or export it with ExecuTorch",
    rb"\x1f\x8b\x08": "a gzip archive. Unpack it",
    rb"....TFL3": "a LiteRT (TensorFlow Lite) model. Export the source model with ExecuTorch",
    rb'....\0\0\0\0\{"': "a safetensors checkpoint. Export it with ExecuTorch",
    rb"....BP\d\d": "a bundled program in another format than BP08. Use the .pte that it was made from",
    rb"....ET\d\d": "a program in another format than ET12. Export it with a supported version of ExecuTorch",
}
TEXT_LOOKALIKES = {
    r"version https://git-lfs": "a Git LFS pointer; fetch the real file with `git lfs pull`",
    r"(<.*)?<(!doctype html|html|head|body)|<!--": "an HTML page, probably a download's error page. Download it again",
    r"<\?xml": "an XML document, probably a download's error page. Download it again",
    r'\{\s*"': "JSON, such as a tokenizer or a download's error message. Check the path, or download it again",
}


class ByteSource(Protocol):
    @property
    def name(self) -> str: ...

    @property
    def size(self) -> int: ...

    def read(self, offset: int, length: int) -> bytes:
        """Read exactly these bytes. The caller keeps within ``size``."""


@dataclass(frozen=True)
class _LocalFile:
    name: str
    size: int
    descriptor: int

    def read(self, offset: int, length: int) -> bytes:
        data = os.pread(self.descriptor, length, offset)
        if len(data) < length:
            raise ExecubenchError(f"{self.name} shrank while it was read. Wait until it is written, and try again.")
        return data


@contextmanager
def open_file(path: Path) -> Iterator[ByteSource]:
    if path.exists() and not path.is_file():
        raise ExecubenchError(f"{path} is {'a folder' if path.is_dir() else 'a pipe or a device'}. Give a file.")
    with path.open("rb", buffering=0) as file:
        yield _LocalFile(path.name, os.fstat(file.fileno()).st_size, file.fileno())


def read_head(source: ByteSource) -> bytes:
    return source.read(0, min(HEAD_BYTES, source.size))


def kind_of(head: bytes) -> str | None:
    return IDENTIFIERS.get(head[4:8])


def require_kind(name: str, head: bytes, wanted: str) -> None:
    if (kind := kind_of(head)) == wanted:
        return
    if kind:
        raise ExecubenchError(f"{name} is not a {wanted} file but a {kind}. A .pte is the program, a .ptd its weights.")
    if lookalike := _lookalike(head):
        raise ExecubenchError(f"{name} is not a {wanted} file but {lookalike}.")
    raise invalid(name, f"is not a {wanted} file" if head else "is empty", wanted)


def invalid(name: str, problem: str, kind: str) -> ExecubenchError:
    if kind == PTD:
        return ExecubenchError(f"{name} {problem}. Download or export it again.")
    return ExecubenchError(f"{name} {problem}. Loading it would end in {describe_code(INVALID_PROGRAM)}")


def require_bytes(source: ByteSource, needed: int, kind: str) -> None:
    if needed > source.size:
        raise invalid(source.name, f"is truncated: it has {source.size:,} bytes and needs at least {needed:,}", kind)


def _lookalike(head: bytes) -> str | None:
    text = head.decode(encoding_of(head), errors="replace").lstrip().lower()
    found = [kind for start, kind in BINARY_LOOKALIKES.items() if re.match(start, head, re.DOTALL)]
    found += [kind for pattern, kind in TEXT_LOOKALIKES.items() if re.match(pattern, text, re.DOTALL)]
    return next(iter(found), None)
