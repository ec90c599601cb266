"""Where what results state differs from what the raw files give.

Results are compared whole. Those of version 0.1 may lack only what was added since, which is listed here.
"""

import re
from collections.abc import Iterator
from typing import Any

from execubench.analysis.validate import same

FIRST_RELEASE = (0, 1)
ADDED_SINCE_FIRST_RELEASE = re.compile(
    r"""execubench|pages_sha256|grading
    # summary.json
    |label|plan_limits|median_method|precision|best_threads|against_references|profiles
    |models\.(data_bytes|kv_cache)
    |cells\.(worst_rows|fingerprint|shared_from)
    |cells\.key\.(data_sha256|runtime\.environment|runtime\.backend_options)
    |cells\.metrics\.(other_load_cores|core_wait_share)
    # compare.json
    |margins
    |models\.(measured_as|fails_in|evidence_lost|design|gates|operators|contended_launches|outputs\.new_not_finite)
    |models\.[ab]\.(memory_range_mib|file_bytes|settings)
    # publication.json
    |scrubbed
    # Columns of tables
    |date|run|kind|median_of_jobs|measured_on|fingerprint|other_load_cores|core_wait_share""",
    re.VERBOSE,
)
_ABSENT = object()


def release_of(version: str) -> tuple[int, ...]:
    return tuple(map(int, re.findall("[0-9]+", version)[:2]))


def is_of_first_release(version: str) -> bool:
    return release_of(version) <= FIRST_RELEASE


def differences(stated: Any, derived: Any, version: str, path: str = "") -> Iterator[str]:
    """Yield each difference between two JSON values. ``version`` is that of the execubench that wrote the first."""
    if isinstance(stated, dict) and isinstance(derived, dict):
        for key in stated | derived:
            inner = f"{path}.{key}".lstrip(".")
            if key in stated or not _may_lack(inner, version):
                yield from differences(stated.get(key, _ABSENT), derived.get(key, _ABSENT), version, inner)
    elif isinstance(stated, list) and isinstance(derived, list) and len(stated) == len(derived):
        for index, (left, right) in enumerate(zip(stated, derived, strict=True)):
            label = right.get("id", index) if isinstance(right, dict) else index
            yield from differences(left, right, version, f"{path}[{label}]")
    elif not same(stated, derived):
        yield f"{path or 'the table'} is {_shown(stated)}, but should be {_shown(derived)}"


def _may_lack(path: str, version: str) -> bool:
    without_indexes = re.sub(r"\[[^]]*]", "", path).lstrip(".")
    return is_of_first_release(version) and bool(ADDED_SINCE_FIRST_RELEASE.fullmatch(without_indexes))


def _shown(value: Any) -> str:
    if value is _ABSENT:
        return "absent"
    return f"a list of {len(value)}" if isinstance(value, list) and len(value) > 3 else f"{value!r:.80}"
