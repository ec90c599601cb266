"""How a model takes a picture or a clip, as its checkpoint's processor files say."""

import json
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

from execubench.common.files import MIB, read_user_text
from execubench.errors import ExecubenchError
from execubench.models.chat_template import ChatTemplate, MediaMarks
from execubench.pte.encoders import Encoder

if TYPE_CHECKING:  # `inspect` imports this module, and loads no tokenizer.
    from execubench.models.tokenizer import Tokenizer

FILES = ("preprocessor_config.json", "processor_config.json")
MAX_FILE_BYTES = MIB
KNOWN = "Gemma 3, SmolVLM, LLaVA and Voxtral"
# Pillow's codes, which the files use.
LANCZOS, BILINEAR, BICUBIC = 1, 2, 3
CLIP_MEAN = (0.48145466, 0.4578275, 0.40821073)
CLIP_STD = (0.26862954, 0.26130258, 0.27577711)
WHISPER = {"sampling_rate": 16_000, "hop_length": 160, "n_fft": 400}
TRANSCRIBE = "[TRANSCRIBE]"
# Voxtral's checkpoint has no template: its format is in Mistral's library.
VOXTRAL_TEMPLATE = ChatTemplate(
    "<s>{% for message in messages %}{% set said %}{% if message.content is string %}{{ message.content }}{% else %}"
    "{% for part in message.content %}{{ '[AUDIO]' if part.type == 'audio' else part.text }}{% endfor %}{% endif %}"
    "{% endset %}{% if message.role == 'system' %}[SYSTEM_PROMPT]{{ said }}[/SYSTEM_PROMPT]"
    "{% elif message.role == 'user' %}[INST]{{ said }}[/INST]"
    "{% elif message.role == 'assistant' %}{{ said.rstrip(' ') }}</s>"
    "{% else %}{{ raise_exception('Voxtral takes only system, user and assistant messages') }}{% endif %}"
    "{% if message.transcribe %}lang:{{ message.transcribe }}" + TRANSCRIBE + "{% endif %}{% endfor %}",
    {"eos_token": "</s>"},
)

Settings = Mapping[str, Any]


@dataclass(frozen=True)
class Pictures:
    fit: Literal["stretch", "crop"]
    first_edge: int | None
    """To crop, the shorter side is scaled to this. Before it is stretched, the longer side is, if this is set."""
    resample: int
    scale: float
    mean: tuple[float, ...]
    std: tuple[float, ...]


@dataclass(frozen=True)
class Processor:
    encoder: Encoder
    marks: MediaMarks
    pictures: Pictures | None = None
    """None for sound."""

    @property
    def template(self) -> ChatTemplate | None:
        """That of a family whose checkpoints have none."""
        return None if self.pictures else VOXTRAL_TEMPLATE


def read_processor(find: Callable[[str], Path | None], encoder: Encoder, tokenizer: "Tokenizer") -> Processor:
    """Read the processor's files, and check them against the encoder and the tokenizer."""
    settings: dict[str, Any] = {}
    for file in filter(None, map(find, FILES)):
        settings |= _settings_in(file)
    if not settings:
        raise ExecubenchError(f"No {' or '.join(FILES)} lies beside it. Copy those of its checkpoint there.")
    name = str(settings.get("processor_class", "not named"))
    if name not in FAMILIES:
        raise ExecubenchError(f"Its processor is {name:.60}, and execubench knows those of {KNOWN}.")
    try:
        processor = FAMILIES[name](settings, encoder)
    except (KeyError, TypeError, ValueError) as error:
        raise ExecubenchError(f"The files of its {name} can't be read ({error}). Copy them again.") from None
    if (processor.pictures is None) != (encoder.modality == "audio"):
        raise ExecubenchError(f"A {name} does not go with its `{encoder.method}`. Copy its own checkpoint's files.")
    for token in processor.marks.tokens:
        if tokenizer.token_id(token) is None:
            raise ExecubenchError(f"{tokenizer.name} lacks {token}, which a {name} writes. Use the checkpoint's own.")
    if encoder.token not in (None, tokenizer.token_id(processor.marks.row)):
        raise ExecubenchError(f"Its token {encoder.token} is not {processor.marks.row}. Use its own tokenizer.")
    return processor


