"""Makes the public form of a record, field by field, by the list in `data/published.yaml`.

What stands for a name or a value is a hash with a key that stays on this machine, so no guess can be tested against
it. The same goes for every hash that was made from one, such as a dataset's or a job's key.
"""

import hmac
import re
from collections.abc import Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from functools import cache
from typing import Any, TypeVar

from execubench.common.hashing import sha256_json, sha256_text
from execubench.common.locations import machine_secret, packaged_yaml
from execubench.models.chat_template import media_in
from execubench.schemas.base import Model
from execubench.schemas.grid import Gap
from execubench.schemas.job import JobSpec

M = TypeVar("M", bound=Model)
Fields = Mapping[str, Any]

# A reply that shares so many words in a row with a prompt quotes it.
QUOTED_WORDS = 8
# In scripts without spaces (Thai, Lao, Myanmar, Khmer, kana, Han), each character counts as a word.
UNSPACED = r"\u0e00-\u0eff\u1000-\u109f\u1780-\u17ff\u3040-\u30ff\u3400-\u9fff"
WORD = re.compile(rf"[{UNSPACED}]|[^\W{UNSPACED}]+")
# The bucket of a file of questions is named by the hash of its rows.
HASHED_BUCKET = re.compile("[0-9a-f]{12}")
# In an arm's label. A backend's option has a dot in its name.
VARIABLE = re.compile(r"(?:^|(?<=, ))([A-Za-z_]\w*)=")
# The other engines' hashes cover their variables.
HASHED_WITHOUT_VARIABLES = ("builtin", "python")


@cache
def allowed() -> dict[str, Any]:
    return dict(packaged_yaml("published.yaml"))


@cache
def rules_of(kind: str) -> dict[str, str]:
    """Return the rule of each listed field of a kind of record."""
    return {name: rule for rule, names in allowed()["fields"].get(kind, {}).items() for name in names.split()}


def is_restricted(spec: JobSpec) -> bool:
    """Say whether a job's prompts and answers may not be passed on."""
    passed_on = (*allowed()["licences"], allowed()["tensors_licence"])
    return any(
        bucket.dataset.licence not in passed_on if bucket.dataset else _base(work.name) not in allowed()["own_ids"]
        for work in spec.workloads
        for bucket in work.buckets
    )


def _has_users_rows(workload: str, licences: Collection[str]) -> bool:
    is_known_copy = _base(workload) in allowed()["dataset_ids"] and licences and "unknown" not in licences
    return not (is_known_copy or _base(workload) in allowed()["own_ids"])


def _base(workload: str) -> str:
    return workload.partition(":")[0]


class Quotes:
    """Finds whether a text quotes any of some prompts, in a time that does not depend on their number."""

    def __init__(self, prompts: Iterable[str]) -> None:
        self._runs = set[int]()
        self._lengths = set[int]()
        self._lengths_of_signs = set[int]()
        for prompt in set(prompts):
            words = _words(prompt)
            parts = words or _signs(prompt)
            if length := min(QUOTED_WORDS, len(parts)):
                (self._lengths if words else self._lengths_of_signs).add(length)
                self._runs.update(_runs(parts, length))

    def found_in(self, text: str) -> bool:
        searches = ((_words(text), self._lengths), (_signs(text), self._lengths_of_signs))
        return any(not self._runs.isdisjoint(_runs(parts, length)) for parts, each in searches for length in each)


def prompts_in(value: Any, key: str = "") -> Iterator[str]:
    """Yield the texts of a row's data that a reply must not repeat."""
    if isinstance(value, dict):
        yield from (text for name, each in value.items() for text in prompts_in(each, name))
    elif isinstance(value, list):
        yield from (text for each in value for text in prompts_in(each, key))
    elif isinstance(value, str) and (key in ("prompt", "system", "question") or len(_words(value)) >= QUOTED_WORDS):
        yield value


def _words(text: str) -> tuple[str, ...]:
    return tuple(WORD.findall(text.casefold()))


def _signs(text: str) -> tuple[str, ...]:
    """Split a prompt that has no word at all."""
    return tuple("".join(text.split()))


