"""The app on a phone: which build it is, driving it from the shell, and keeping a model's files in its folder."""

import logging
import re
import time
import zipfile
from collections.abc import Callable, Container, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache
from itertools import count
from pathlib import Path
from typing import TypeVar

from execubench.common.files import MIB
from execubench.common.hashing import sha256_file, sha256_json
from execubench.common.locations import packaged_yaml
from execubench.common.text import slug
from execubench.devices.adb.undo import HOME, undoing
from execubench.devices.base import Device, DeviceError, command
from execubench.devices.procfs import parse_kib
from execubench.engines.base import stage_tokenizer
from execubench.errors import ExecubenchError
from execubench.models.files import ModelFiles
from execubench.options import Option
from execubench.schemas.base import Model, Positive, Text
from execubench.schemas.job import JobSpec, ModelIdentity

log = logging.getLogger(__name__)

T = TypeVar("T")

PACKAGE = "org.experimentalmachines.execuserve"
PACKAGES = (PACKAGE, f"{PACKAGE}.debug")
ANDROID = "{http://schemas.android.com/apk/res/android}"
MAX_MANIFEST_BYTES = MIB
HASH_TIMEOUT_S = 300

SERVICE = f"{PACKAGE}.app.serve.ServeService"
PORT = 8080
# The app loads its default model as it starts, before its own size can be read. It skips one that it does not have.
NO_MODEL = "execubench-none"
INSTALL_TIMEOUT_S = 300
FOLDER_TIMEOUT_S = 10
POLL_S = 0.25
CANNOT_REPLACE = "UPDATE_INCOMPATIBLE|VERSION_DOWNGRADE"
# Marks the files that execubench put among the app's models.
STAGED = "execubench"
KINDS = ("pte", "tokenizer.json")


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
    return [Release.model_validate(each) for each in packaged_yaml("execuserve.yaml")["releases"]]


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
        raise ExecubenchError(
            f"The phone does not tell which build of ExecuServe it has. Uninstall it, and pass {Option.APK}."
        )
    return Build(package, name[1], int(code[1]), hashes[0] if len(hashes) == 1 else sha256_json(hashes))


def find_installed(device: Device) -> Build | None:
    return next(filter(None, (installed_build(device, package) for package in PACKAGES)), None)


def models_folder(package: str) -> str:
    return f"/sdcard/Android/data/{package}/files/models"


def wait_until(condition: Callable[[], T], timeout_s: float) -> T:
    """Return the condition's first true value, or its last one."""
    deadline = time.monotonic() + timeout_s
    while not (value := condition()) and time.monotonic() <= deadline:
        time.sleep(POLL_S)
    return value


