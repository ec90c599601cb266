"""ExecuTorch's error codes in words."""

import re
from collections.abc import Collection

from execubench.errors import ExecubenchError

CODES = {
    0x01: ("Internal", "The runtime failed inside a kernel or a backend; its log has the cause."),
    0x02: ("InvalidState", "The model may keep its weights in a .ptd file, which was not given."),
    0x03: ("EndOfMethod", ""),
    0x04: ("AlreadyLoaded", ""),
    0x10: ("NotSupported", "An input may have another shape than the export allows."),
    0x11: ("NotImplemented", ""),
    0x12: ("InvalidArgument", "An operator was given a shape, a type or an index that it can't take."),
    0x13: ("InvalidType", ""),
    0x14: ("OperatorMissing", "The runtime lacks a kernel that the model needs. Try the version that exported it."),
    0x15: ("RegistrationExceedingMaxKernels", ""),
    0x16: ("RegistrationAlreadyRegistered", ""),
    0x20: ("NotFound", "The runtime lacks a backend that the model needs. Use an XNNPACK export, or another engine."),
    0x21: ("MemoryAllocationFailed", "Free some memory, or use an export with a smaller window."),
    0x22: ("AccessFailed", "The file can't be opened. Check its path and permissions."),
    0x23: ("InvalidProgram", "The file is damaged, or is no .pte that it knows. Download or export it again."),
    0x24: ("InvalidExternalData", "The model keeps its weights in a .ptd file, which is missing or does not match."),
    0x25: ("OutOfResources", ""),
    0x30: ("DelegateInvalidCompatibility", "A backend can't read this export. Try the version that exported it."),
    0x31: ("DelegateMemoryAllocationFailed", "Free some memory, or use an export with a smaller window."),
    0x32: ("DelegateInvalidHandle", ""),
}
INTERNAL = 0x01
OPERATOR_MISSING = 0x14
NOT_FOUND = 0x20
INVALID_PROGRAM = 0x23
OLD_LAYOUT = (
    "The file has the old layout, without a constant segment, which today's runtimes refuse with 0x23 "
    "(InvalidProgram). Export it again with a current ExecuTorch."
)
# 1.4 and 1.5 spell a code "0x:23".
CODE_IN_TEXT = re.compile(r"\b0x:?([0-9a-fA-F]{1,2})\b")


def describe_code(code: int) -> str:
    name, advice = CODES.get(code, ("unknown to execubench", ""))
    return f"ExecuTorch error 0x{code:02x} ({name}). {advice}".strip()


def describe_failure(message: str) -> str:
    """Return a message of the runtime, with its code named."""
    match = CODE_IN_TEXT.search(message)
    return f"{describe_code(int(match[1], 16))} The runtime said: {message.strip()}" if match else message


def require_backends(needed: Collection[str], registered: Collection[str], name: str) -> None:
    if missing := sorted(set(needed) - set(registered)):
        raise ExecubenchError(
            f"{name} needs {', '.join(missing)}, and this runtime has only {', '.join(sorted(registered))}. "
            f"Loading it would end in {describe_code(NOT_FOUND)}"
        )
