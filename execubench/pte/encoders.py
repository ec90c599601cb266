"""The methods of an LLM that sees or hears, under the names that exporters have given them."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from execubench.pte.method import Method
from execubench.pte.program import Program

Modality = Literal["image", "audio"]
MODALITIES: tuple[Modality, ...] = ("image", "audio")
DECODERS = ("text_decoder", "text_model")
EMBEDDINGS = ("token_embedding", "token_embeddings")
ENCODERS: dict[str, Modality] = {"vision_encoder": "image", "image_encoder": "image", "audio_encoder": "audio"}
NOUNS = {"image": "picture", "audio": "clip"}


@dataclass(frozen=True)
class Encoder:
    """It turns a picture or a clip into rows that take the place of tokens' embeddings."""

    method: str
    modality: Modality
    dtype: str
    shape: tuple[int, ...]
    """Of its input. Where that is dynamic, the largest."""
    is_dynamic: bool
    rows: int
    """For the largest input."""
    token: int | None
    """The one that stands for a row, if the file states it."""

    def __str__(self) -> str:
        most = "up to " if self.is_dynamic and self.modality == "audio" else ""
        return f"a {NOUNS[self.modality]} as {most}{self.rows:,} tokens"


def first_of(program: Program, names: Sequence[str]) -> Method | None:
    return next((program.methods[name] for name in names if name in program.methods), None)


def encoder_of(program: Program, method: Method, width: int) -> Encoder | None:
    """Describe an encoder. None unless it takes one picture or spectrogram, and gives rows of this width."""
    if len(method.inputs) != 1 or not method.outputs or method.outputs[0].shape[-1:] != (width,):
        return None
    taken, given = method.inputs[0], method.outputs[0].shape
    modality = ENCODERS[method.name]
    is_float = "float" in str(taken.dtype)
    if modality == "image":
        fits = taken.shape[-3:-2] == (3,) and set(taken.shape[:-3]) <= {1} and (is_float or taken.dtype == "uint8")
    else:
        fits = len(taken.shape) == 3 and is_float
    if not (fits and len(given) > 1 and set(given[:-2]) <= {1}):
        return None
    token = program.number("vision_token_id" if modality == "image" else "audio_token_id")
    return Encoder(method.name, modality, str(taken.dtype), taken.shape, taken.dynamism != "static", given[-2], token)
