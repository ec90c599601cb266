"""The options that advice can name. Each is a flag at a terminal, and a field in one of Prefect's forms.

An option is spelled when the advice is made, so advice is never a module's constant. Results that `verify` derives
again must not depend on who asked for them, so they name an option in plain words.
"""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from enum import Enum


class Option(Enum):
    """Its flag, and then the names that its field has in a flow's parameters or in a plan."""

    A = ("--a", "a", "baseline")
    AAR = ("--aar", "aar")
    ALLOW_REMOVED = ("--allow-removed", "allow_removed")
    APK = ("--apk", "apk")
    B = ("--b", "b", "candidate")
    CHAT_TEMPLATE = ("--chat-template", "chat_template")
    DATA_DIR = ("--data-dir", "data_dir")
    DESIGN = ("--design", "design")
    DEVICE = ("--device", "devices", "device")
    ENGINE = ("--engine", "engine")
    FORCE_FIT = ("--force-fit", "force_fit")
    INPUT = ("--input", "inputs")
    MAX_DEVICE_MINUTES = ("--max-device-minutes", "max_device_minutes")
    MAX_KL = ("--max-kl", "max_kl")
    METHOD = ("--method", "method")
    MIN_COSINE = ("--min-cosine", "min_cosine")
    MIN_SCORE = ("--min-score", "min_score")
    MINUTES = ("--minutes", "minutes")
    MODEL = ("--model", "models")
    PROFILE = ("--profile", "profile")
    PROMPT_TOKENS = ("--prompt-tokens", "prompt_tokens")
    REFERENCE = ("--reference", "reference")
    REINSTALL = ("--reinstall", "reinstall")
    ROWS = ("--rows", "rows")
    RUNNER = ("--runner", "runner")
    RUNTIME = ("--runtime", "runtimes", "runtime")
    SKIP = ("--skip", "skip")
    SKIP_GATE = ("--skip-gate", "skip_gates")
    STEPS = ("--steps", "steps")
    TOKENIZER = ("--tokenizer", "tokenizer")
    WORKLOAD = ("--workload", "workloads", "work")

    def __init__(self, flag: str, *fields: str) -> None:
        self.flag = flag
        self.fields = fields

    def __str__(self) -> str:
        return _form_fields.get(self, self.flag)

    def set_to(self, value: object) -> str:
        return f"{value} in {self}" if self in _form_fields else f"{self} {value}"


_form_fields: dict[Option, str] = {}


def spell_as(form_fields: Mapping[Option, str]) -> None:
    """From now on, name these options by a form's fields. A worker starts a process for each run."""
    _form_fields.clear()
    _form_fields.update(form_fields)


@contextmanager
def spelled_as_flags() -> Iterator[None]:
    """For a page that is stored, and must be the same whoever draws it."""
    before = dict(_form_fields)
    spell_as({})
    try:
        yield
    finally:
        spell_as(before)