def _runs(words: tuple[str, ...], length: int) -> Iterator[int]:
    """Yield hashes, which take far less memory. Two that collide withhold a reply that could have stayed."""
    return (hash(words[start : start + length]) for start in range(len(words) - length + 1))


@dataclass(frozen=True)
class Privacy:
    """What must not leave, of one job."""

    prompts: bool = False
    rows: bool = False
    """They are the user's, with ids that may be the names of files."""
    variables: bool = False
    has_tensors: bool = False
    quotes: Quotes | None = None

    def __bool__(self) -> bool:
        return self.prompts or self.rows or self.variables


@dataclass
class Withholder:
    """Each rule of the list is a method that takes a field's value, its record's fields and the job's privacy."""

    keep_ids: bool = False
    keep_variables: Collection[str] = ()
    replaced: dict[tuple[str, str], str] = field(default_factory=dict)
    """The originals, by their kind and what stands for them."""
    variables: dict[str, set[str]] = field(default_factory=dict)
    """The values of all that were met, by name."""
    work_keys: dict[str, str] = field(default_factory=dict)
    """The public ones of the jobs that were copied so far."""
    _key: bytes = field(default_factory=lambda: machine_secret("publish-key").encode())

    def privacy_of(self, spec: JobSpec) -> Privacy:
        licences = [bucket.dataset.licence for work in spec.workloads for bucket in work.buckets if bucket.dataset]
        return Privacy(
            prompts=is_restricted(spec),
            rows=any(_has_users_rows(work.name, licences) for work in spec.workloads),
            variables=any(name not in self.keep_variables for name in spec.runtime.environment or ()),
            has_tensors=allowed()["tensors_licence"] in licences,
        )

    def public(self, record: M, privacy: Privacy) -> M:
        """Return a record's public form. The caller sets the fields that the list calls `renewed`."""
        return type(record).model_validate(self._kept(record, {}, privacy))

    def public_fields(self, kind: str, fields: Fields, privacy: Privacy) -> dict[str, Any]:
        rules = rules_of(kind)
        return {
            name: None if value is None else getattr(self, f"_{rules[name]}")(value, fields, privacy)
            for name, value in fields.items()
            if name in rules and not (rules[name] == "with_prompts" and privacy.prompts)
        }

    def keyed(self, text: str) -> str:
        return hmac.new(self._key, text.encode(), "sha256").hexdigest()

    def note(self, kind: str, original: str, public: str) -> str:
        self.replaced[kind, public] = original
        return public

    def _kept(self, value: Any, _fields: Fields, privacy: Privacy) -> Any:
        if isinstance(value, JobSpec):
            privacy = self.privacy_of(value)
        elif isinstance(value, Gap):
            privacy = Privacy(rows=_has_users_rows(value.workload, ()))
        if isinstance(value, Model):
            return self.public_fields(type(value).__name__, vars(value), privacy)
        if isinstance(value, list | tuple):
            return [self._kept(each, {}, privacy) for each in value]
        if isinstance(value, dict):
            return {name: self._kept(each, {}, privacy) for name, each in value.items()}
        return value

    _with_prompts = _kept

    def _renewed(self, value: Any, _fields: Fields, _privacy: Privacy) -> Any:
        return value

    def _hash(self, sha256: str, _fields: Fields, privacy: Privacy) -> str:
        return self.keyed(sha256) if privacy.rows else sha256

    def _work_key(self, key: str, _fields: Fields, privacy: Privacy) -> str:
        return self.work_keys.get(key) or self.keyed(key) if privacy else key

    def _row(self, row: str, _fields: Fields, privacy: Privacy) -> str:
        return self.note("row", row, f"row-{self.keyed(row)[:16]}") if privacy.rows and not self.keep_ids else row

    def _bucket(self, value: Any, fields: Fields, privacy: Privacy) -> Any:
        if isinstance(value, dict):
            return {self._bucket(name, fields, privacy): each for name, each in value.items()}
        if isinstance(value, list):
            return [self._bucket(name, fields, privacy) for name in value]
        is_hash = privacy.rows and HASHED_BUCKET.fullmatch(value)
        return self.note("bucket", value, self.keyed(value)[:12]) if is_hash else value

    def _row_data(self, data: Fields, fields: Fields, privacy: Privacy) -> Fields:
        if privacy.prompts:
            # A request for speed counts only if its prompt has this length.
            length = {"prompt_tokens": data["prompt_tokens"]} if "prompt_tokens" in data else {}
            return {"withheld_sha256": self._hash(sha256_json(data), fields, privacy), **length}
        return {key: each for key, each in data.items() if not privacy.has_tensors or key in allowed()["tensor_data"]}

    def _prompt(self, text: str, fields: Fields, privacy: Privacy) -> str:
        is_withheld = text and privacy.prompts
        return f"[withheld: sha256 {self._hash(sha256_text(text), fields, privacy)}]" if is_withheld else text

    def _messages(self, messages: list[Fields], fields: Fields, privacy: Privacy) -> list[Fields]:
        if not privacy.prompts:
            return messages
        return [
            {"role": each.get("role"), "content": self._prompt(str(each.get("content")), fields, privacy)}
            for each in messages
        ]

    def _reply(self, reply: str, fields: Fields, privacy: Privacy) -> str:
        if not privacy.quotes:
            return reply
        messages = fields["messages"] or ()
        asked = (str(each.get("content")).strip() for each in messages if each.get("role") != "assistant")
        # What is decoded is the user's recording or picture, in words.
        quotes = (
            fields["decoding"]
            or media_in(messages)
            or privacy.quotes.found_in(reply)
            or any(each and each in reply for each in asked)
        )
        return self._prompt(reply, fields, privacy) if quotes else reply

    def _numbers(self, value: Any, fields: Fields, privacy: Privacy) -> Any:
        """Leave out the texts of what an engine reported."""
        if privacy and isinstance(value, dict):
            return {
                key: self._numbers(each, fields, privacy) for key, each in value.items() if not isinstance(each, str)
            }
        if privacy and isinstance(value, list):
            return [self._numbers(each, fields, privacy) for each in value if not isinstance(each, str)]
        return value

    def _message(self, text: str, _fields: Fields, privacy: Privacy) -> str:
        """An error can quote anything that its job was given."""
        return self.withheld_message(text) if privacy else text

    def _plan_error(self, text: str, fields: Fields, _privacy: Privacy) -> str:
        """It can name any file or quote any row, and no job says whose they were."""
        return self.withheld_message(text) if fields["state"] == "failed" else text

    def withheld_message(self, text: str) -> str:
        return self.note("message", text, f"The message is withheld ({self.keyed(text)[:8]}).")

    def _variables(self, variables: Mapping[str, str], _fields: Fields, _privacy: Privacy) -> dict[str, str]:
        return {name: self._value(name, value) for name, value in variables.items()}

    def _value(self, name: str, value: str) -> str:
        self.variables.setdefault(name, set()).add(value)
        if name in self.keep_variables:
            return value
        return self.note(f"value of {name}", value, f"withheld-{self.keyed(f'{name}={value}')[:12]}")

    def _engine_hash(self, sha256: str, fields: Fields, privacy: Privacy) -> str:
        covers_variables = privacy.variables and fields["engine"] not in HASHED_WITHOUT_VARIABLES
        return self.note("engine", sha256, self.keyed(sha256)) if covers_variables else sha256

    def _label(self, label: Any, fields: Fields, privacy: Privacy) -> Any:
        """A value can hold commas. Where no job says what it was, all the rest of the label is taken for it."""
        if not isinstance(label, str):
            return [self._label(each, fields, privacy) for each in label]
        if not (found := VARIABLE.search(label)):
            return label
        rest = label[found.end() :]
        known = [each for each in self.variables.get(found[1], ()) if f"{rest}, ".startswith(f"{each}, ")]
        value = max(known, key=len, default=rest)
        return label[: found.end()] + self._value(found[1], value) + self._label(rest[len(value) :], fields, privacy)
