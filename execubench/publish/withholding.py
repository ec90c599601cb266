"""Replaces text that may not be passed on with its hash."""

import json
import re
from collections.abc import Iterator
from typing import Any

from execubench.common.hashing import sha256_json, sha256_text
from execubench.errors import ExecubenchError
from execubench.schemas.job import JobRecord
from execubench.store.raw import JOB, REQUESTS, RawJob

# Any other licence, and an unknown one, is taken to forbid it.
OPEN_LICENCES = ("MIT", "Apache-2.0", "public domain", "none: only hashed")
# A reply that shares so many words in a row with a prompt quotes it.
QUOTED_WORDS = 8
# In scripts without spaces (Thai, Lao, Myanmar, Khmer, kana, Han), each character counts as a word.
UNSPACED = r"\u0e00-\u0eff\u1000-\u109f\u1780-\u17ff\u3040-\u30ff\u3400-\u9fff"
WORD = re.compile(rf"[{UNSPACED}]|[^\W{UNSPACED}]+")


def is_restricted(job: JobRecord) -> bool:
    datasets = (bucket.dataset for work in job.spec.workloads for bucket in work.buckets)
    return any(dataset and dataset.licence not in OPEN_LICENCES for dataset in datasets)


def withheld_files(raw: RawJob) -> dict[str, str]:
    """Return the text of a job's record and requests, with each row's id, and hashes in place of its text."""
    job = json.loads((raw.folder / JOB).read_bytes())
    for row in (row for work in job["spec"]["workloads"] for row in work["rows"]):
        row["data"] = {"withheld_sha256": sha256_json(row["data"])}
    quotes = quotes_of(raw.job)
    if raw.job.failure and quotes.kept(raw.job.failure) != raw.job.failure:
        raise ExecubenchError(f"The failure of {raw.job.job_id} quotes a prompt that must be withheld. Run it again.")
    lines = (_withheld(json.loads(line), quotes) for line in (raw.folder / REQUESTS).read_bytes().splitlines())
    return {
        JOB: json.dumps(job, indent=2, ensure_ascii=False) + "\n",
        REQUESTS: "".join(json.dumps(each, ensure_ascii=False, separators=(",", ":")) + "\n" for each in lines),
    }


def quotes_of(job: JobRecord) -> "Quotes":
    return Quotes([text for work in job.spec.workloads for row in work.rows for text in _prompts(row.data)])


def _withheld(request: dict[str, Any], quotes: "Quotes") -> dict[str, Any]:
    if request["phase"] == "warmup":
        return request
    changed: dict[str, Any] = {"notes": {}, "calls": None}
    changed |= {"error": request.get("error") and quotes.kept(request["error"])}
    changed |= {"prompt": request.get("prompt") and _mark(request["prompt"]), "reply": quotes.kept(request["reply"])}
    if "decoding" in request:  # It is the user's recording, in words.
        changed["reply"] = _mark(request["reply"])
    messages = [
        {"role": each.get("role"), "content": _mark(str(each.get("content")))} for each in request.get("messages", [])
    ]
    return {
        name: value for name, value in (request | changed | {"messages": messages or None}).items() if value is not None
    }


def _mark(text: str) -> str:
    return f"[withheld: sha256 {sha256_text(text)}]"


def _prompts(value: Any, key: str = "") -> Iterator[str]:
    if isinstance(value, dict):
        yield from (text for name, each in value.items() for text in _prompts(each, name))
    elif isinstance(value, list):
        yield from (text for each in value for text in _prompts(each, key))
    elif isinstance(value, str) and (key in ("prompt", "system", "question") or len(_words(value)) >= QUOTED_WORDS):
        yield value


class Quotes:
    def __init__(self, prompts: list[str]) -> None:
        split = [words for words in map(_words, prompts) if words]
        self._runs = {run for words in split for run in _runs(words, min(QUOTED_WORDS, len(words)))}
        # A prompt may have no word at all, so each is looked for as it is too.
        self._lengths = {len(run) for run in self._runs}
        self._whole = {each.strip() for each in prompts} - {""}

    def kept(self, text: str) -> str:
        words = _words(text)
        quotes = any(run in self._runs for length in self._lengths for run in _runs(words, length))
        return _mark(text) if quotes or any(each in text for each in self._whole) else text


def _words(text: str) -> tuple[str, ...]:
    return tuple(WORD.findall(text.casefold()))


def _runs(words: tuple[str, ...], length: int) -> Iterator[tuple[str, ...]]:
    return (words[start : start + length] for start in range(len(words) - length + 1))
