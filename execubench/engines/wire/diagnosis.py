"""Why a runner did not start, or ended, from its exit code and its log."""

import re
import signal

from execubench.devices.base import Device, signal_of
from execubench.engines.requests import Death
from execubench.errors import ExecubenchError
from execubench.options import Option

# Linux's numbers, which Android shares and macOS does not.
SIGSYS = 31
CRASHES = {6: "SIGABRT", 7: "SIGBUS", 8: "SIGFPE", 11: "SIGSEGV"}
DENIED = re.compile("Permission denied|Operation not permitted|failed to map segment")
# ExecuTorch marks its errors E or F, at the start of the line or before logcat's tag. So do its backends' libraries.
ERROR_LINE = re.compile(r"^(?:[EF] |\[?ERROR|.* [EF] Exec|[-0-9]+ [0-9:.]+ +[0-9]+ +[0-9]+ [EF] ).*", re.MULTILINE)
MAX_LOG_CHARACTERS = 600
LOG_LINES = 200
# The first is the witness's line, and the second that of ExecuTorch's Vulkan backend.
GPU_LOST = re.compile(r"The GPU was lost: (\w+)")
MISSING_SHADER = re.compile(r"Missing operator: ([\w.:]{1,100})")


class StartError(ExecubenchError):
    """The runner can't be started on this device."""


def error_lines(log: str) -> str:
    """Return a log's errors as one line: the first, which have the cause, and the last, which have the code."""
    lines = ERROR_LINE.findall(log)
    chosen = lines if len(lines) <= 4 else [*lines[:2], "...", *lines[-2:]]
    return " ".join(line[: MAX_LOG_CHARACTERS // 2] for line in chosen)


def describe_death(code: int, log: str) -> Death:
    """Say how a runner ended. ``code`` is the runner's exit code as a shell gives it."""
    number = signal_of(code)
    last_words = error_lines(log) or " ".join(log.split())[-MAX_LOG_CHARACTERS:]
    logged = f"Its log says: {last_words}" if last_words else "It logged nothing."
    if lost := GPU_LOST.search(log):
        return Death(
            f"The GPU was lost (in {lost[1]})",
            "Its driver resets it after a fault, or if work takes too long. Try smaller inputs, or another GPU.",
        )
    if missing := MISSING_SHADER.search(log):
        return Death(
            f"The library aborted for want of the Vulkan operator {missing[1]}",
            "It is probably older than the model. Use the ExecuTorch that exported that, "
            f"with {Option.RUNTIME} or {Option.AAR}.",
        )
    if number == signal.SIGKILL:
        return Death(
            "The runner was killed (SIGKILL)",
            "Unless someone ended it, the system did for lack of memory. Close other programs, or use an export with "
            "a smaller window; `execubench inspect` shows what each needs.",
        )
    if number == signal.SIGILL:
        return Death(
            "The runner met an instruction that this processor lacks (SIGILL)",
            "On Arm, ExecuTorch's LLM kernels need Armv8.2 with the dot product extension.",
        )
    if number == SIGSYS:
        return Death("The runner made a system call that seccomp forbids (SIGSYS)", "It must run from `adb shell`.")
    if number in CRASHES:
        return Death(f"The runner crashed ({CRASHES[number]})", f"Try the ExecuTorch that exported the model. {logged}")
    how = f"was ended by signal {number}" if number else f"exited with code {code}"
    return Death(f"The runner {how}", logged)


def describe_failed_start(device: Device, code: int, said: str) -> StartError:
    """Say why a runner did not start. ``said`` is the stderr of a runner that ended before it announced itself."""
    quoted = f"The shell said: {' '.join(said.split())[-MAX_LOG_CHARACTERS:]}"
    if DENIED.search(said):
        return StartError(f"{_why_denied(device)} {quoted}")
    if "Exec format error" in said or "ELF file" in said:
        return StartError(f"The runner is built for another processor, or the system is 32-bit. {quoted}")
    death = describe_death(code, said)
    return StartError(f"{death.what} as it started. {death.advice}")


def _why_denied(device: Device) -> str:
    folder = device.programs_folder
    mounts = [line.split() for line in device.run("cat /proc/mounts").stdout.splitlines()]
    # Of mounts on the same point, the last hides the others.
    options = {fields[1]: fields[3].split(",") for fields in mounts if len(fields) > 3}
    above = [point for point in options if f"{folder}/".startswith(f"{point.rstrip('/')}/")]
    point = max(above, key=len, default=None)
    if point and "noexec" in options[point]:
        return f"{device.scrubbed(point)} is mounted noexec, so no program can be started from it."
    if "Enforcing" in device.run("getenforce").stdout:
        return "The system's SELinux policy does not let the shell start the runner."
    return "The system does not let the shell start the runner."


def runtime_log(device: Device, pid: int, most_lines: int = LOG_LINES) -> str:
    """Return the runtime's lines from logcat, and the errors of other libraries, such as Qualcomm's.

    Android builds of ExecuTorch log to logcat and not to stderr. Other systems have none.
    """
    lines = device.run(f"logcat -d --pid={pid} ExecuTorch:V '*:E' 2>/dev/null").stdout.splitlines(keepends=True)
    return device.scrubbed("".join(lines[-most_lines:]))
