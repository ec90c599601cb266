"""An image file as a model's input."""

from pathlib import Path

import numpy as np
from PIL import Image, ImageOps

from execubench.errors import ExecubenchError
from execubench.models.arrays import Array
from execubench.models.interface import FLOATS, ImageLayout, Input, image_layout
from execubench.schemas.plan import Preprocess

FORMATS = ("JPEG", "PNG", "WEBP", "BMP", "GIF", "TIFF", "PPM", "AVIF")
IMAGE_SUFFIXES = tuple(f".{each}" for each in "avif bmp gif jfif jpe jpeg jpg pgm png ppm tif tiff webp".split())  # noqa: SIM905
MAX_PIXELS = 80_000_000
IMAGE_MODES = {1: "L", 3: "RGB"}
PREPROCESS_EXAMPLE = "preprocess: {resize: 256, mean: [0.485, 0.456, 0.406], std: [0.229, 0.224, 0.225]}"


def takes_an_image(wanted: Input) -> bool:
    value = wanted.value
    is_one = len(value.shape) == 3 or value.shape[:1] == (1,) or value.dynamism == "bounded"
    return bool(image_layout(value) and is_one and (_is_normalised(wanted) or value.dtype == "uint8"))


def image_input(path: Path, wanted: Input, preprocess: Preprocess | None) -> Array:
    """Return an image in the shape of an input."""
    layout = image_layout(wanted.value)
    if not (layout and takes_an_image(wanted)):
        raise ExecubenchError(f"The input {wanted.value} is not one image with 1 or 3 channels. Give it .npy files.")
    if preprocess is None:
        raise ExecubenchError(
            f"{path.name} is an image. Give the model its preprocessing in a plan, as in {PREPROCESS_EXAMPLE}."
        )
    image = _fitted(open_image(path, IMAGE_MODES[layout.channels]), layout.width, layout.height, preprocess)
    pixels = np.asarray(image).reshape(layout.height, layout.width, layout.channels)
    array = from_pixels(pixels[:, :, ::-1] if preprocess.channels == "bgr" else pixels, wanted, layout, preprocess)
    return array[None] if len(wanted.value.shape) == 4 else array


def from_pixels(pixels: Array, wanted: Input, layout: ImageLayout, preprocess: Preprocess) -> Array:
    """Normalise pixels whose last axis is that of the channels, and move that to where the input has it."""
    if {len(preprocess.mean), len(preprocess.std)} - {1, layout.channels}:
        raise ExecubenchError(
            f"The input has {layout.channels} channels. Give mean and std one value, or one for each."
        )
    if _is_normalised(wanted):
        pixels = (pixels * preprocess.scale - preprocess.mean) / preprocess.std
        pixels = pixels if wanted.value.dtype == "float64" else pixels.astype(np.float32)
    elif preprocess.model_dump(exclude_defaults=True).keys() & {"scale", "mean", "std"}:
        raise ExecubenchError("The input is uint8, so it takes pixels as they are. Leave out scale, mean and std.")
    return np.moveaxis(pixels, -1, -3) if layout.channels_first else pixels


def _is_normalised(wanted: Input) -> bool:
    return wanted.value.dtype in FLOATS or wanted.quantization is not None


def open_image(path: Path, mode: str) -> Image.Image:
    """Read an image, turned as its camera was."""
    try:
        with Image.open(path, formats=FORMATS) as image:
            if image.width * image.height > MAX_PIXELS:
                raise Image.DecompressionBombError
            if image.mode.startswith(("I", "F")):
                raise ExecubenchError(f"{path.name} has more than 8 bits a channel. Convert it, or give a .npy file.")
            if image.format != "MPO" and getattr(image, "is_animated", False):  # A phone's JPEG may carry a depth map.
                raise ExecubenchError(f"{path.name} holds several images. Save each as a file of its own.")
            return ImageOps.exif_transpose(image).convert(mode)
    except Image.DecompressionBombError:
        raise ExecubenchError(f"{path.name} has over {MAX_PIXELS:,} pixels. Scale it down.") from None
    except (OSError, ValueError, SyntaxError, EOFError):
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
