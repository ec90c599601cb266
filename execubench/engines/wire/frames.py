"""The bytes of the runner protocol, which protocol.md describes. The Python worker imports this too."""

import json
import os
import re
import struct
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

from execubench.pte.llm import Convention

ANNOUNCEMENT = "execubench-runner 1"
"""The start of a runner's one line of output. The number is the protocol's version."""
ADDRESS = re.compile(ANNOUNCEMENT + r" port=([0-9]{1,5}) key=([0-9a-f]{32})")
REQUEST_HEADER = struct.Struct("<I")
"""The size of the request."""
REPLY_HEADER = struct.Struct("<IQ")
"""The sizes of the JSON object and of the payload after it."""
MAX_REQUEST_BYTES = 16 * 2**20

Field = int | float | str | Sequence[str]
"""A list repeats its name."""


def encode_request(command: str, fields: Mapping[str, Field]) -> bytes:
    words = [command]
    for name, field in fields.items():
        values = [field] if isinstance(field, int | float | str) else field
        words += [f"{name}={value}" for value in values]
    body = b"".join(os.fsencode(word) + b"\0" for word in words)
    return REQUEST_HEADER.pack(len(body)) + body


def decode_request(body: bytes) -> tuple[str, dict[str, list[str]]]:
    """Return the command, and the values of each field."""
    command, *words = os.fsdecode(body).removesuffix("\0").split("\0")
    fields = defaultdict(list)
    for word in words:
        name, _, value = word.partition("=")
        fields[name].append(value)
    return command, fields


def encode_reply(values: Mapping[str, Any], payload: bytes = b"") -> bytes:
    text = json.dumps(values).encode()
    return REPLY_HEADER.pack(len(text), len(payload)) + text + payload


def joined(numbers: Sequence[int]) -> str:
    """Return integers as one field."""
    return ",".join(map(str, numbers))


def convention_fields(convention: Convention) -> dict[str, Field]:
    """Return the fields that tell a runner how to call a model."""
    return {
        "window": convention.window,
        "chunk": convention.chunk,
        "cache": convention.cache,
        "each_position": int(convention.positions == "each"),
        "padded": int(convention.padded),
        "selects_logits": int(convention.selects_logits),
        "logit_scale": convention.logit_scale,
        "logit_zero_point": convention.logit_zero_point,
        "has_prefill": 1 if convention.has_own_prefill else [],
        "embedding_method": 1 if convention.takes_embeddings else [],
        "encoder_method": 2 if convention.encoder else [],
    }
