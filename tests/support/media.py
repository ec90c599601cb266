"""The tiny models that see or hear, with what their real processors and transformers gave."""

import json

from execubench.models.media.parts import media_part
from execubench.models.resolve import resolve_model
from execubench.schemas.plan import ModelEntry
from tests.support import MEDIA

FAMILIES = ("gemma3", "gemma3_deep", "smolvlm", "llava", "llava_executorch", "voxtral")
SMOLVLM = MEDIA / "smolvlm/model.pte"
VOXTRAL = MEDIA / "voxtral/model.pte"
SPEED = {"name": "speed", "prompt_tokens": [32], "steps": [4], "rows": 2}


def resolved(folder, **settings):
    return resolve_model(ModelEntry(model=str(MEDIA / folder / "model.pte"), **settings), None)


def expected(folder):
    return json.loads((MEDIA / folder / "cases.json").read_text())


def prepared(messages, processor):
    def part(each):
        return media_part(MEDIA / each["path"], processor) if "path" in each else each

    return [each | {"content": list(map(part, each["content"]))} for each in messages]
