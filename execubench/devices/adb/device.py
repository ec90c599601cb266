"""An unrooted Android phone as a device."""

import logging
import re
import secrets
import socket
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, suppress
from functools import cached_property
from pathlib import Path, PurePosixPath

from execubench.common.files import MIB
from execubench.devices.adb.energy import phone_meter
from execubench.devices.adb.link import UNIT_PREFIX, Link, adb_stream, choose, receive_file, send_file
from execubench.devices.adb.sensors import POWER, SensorShells, adb_sensors, screen_in
from execubench.devices.adb.undo import HOME, undo_notes, undoes_when_cut_off, undoing
from execubench.devices.android.parsing import pairs, short_lines
from execubench.devices.android.probe import device_record, take_dumps, write_dumps
from execubench.devices.android.processor import cpu_list
from execubench.devices.base import (
    COMMAND_TIMEOUT_S,
    Device,
    DeviceError,
    DeviceTimeoutError,
    EnergyMeter,
    Sensors,
    Staged,
    Stream,
    Watched,
    command,
    require_unchanged,
    unit_hash,
    unit_salt,
)
from execubench.schemas.device import DeviceRecord
from execubench.schemas.job import Conditions, PerformanceMode

log = logging.getLogger(__name__)

# Android starts to refuse work, such as installing an app, before its storage is quite full.
SPARE_BYTES = 64 * MIB
SLOWEST_HASH_BYTES_PER_S = 10 * MIB
# A shorter one would match ordinary text.
MIN_SERIAL_LENGTH = 6
# Linux's names for Android's 64-bit ABIs. The second is an emulator's.
ARCHITECTURES = {"arm64-v8a": "aarch64", "x86_64": "x86_64"}
FREE_SPACE = "Free some space: `execubench devices clean` removes the models that execubench has left there."

SUPPLY = {"true": "external", "false": "battery"}

SET_FIXED_PERFORMANCE = "cmd power set-fixed-performance-mode-enabled"
READ_CLOCK_LIMITS = (
    "for d in /sys/devices/system/cpu/cpufreq/policy*; do "
    "echo ${d##*/} $(cat $d/scaling_min_freq $d/scaling_max_freq $d/scaling_governor 2>/dev/null); done"
)
# The power service applies a mode after the command has returned.
SETTLE_S = 0.5
INPUT_TIMEOUT_S = 2


