"""Pictures and a clip that execubench makes itself, so that they need no download and no licence."""

from collections.abc import Callable
from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw, ImageFont

from execubench.common.files import replacing
from execubench.common.locations import cache_dir

SIDE = 512
MIDDLE = (96, 96, 416, 416)
CLIP_SECONDS = 10
SAMPLE_RATE = 16_000


def _writing(text: str, size: int) -> Callable[[ImageDraw.ImageDraw], object]:
    return lambda pen: pen.text((SIDE / 2, SIDE / 2), text, "black", ImageFont.load_default(size), "mm")


def _two_circles(pen: ImageDraw.ImageDraw) -> None:
    for left in (46, 286):
        pen.ellipse((left, 166, left + 180, 346), "black")


DRAWINGS: dict[str, Callable[[ImageDraw.ImageDraw], object]] = {
    "red-circle": lambda pen: pen.ellipse(MIDDLE, "red"),
    "blue-square": lambda pen: pen.rectangle(MIDDLE, "blue"),
    "green-triangle": lambda pen: pen.polygon([(256, 80), (64, 420), (448, 420)], "green"),
    "two-circles": _two_circles,
    "number": _writing("42", 300),
    "word": _writing("STOP", 170),
}


def drawing(name: str) -> Path:
    picture = Image.new("RGB", (SIDE, SIDE), "white")
    DRAWINGS[name](ImageDraw.Draw(picture))
    file = cache_dir("samples") / f"{name}.png"
    with replacing(file) as draft:
        picture.save(draft, "PNG")
    return file


def rising_tone() -> Path:
    import soundfile

    seconds = np.arange(CLIP_SECONDS * SAMPLE_RATE) / SAMPLE_RATE
    file = cache_dir("samples") / "tone.wav"
    with replacing(file) as draft:
        soundfile.write(draft, 0.3 * np.sin(2 * np.pi * (200 + 40 * seconds) * seconds), SAMPLE_RATE, format="WAV")
    return file


def sample(modality: str) -> Path:
    return drawing("red-circle") if modality == "image" else rising_tone()