@dataclass(frozen=True)
class App:
    device: Device
    build: Build

    def install(self, reinstall: bool = False) -> None:
        """Install the app through `pm`, since some phones refuse `adb install`."""
        if self._is_installed():
            return
        if self.build.apk is None:
            raise DeviceError("ExecuServe on the phone has changed since the run was planned. Run again.")
        log.info("Installing ExecuServe %s", self.build.version)
        with self.device.scratch() as folder:
            apk = self.device.stage(self.build.apk, self.build.sha256, f"{folder}/execuserve.apk")
            self.device.staged.pop()  # It is removed again, and the installed copy's hash is checked below.
            answer = self.device.run(install := f"pm install -r -t -d --user 0 {apk}", INSTALL_TIMEOUT_S)
            if reinstall and re.search(CANNOT_REPLACE, answer.said):
                answer = self.device.run(f"pm uninstall {self.build.package} >/dev/null; {install}", INSTALL_TIMEOUT_S)
        if "Success" not in answer.stdout or not self._is_installed():
            advice = _install_advice(answer.said, self.build.package)
            raise DeviceError(f"The phone did not install ExecuServe. It said: {answer.said} {advice}".strip())

    @contextmanager
    def awake(self) -> Iterator[None]:
        """Start the app anew, so that its peak memory is this job's, and yield its models folder.

        The app is stopped after.
        """
        package = self.build.package
        exempt = f",{package}," in self.device.run("cmd deviceidle whitelist").stdout
        undo = self._intent("STOP") + ("" if exempt else f"; cmd deviceidle whitelist -{package}; true")
        self._require_background_use()
        self.kill()
        with undoing(self.device, undo):
            # A phone that lies still with its screen off dozes.
            self.device.run(f"cmd deviceidle whitelist +{package}")
            self._send("KEEP_ALIVE")
            # A folder made from the shell would belong to the shell, and the app could not read it.
            if not wait_until(lambda: self.device.run(f"[ -d {models_folder(package)} ]").code == 0, FOLDER_TIMEOUT_S):
                raise DeviceError("ExecuServe did not make its models folder. Open the app once on the unlocked phone.")
            yield

    def start(self, key: str, threads: int) -> None:
        """Start the server, with no model loaded."""
        strings = ("--es", "model", NO_MODEL, "--es", "bind", "loopback", "--es", "key", key)
        self._send("START", *strings, "--ei", "port", PORT, "--ei", "threads", threads)

    def stage_model(self, files: ModelFiles, spec: JobSpec) -> str:
        """Put a model's files in the app's folder, and return their name, which is the model's id in the app.

        An id that an earlier job left is used again.
        """
        folder = models_folder(self.build.package)
        present = self.device.run(f"ls {folder}").stdout.split()
        name, suffix = _id_parts(spec.model)
        earlier = re.compile(rf"{re.escape(name)}(-try[0-9]+)?{re.escape(suffix)}(?=\.pte$)")
        model_id = next((match[0] for match in map(earlier.match, present) if match), name + suffix)
        stage_tokenizer(self.device, files, spec, f"{folder}/{model_id}.tokenizer.json")
        self.device.stage(files.pte, spec.model.sha256, f"{folder}/{model_id}.pte")
        return model_id

    def rename_model(self, model: ModelIdentity, model_id: str, barred: Container[str]) -> None:
        """Give a model's files an id that is not barred."""
        name, suffix = _id_parts(model)
        new_id = next(each for number in count(2) if (each := f"{name}-try{number}{suffix}") not in barred)
        moves = [command("mv", f"{model_id}.{kind}", f"{new_id}.{kind}") for kind in KINDS]
        moved = self.device.run(" && ".join([f"cd {models_folder(self.build.package)}", *moves]))
        if moved.code:
            raise DeviceError(f"The model's files could not be renamed: {moved.said}. Run `execubench devices clean`.")

    def kill(self) -> None:
        self.device.run(f"am force-stop {self.build.package}")

    def pid(self) -> int | None:
        found = self.device.run(f"pidof {self.build.package}").stdout.split()
        return int(found[0]) if found and found[0].isdecimal() else None

    def rss_kib(self, pid: int | None) -> int | None:
        return parse_kib(self.device.run(f"cat /proc/{pid}/status").stdout, ["VmRSS"]).get("VmRSS")

    def _require_background_use(self) -> None:
        mode = self.device.run(f"cmd appops get {self.build.package} RUN_ANY_IN_BACKGROUND").stdout
        if re.search(r"RUN_ANY_IN_BACKGROUND: (ignore|deny)", mode):
            raise DeviceError(
                "ExecuServe's battery use is set to Restricted, so the phone would freeze it in mid-job. "
                "Set it to Unrestricted in the app's settings page."
            )

    def _is_installed(self) -> bool:
        found = installed_build(self.device, self.build.package)
        return found is not None and found.sha256 == self.build.sha256

    def _intent(self, action: str, *extras: object) -> str:
        component = f"{self.build.package}/{SERVICE}"
        return command("am", "start-foreground-service", "-n", component, "-a", f"{PACKAGE}.action.{action}", *extras)

    def _send(self, action: str, *extras: object) -> None:
        answer = self.device.run(self._intent(action, *extras))
        # Only this line is repeated: others can echo the key. `am` can fail and still exit 0.
        refusal = re.search(r"^(?:Error|\S*Exception)\b.*", f"{answer.stdout}\n{answer.stderr}", re.MULTILINE)
        if refusal or answer.code:
            said = refusal[0][:300] if refusal else f"exit code {answer.code}"
            raise DeviceError(
                f"The phone did not pass {action} to ExecuServe ({said}). Unlock it, and open the app once."
            )


def _id_parts(model: ModelIdentity) -> tuple[str, str]:
    """Return the start and the end of a model's id. The app finds its family, and whether it is for Vulkan, there."""
    name = re.sub("-?vulkan", "", slug(model.name)) + ("-vulkan" if "VulkanBackend" in model.backends else "")
    return name.strip("-."), f"-{STAGED}-{model.sha256[:8]}"


def clean_phone(device: Device) -> int:
    """Remove execubench's files from a phone, and return the bytes freed. Only for the holder of the device's lock.

    The app stays installed, with the models that it had before.
    """
    stems = [f"{models_folder(package)}/*-{STAGED}-{'[0-9a-f]' * 8}" for package in PACKAGES]
    ours = " ".join([HOME, *(f"{stem}.{kind}" for stem in stems for kind in KINDS)])
    device.undo_leftovers()
    sizes = device.run(f"du -sk {ours} 2>/dev/null").stdout.splitlines()
    if (removed := device.run(f"rm -rf {ours}")).code:
        raise DeviceError(f"The phone kept some of execubench's files: {removed.said}")
    return 1024 * sum(int(line.split()[0]) for line in sizes if line[:1].isdecimal())


def _install_advice(said: str, package: str) -> str:
    by_codes = {
        CANNOT_REPLACE: f"The phone has a newer build, or one signed by someone else. `adb uninstall {package}` or "
        f"{Option.REINSTALL} removes it, with its models and settings.",
        "INSUFFICIENT_STORAGE": "The phone's storage is full. Free some space.",
        "USER_RESTRICTED": "Allow installing over USB in the phone's developer options.",
        "OLDER_SDK|NO_MATCHING_ABIS": (
            f"ExecuServe needs Android 12 or later on arm64. Use {Option.RUNNER} on this phone."
        ),
    }
    return next((text for codes, text in by_codes.items() if re.search(codes, said)), "")
