"""YAML as people type it, with the line of every key and item."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import yaml

from execubench.common.files import MIB, read_user_text
from execubench.errors import ExecubenchError

Location = tuple[str | int, ...]

MAX_BYTES = MIB
MAX_DEPTH = 16
MAX_NODES = 100_000
# The keys under these are the user's own.
VERBATIM = (("runner_env",), ("env",), ("backend_options",), ("options",))
Loader = getattr(yaml, "CSafeLoader", yaml.SafeLoader)


@dataclass
class Document:
    """Scalars stay text, so that the version 1.10 and the setting `off` reach the schema as they were typed.

    Keys are read in any letter case, and with `-` or a space for `_`.
    """

    path: Path
    data: Any = None
    _lines: dict[Location, int] = field(default_factory=dict)

    def error(self, location: Location, problem: str) -> ExecubenchError:
        known = next(location[:end] for end in range(len(location), -1, -1) if location[:end] in self._lines)
        key = "".join(f"[{part}]" if isinstance(part, int) else f".{part}" for part in location).lstrip(".")
        return ExecubenchError(": ".join(filter(None, [f"{self.path}:{self._lines[known]}", key, problem])))

    def _read(self, node: yaml.Node, location: Location, line: int) -> Any:
        self._lines[location] = line
        if len(location) > MAX_DEPTH or len(self._lines) > MAX_NODES:
            raise self.error((), f"its aliases expand past {MAX_DEPTH} levels or {MAX_NODES:,} values. Write it out.")
        if isinstance(node, yaml.SequenceNode):
            return [self._read(item, (*location, i), item.start_mark.line + 1) for i, item in enumerate(node.value)]
        if isinstance(node, yaml.MappingNode):
            return self._read_mapping(node, location)
        return None if node.tag.endswith(":null") else node.value.strip()

    def _read_mapping(self, node: yaml.MappingNode, location: Location) -> dict[str, Any]:
        mapping: dict[str, Any] = {}
        for key_node, value in node.value:
            key = str(key_node.value).strip()[:100]
            if location[-1:] not in VERBATIM:
                key = key.lower().replace("-", "_").replace(" ", "_")
            read = self._read(value, (*location, key), key_node.start_mark.line + 1)
            if key in mapping:
                raise self.error((*location, key), "this key is given twice. Keep one.")
            mapping[key] = read
        return mapping


def is_plan_text(given: str) -> bool:
    """Say whether this is a plan's YAML, as typed into a form, and not the name of its file."""
    text = given.strip()
    return len(text.splitlines()) > 1 or (text.startswith("{") and text.endswith("}"))


def read_yaml(path: Path) -> Document:
    return parse_yaml(read_user_text(path, MAX_BYTES), path)


def parse_yaml(text: str, path: Path = Path("plan")) -> Document:
    """``path`` names the text in errors, and paths in it start from that folder."""
    document = Document(path)
    # Text pasted from a web page is indented with no-break spaces.
    text = text.replace("\u00a0", " ")
    try:
        _refuse_deep_nesting(text, path)
        root = yaml.compose(text, Loader)
    except yaml.YAMLError as error:
        mark = getattr(error, "problem_mark", None)
        problem = getattr(error, "problem", None) or getattr(error, "reason", "unreadable")
        advice = "Indent with spaces, not tabs." if "\t" in text else "Fix it."
        raise ExecubenchError(f"{path}:{mark.line + 1 if mark else 1}: not YAML ({problem}). {advice}") from None
    if not isinstance(root, yaml.MappingNode):
        raise ExecubenchError(
            f"{path}:1: a plan is a set of `key: value` lines. Start from `models:` and `workloads:`."
        )
    document.data = document._read(root, (), 1)
    return document


def _refuse_deep_nesting(text: str, path: Path) -> None:
    depth = 0
    for event in yaml.parse(text, Loader):
        depth += isinstance(event, yaml.CollectionStartEvent) - isinstance(event, yaml.CollectionEndEvent)
        if depth > MAX_DEPTH:
            raise ExecubenchError(f"{path}: nests deeper than {MAX_DEPTH} levels. Is it a plan?")
