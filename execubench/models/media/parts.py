"""A picture or a clip as a part of a message: the tensor that the encoder takes, known by its hash."""

import base64
import io
import math
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from execubench.errors import ExecubenchError
from execubench.models.arrays import Array, as_bytes, kept
from execubench.models.images import MAX_PIXELS, open_image
from execubench.models.media.processor import Pictures, Processor
from execubench.models.tensor_task import Signature
from execubench.pte.encoders import Encoder

THUMBNAIL_PIXELS = 192


def media_part(file: Path, processor: Processor, folder: Path | None = None) -> dict[str, Any]:
    """Prepare a file, and keep its tensor in a folder, by default in the cache.

    `source` is what the checkpoint itself would take, where the export takes something else.
    """
    if not file.is_file():
        raise ExecubenchError(f"{file} does not exist, or is no file. Check the path.")
    encoder = processor.encoder
    part: dict[str, Any] = {"type": encoder.modality, "rows": encoder.rows}
    if processor.pictures:
        picture = open_image(file, "RGB")
        source = _normalised(_fitted(picture, processor.pictures, encoder), processor.pictures)
        values = _raw_pixels(picture, processor.pictures, encoder) if encoder.dtype == "uint8" else source
        values = values.reshape([1] * (len(encoder.shape) - 3) + list(values.shape[-3:]))
    else:
        values, part["seconds"] = _spectrogram(file, encoder)
        source = values
        part["rows"] = encoder.rows // encoder.shape[0] * len(values)

    def keep(dtype: str, array: Array) -> dict[str, Any]:
        return kept(as_bytes(dtype, array), Signature(dtype, array.shape), folder).as_data()

    part["tensor"] = keep(encoder.dtype, values)
    return part if encoder.dtype == "float32" else part | {"source": keep("float32", source)}


def thumbnail(file: Path) -> str:
    """Return a small copy of a picture, as a data URL. It has none of the file's metadata."""
    picture = open_image(file, "RGB")
    picture.thumbnail((THUMBNAIL_PIXELS, THUMBNAIL_PIXELS))
    picture.info.clear()
    picture.save(saved := io.BytesIO(), "JPEG")
    return f"data:image/jpeg;base64,{base64.b64encode(saved.getvalue()).decode()}"


def _fitted(picture: Image.Image, rules: Pictures, encoder: Encoder) -> Image.Image:
    """Scale a picture to the encoder's size, with the rounding of transformers."""
    height, width = encoder.shape[-2:]
    if rules.fit == "crop":
        size = tuple(int((rules.first_edge or 0) * side / min(picture.size)) for side in picture.size)
        left, top = (size[0] - width) // 2, (size[1] - height) // 2
        return _resized(picture, size, rules).crop((left, top, left + width, top + height))
    if longer := rules.first_edge:
        ratio = picture.width / picture.height
        shorter = int(longer / ratio if ratio >= 1 else longer * ratio)
        shorter = max(shorter + shorter % 2, 1)
        picture = _resized(picture, (longer, shorter) if ratio >= 1 else (shorter, longer), rules)
    return _resized(picture, (width, height), rules)


def _resized(picture: Image.Image, size: tuple[int, ...], rules: Pictures) -> Image.Image:
    if math.prod(size) > MAX_PIXELS:
        raise ExecubenchError(f"A picture of {picture.width} by {picture.height} pixels is too long to scale. Crop it.")
    return picture.resize((size[0], size[1]), rules.resample)


def _normalised(picture: Image.Image, rules: Pictures) -> Array:
    values: Array = (np.asarray(picture) * rules.scale - rules.mean) / rules.std
    return values.transpose(2, 0, 1)[None]


def _raw_pixels(picture: Image.Image, rules: Pictures, encoder: Encoder) -> Array:
    """Return pixels for an encoder that normalises them itself.

    One that takes any size, as ExecuTorch's LLaVA does, also pads them. Its sides must be even.
    """
    if not encoder.is_dynamic:
        return np.asarray(_fitted(picture, rules, encoder)).transpose(2, 0, 1)
    ratio = max(picture.height / encoder.shape[-2], picture.width / encoder.shape[-1])
    width, height = (max(int(side / ratio) // 2 * 2, 2) for side in picture.size)
    return np.asarray(picture.resize((width, height), Image.Resampling.BILINEAR)).transpose(2, 0, 1)


def _spectrogram(file: Path, encoder: Encoder) -> tuple[Array, float]:
    """Return a clip's spectrogram in pieces of 30 s, the last filled up with silence, and the clip's length."""
    from execubench.models.media.spectrogram import HOP_SAMPLES, SAMPLE_RATE, log_mel, read_samples  # Slow to import.

    most, bins, frames = encoder.shape
    samples = read_samples(file, most * frames)
    pieces = math.ceil(len(samples) / (frames * HOP_SAMPLES)) if encoder.is_dynamic else most
    whole = log_mel(samples, bins, pieces * frames)
    return whole.reshape(bins, pieces, frames).transpose(1, 0, 2), len(samples) / SAMPLE_RATE