def _settings_in(file: Path) -> dict[str, Any]:
    """transformers 5 keeps the settings for pictures or sound inside the processor's."""
    try:
        found = json.loads(read_user_text(file, MAX_FILE_BYTES))
        return dict(found.get("image_processor", {}) | found.get("feature_extractor", {}) | found)
    except (ValueError, TypeError, AttributeError, RecursionError):
        raise ExecubenchError(f"Its {file.name} is no JSON object. Copy it again from the checkpoint.") from None


def _gemma3(settings: Settings, encoder: Encoder) -> Processor:
    _refuse(settings, "do_pan_and_scan")
    _require_equal("image_seq_length", settings.get("image_seq_length", encoder.rows), encoder.rows)
    _require_size(settings["size"], encoder)
    marks = MediaMarks(
        "<start_of_image>", ("\n\n", "<start_of_image>"), "<image_soft_token>", ("<end_of_image>", "\n\n")
    )
    return Processor(encoder, marks, _pictures(settings, BILINEAR))


def _smolvlm(settings: Settings, encoder: Encoder) -> Processor:
    """An export takes the whole picture, and no tiles of it."""
    _require_equal("image_seq_len", settings.get("image_seq_len", encoder.rows), encoder.rows)
    _require_size(settings["max_image_size"]["longest_edge"], encoder)
    around = "<fake_token_around_image>"
    first_edge = int(settings["size"]["longest_edge"]) if settings.get("do_resize", True) else None
    pictures = replace(_pictures(settings, LANCZOS), first_edge=first_edge)
    return Processor(encoder, MediaMarks("<image>", (around, "<global-img>"), "<image>", (around,)), pictures)


def _llava(settings: Settings, encoder: Encoder) -> Processor:
    _refuse(settings, "do_pad")
    _require_size(settings["crop_size"], encoder)
    size = settings["size"]
    edge = int(size if isinstance(size, int) else size["shortest_edge"])
    pictures = _pictures({"image_mean": CLIP_MEAN, "image_std": CLIP_STD, **settings}, BICUBIC)
    return Processor(encoder, MediaMarks("<image>", (), "<image>", ()), replace(pictures, fit="crop", first_edge=edge))


def _voxtral(settings: Settings, encoder: Encoder) -> Processor:
    for name, usual in WHISPER.items():
        _require_equal(name, settings.get(name, usual), usual)
    _require_equal("feature_size", settings["feature_size"], encoder.shape[-2])
    return Processor(encoder, MediaMarks("[AUDIO]", ("[BEGIN_AUDIO]",), "[AUDIO]", ()))


FAMILIES = {
    "Gemma3Processor": _gemma3,
    "Idefics3Processor": _smolvlm,
    "SmolVLMProcessor": _smolvlm,
    "LlavaProcessor": _llava,
    "VoxtralProcessor": _voxtral,
}


def _pictures(settings: Settings, resample: int) -> Pictures:
    def channels(name: str, if_off: float) -> tuple[float, ...]:
        given = settings.get(name, 0.5) if settings.get("do_normalize", True) else if_off
        red, green, blue = map(float, [given] * 3 if isinstance(given, int | float) else given)
        return red, green, blue

    resample = settings.get("resample", resample)
    if resample not in range(6) or 0 in channels("image_std", 1):
        raise ValueError("resample is unknown, or image_std is 0")
    scale = float(settings.get("rescale_factor", 1 / 255)) if settings.get("do_rescale", True) else 1
    return Pictures("stretch", None, resample, scale, channels("image_mean", 0), channels("image_std", 1))


def _refuse(settings: Settings, switch: str) -> None:
    if settings.get(switch):
        raise ExecubenchError(f"Its processor has {switch} on, which execubench does not do. Switch it off.")


def _require_size(size: int | Mapping[str, int], encoder: Encoder) -> None:
    stated = (size, size) if isinstance(size, int) else (size["height"], size["width"])
    _require_equal("a picture's size", stated, encoder.shape[-2:])


def _require_equal(name: str, stated: object, needed: object) -> None:
    if stated != needed:
        raise ExecubenchError(
            f"Its processor gives {name} as {stated}, where {needed} is needed. Copy its own checkpoint's files."
        )
