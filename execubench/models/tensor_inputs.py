"""A method's inputs as raw files: seeded from its signature, or from the user's own."""

import hashlib
import math
from pathlib import Path

import numpy as np

from execubench.errors import ExecubenchError, choices_hint
from execubench.files import MIB, replacing
from execubench.hashing import sha256_file
from execubench.locations import cache_dir
from execubench.pte.method import Method
from execubench.pte.program import Program
from execubench.pte.values import Value
from execubench.schemas.plan import ModelEntry
from execubench.workloads.base import NotApplicableError
from execubench.workloads.tensor import Signature, TensorTask

MAX_INPUT_BYTES = 1024 * MIB
NUMPY_TYPES = ("bool", "uint8", "int8", "int16", "int32", "int64", "float16", "float32", "float64")


def chosen_method(program: Program, name: str | None) -> Method:
    name = name or ("forward" if "forward" in program.methods else next(iter(program.methods), ""))
    if name not in program.methods:
        hint = choices_hint(name, program.methods) if program.methods else "It holds only constants."
        raise ExecubenchError(f"The model has no method {name!r} to run. {hint}")
    return program.methods[name]


def input_file(sha256: str) -> Path:
    return cache_dir("inputs") / f"{sha256}.bin"


def tensor_task(program: Program, entry: ModelEntry, seed: int) -> TensorTask:
    method = chosen_method(program, entry.method)
    for index, value in enumerate(method.inputs):
        if (
            value.dtype not in (*NUMPY_TYPES, "bfloat16")
            or value.dynamism == "unbounded"
            or value.bytes > MAX_INPUT_BYTES
        ):
            raise NotApplicableError(
                f"Input {index} of {method.name} is {value}. Only tensors of a plain type and up to 1 GiB can be given."
            )
    if entry.inputs and len(entry.inputs) != len(method.inputs):
        listed = ", ".join(map(str, method.inputs))
        raise ExecubenchError(f"{method.name} takes {len(method.inputs)} inputs ({listed}). Give a file for each.")
    random = np.random.RandomState(seed % 2**32)  # Its stream is frozen, so any numpy repeats it.
    given = [
        _from_file(Path(name).expanduser(), value)
        for name, value in zip(entry.inputs or (), method.inputs, strict=False)
    ]
    inputs = [
        _kept(data, value)
        for data, value in zip(given or (_seeded(v, random) for v in method.inputs), method.inputs, strict=True)
    ]
    outputs = [Signature(value.dtype, value.shape) if value.dtype else None for value in method.outputs]
    return TensorTask(method.name, inputs, outputs, "the user's files" if given else f"seeded with {seed}")


def _seeded(value: Value, random: np.random.RandomState) -> bytes:
    """Whole numbers are 0 or 1, which is valid as an index, a position or a mask."""
    count, dtype = math.prod(value.shape), str(value.dtype)
    if dtype == "bfloat16":
        return (random.standard_normal(count).astype(np.float32).view(np.uint32) >> 16).astype(np.uint16).tobytes()
    drawn = random.standard_normal(count) if "float" in dtype else random.randint(2, size=count, dtype=np.int64)
    return drawn.astype(dtype).tobytes()


def _from_file(path: Path, value: Value) -> bytes:
    if not path.is_file():
        raise ExecubenchError(f"{path} is not a file. Check the path of the input.")
    if path.suffix.lower() != ".npy":
        if (size := path.stat().st_size) != value.bytes:
            raise ExecubenchError(f"{path.name} has {size:,} bytes, and the input {value} takes {value.bytes:,}.")
        return path.read_bytes()
    try:
        array = np.load(path, mmap_mode="r", allow_pickle=False)
        found = (array.dtype.name, array.shape)
    except (ValueError, OSError, EOFError, AttributeError):
        raise ExecubenchError(f"{path.name} is no array as numpy.save writes it. Save it again.") from None
    if found != (value.dtype, value.shape):
        raise ExecubenchError(f"{path.name} holds {found[0]}{list(found[1])}, and the input is {value}. Convert it.")
    return np.asarray(array, dtype=array.dtype.newbyteorder("<")).tobytes()


def _kept(data: bytes, value: Value) -> Signature:
    path = input_file(sha256 := hashlib.sha256(data).hexdigest())
    if not path.exists() or sha256_file(path) != sha256:
        with replacing(path) as draft:
            draft.write_bytes(data)
    return Signature(str(value.dtype), value.shape, sha256)
