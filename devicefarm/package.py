"""A test package: the libraries, the orders of some runs, and the files that those need."""

import shutil
import zipfile
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path
from typing import Any

from execubench.devicefarm.libraries import CHECKSUMS, GRADERS, SITE, add, checksums_sha256, libraries_zip
from execubench.errors import ExecubenchError
from execubench.files import MIB
from execubench.graders.process import PACKAGED
from execubench.harness.order import Download, Errand, Kit, Order
from execubench.hashing import sha256_file, sha256_text
from execubench.text import slug
from execubench.workloads.bfcl_data import MULTI_TURN

# AWS states no limit for a test package. That for an app is 4 GB.
MAX_BYTES = 3500 * MIB
OWN_CHECKSUMS = "package.sha256"
FIXED = {
    # Device Farm accepts no package without these two. Neither is used.
    "requirements.txt": "pytest==8.4.2\n",
    "tests/test_placeholder.py": 'def test_placeholder():\n    """The test spec runs the harness, and no pytest."""\n',
    "start.py": f"""import os, sys
sys.path.insert(0, os.path.abspath("{SITE}"))
os.environ["{PACKAGED}"] = os.path.abspath("{GRADERS}")
from execubench.harness.remote import main
main()
""",
}


@dataclass
class Packer:
    address: Callable[[Path, str], str | None]
    """Where the test host can download a file with this hash, if it can."""
    members: dict[str, Path] = field(default_factory=dict)
    hashes: Callable[[Path], str] = field(default_factory=lambda: cache(sha256_file))

    def packed(self, errands: Sequence[Errand]) -> tuple[list[Errand], list[Download]]:
        """The errands with the paths that they will have on the test host."""
        downloads: dict[Path, Download] = {}

        def place(file: Path) -> Path:
            sha256 = self.hashes(file)
            # A library is found by its name. Others get one that needs no quoting in a list of checksums.
            name = file.name if file.suffix == ".so" and file.name.isascii() else slug(file.stem) + file.suffix.lower()
            there = Path("files", sha256[:16], name)
            if url := self.address(file, sha256):
                downloads[there] = Download(path=there, url=url, sha256=sha256, bytes=file.stat().st_size)
            else:
                self.members[there.as_posix()] = file
            return there

        def moved(errand: Errand) -> Errand:
            kits = [Kit.model_validate(_with_paths(kit.model_dump(), place)) for kit in errand.kits]
            return errand.model_copy(update={"kits": kits})

        return list(map(moved, errands)), list(downloads.values())

    def write(self, path: Path, orders: Mapping[str, Order], native: bool) -> str:
        """Gives the sha256 of the package's list of checksums."""
        if (size := sum(file.stat().st_size for file in self.members.values())) > MAX_BYTES:
            raise ExecubenchError(
                f"The test package would hold {size // MIB:,} MiB. Name an S3 bucket for the model as "
                "farm.model_bucket, or use a public hf:// address."
            )
        libraries = libraries_zip(native, _needs_simulators(orders.values()))
        texts = FIXED | {order_file(name): order.model_dump_json() for name, order in orders.items()}
        hashes = {name: sha256_text(text) for name, text in texts.items()} | {CHECKSUMS: checksums_sha256(libraries)}
        hashes |= {name: self.hashes(file) for name, file in self.members.items()}
        checksums = "".join(f"{sha256}  {name}\n" for name, sha256 in hashes.items())
        shutil.copyfile(libraries, path)
        with zipfile.ZipFile(path, "a") as archive:
            for name, text in (texts | {OWN_CHECKSUMS: checksums}).items():
                add(archive, name, text)
            for name, file in self.members.items():
                add(archive, name, file, compress=False)
        return sha256_text(checksums)


def order_file(run: str) -> str:
    return f"orders/{run}.json"


def _with_paths(value: Any, place: Callable[[Path], Path]) -> Any:
    if isinstance(value, dict):
        # Only a rehearsal on this machine has a runtime's Python, and it stays where it is.
        return {_with_paths(k, place): v if k == "python" else _with_paths(v, place) for k, v in value.items()}
    if isinstance(value, list | tuple):
        return [_with_paths(each, place) for each in value]
    return place(value) if isinstance(value, Path) else value


def _needs_simulators(orders: Iterable[Order]) -> bool:
    specs = (spec for order in orders for errand in order.errands for spec in errand.job_specs)
    return any(row.data.get("part") == MULTI_TURN for spec in specs for work in spec.workloads for row in work.rows)
