"""How an arm is spelled: `1.5.1`, `app.apk`, `build/llama_main`, `other.pte`, or `runner=build,env.NAME=1`."""

import re
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from execubench.errors import ExecubenchError, choices_hint
from execubench.models.inventory import first_problem
from execubench.schemas.comparison import Arm

VERSION = re.compile(r"v?([0-9]+\.[0-9]+\.[0-9]+\S*)")
KEYS = ("runtime", "runner", "apk", "threads", "model")


def parse_arm(text: str) -> Arm:
    values: dict[str, Any] = {"env": {}}
    for part in [text] if Path(text).exists() else re.split(r",(?=\s*[\w.]+=)", text):
        key, value = _keyed(part.strip())
        if key.startswith("env."):
            values["env"][key[4:]] = value
        else:
            is_path = key in ("runner", "apk", "model") and Path(value).expanduser().exists()
            values[key] = str(Path(value).expanduser().absolute()) if is_path else value
    try:
        return Arm.model_validate(values)
    except ValidationError as error:
        raise ExecubenchError(f"The arm {text!r} is wrong at {first_problem(error)}.") from None


def _keyed(part: str) -> tuple[str, str]:
    path = Path(part).expanduser()
    if not path.exists() and (pair := re.fullmatch(r"([\w.]+)=(.*)", part, re.DOTALL)):
        if pair[1].lower().startswith("env."):
            return f"env.{pair[1][4:]}", pair[2]
        if pair[1].lower() not in KEYS:
            raise ExecubenchError(f"An arm has no key {pair[1]!r}. {choices_hint(pair[1], [*KEYS, 'env.NAME'])}")
        return pair[1].lower(), pair[2]
    if path.suffix.lower() == ".apk":
        return "apk", part
    if path.suffix.lower() == ".pte" or (path.is_dir() and any(path.glob("*.pte"))):
        return "model", part
    if version := VERSION.fullmatch(part):
        return "runtime", version[1]
    if part and path.exists():
        return "runner", part
    raise ExecubenchError(f"The arm {part!r} is no version and no file. Write it as 1.5.1, a path, or threads=4.")


def arm_label(arm: Arm) -> str:
    """Without folders, which belong to one machine, except the last of a runner's."""
    parts = [
        arm.runtime and f"ExecuTorch {arm.runtime}",
        arm.runner and "/".join(Path(arm.runner).parts[-1 if Path(arm.runner).is_dir() else -2 :]),
        *(f"{name}={value}" for name, value in arm.env.items()),
        *(Path(path).name for path in (arm.apk, arm.model) if path),
        arm.threads and f"{arm.threads} thread{'s' * (arm.threads > 1)}",
    ]
    return ", ".join(map(str, filter(None, parts))) or "the defaults"
