"""An image file as a method's input, by the preprocessing that the plan states."""

from pathlib import Path

import numpy as np
from PIL import Image, ImageOps

from execubench.errors import ExecubenchError
from execubench.models.arrays import Array
from execubench.pte.values import Value
from execubench.schemas.plan import Preprocess

SUFFIXES = (".bmp", ".jpeg", ".jpg", ".png", ".webp")
MAX_PIXELS = 80_000_000
MODES = {1: "L", 3: "RGB"}
EXAMPLE = "preprocess: {resize: 256, mean: [0.485, 0.456, 0.406], std: [0.229, 0.224, 0.225]}"


def is_image(path: Path) -> bool:
    return path.suffix.lower() in SUFFIXES


def image_input(path: Path, value: Value, preprocess: Preprocess | None) -> Array:
    """Return an image in the type and shape of an input."""
    if preprocess is None:
        raise ExecubenchError(f"{path.name} is an image. Give the model its preprocessing in a plan, as in {EXAMPLE}.")
    is_channels_first, channels, height, width = _layout(value)
    if {len(preprocess.mean), len(preprocess.std)} - {1, channels}:
        raise ExecubenchError(f"The input has {channels} channels. Give mean and std one value, or one for each.")
    image = _fitted(_open(path, MODES[channels]), width, height, preprocess)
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


def _layout(value: Value) -> tuple[bool, int, int, int]:
    """Return whether the channels come first, and then their number, the height and the width."""
    shape = value.shape[1:] if value.shape[:1] == (1,) and len(value.shape) == 4 else value.shape
    if len(shape) == 3 and value.dtype in ("float16", "float32", "float64", "uint8"):
        if shape[0] in MODES:
            return True, shape[0], shape[1], shape[2]
        if shape[2] in MODES:
            return False, shape[2], shape[0], shape[1]
    raise ExecubenchError(f"The input {value} is not one image with 1 or 3 channels. Give it .npy files.")


def _open(path: Path, mode: str) -> Image.Image:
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
