"""Sets a backend's option. The bindings have no call for that, so this calls the runtime's own C++ functions."""

import ctypes
import struct

from execubench.isolated.native import bindings
from execubench.isolated.worker.request import RequestError, parse_number

KEY_BYTES = 64
VALUE_BYTES = 256
# A BackendOption: its key, and a std::variant, which is its value and then the index of its type.
OPTION = struct.Struct(f"<{KEY_BYTES}s{VALUE_BYTES}sB3x")
TYPES = ("bool", "int", "str")
# executorch::runtime::set_option and get_option, which take a backend's name and a Span<BackendOption>.
SYMBOL = "_ZN10executorch7runtime10{}_optionEPKcNS0_4SpanINS0_13BackendOptionEEE"


class _Span(ctypes.Structure):
    _fields_ = (("data", ctypes.c_void_p), ("size", ctypes.c_size_t))


def set_backend_option(text: str) -> None:
    """``text`` reads BACKEND:NAME:TYPE:VALUE. A backend ignores a name that it does not know, so it is read back."""
    backend, name, kind, written = text.split(":", 3)
    if kind not in TYPES:
        raise RequestError("A backend option's type is unknown")
    key = name.encode()
    value = _encoded(kind, written)
    if len(key) >= KEY_BYTES or len(value) > VALUE_BYTES:
        raise RequestError("A backend option's name or value is too long")
    index = TYPES.index(kind)
    was_set = _call("set", backend, OPTION.pack(key, value, index))
    found = was_set and _call("get", backend, OPTION.pack(key, b"", (index + 1) % len(TYPES)))
    if not found or OPTION.unpack(found)[2] != index or not OPTION.unpack(found)[1].startswith(value):
        raise RequestError(f"{backend} does not take this value of the option {name}")


def _encoded(kind: str, written: str) -> bytes:
    if kind == "bool":
        return struct.pack("<?", parse_number(int, "option", written, 0, 1))
    if kind == "int":
        return struct.pack("<i", parse_number(int, "option", written, -(2**31), 2**31 - 1))
    return written.encode() + b"\0"


def _call(verb: str, backend: str, option: bytes) -> bytes | None:
    """Return the option as the function has left it, or None if that failed."""
    function = getattr(ctypes.CDLL(bindings().__file__), SYMBOL.format(verb), None)
    if function is None:
        raise RequestError("This ExecuTorch's Python bindings don't export the functions for a backend's options")
    function.argtypes = (ctypes.c_char_p, _Span)
    function.restype = ctypes.c_uint32
    memory = ctypes.create_string_buffer(option, OPTION.size)
    error = function(backend.encode(), _Span(ctypes.addressof(memory), 1))
    return None if error else memory.raw
