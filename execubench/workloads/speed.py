"""Prefill and decode speed, on prompts of exact lengths cut from one pinned text."""

import math
from functools import cache
from itertools import cycle, islice, product
from pathlib import Path

from execubench.common.hashing import sha256_json, sha256_text
from execubench.common.locations import packaged
from execubench.engines.requests import Generate, Request, Turn
from execubench.errors import ExecubenchError, NotApplicableError
from execubench.models.tokenizer import Tokenizer
from execubench.pte.encoders import NOUNS, Modality
from execubench.schemas.job import JobSpec
from execubench.schemas.plan import WorkloadEntry
from execubench.schemas.workload import Bucket, DatasetIdentity, Row, Shape, WorkloadSpec
from execubench.workloads.base import Session, Subject, Workload, require_at_most, user
from execubench.workloads.selection import Selection, new_bucket, not_applicable

PROMPT_TOKENS = (128, 512, 1024, 2048, 4096)
STEPS = (64, 256)
REPETITIONS = 10
# For windows too small for any of the above, in order of preference.
SMALL_SHAPES = ((64, 64), (64, 32), (32, 16), (8, 16))
MAX_START_SHIFTS = 50
MAX_SHAPES = 500
MAX_REQUESTS = 100_000


class Speed(Workload):
    tensor_counterpart = "tensor"
    settings = frozenset({"prompt_tokens", "steps", "profile", "profile_at", "image", "audio"})
    scores_answers = False
    uses_chat_template = False

    def plan(self, entry: WorkloadEntry, subject: Subject) -> WorkloadSpec:
        shapes = list(product(*_axes(entry)))
        if not any(_fits(shape, subject.window) for shape in shapes):
            shapes[:0] = [shape for shape in SMALL_SHAPES if _fits(shape, subject.window)][:1]
        selections = [_select(shape, subject) for shape in shapes]
        has_media = bool(entry.image or entry.audio or subject.encoder)
        if has_media:
            selections += [_select_media(entry, steps, subject) for steps in sorted({each for _, each in shapes})]
        rows = _alternate([row for selection in selections for row in selection.rows], entry.rows or REPETITIONS)
        if rows and (entry.profile or entry.profile_at):
            tokens = _tokens_to_profile(entry.profile_at or rows[0].data["prompt_tokens"], subject)
            rows[0] = rows[0].model_copy(update={"data": rows[0].data | {"profile": tokens}})
        buckets = [each.bucket for each in selections]
        return WorkloadSpec(name="speed", uses_chat_template=has_media, buckets=buckets, rows=rows)

    def check_size(self, entry: WorkloadEntry) -> None:
        shapes = math.prod(map(len, _axes(entry)))
        require_at_most(shapes, MAX_SHAPES, "shapes of speed (prompt_tokens times steps)")
        require_at_most(self.nominal_generations(entry), MAX_REQUESTS, "requests of speed (shapes times rows)")

    def nominal_generations(self, entry: WorkloadEntry) -> int:
        return math.prod(map(len, _axes(entry))) * (entry.rows or REPETITIONS)

    def outline(self, entry: WorkloadEntry, window: int) -> list[tuple[int, int]]:
        one_round = [(length, steps + 1) for length, steps in product(*_axes(entry)) if _fits((length, steps), window)]
        return one_round * (entry.rows or REPETITIONS)

    def converse(self, row: Row, bucket: Bucket, session: Session) -> None:
        if "stage" in row.data:
            session.ask(Turn(row.data.get("prompt"), row.data["max_tokens"]))
        else:
            session.ask(_ask(row, bucket))

    def warmups(self, spec: JobSpec) -> list[Request]:
        """Return a request for an encoder, and off the CPU one of each shape, since a GPU compiles shaders for it."""
        (work, *_) = spec.workloads
        rows = {row.bucket: row for row in work.rows if "prompt" in row.data and (spec.model.is_off_cpu or row.media)}
        shaped = (each for each in work.buckets if each.shape and each.name in rows and spec.protocol.warmups)
        return [_ask(rows[each.name], each) for each in shaped]


def _ask(row: Row, bucket: Bucket) -> Generate:
    prompt = row.data["prompt"]
    return Generate([user(prompt, row.media)] if row.media else prompt, bucket.max_tokens, ignore_eos=True)


