"""What a verification found, as values, and the first line and exit code that follow from them."""

import re
import shlex
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, Literal

from execubench.analysis.validate import require_none, same
from execubench.errors import EvidenceError, UndecidedError

Kind = Literal["value", "length", "absent", "extra"]
Outcome = Literal["verified", "broken", "differs", "not_checked"]
CONCLUSIONS: dict[Outcome, tuple[str, int]] = {
    "verified": ("Verified {}.", 0),
    "broken": ("{} is incomplete or was altered.", EvidenceError.exit_code),
    "differs": ("{} names other rules than today's, and differs from what today's give.", UndecidedError.exit_code),
    "not_checked": ("The figures of {} agree, but not all of it could be checked.", UndecidedError.exit_code),
}


@dataclass(frozen=True)
class Difference:
    file: str
    field: str
    kind: Kind
    stated: Any = None
    derived: Any = None

    def __str__(self) -> str:
        stated = "absent" if self.kind == "absent" else f"{self.stated!r:.80}"
        derived = "absent" if self.kind == "extra" else f"{self.derived!r:.80}"
        verb = "has the length" if self.kind == "length" else "is"
        return f"{self.file}: {self.field or 'the table'} {verb} {stated}, but should be {derived}"


def differences(file: Path, stated: Any, derived: Any, path: str = "") -> Iterator[Difference]:
    """Yield each difference between two JSON values."""
    if isinstance(stated, dict) and isinstance(derived, dict):
        for key in stated | derived:
            inner = f"{path}.{key}".lstrip(".")
            if key in stated and key in derived:
                yield from differences(file, stated[key], derived[key], inner)
            else:
                kind: Kind = "extra" if key in stated else "absent"
                yield Difference(str(file), inner, kind, stated.get(key), derived.get(key))
    elif isinstance(stated, list) and isinstance(derived, list):
        if len(stated) != len(derived):
            yield Difference(str(file), path, "length", len(stated), len(derived))
            return
        for index, (left, right) in enumerate(zip(stated, derived, strict=True)):
            label = right.get("id", index) if isinstance(right, dict) else index
            yield from differences(file, left, right, f"{path}[{label}]")
    elif not same(stated, derived):
        yield Difference(str(file), path, "value", stated, derived)


@dataclass
class Verification:
    results: Path
    remake: list[str] = field(default_factory=list)
    """The command that makes them again, where that is not `report` of their folder."""
    problems: list[str] = field(default_factory=list)
    """Broken evidence, and what differs in results that name today's rules."""
    differences: list[Difference] = field(default_factory=list)
    """In results that name other rules. A changed rule can't be told from an alteration."""
    not_checked: dict[str, str] = field(default_factory=dict)
    """By file, the reason."""
    derived: list[str] = field(default_factory=list)
    """What was computed again, and compared whole."""
    only_hashed: list[str] = field(default_factory=list)
    """What is as it was sealed, and follows from nothing else."""
    signer: str | None = None
    """The fingerprint of the key that signed it, if that was checked."""

    def add(self, file: Path, problems: Iterable[str]) -> None:
        self.problems += [f"{file}: {problem}" for problem in problems]

    @property
    def outcome(self) -> Outcome:
        if self.problems:
            return "broken"
        if self.differences:
            return "differs"
        return "not_checked" if self.not_checked else "verified"

    def conclusion(self) -> tuple[str, int]:
        """Return the first line and the exit code."""
        line, exit_code = CONCLUSIONS[self.outcome]
        return line.format(self.results.name), exit_code

    def as_json(self) -> dict[str, Any]:
        headline, exit_code = self.conclusion()
        ending = {"verified": not exit_code, "outcome": self.outcome, "headline": headline, "exit_code": exit_code}
        return asdict(self) | ending | {"results": str(self.results)}

    def require_verified(self, if_broken: str) -> None:
        """Raise the error that has the conclusion's exit code, unless that is 0. ``if_broken`` is the next step."""
        headline, exit_code = self.conclusion()
        if self.problems:
            require_none([headline, *self.problems], if_broken)
        if exit_code:
            command = shlex.join(["execubench", *(self.remake or ["report", str(self.results)])])
            advice = f"For new results by today's rules, run `{command}` on the store that they come from."
            raise UndecidedError("\n".join([headline, *self._details(), advice]))

    def _details(self) -> Iterator[str]:
        # Older results lack the same few fields in every cell and row.
        absent: dict[str, dict[str, None]] = defaultdict(dict)
        for each in self.differences:
            if each.kind == "absent":
                absent[each.file][re.sub(r"\[[^]]*]", "", each.field).lstrip(".")] = None
            else:
                yield str(each)
        yield from (f"{file}: lacks {', '.join(fields)}" for file, fields in absent.items())
        yield from (f"{file}: was not checked, since {reason}" for file, reason in self.not_checked.items())
