"""A tensor's bytes as numbers."""

from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from execubench.errors import NotApplicableError
from execubench.pte.method import WIDTHS

Array = NDArray[Any]

NUMPY_TYPES = {name for name in WIDTHS if name in np.sctypeDict}
REAL_TYPES = {name for name in NUMPY_TYPES if not name.startswith("complex")} | {"bfloat16"}


def as_array(dtype: str, data: bytes | bytearray) -> Array:
    """Return a flat array. bfloat16, which numpy lacks, becomes float32."""
    if dtype not in REAL_TYPES:
        raise NotApplicableError(f"An output of type {dtype} can't be compared as real numbers.")
    if dtype == "bfloat16":
        return (np.frombuffer(data, np.uint16).astype(np.uint32) << 16).view(np.float32)
    return np.frombuffer(data, dtype)


def as_bytes(dtype: str, values: Array) -> bytes:
    """Return numbers as a tensor of a type. bfloat16 is rounded to the nearest."""
    if dtype == "bfloat16":
        bits = values.astype(np.float32).view(np.uint32)
        return ((bits + 0x7FFF + (bits >> 16 & 1)) >> 16).astype(np.uint16).tobytes()
    return values.astype(dtype).tobytes()


def differ_where_not_finite(first: Array, second: Array) -> bool:
    """Say whether one has NaN or infinity where the other has something else."""
    equal = (first == second) | (np.isnan(first) & np.isnan(second))
    return bool((~equal & ~(np.isfinite(first) & np.isfinite(second))).any())


def load_arrays(file: Path) -> list[Array]:
    """Read the array of a .npy file, mapped, or those of a .npz file. Empty if it is neither.

    numpy refuses a header of over 10,000 bytes. A damaged one makes it raise whatever its parser runs into.
    """
    try:
        with file.open("rb") as source:
            if source.read(2) == b"PK" and file.suffix.lower() == ".npz":
                source.seek(0)
                return list(np.load(source, allow_pickle=False).values())
        return [np.lib.format.open_memmap(file, mode="r")]  # type: ignore[no-untyped-call]
    except Exception:  # noqa: BLE001
        return []
