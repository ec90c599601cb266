"""The way to one phone through the adb server, which adbutils starts if need be. No message names a serial."""

import os
import re
import socket
import subprocess
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field

from adbutils import AdbClient, AdbConnection, AdbError, AdbTimeout

from execubench.devices.base import unit_hash
from execubench.devices.shell import DeviceError, DeviceLostError, DeviceTimeoutError

SOCKET_TIMEOUT_S = 30
READY = "device"
ADVICE = {
    "unauthorized": "The phone has not allowed this computer. Unlock it and accept the prompt for USB debugging.",
    "authorizing": "The phone is still being authorized. Accept its prompt for USB debugging, and try again.",
    "offline": "The phone is offline. Plug it in again, or run `adb reconnect offline`.",
    "no": "This user may not open the phone's USB device. Install Android's udev rules, and plug it in again.",
}
LOST = "The phone was disconnected. Check its cable, and run again: finished jobs are not repeated."

UNIT_PREFIX = "unit-"


@dataclass(frozen=True)
class Attached:
    serial: str = field(repr=False)
    name: str
    """As a plan can spell it, with a hash in place of the serial."""
    model: str | None
    state: str

    @property
    def problem(self) -> str | None:
        other = f"The phone is in the state {self.state!r}. Start Android on it."
        return None if self.state == READY else ADVICE.get(self.state, other)


def server_address() -> tuple[str, int]:
    client = _client()
    return client.host, client.port


def server_is_running() -> bool:
    with suppress(OSError), socket.create_connection(server_address(), SOCKET_TIMEOUT_S):
        return True
    return False


def attached(salt: str) -> list[Attached]:
    """List the phones. A wireless serial can hold spaces, so it is taken from the listing that has tabs."""
    try:
        states = [line.split("\t", 1) for line in _listing("host:devices") if "\t" in line]
        details = _listing("host:devices-l")
    except (AdbError, OSError, ValueError, subprocess.SubprocessError) as error:
        raise DeviceError(
            f"The adb server does not answer and could not be started ({type(error).__name__}). "
            "Install Android's platform tools, and check that `adb devices` works."
        ) from None
    return [
        Attached(serial, f"adb:{UNIT_PREFIX}{unit_hash(salt, serial)}", _model(serial, details), state.split()[0])
        for serial, state in states
    ]


def _listing(request: str) -> list[str]:
    with _client().make_connection() as connection:
        connection.send_command(request)
        connection.check_okay()
        return str(connection.read_string_block()).splitlines()


def _model(serial: str, details: list[str]) -> str | None:
    found = (re.match(rf"{re.escape(serial)} .* model:(\S+)", line) for line in details)
    return next((match[1] for match in found if match), None)


def choose(name: str, salt: str) -> Attached:
    """Find an attached phone.

    ``name`` is `adb` or `adb:unit-HASH`. With the first, ``ANDROID_SERIAL`` counts as it does for adb.
    """
    phones = attached(salt)
    serial = os.environ.get("ANDROID_SERIAL")
    if not phones:
        raise DeviceError("No phone is attached. Plug one in with USB debugging on; `execubench doctor` checks it.")
    if name == "adb":
        matches = [each for each in phones if not serial or each.serial == serial]
    else:
        matches = [each for each in phones if each.name == name]
    if len(matches) != 1:
        problem = "Several phones are attached" if matches else "The phone that you named is not attached"
        choices = ", ".join(f"{each.name} ({each.model or each.state})" for each in phones)
        raise DeviceError(f"{problem}. Choose with --device adb:SERIAL, or with one of: {choices}.")
    if matches[0].problem:
        raise DeviceError(matches[0].problem)
    return matches[0]


@dataclass(frozen=True)
class Link:
    serial: str = field(repr=False)

    @contextmanager
    def service(self, request: str) -> Iterator[AdbConnection]:
        """Open a connection to a service of the phone's adbd."""
        with self.errors_in_words():
            connection = _client().device(self.serial).open_transport(timeout=SOCKET_TIMEOUT_S)
        with connection:
            with self.errors_in_words():
                connection.send_command(request)
                connection.check_okay()
            yield connection

    def tell_server(self, request: str) -> None:
        with self.errors_in_words(), _client().device(self.serial).open_transport(request, SOCKET_TIMEOUT_S):
            pass

    def features(self) -> list[str]:
        with self.errors_in_words(), _client().device(self.serial).open_transport("features", SOCKET_TIMEOUT_S) as said:
            return str(said.read_string_block()).split(",")

    @contextmanager
    def errors_in_words(self) -> Iterator[None]:
        try:
            yield
        except (AdbTimeout, TimeoutError):
            raise DeviceTimeoutError(f"The phone did not answer for {SOCKET_TIMEOUT_S} s. Plug it in again.") from None
        except (EOFError, ConnectionError, subprocess.SubprocessError):
            raise DeviceLostError(LOST) from None
        except AdbError as error:
            if re.search("not found|offline|closed|unauthorized|authorizing|connect|Unknown data", str(error)):
                raise DeviceLostError(LOST) from None
            raise DeviceError(f"adb said: {str(error).replace(self.serial, 'the phone')}") from None


def _client() -> AdbClient:
    return AdbClient(socket_timeout=SOCKET_TIMEOUT_S)
