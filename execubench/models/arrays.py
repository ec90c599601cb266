"""A tensor's bytes as numbers and back, and the cache in which a job finds them by their hash."""

import hashlib
import math
import os
import zipfile
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from execubench.common.files import MIB
from execubench.common.hashing import sha256_file
from execubench.errors import ExecubenchError
from execubench.models.interface import FLOATS, Input, Quantization
from execubench.models.tensor_task import Signature, input_file
from execubench.pte.method import WIDTHS, Value

Array = NDArray[Any]

NUMPY_TYPES = {name for name in WIDTHS if name in np.sctypeDict}
REAL_TYPES = {name for name in NUMPY_TYPES if not name.startswith("complex")} | {"bfloat16"}
MAX_FILE_BYTES = 1024 * MIB


def as_array(dtype: str, data: bytes | bytearray) -> Array:
    """Return a flat array. bfloat16 becomes float32, and any other type that numpy lacks stays as its bits."""
    if dtype == "bfloat16":
        return (np.frombuffer(data, np.uint16).astype(np.uint32) << 16).view(np.float32)
    return np.frombuffer(data, dtype if dtype in NUMPY_TYPES else bits_type(dtype))


def bits_type(dtype: str) -> str:
    return f"uint{8 * WIDTHS[dtype]}"


def as_bytes(dtype: str, values: Array) -> bytes:
    """Return numbers as a tensor of a type. bfloat16 is rounded to the nearest."""
    if dtype == "bfloat16":
        bits = np.where(np.isnan(values), np.nan, values).astype(np.float32).reshape(-1).view(np.uint32)
        return ((bits + 0x7FFF + (bits >> 16 & 1)) >> 16).astype(np.uint16).tobytes()
    return values.astype(dtype if dtype in NUMPY_TYPES else bits_type(dtype)).tobytes()


def values_of(signature: Signature, data: bytes | bytearray) -> Array:
    """Return the numbers that a tensor stands for. It is flat if its bytes don't fill its shape, which is a bound."""
    values = as_array(signature.dtype, data)
    if signature.scale is not None:
        values = _dequantized(values, signature.scale, signature.zero_point or 0)
    return values.reshape(signature.shape) if values.size == math.prod(signature.shape) else values


def cached_values(signature: Signature) -> Array:
    return values_of(signature, input_file(str(signature.sha256)).read_bytes())


def _dequantized(codes: Array, scale: float, zero_point: int) -> Array:
    """In float32, as PyTorch does it."""
    return np.asarray((codes.astype(np.int64) - zero_point).astype(np.float32) * np.float32(scale))


def code_range(dtype: str, quantization: Quantization | None) -> tuple[int, int]:
    limits = np.iinfo(dtype)
    lowest, highest = (quantization.lowest, quantization.highest) if quantization else (None, None)
    return limits.min if lowest is None else lowest, limits.max if highest is None else highest


def decoded(array: Array, dtype: str, scale: float | None, zero_point: int | None) -> Array:
    """Return the numbers in an array that was saved for a tensor. It may hold that tensor's bits, or its codes."""
    if dtype == "bfloat16" and array.dtype.kind in "iuV" and array.dtype.itemsize == 2:
        return as_array(dtype, array.astype(array.dtype.newbyteorder("<")).tobytes()).reshape(array.shape)
    if scale is not None and array.dtype.kind in "iu":
        return _dequantized(array, scale, zero_point or 0)
    return array


def encoded(array: Array, wanted: Input) -> bytes | None:
    """Return numbers in the type of an input: cast to its float type, or quantized. None if they would change more."""
    dtype = str(wanted.value.dtype)
    kind = array.dtype.kind
    if dtype not in REAL_TYPES:
        is_same = array.dtype.name == (dtype if dtype in NUMPY_TYPES else bits_type(dtype))
        return as_bytes(dtype, array) if is_same else None
    if kind not in "biuf":
        return None
    with np.errstate(all="ignore"):
        if (quantization := wanted.quantization) and kind == "f":
            codes = np.rint(array.astype(np.float32) * np.float32(1 / quantization.scale)) + quantization.zero_point
            return None if np.isnan(codes).any() else as_bytes(dtype, codes.clip(*code_range(dtype, quantization)))
        if wanted.quantization or ((kind == "f") != (dtype in FLOATS) and wanted.role != "mask"):
            return None
        data = as_bytes(dtype, array)
    if array.dtype.name == dtype:
        return data
    before, after = array.reshape(-1), as_array(dtype, data)
    is_kept = np.isfinite(before) == np.isfinite(after) if dtype in FLOATS else before == after
    return data if is_kept.all() else None


def kept(data: bytes | bytearray, signature: Signature, folder: Path | None = None) -> Signature:
    """Keep a tensor's bytes in a folder or the cache. They are hashed when they are used, so a write needs no flush."""
    sha256 = hashlib.sha256(data).hexdigest()
    path = folder / f"{sha256}.bin" if folder else input_file(sha256)
    if not (path.exists() and sha256_file(path) == sha256):
        draft = path.with_suffix(f".{os.urandom(4).hex()}.part")
        draft.write_bytes(data)
        draft.replace(path)
    return replace(signature, sha256=sha256)


def is_cached(sha256: str) -> bool:
    path = input_file(sha256)
    return path.exists() and sha256_file(path) == sha256


def kept_array(array: Array) -> Signature:
    return kept(as_bytes(array.dtype.name, array), Signature(array.dtype.name, array.shape))


def kept_input(data: bytes, value: Value, shape: tuple[int, ...]) -> Signature:
    return kept(data, Signature(str(value.dtype), shape, bound=None if shape == value.shape else value.shape))


def load_arrays(file: Path) -> dict[str, Array]:
    """Read the array of a .npy file, mapped, or those of a .npz file by their names. Empty if it is neither.

    numpy refuses a header of over 10,000 bytes. A damaged one makes it raise whatever its parser runs into.
    """
    try:
        with file.open("rb") as source:
            if source.read(2) != b"PK":
                return {"": np.lib.format.open_memmap(file, mode="r")}  # type: ignore[no-untyped-call]
            if sum(member.file_size for member in zipfile.ZipFile(source).infolist()) <= MAX_FILE_BYTES:
                source.seek(0)
                arrays = dict(np.load(source, allow_pickle=False))
                return arrays if all(isinstance(each, np.ndarray) for each in arrays.values()) else {}
    except Exception:  # noqa: BLE001
        return {}
    raise ExecubenchError(f"{file.name} holds over {MAX_FILE_BYTES // MIB:,} MiB. Is it the right file?")