def _select_media(entry: WorkloadEntry, steps: int, subject: Subject) -> Selection:
    """Select a short question about a picture or a clip: the plan's, or else execubench's own."""
    from execubench.models.media.samples import sample  # A test host has no numpy.

    if entry.image and entry.audio:
        raise ExecubenchError("Speed takes a picture or a clip. Give only one.")
    given = entry.image or entry.audio
    modality: Modality = (
        subject.encoder.modality if subject.encoder and not given else "image" if entry.image else "audio"
    )
    try:
        media = subject.media(modality, [Path(given).expanduser() if given else sample(modality)])["media"]
    except NotApplicableError as error:  # The user asked for it.
        raise ExecubenchError(str(error)) from None
    data = {"prompt": f"Describe this {NOUNS[modality]}.", "media": media}
    length = subject.prompt_tokens(Generate([user(data["prompt"], media)], 1))
    size = Shape(prompt_tokens=length, steps=steps, media=modality)
    origin, licence = ("a user's own file", "unknown") if given else ("execubench", "Apache-2.0")
    source = DatasetIdentity(name=NOUNS[modality], sha256=sha256_json(media), origin=origin, licence=licence)
    bucket = new_bucket(size.bucket_name, steps + 1, data["prompt"], source, "speed").model_copy(update={"shape": size})
    if not _fits((length, steps), subject.window):
        return not_applicable(bucket, f"It does not fit the window of {subject.window} tokens.")
    return Selection(
        bucket, [Row(id="0", bucket=bucket.name, data=data | {"prompt_tokens": length}, prompt_tokens=length)]
    )


def _axes(entry: WorkloadEntry) -> tuple[list[int], list[int]]:
    """Return the prompt lengths and the numbers of steps, each once."""
    return sorted(set(entry.prompt_tokens or PROMPT_TOKENS)), sorted(set(entry.steps or STEPS))


def _tokens_to_profile(position: int, subject: Subject) -> list[int]:
    """Return a prompt that ends at the position, and the token that is decoded there."""
    if position >= subject.window:
        raise ExecubenchError(f"The window has {subject.window} tokens. Profile at a position below that.")
    return prose_tokens(position + 1, subject.tokenizer)


@cache
def prose() -> tuple[str, DatasetIdentity]:
    """Return the pinned text that prompts are cut from."""
    text = packaged("data", "workloads", "opticks.txt").read_text(encoding="utf-8")
    origin = "Newton, Opticks"
    return text, DatasetIdentity(name="opticks", sha256=sha256_text(text), origin=origin, licence="public domain")


def prose_tokens(count: int, tokenizer: Tokenizer) -> list[int]:
    return list(islice(cycle(tokenizer.encode_raw(prose()[0])), count))


def _fits(shape: tuple[int, int], window: int) -> bool:
    return sum(shape) + 1 <= window


def _select(shape: tuple[int, int], subject: Subject) -> Selection:
    length, steps = shape
    text, source = prose()
    prompt = cut_prompt(text, length, subject.tokenizer) if _fits(shape, subject.window) else None
    size = Shape(prompt_tokens=length, steps=steps)
    # The first token comes from prefill, so n steps take a cap of n + 1.
    bucket = new_bucket(size.bucket_name, steps + 1, prompt, source, kind="speed").model_copy(update={"shape": size})
    if not _fits(shape, subject.window):
        return not_applicable(bucket, f"It does not fit the window of {subject.window} tokens.")
    if prompt is None:
        return not_applicable(bucket, f"No cut of the text has exactly {length} tokens. Choose another length.")
    data = {"prompt": prompt, "prompt_tokens": length}
    return Selection(bucket, [Row(id="0", bucket=bucket.name, data=data, prompt_tokens=length)])


def cut_prompt(text: str, length: int, tokenizer: Tokenizer) -> str | None:
    """Cut a prompt of exactly ``length`` tokens, any start token included.

    A cut can merge differently, so each is counted again.
    """
    text *= 1 + length * 8 // len(text)
    own_tokens = length - (len(tokenizer.encode_raw("a")) - len(tokenizer.encode("a")))
    for _ in range(MAX_START_SHIFTS if own_tokens > 0 else 0):
        ends = tokenizer.token_ends(text[: 16 * length])
        prompt = text[: ends[min(own_tokens, len(ends)) - 1]]
        if len(tokenizer.encode_raw(prompt)) == length:
            return prompt
        text = text.partition(" ")[2]
    return None


def _alternate(one_round: list[Row], repetitions: int) -> list[Row]:
    """Repeat a round of rows. Every other round runs backwards, so that warming up over a round favours no cell."""
    return [
        row.model_copy(update={"id": str(repetition), "cool_first": position == 0})
        for repetition in range(repetitions)
        for position, row in enumerate(one_round[::-1] if repetition % 2 else one_round)
    ]
