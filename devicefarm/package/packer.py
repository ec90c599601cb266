"""A test package: the libraries, the orders of some runs, the files that those need, and the test spec."""

import re
import shutil
import zipfile
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cache
from pathlib import Path
from typing import Any

import yaml

from execubench.common.files import MIB
from execubench.common.hashing import sha256_file, sha256_text
from execubench.common.text import slug
from execubench.devicefarm.package.libraries import (
    CHECKSUMS,
    GRADERS,
    PYTHON,
    SITE,
    add,
    checksums_sha256,
    libraries_zip,
)
from execubench.devicefarm.package.model_addresses import ModelAddresses
from execubench.environments import PACKAGED_GRADERS
from execubench.errors import ExecubenchError
from execubench.harness.assignments import Assignment, Download, RunInstructions
from execubench.harness.job import LaunchSetup
from execubench.hub.files import fetch, parse_hf_url
from execubench.models.vocabularies import tokenizer_kind
from execubench.schemas.job import ModelIdentity
from execubench.workloads.bfcl.conversation import MULTI_TURN

# AWS states no limit for a test package. That for an app is 4 GB.
MAX_BYTES = 3500 * MIB
LIBRARY_NAME = re.compile(r"[ -~]+\.so(\.[0-9]+)*")
OWN_CHECKSUMS = "package.sha256"
FIXED = {
    # Device Farm accepts no package without these two. Neither is used.
    "requirements.txt": "pytest==8.4.2\n",
    "tests/test_placeholder.py": 'def test_placeholder():\n    """The test spec runs the harness, and no pytest."""\n',
    "start.py": f"""import os, sys
sys.path.insert(0, os.path.abspath("{SITE}"))
os.environ["{PACKAGED_GRADERS}"] = os.path.abspath("{GRADERS}")
from execubench.harness.remote import main
main()
""",
}

TEST_HOST = "amazon_linux_2023"


@dataclass
class Packer:
    addresses: ModelAddresses
    members: dict[str, Path] = field(default_factory=dict)
    hashes: Callable[[Path], str] = field(default_factory=lambda: cache(sha256_file))
    has_other_tokenizers: bool = False
    """Whether some model's tokenizer needs another library than tokenizer.json's."""

    def packed(self, assignments: Sequence[Assignment]) -> tuple[list[Assignment], list[Download]]:
        """Return the assignments with their paths on the test host, and the downloads that they need."""
        downloads: dict[Path, Download] = {}

        def place(file: Path) -> Path:
            sha256 = self.hashes(file)
            there = _on_test_host(file, sha256)
            if url := self.addresses.of(file, sha256):
                downloads[there] = Download(path=there, url=url, sha256=sha256, bytes=file.stat().st_size)
            else:
                self.members[there.as_posix()] = file
            return there

        def place_remote(name: Path, model: ModelIdentity) -> Path:
            url = self.addresses.of_remote(model)
            if url is None:
                return place(fetch(replace(parse_hf_url(model.origin), sha256=model.sha256)))
            there = _on_test_host(name, model.sha256)
            downloads[there] = Download(path=there, url=url, sha256=model.sha256, bytes=model.bytes)
            return there

        def moved(setup: LaunchSetup, assignment: Assignment) -> LaunchSetup:
            files = setup.files
            self.has_other_tokenizers |= bool(files.tokenizer and tokenizer_kind(files.tokenizer) != "tokenizer.json")
            fields = _with_paths(setup.model_dump(exclude={"files": {"pte", "is_remote"}}), place)
            model = assignment.job_specs[0].model
            fields["files"]["pte"] = place_remote(files.pte, model) if files.is_remote else place(files.pte)
            return LaunchSetup.model_validate(fields)

        placed = [
            each.model_copy(update={"setups": [moved(setup, each) for setup in each.setups]}) for each in assignments
        ]
        return placed, list(downloads.values())

    def write(self, path: Path, instructions_by_run: Mapping[str, RunInstructions], native: bool) -> str:
        """Write the package, and return the sha256 of its list of checksums."""
        if (size := sum(file.stat().st_size for file in self.members.values())) > MAX_BYTES:
            raise ExecubenchError(
                f"The test package would hold {size // MIB:,} MiB. Name an S3 bucket for the model as "
                "farm.model_bucket, or use a public hf:// address."
            )
        libraries = libraries_zip(native, _needs_simulators(instructions_by_run.values()), self.has_other_tokenizers)
        texts = FIXED | {
            order_file(name): instructions.model_dump_json() for name, instructions in instructions_by_run.items()
        }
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


def _on_test_host(file: Path, sha256: str) -> Path:
    # A library is found by its name. Others get one that needs no quoting in a list of checksums.
    name = file.name if LIBRARY_NAME.fullmatch(file.name) else slug(file.stem) + file.suffix.lower()
    return Path("files", sha256[:16], name)


def _with_paths(value: Any, place: Callable[[Path], Path]) -> Any:
    if isinstance(value, dict):
        # Only a rehearsal on this machine has a runtime's Python, and it stays where it is.
        return {_with_paths(k, place): v if k == "python" else _with_paths(v, place) for k, v in value.items()}
    if isinstance(value, list | tuple):
        return [_with_paths(each, place) for each in value]
    return place(value) if isinstance(value, Path) else value


def _needs_simulators(instructions_by_run: Iterable[RunInstructions]) -> bool:
    specs = (
        spec
        for instructions in instructions_by_run
        for assignment in instructions.assignments
        for spec in assignment.job_specs
    )
    return any(row.data.get("part") == MULTI_TURN for spec in specs for work in spec.workloads for row in work.rows)


def spec_text(run: str, checksums_sha256: str, native: bool) -> str:
    """Return a run's test spec. All of it is in the `test` phase: Device Farm ignores a failure in any other."""
    # Asked for a version that it lacks, devicefarm-cli leaves the default in place.
    check_python = [] if native else [f"python3 -c 'import sys; sys.exit(sys.version[:5] != \"{PYTHON}.\")'"]
    commands = [
        'export EXECUBENCH_STARTED="$(date +%s)" ANDROID_SERIAL="$DEVICEFARM_DEVICE_UDID"',
        'export EXECUBENCH_CACHE="$(mktemp -d)" ADBUTILS_ADB_PATH="$(command -v adb)"',
        f"devicefarm-cli use python {PYTHON}",
        *check_python,
        'cd "$DEVICEFARM_TEST_PACKAGE_PATH"',
        f"echo '{checksums_sha256}  {OWN_CHECKSUMS}' | sha256sum --quiet -c -",
        f"sha256sum --quiet -c {OWN_CHECKSUMS} {CHECKSUMS}",
        f'python3 -I -S -X utf8 start.py {order_file(run)} "$EXECUBENCH_STARTED"',
    ]
    spec = {
        "version": 0.1,
        "android_test_host": TEST_HOST,
        "phases": {"test": {"commands": commands}},
        "artifacts": ["$DEVICEFARM_LOG_DIR"],
    }
    return yaml.safe_dump(spec, sort_keys=False, width=1000)
