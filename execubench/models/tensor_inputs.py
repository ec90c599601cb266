"""A method's inputs as raw files: seeded from its signature, or from the user's own arrays and images."""

import hashlib
import math
import operator
from collections.abc import Iterable, Sequence
from pathlib import Path

import numpy as np
from PIL import Image, ImageOps

from execubench.common.files import MIB, replacing
from execubench.common.hashing import sha256_file
from execubench.errors import ExecubenchError, NotApplicableError
from execubench.models.arrays import NUMPY_TYPES, Array, load_arrays
from execubench.models.tensor_task import USERS_FILES, Signature, TensorTask, input_file
from execubench.pte.method import WIDTHS, Method, Value
from execubench.schemas.plan import Preprocess

MAX_INPUT_BYTES = 1024 * MIB
SCALAR_KINDS = ("int", "float", "bool", "none")
# In each 8-bit float, the bytes below this are finite and less than 1.
SMALL_FLOAT8 = 0x38

IMAGE_SUFFIXES = (".bmp", ".jpeg", ".jpg", ".png", ".webp")
MAX_PIXELS = 80_000_000
IMAGE_MODES = {1: "L", 3: "RGB"}
PREPROCESS_EXAMPLE = "preprocess: {resize: 256, mean: [0.485, 0.456, 0.406], std: [0.229, 0.224, 0.225]}"


def tensor_task(method: Method, files: Sequence[Path], seed: int, preprocess: Preprocess | None = None) -> TensorTask:
    """Return a method with a file for each of its tensors, or with seeded tensors. A scalar has the export's value."""
    for index, value in enumerate(method.inputs):
        _require_possible(method, index, value)
    tensors = [value for value in method.inputs if value.kind == "tensor"]
    if files and len(files) != len(tensors):
        listed = ", ".join(map(str, tensors))
        raise ExecubenchError(f"{method.name} takes {len(tensors)} tensor inputs ({listed}). Give a file for each.")
    random = np.random.RandomState(seed % 2**32)  # Its stream is frozen, so any numpy repeats it.
    unused = iter(files)
    inputs = []
    for value in method.inputs:
        if value.kind != "tensor":
            number = int(value.scalar) if isinstance(value.scalar, bool) else value.scalar
            inputs.append(Signature(value.kind, (), scalar="" if number is None else repr(number)))
        elif files:
            inputs.append(_from_file(next(unused), value, preprocess))
        else:
            inputs.append(kept_input(_seeded(value, random), value, value.shape))
    outputs = [Signature(value.dtype, value.shape) if value.dtype else None for value in method.outputs]
    return TensorTask(method.name, inputs, outputs, USERS_FILES if files else f"seeded with {seed}")


def _require_possible(method: Method, index: int, value: Value) -> None:
    is_possible = value.dtype in WIDTHS and value.bytes <= MAX_INPUT_BYTES and value.dynamism != "unbounded"
    if not (is_possible or value.kind in SCALAR_KINDS):
        raise NotApplicableError(
            f"Input {index} of {method.name} is {value}. Only scalars, and bounded tensors up to 1 GiB, can be given."
        )


def _seeded(value: Value, random: np.random.RandomState) -> bytes:
    """Make a random tensor. Whole numbers are 0 or 1, which is valid as an index, a position or a mask."""
    count = math.prod(value.shape)
    dtype = str(value.dtype)
    width = WIDTHS[dtype]
    if dtype == "bfloat16":
        return (random.standard_normal(count).astype(np.float32).view(np.uint32) >> 16).astype(np.uint16).tobytes()
    if dtype.startswith("float8"):
        return random.randint(SMALL_FLOAT8, size=count, dtype=np.uint8).tobytes()
    if dtype.startswith("float"):
        return random.standard_normal(count).astype(dtype).tobytes()
    if dtype.startswith("complex"):
        return random.standard_normal(2 * count).astype(f"<f{width // 2}").tobytes()
    return random.randint(2, size=count, dtype=np.int64).astype(f"<u{width}").tobytes()


def require_sound_arrays(inputs: Iterable[str]) -> None:
    """Refuse a damaged .npy file. This needs no model, so it can be done before anything is started."""
    for path in (Path(each).expanduser() for each in inputs):
        if path.suffix.lower() == ".npy" and path.is_file():
            _array_in(path)


def _array_in(path: Path) -> Array:
    arrays = load_arrays(path)
    if not arrays:
        raise ExecubenchError(f"{path.name} is no array as numpy.save writes it. Save it again.")
    return arrays[0]