class AdbDevice(Device):
    spellings = ("adb", "adb:SERIAL")
    system = "android"
    programs_folder = f"{HOME}/programs"

    def __init__(self, name: str = "adb") -> None:
        self._salt = unit_salt()
        phone = choose(name, self._salt)
        self.name = phone.name
        self._link = Link(phone.serial)
        if "shell_v2" not in self._link.ask_server("features", has_answer=True).split(","):
            raise DeviceError("The phone's adb is older than Android 7's, and gives no exit codes. Use a newer phone.")
        # The hardware's first: over Wi-Fi, adb knows a phone by an address that changes.
        own = self.run("getprop ro.serialno; getprop ro.boot.serialno").stdout.split()
        self._serials = [each for each in own if each != "unknown"] + [phone.serial]
        self.lock_name = f"phone-{unit_hash('lock', self._serials[0])}"

    @classmethod
    def checked_address(cls, address: str) -> str:
        """Replace a serial number by its hash."""
        if re.fullmatch(f"{UNIT_PREFIX}[0-9a-f]{{16}}", address.lower()):
            return address.lower()
        return f"{UNIT_PREFIX}{unit_hash(unit_salt(), address)}"

    @property
    def architecture(self) -> str:
        abis = str(self.record.facts["abilist"].value).split(",")
        return next((ARCHITECTURES[abi] for abi in abis if abi in ARCHITECTURES), "aarch64")

    def stream(self, command: str) -> AbstractContextManager[Stream]:
        return adb_stream(self._link, command)

    def push(self, file: Path, to: str) -> None:
        try:
            send_file(self._link, file, to)
        except DeviceError as error:
            raise DeviceError(f"{error}. {FREE_SPACE}") if "No space" in str(error) else error from None

    def pull(self, path: str, to: Path) -> None:
        receive_file(self._link, path, to)

    @contextmanager
    def forward(self, port: int) -> Iterator[int]:
        with socket.create_server(("127.0.0.1", 0)) as unused:
            local = unused.getsockname()[1]
        self._link.ask_server(f"forward:norebind:tcp:{local};tcp:{port}")
        try:
            yield local
        finally:
            with suppress(DeviceError):  # The server drops the forwards of a phone that has gone.
                self._link.ask_server(f"killforward:tcp:{local}")

    @contextmanager
    def scratch(self) -> Iterator[str]:
        folder = f"{HOME}/scratch-{secrets.token_hex(8)}"
        with undoing(self, f"rm -rf {folder}"):
            self.run(f"mkdir {folder}")
            yield folder

    def stage(self, file: Path, sha256: str, to: str | None = None) -> str:
        to = to or f"{HOME}/files/{sha256[:16]}/{file.name}"
        size = file.stat().st_size
        if self._verify_staged(to, sha256, size):
            return to
        require_unchanged(file, sha256)
        self.run(command("rm", "-f", to))
        self._require_room(file.name, size, to)
        if size > 10 * MIB:
            log.info("Copying %s to the phone (%s MiB)", file.name, f"{size // MIB:,}")
        self.push(file, to)
        if not self._verify_staged(to, sha256, size):
            self.run(command("rm", "-f", to))
            raise DeviceError(f"{file.name} has another sha256 on the phone than here. Try another cable or port.")
        return to

    def stamps(self, paths: Sequence[str]) -> list[str]:
        script = f'for file in {command(*paths)}; do stat -c "%i %s %y %z" "$file" || echo; done'
        return self.run(script).stdout.splitlines() if paths else []

    def _verify_staged(self, path: str, sha256: str, size: int) -> bool:
        """Say whether a file on the phone has this hash. If it has, add it to ``staged``."""
        (stamp,) = self.stamps([path])
        if self.sha256(path, size) != sha256:
            return False
        self.staged.append(Staged(path, sha256, stamp))
        return True

    def sha256(self, path: str, size: int) -> str | None:
        """Return a file's sha256, or None if there is no such file. ``size`` only sets the deadline."""
        answer = self.run(f"sha256sum < {command(path)}", COMMAND_TIMEOUT_S + size / SLOWEST_HASH_BYTES_PER_S)
        if answer.code == 127:
            raise DeviceError("The phone has no sha256sum, so files can't be checked on it. Use a newer Android.")
        return found[0] if (found := re.match("[0-9a-f]{64}", answer.stdout)) else None

    def hashes_in(self, folder: str) -> dict[str, str]:
        listing = self.run(f"{command('cd', folder)} && sha256sum -- *").stdout
        return {name: sha256 for sha256, name in re.findall(r"^([0-9a-f]{64})  (.+)$", listing, re.MULTILINE)}

    def _probe(self, dumps: Path | None) -> DeviceRecord:
        taken = take_dumps(self)
        record = device_record(taken, unit_hash(self._salt, self._serials[0]))
        if record.facts["fingerprint"].value is None:
            raise DeviceError("The phone's getprop gives no build fingerprint. Wait until Android has started.")
        if dumps:
            write_dumps(dumps, taken)
        return record

    def sensors(self, watched: Watched) -> AbstractContextManager[Sensors]:
        return adb_sensors(self._shells, watched)

    def energy_meter(self, clock: Callable[[], int], is_rented: bool) -> AbstractContextManager[EnergyMeter]:
        return phone_meter(self, self._shells, clock, is_rented)

    @cached_property
    def _shells(self) -> SensorShells:
        return SensorShells(self, self._passes_input)

    def conditions(self, pid: int | None) -> Conditions:
        said = self.run(f"grep Cpus_allowed_list /proc/{pid or '$$'}/status; {POWER}").stdout
        listed = re.search(r"^Cpus_allowed_list:(.*)", said, re.MULTILINE)
        cpus = cpu_list(listed[1]) if listed else ()
        power = pairs(short_lines(said), "=")
        found = {
            "allowed_cpus": list(cpus) or None,
            "clock_domains": [each.name for each in self.record.clock_domains if set(each.cpus) & set(cpus)] or None,
            "screen": screen_in(said),
            "power": SUPPLY.get(power.get("mIsPowered", "")),
            "sampled_by_commands": not self._passes_input,
        }
        return Conditions.model_validate(found)

    @cached_property
    def _passes_input(self) -> bool:
        """Whether lines that are written to a shell arrive there unchanged."""
        with self.stream('while IFS= read -r line; do print -r -- "$line"; done') as stream:
            for line in ("quick 1234567890", "processor 1"):
                stream.write(f"{line}\n".encode())
                with suppress(DeviceTimeoutError):
                    if stream.read_until(b"\n", INPUT_TIMEOUT_S) == line:
                        continue
                log.info("This adb does not pass input to a shell, so each reading of the sensors is a command.")
                return False
        return True

    @contextmanager
    def fixed_performance(self, report: Callable[[PerformanceMode], None]) -> Iterator[None]:
        """Set Android's mode. It can't be queried, so its effect on the clocks' limits is read back."""
        before = self._clock_limits()
        mode = None
        try:
            with undoing(self, f"{SET_FIXED_PERFORMANCE} false"):
                answer = self.run(f"{SET_FIXED_PERFORMANCE} true")
                # Some systems print their refusal and still exit 0.
                if answer.code or (answer.stdout + answer.stderr).strip():
                    raise DeviceError(f"The phone has no fixed-performance mode ({answer.said}). Run without it.")
                time.sleep(SETTLE_S)
                report(mode := PerformanceMode(before=before, during=self._clock_limits()))
                if mode.during == mode.before:
                    log.warning("The phone accepted fixed-performance mode, but its clocks' limits did not change.")
                yield
        finally:
            if mode:
                with suppress(DeviceError):
                    time.sleep(SETTLE_S)
                    report(mode.model_copy(update={"after": self._clock_limits()}))

    def _clock_limits(self) -> list[str]:
        return short_lines(self.run(READ_CLOCK_LIMITS).stdout)

    def undo_leftovers(self) -> None:
        undo_notes(self)

    def undoes_when_cut_off(self) -> bool:
        return undoes_when_cut_off(self, self._link)

    def scrubbed(self, text: str) -> str:
        for serial in self._serials:
            text = text.replace(serial, "<serial>") if len(serial) >= MIN_SERIAL_LENGTH else text
        return text

    def free_bytes(self, path: str = HOME) -> int | None:
        """Return the free space where ``path`` lies or would lie."""
        folders = command(path, *PurePosixPath(path).parents)
        words = self.run(f"for d in {folders}; do stat -f -c '%a %S' \"$d\" && break; done").stdout.split()
        return int(words[0]) * int(words[1]) if len(words) == 2 and "".join(words).isdecimal() else None

    def _require_room(self, name: str, size: int, to: str) -> None:
        if (free := self.free_bytes(to)) is not None and free < size + SPARE_BYTES:
            raise DeviceError(
                f"The phone's storage is full: {name} needs {(size + SPARE_BYTES) // MIB:,} MiB with room to spare, "
                f"and {free // MIB:,} MiB are free. {FREE_SPACE}"
            )
