"""The last look at all that is about to be published, for anything of this machine or its user."""

import json
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import pyarrow.parquet as pq

from execubench.analysis.tables import BATCH_ROWS
from execubench.common.locations import cache_dir
from execubench.common.text import COMMON_NAMES, SECRETS, identifier_problems, without_local_names

# In these fields of a record, this machine speaks. Prompts and replies may hold any path or name.
MESSAGES = ("failure", "error", "reason", "rejected", "origin", "environment", "caveats", "not_applicable")
ANY_HOME = re.compile(r"/(?:home|Users)/[^/\s]+/")
LOCAL = "a local path, or this machine's or its user's name"


def private_problems(folder: Path, store: Path) -> list[str]:
    """List what must not be published, by file and line. What was found is not repeated."""
    own = _own_folders(store)
    files = sorted(file for file in folder.rglob("*") if file.is_file())
    found = [f"{file.relative_to(folder)}:{line} holds {what}" for file in files for line, what in _in(file, own)]
    return [*identifier_problems(folder), *dict.fromkeys(found)]


def _own_folders(store: Path) -> list[bytes]:
    """Return the paths that no byte may hold. A home folder that every machine has is none."""
    home = Path.home()
    folders = [store, cache_dir(), *([] if home.name in COMMON_NAMES else [home])]
    return [str(folder).encode() for folder in folders if len(folder.parts) > 2]


def _in(file: Path, own: Sequence[bytes]) -> Iterator[tuple[int, str]]:
    for number, line in enumerate(_lines(file), 1):
        if any(folder in line for folder in own):
            yield number, LOCAL
        if file.suffix == ".parquet":  # Its bytes are compressed, so no other search sees its text.
            yield from ((number, what) for what, pattern in SECRETS.items() if re.search(pattern, line))
        if any(without_local_names(text) != text for text in _messages_in_line(file, line)):
            yield number, LOCAL
        if file.parent.name == "probe" and ANY_HOME.search(line.decode(errors="replace")):
            yield number, LOCAL
    if file.suffix == ".json":
        text = file.read_text(encoding="utf-8")
        for message in _messages(json.loads(text)):
            if without_local_names(message) != message:
                at = text.find(json.dumps(message, ensure_ascii=False))
                yield text.count("\n", 0, max(at, 0)) + 1, LOCAL


def _lines(file: Path) -> Iterator[bytes]:
    """Yield a file's lines. Those of a Parquet file are its rows."""
    if file.suffix != ".parquet":
        with file.open("rb") as source:
            yield from source
        return
    with pq.ParquetFile(file) as table:
        for batch in table.iter_batches(BATCH_ROWS):
            yield from (json.dumps(row, ensure_ascii=False).encode() for row in batch.to_pylist())


def _messages_in_line(file: Path, line: bytes) -> Iterator[str]:
    if file.suffix == ".log":
        yield line.decode(errors="replace")
    elif file.suffix in (".jsonl", ".parquet") and file.name not in ("samples.jsonl", "energy.jsonl"):
        yield from _messages(json.loads(line))


def _messages(value: Any, is_message: bool = False) -> Iterator[str]:
    if isinstance(value, dict):
        # A row's data, and a request's notes and calls, are the dataset's and the model's.
        for key in value.keys() - {"data", "notes", "calls", "messages"}:
            yield from _messages(value[key], is_message or key in MESSAGES)
    elif isinstance(value, list):
        for each in value:
            yield from _messages(each, is_message)
    elif isinstance(value, str) and is_message:
        yield value