def _from_file(path: Path, value: Value, preprocess: Preprocess | None) -> Signature:
    if not path.is_file():
        raise ExecubenchError(f"{path} is not a file. Check the path of the input.")
    if path.suffix.lower() in IMAGE_SUFFIXES:
        return kept_input(image_input(path, value, preprocess).tobytes(), value, value.shape)
    if path.suffix.lower() != ".npy":
        if (size := path.stat().st_size) != value.bytes:
            advice = " Save a smaller one as .npy, which holds its shape." if value.dynamism == "bounded" else ""
            raise ExecubenchError(
                f"{path.name} has {size:,} bytes, and the input {value} takes {value.bytes:,}.{advice}"
            )
        return kept_input(path.read_bytes(), value, value.shape)
    array = _array_in(path)
    dtype, shape = array.dtype.name, array.shape
    # numpy lacks some types. An array of their bits stands for them.
    expected = value.dtype if value.dtype in NUMPY_TYPES else f"uint{8 * WIDTHS[str(value.dtype)]}"
    if dtype != expected or not _fits(shape, value):
        bits = "" if expected == value.dtype else f", as {expected} with the same bits"
        raise ExecubenchError(f"{path.name} holds {dtype}{list(shape)}, and the input is {value}. Convert it{bits}.")
    return kept_input(np.asarray(array, dtype=array.dtype.newbyteorder("<")).tobytes(), value, shape)


def _fits(shape: tuple[int, ...], value: Value) -> bool:
    if value.dynamism == "static" or len(shape) != len(value.shape):
        return shape == value.shape
    return 0 not in shape and all(map(operator.le, shape, value.shape))


def kept_input(data: bytes, value: Value, shape: tuple[int, ...]) -> Signature:
    """Keep an input's bytes in the cache, where a job finds them by their hash."""
    path = input_file(sha256 := hashlib.sha256(data).hexdigest())
    if not path.exists() or sha256_file(path) != sha256:
        with replacing(path) as draft:
            draft.write_bytes(data)
    return Signature(str(value.dtype), shape, sha256, bound=None if shape == value.shape else value.shape)


def image_input(path: Path, value: Value, preprocess: Preprocess | None) -> Array:
    """Return an image in the type and shape of an input."""
    if preprocess is None:
        raise ExecubenchError(
            f"{path.name} is an image. Give the model its preprocessing in a plan, as in {PREPROCESS_EXAMPLE}."
        )
    is_channels_first, channels, height, width = _image_layout(value)
    if {len(preprocess.mean), len(preprocess.std)} - {1, channels}:
        raise ExecubenchError(f"The input has {channels} channels. Give mean and std one value, or one for each.")
    image = _fitted(_open_image(path, IMAGE_MODES[channels]), width, height, preprocess)
    pixels = np.asarray(image).reshape(height, width, channels)
    if preprocess.channels == "bgr":
        pixels = pixels[:, :, ::-1]
    if value.dtype != "uint8":
        pixels = (pixels * preprocess.scale - preprocess.mean) / preprocess.std
    elif preprocess.model_dump(exclude_defaults=True).keys() & {"scale", "mean", "std"}:
        raise ExecubenchError("The input is uint8, so it takes pixels as they are. Leave out scale, mean and std.")
    if is_channels_first:
        pixels = pixels.transpose(2, 0, 1)
    return pixels.astype(str(value.dtype)).reshape(value.shape)


def _image_layout(value: Value) -> tuple[bool, int, int, int]:
    """Return whether the channels come first, and then their number, the height and the width."""
    shape = value.shape[1:] if value.shape[:1] == (1,) and len(value.shape) == 4 else value.shape
    if len(shape) == 3 and value.dtype in ("float16", "float32", "float64", "uint8"):
        if shape[0] in IMAGE_MODES:
            return True, shape[0], shape[1], shape[2]
        if shape[2] in IMAGE_MODES:
            return False, shape[2], shape[0], shape[1]
    raise ExecubenchError(f"The input {value} is not one image with 1 or 3 channels. Give it .npy files.")


def _open_image(path: Path, mode: str) -> Image.Image:
    """Read an image, turned as its camera was."""
    try:
        with Image.open(path) as image:
            if image.width * image.height > MAX_PIXELS:
                raise Image.DecompressionBombError
            if image.mode.startswith(("I", "F")):
                raise ExecubenchError(f"{path.name} has more than 8 bits a channel. Convert it, or give a .npy file.")
            return ImageOps.exif_transpose(image).convert(mode)
    except Image.DecompressionBombError:
        raise ExecubenchError(f"{path.name} has over {MAX_PIXELS:,} pixels. Scale it down.") from None
    except (OSError, ValueError, SyntaxError):
        raise ExecubenchError(f"{path.name} is no image that can be read. Save it again as PNG or JPEG.") from None


def _fitted(image: Image.Image, width: int, height: int, preprocess: Preprocess) -> Image.Image:
    """Resize and crop, with torchvision's rounding."""
    resampling = Image.Resampling[preprocess.interpolation.upper()]
    if preprocess.resize is None:
        return image.resize((width, height), resampling)
    if preprocess.resize < max(width, height):
        raise ExecubenchError(f"resize is {preprocess.resize}, and the input is {height} by {width}. Raise it.")
    shorter = min(image.size)
    size = (preprocess.resize * image.width // shorter, preprocess.resize * image.height // shorter)
    if size[0] * size[1] > MAX_PIXELS:
        raise ExecubenchError(f"An image of {image.width} by {image.height} pixels is too long to resize. Crop it.")
    left = round((size[0] - width) / 2)
    top = round((size[1] - height) / 2)
    return image.resize(size, resampling).crop((left, top, left + width, top + height))
