"""Inputs for a method that was given none, at its bounds or at a smaller size."""

import operator
from collections.abc import Sequence

import numpy as np

from execubench.errors import ExecubenchError
from execubench.models.arrays import NUMPY_TYPES, Array, bits_type, code_range
from execubench.models.images import from_pixels
from execubench.models.interface import FLOATS, NARROW, Input, Interface, image_layout, without_ones
from execubench.schemas.plan import Preprocess
from execubench.schemas.workload import Seeded

Shape = tuple[int, ...]

# In each 8-bit float, the bytes below this are finite and less than 1.
SMALL_FLOAT8 = 0x38


def content_of(wanted: Input, has_state: bool, preprocess: Preprocess | None) -> Seeded:
    """Say what an input is seeded with.

    0 and 1 are valid as any index, so whole numbers of unknown use get those. So does what may be a position in a
    method's own cache.
    """
    dtype = str(wanted.value.dtype)
    if wanted.role == "mask":
        return "mask"
    if wanted.table_rows and (wanted.role == "tokens" or not has_state):
        return "ids"
    if wanted.role == "image" and (preprocess if dtype in FLOATS else dtype in ("uint8", "int32", "int64")):
        return "range" if wanted.quantization else "pixels"
    if dtype in NARROW or wanted.quantization:
        return "range"
    return "normal" if dtype.startswith(("float", "bfloat", "complex")) else "0 or 1"


def seeded_array(
    wanted: Input, content: Seeded, shape: Shape, random: np.random.RandomState, preprocess: Preprocess | None
) -> Array:
    """Make an input's array. The same draws serve every float type, so that two exports get the same numbers."""
    dtype = str(wanted.value.dtype)
    if content == "mask":
        return np.ones(shape, np.int64)
    if content == "ids":
        rows = min(wanted.table_rows or 1, np.iinfo(dtype).max + 1) if dtype in NARROW else wanted.table_rows
        return np.asarray(random.randint(rows or 1, size=shape, dtype=np.int64))
    if content == "pixels" and dtype in FLOATS:
        layout = image_layout(wanted.value)
        assert layout and preprocess
        pixels = random.randint(256, size=shape, dtype=np.uint8)
        return from_pixels(np.moveaxis(pixels, -3, -1) if layout.channels_first else pixels, wanted, layout, preprocess)
    if content in ("pixels", "range"):
        lowest, highest = (0, 255) if content == "pixels" else code_range(dtype, wanted.quantization)
        return np.asarray(random.randint(lowest, highest + 1, size=shape, dtype=np.int64)).astype(dtype)
    if dtype in FLOATS:
        return np.asarray(random.standard_normal(shape), np.float32)
    if dtype.startswith("float8"):
        return np.asarray(random.randint(SMALL_FLOAT8, size=shape, dtype=np.uint8))
    if dtype.startswith("complex"):
        whole = np.dtype(dtype if dtype in NUMPY_TYPES else bits_type(dtype))
        return random.standard_normal((*shape, 2)).astype(f"<f{whole.itemsize // 2}").view(whole).reshape(shape)
    values = np.asarray(random.randint(2, size=shape, dtype=np.int64))
    return values if dtype in NUMPY_TYPES else values.astype(bits_type(dtype))


def shapes_at(interface: Interface, size: str | None) -> list[Shape]:
    """Return the shape of each tensor input. ``size`` is that of the first dynamic one, as in 1x64, or just 64.

    A file does not say which axes are dynamic, or which belong together. An axis of another dynamic input follows the
    axis that has the same bound.
    """
    values = [each.value for each in interface.tensors]
    if size is None:
        return [value.shape for value in values]
    first = next((value for value in values if value.dynamism == "bounded"), None)
    if first is None:
        listed = ", ".join(map(str, values))
        raise ExecubenchError(f"No input of {interface.method} is dynamic ({listed}). Leave out the size.")
    shape = tuple(map(int, size.split("x")))
    if len(shape) == 1 and len(without_ones(first.shape)) == 1:
        shape = tuple(1 if bound == 1 else shape[0] for bound in first.shape)
    if len(shape) != len(first.shape) or any(map(operator.gt, shape, first.shape)):
        largest = "x".join(map(str, first.shape))
        raise ExecubenchError(f"The size {size} does not fit the input {first}. Give one such as {largest}.")
    return [
        _following(value.shape, first.shape, shape) if value.dynamism == "bounded" else value.shape for value in values
    ]


def _following(bounds: Shape, first_bounds: Shape, first_shape: Sequence[int]) -> Shape:
    """Match axes by their bounds, each at most once, from the last on."""
    unmatched = list(zip(first_bounds, first_shape, strict=True))[::-1]
    by_bound = dict(unmatched)
    shape = []
    for bound in reversed(bounds):
        at = next((at for at, (other, _) in enumerate(unmatched) if other == bound), None)
        shape.append(by_bound.get(bound, bound) if at is None else unmatched.pop(at)[1])
    return tuple(reversed(shape))
