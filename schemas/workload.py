"""The work of a job, written out in full: a job needs no dataset, and grading needs only the raw folder."""

import re
from typing import Any, Literal, Self

from pydantic import Field, model_validator

from execubench.schemas.base import Count, Model, Positive, Rate, Sha256, Text, require

BucketKind = Literal["speed", "quality", "check", "tensor", "fingerprint", "sustained"]
Modality = Literal["text", "tokens", "tensor", "tensor_to_text", "sound_to_text"]
Seeded = Literal["normal", "pixels", "range", "ids", "mask", "0 or 1"]
"""Normal values; uniform pixels; all that its type holds; all the rows of its table; all ones; 0 or 1."""


class DatasetIdentity(Model):
    name: Text
    sha256: Sha256
    origin: Text
    """The pinned address, the name of a known alternative, or that it is some other file."""
    licence: Text


class Row(Model):
    """One conversation to have."""

    id: Text
    bucket: Text
    data: dict[str, Any]
    """What the workload needs to ask and to grade."""
    cluster: str | None = None
    """Rows of one cluster are not independent, and are resampled together."""
    cool_first: bool = False
    prompt_tokens: Count | None = None
    """Of its longest first request, for estimating time."""

    @property
    def media(self) -> list[dict[str, Any]]:
        """The pictures and clips of its prompt, as parts of a message."""
        return list(self.data.get("media", ()))


class Ineligible(Model):
    row: Text
    prompt_tokens: Count


class Shape(Model):
    """The size of a speed request."""

    prompt_tokens: Positive
    steps: Positive
    media: Literal["image", "audio"] | None = None
    """What the prompt holds besides text. Its tokens are among the prompt's."""

    @property
    def bucket_name(self) -> str:
        return "-".join([*filter(None, [self.media]), f"p{self.prompt_tokens}", f"d{self.steps}"])


class Pace(Model):
    """How long sustained work goes on, and how often it is asked for. By default it runs flat out."""

    minutes: Rate
    pause_s: Rate | None = None
    """Between the turns of a conversation."""
    fps: Rate | None = None

    @property
    def seconds(self) -> float:
        return 60 * self.minutes

    @property
    def words(self) -> str:
        paced = f" at {self.fps:g} fps" if self.fps else f" with pauses of {self.pause_s:g} s" if self.pause_s else ""
        return f"for {self.minutes:g} min{paced}"


def with_stored_shape(data: Any) -> Any:
    """Give a record of release 0.1 or 0.2 its shape, which those kept only in the name of its bucket."""
    if isinstance(data, dict) and "shape" not in data and data.get("workload", data.get("kind")) == "speed":
        found = re.fullmatch(
            r"p(?P<prompt_tokens>[0-9]+)-d(?P<steps>[0-9]+)", str(data.get("bucket", data.get("name")))
        )
        return data | {"shape": found and found.groupdict()}
    return data


class TensorFacts(Model):
    dtype: Text
    shape: list[Count]
    """Of an input, the largest size of each axis among the rows. Of an output, what the file states."""
    smallest: list[Count] | None = None
    """Where the rows differ."""
    seeded_with: Seeded | None = None
    name: Text | None = None
    """Of an output."""


class Tensors(Model):
    """What the figures of work on tensors are of."""

    inputs: list[TensorFacts]
    seeded: bool
    outputs: list[TensorFacts] = Field(default_factory=list)
    """Where each is held against a reference."""
    unused_files: Count = 0
    """Those of the data folder that could be no row."""
    cut_texts: Count = 0
    """Rows whose text was longer than the method takes."""


