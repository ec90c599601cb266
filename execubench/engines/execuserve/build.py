"""Which build of the app: from its APK, or from a phone that has it."""

import re
import zipfile
from dataclasses import dataclass
from functools import cache
from pathlib import Path

import yaml
from pydantic import TypeAdapter

from execubench.common.files import MIB
from execubench.common.hashing import sha256_file, sha256_json
from execubench.common.locations import packaged
from execubench.devices.base import Device
from execubench.devices.shell import command
from execubench.errors import ExecubenchError
from execubench.schemas.base import Model, Positive, Text

PACKAGE = "org.experimentalmachines.execuserve"
PACKAGES = (PACKAGE, f"{PACKAGE}.debug")
ANDROID = "{http://schemas.android.com/apk/res/android}"
MAX_MANIFEST_BYTES = MIB
HASH_TIMEOUT_S = 300


class Release(Model):
    version_name: Text
    version_code: Positive
    executorch: Text
    contract: bool = False


@dataclass(frozen=True)
class Build:
    package: str
    version_name: str
    version_code: int
    sha256: str
    apk: Path | None = None
    """None for an app that was found installed."""

    @property
    def version(self) -> str:
        return f"{self.version_name} ({self.version_code})"

    @property
    def release(self) -> Release | None:
        own = (self.version_name.removesuffix("-debug"), self.version_code)
        return next((each for each in releases() if (each.version_name, each.version_code) == own), None)


@cache
def releases() -> list[Release]:
    listed = yaml.safe_load(packaged("data", "execuserve.yaml").read_text())["releases"]
    return TypeAdapter(list[Release]).validate_python(listed)


def read_apk(path: Path) -> Build:
    from pyaxmlparser.axmlprinter import AXMLPrinter  # Only planning needs it.

    path = path.expanduser().absolute()
    if not path.is_file():
        raise ExecubenchError(f"{path} is not a file. Give the path of ExecuServe's APK.")
    try:
        with zipfile.ZipFile(path) as archive, archive.open("AndroidManifest.xml") as member:
            manifest = AXMLPrinter(member.read(MAX_MANIFEST_BYTES)).get_xml_obj().attrib
        package = manifest["package"]
        name = manifest[f"{ANDROID}versionName"]
        code = int(manifest[f"{ANDROID}versionCode"], 0)
    except Exception as error:  # The parser raises whatever it runs into.
        raise ExecubenchError(
            f"{path.name} is not an APK with a version. Give a single APK, not an app bundle; docs/phones.md says how."
        ) from error
    if package not in PACKAGES:
        raise ExecubenchError(f"{path.name} is the app {package!r:.100}, not ExecuServe. Give ExecuServe's APK.")
    return Build(package, name, code, sha256_file(path), path)


def installed_build(device: Device, package: str) -> Build | None:
    """Identify the installed app. Google Play installs several APKs, which are hashed together."""
    paths = re.findall(r"^package:(/.+?)\s*$", device.run(f"pm path {package}").stdout, re.MULTILINE)
    if not paths:
        return None
    hashes = sorted(re.findall(r"^[0-9a-f]{64}", device.run(command("sha256sum", *paths), HASH_TIMEOUT_S).stdout, re.M))
    about = device.run(f"dumpsys package {package}").stdout
    name = re.search(r"\bversionName=(\S{1,100})", about)
    code = re.search(r"\bversionCode=([0-9]{1,10})", about)
    if len(hashes) != len(paths) or not name or not code:
        raise ExecubenchError("The phone does not tell which build of ExecuServe it has. Uninstall it, and pass --apk.")
    return Build(package, name[1], int(code[1]), hashes[0] if len(hashes) == 1 else sha256_json(hashes))


def find_installed(device: Device) -> Build | None:
    return next(filter(None, (installed_build(device, package) for package in PACKAGES)), None)
