"""Which code drew a page. The same code draws the same bytes from the same results."""

from functools import cache
from importlib.metadata import version

from execubench import __version__
from execubench.analysis.version import analysis_sha256
from execubench.common.hashing import sha256_files, sha256_json
from execubench.common.locations import packaged, source_files

SOURCES = ("report/**/*.py", "report/page/*", "publish/card.py", "publish/comparisons.py", "common/text.py")
LIBRARIES = ("jinja2", "markdown-it-py", "matplotlib", "pydantic", "PyYAML")


@cache
def pages_sha256() -> str:
    sources = sha256_files([*source_files(SOURCES), *sorted(packaged("schemas").glob("*.py"))])
    return sha256_json([__version__, analysis_sha256(), sources, list(map(version, LIBRARIES))])