class Bucket(Model):
    """The part of a workload whose requests pool into one cell."""

    name: Text
    kind: BucketKind
    max_tokens: Positive
    method_sha256: Sha256
    """Hash of the prompt's wording, the cap and whatever else shapes the requests."""
    dataset: DatasetIdentity | None = None
    ineligible: list[Ineligible] = Field(default_factory=list)
    """Chosen rows whose prompt plus cap exceeds the window."""
    not_applicable: Text | None = None
    """Why the bucket has no rows."""
    modality: Modality = "text"
    """What its requests send: text to go on from, tokens to score, tensors, tensors to turn into text, or a clip
    for an LLM to write down. `kind` is what they are for."""
    shape: Shape | None = None
    tensors: Tensors | None = None
    pace: Pace | None = None

    _read_older = model_validator(mode="before")(with_stored_shape)

    @property
    def is_tensor(self) -> bool:
        """Whether its requests send tensors. The kind `tensor`, whose purpose is latency, implies that."""
        return self.kind == "tensor" or self.modality in ("tensor", "tensor_to_text")


class WorkloadSpec(Model):
    name: Text
    uses_chat_template: bool
    buckets: list[Bucket]
    rows: list[Row]
    """In the order in which they run."""
    is_outline: bool = False
    """The rows only stand in for the real ones, in a dry run."""

    @property
    def is_tensor(self) -> bool:
        return any(bucket.is_tensor for bucket in self.buckets)

    @property
    def scores_tokens(self) -> bool:
        return any(bucket.modality == "tokens" for bucket in self.buckets)

    @property
    def chains_methods(self) -> bool:
        return any(bucket.modality == "tensor_to_text" for bucket in self.buckets)

    @property
    def is_check(self) -> bool:
        """Whether it tests the engine itself, which must then get no help from the harness."""
        return any(bucket.kind == "check" for bucket in self.buckets)

    @property
    def is_in_turns(self) -> bool:
        """Whether another launch runs between its rows."""
        return any("turn" in row.data for row in self.rows)

    @property
    def is_in_short_turns(self) -> bool:
        """Whether each of those rows is only a prefill, or a few steps of decode."""
        return any("stage" in row.data for row in self.rows)

    @property
    def is_timed(self) -> bool:
        return any(bucket.kind in ("speed", "tensor", "sustained") for bucket in self.buckets)

    @property
    def pace(self) -> Pace | None:
        """That of sustained work."""
        return self.buckets[0].pace if self.buckets else None

    @property
    def scores_answers(self) -> bool:
        """Whether its result is the quality of text replies."""
        return all(bucket.kind == "quality" and bucket.modality == "text" for bucket in self.buckets)

    @property
    def profiled_row(self) -> Row | None:
        """The row that asks for a profile."""
        return next((row for row in self.rows if row.data.get("profile")), None)

    @property
    def input_hashes(self) -> list[str]:
        """The sha256 of each tensor that its rows take."""
        if not self.is_tensor:
            return list(dict.fromkeys(each["tensor"]["sha256"] for row in self.rows for each in row.media))
        return list(dict.fromkeys(each["sha256"] for row in self.rows for each in row.data["inputs"] if each["sha256"]))

    @property
    def expected_hashes(self) -> list[str]:
        """The sha256 of each tensor that a reference gave for its rows."""
        expected = (each for row in self.rows if self.is_tensor for each in row.data.get("expected", ()))
        return list(dict.fromkeys(each["sha256"] for each in expected if each and "sha256" in each))

    @property
    def methods(self) -> list[str]:
        """The methods that its rows of tensor work run. A decoder comes before its encoder."""
        rows = self.rows if self.is_tensor else []
        return list(dict.fromkeys(row.data[key] for row in rows for key in ("method", "encoder") if key in row.data))

    @model_validator(mode="after")
    def _rows_fit_their_buckets(self) -> Self:
        runnable = {bucket.name for bucket in self.buckets if not bucket.not_applicable}
        require(len({bucket.name for bucket in self.buckets}) == len(self.buckets), "bucket names repeat")
        require(all(each.name == each.shape.bucket_name for each in self.buckets if each.shape), "a shape is misnamed")
        require({row.bucket for row in self.rows} == runnable, "exactly the applicable buckets must have rows")
        require(len({(row.bucket, row.id) for row in self.rows}) == len(self.rows), "row ids repeat within a bucket")
        return self
