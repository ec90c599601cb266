"""The messages of a chat request, with OpenAI's content parts. No address is ever fetched."""

import base64
import binascii
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import BaseModel, ConfigDict, Field, TypeAdapter, ValidationError

from execubench.errors import ExecubenchError
from execubench.models.files import ModelFiles
from execubench.pte.encoders import NOUNS, Modality
from execubench.schemas.base import Count, Positive, Sha256

ARGUMENTS = TypeAdapter(dict[str, Any])
MAX_INLINE_FILES = 256
Part = dict[str, Any]


class TextPart(BaseModel):
    type: Literal["text"]
    text: str


class ImageUrl(BaseModel):
    url: str


class ImagePart(BaseModel):
    type: Literal["image_url"]
    image_url: ImageUrl


class InputAudio(BaseModel):
    data: str


class AudioPart(BaseModel):
    type: Literal["input_audio"]
    input_audio: InputAudio


class KnownTensor(BaseModel):
    shape: list[Count]
    sha256: Sha256


class PreparedPart(BaseModel):
    """A job's picture or clip, whose tensor was made while planning."""

    type: Modality
    rows: Annotated[Positive, Field(le=2**20)]
    tensor: KnownTensor


MediaPart = ImagePart | AudioPart | PreparedPart


class Message(BaseModel):
    model_config = ConfigDict(extra="allow")

    role: Literal["system", "developer", "user", "assistant", "tool", "ipython"]
    content: str | list[Annotated[TextPart | MediaPart, Field(discriminator="type")]] | None = None

    def for_template(self, prepare: Callable[[MediaPart], Part]) -> dict[str, Any]:
        content: str | list[Part]
        if not isinstance(self.content, list):
            content = self.content or ""
        else:
            content = [each.model_dump() if isinstance(each, TextPart) else prepare(each) for each in self.content]
            if all(each["type"] == "text" for each in content):
                content = "".join(each["text"] for each in content)
        extra = {key: value for key, value in (self.model_extra or {}).items() if value is not None}
        if isinstance(extra.get("tool_calls"), list):
            extra["tool_calls"] = list(map(_with_decoded_arguments, extra["tool_calls"]))
        return {"role": "system" if self.role == "developer" else self.role, "content": content, **extra}


def _with_decoded_arguments(call: Any) -> Any:
    """OpenAI's API has a call's arguments as JSON text, and chat templates take an object."""
    function = call.get("function") if isinstance(call, dict) else None
    if not (isinstance(function, dict) and isinstance(function.get("arguments"), str)):
        return call
    try:
        arguments = ARGUMENTS.validate_json(function["arguments"].strip() or "{}")
    except ValidationError:
        raise ExecubenchError("A tool call's `arguments` must be a JSON object, or its text.") from None
    return {**call, "function": {**function, "arguments": arguments}}


class MediaShelf:
    """The tensors of pictures and clips that are on the device."""

    def __init__(self, files: ModelFiles, stage: Callable[[Path, str], str], folder: Path) -> None:
        self._files = files
        self._stage = stage
        self._folder = folder
        self._inline_files: dict[Path, None] = {}
        self.paths = {sha256: stage(file, sha256) for sha256, file in files.inputs.items()}

    def prepare(self, part: MediaPart) -> Part:
        if isinstance(part, PreparedPart):
            self._files.require_processor(part.type)
            if part.tensor.sha256 not in self.paths:
                raise ExecubenchError("The server has no such tensor. Send an image_url or an input_audio part.")
            return part.model_dump()
        if isinstance(part, AudioPart):
            return self._inline("audio", part.input_audio.data)
        head, _, data = part.image_url.url.partition(",")
        if not (head.lower().startswith("data:") and head.lower().endswith(";base64")):
            raise ExecubenchError("The server fetches no address. Send the picture as data:image/png;base64,...")
        return self._inline("image", data)

    def _inline(self, modality: Modality, data: str) -> Part:
        from execubench.models.media.parts import media_part  # A test host has no numpy.

        processor = self._files.require_processor(modality)
        with tempfile.TemporaryDirectory(dir=self._folder) as name:
            file = Path(name, f"The {NOUNS[modality]}")
            try:
                file.write_bytes(base64.b64decode("".join(data.split()), validate=True))
                part = media_part(file, processor, self._folder)
            except (binascii.Error, UnicodeError):
                raise ExecubenchError(f"{file.name} is not in base64. Encode it again.") from None
            except ExecubenchError as error:
                raise ExecubenchError(str(error).replace(str(file), file.name)) from None
        sha256 = part["tensor"]["sha256"]
        tensor = self._folder / f"{sha256}.bin"
        self.paths[sha256] = self._stage(tensor, sha256)
        self._inline_files[tensor] = self._inline_files.pop(tensor, None)
        if len(self._inline_files) > MAX_INLINE_FILES:
            oldest = next(iter(self._inline_files))
            del self._inline_files[oldest]
            oldest.unlink()
        if "source" in part:
            (self._folder / f"{part.pop('source')['sha256']}.bin").unlink(missing_ok=True)
        return part
