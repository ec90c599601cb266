"""What to measure. The same model reads plan files, takes flags and gives the Prefect UI its form."""

from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import BeforeValidator, Field, model_validator

from execubench.schemas.base import AnyCase, Model, Record, Sha256, Text, require
from execubench.schemas.protocol import Protocol


def _not_a_switch(value: Any) -> Any:
    if isinstance(value, bool):
        raise ValueError("a number is needed here")
    return value


def _as_list(value: Any) -> Any:
    return value if isinstance(value, list | tuple) else [value]


NotSwitch = BeforeValidator(_not_a_switch)
OneOrMore = BeforeValidator(_as_list)
Amount = Annotated[int, Field(ge=1, le=1_000_000), NotSwitch]
Replicates = Annotated[int, Field(ge=1, le=1000), NotSwitch]


class _Entry(Model):
    """May be written as a bare string, which is then its first field."""

    shorthand: ClassVar[str]

    @model_validator(mode="before")
    @classmethod
    def _expand_shorthand(cls, data: Any) -> Any:
        return {cls.shorthand: data} if isinstance(data, str) else data


class ModelEntry(_Entry):
    shorthand = "model"

    model: Text
    """A path, an inventory name, or hf://repo@revision/file."""
    tokenizer: Text | None = None
    """Needed if no tokenizer.json lies beside the model."""
    chat_template: Text | None = None
    """A Jinja file or a tokenizer_config.json."""
    method: Text | None = None
    """For the tensor workload. By default `forward`, or else the first."""
    inputs: Annotated[list[Text], Field(min_length=1), OneOrMore] | None = None
    """For the tensor workload: a .npy or raw file for each input. By default, seeded values."""
    data: Text | None = None
    """For the tensor workload: the .ptd with the weights. By default, the one of the model's name."""


class WorkloadEntry(_Entry):
    shorthand = "name"

    name: Text
    rows: Amount | None = None
    """How many rows of each bucket; for speed, how many repetitions. By default, the whole workload."""
    replicates: Replicates | None = None
    """Overrides the plan's."""
    max_tokens: Amount | None = None
    """Overrides the output cap. Results under another cap are cells of their own."""
    prompt_tokens: Annotated[list[Amount], Field(min_length=1), OneOrMore] | None = None
    """For speed: the prompt lengths."""
    steps: Annotated[list[Amount], Field(min_length=1), OneOrMore] | None = None
    """For speed: the numbers of decode steps."""
    executions: Annotated[int, Field(ge=1, le=10_000), NotSwitch] | None = None
    """For tensor: timed executions in each row."""
    profile: bool | None = None
    """For tensor: also keep an ETDump, from a launch of its own."""
    tool_format: Annotated[Literal["native", "prompted"], AnyCase] | None = None
    """How tools are offered: through the chat template (the default), or in a system prompt."""


class FarmSettings(Model):
    billing: Annotated[Literal["metered", "unmetered"], AnyCase] = "metered"
    """Unmetered needs device slots in the account."""
    concurrency: Annotated[int, Field(ge=1, le=250), NotSwitch] = 5
    """The most runs to have going at once. An account starts with five metered devices."""
    max_queue_minutes: Annotated[int, Field(ge=1, le=1440), NotSwitch] = 120
    """A run that has not got its device by then is stopped, at no cost."""
    model_bucket: Annotated[str, Field(pattern=r"^s3://[a-z0-9.-]{3,63}(/.*)?$")] | None = None
    """s3://bucket/prefix, for models that are not public. Without it they travel in the test package."""
    campaign: Text | None = None
    """Plans with the same campaign name share their ceiling."""


class Assumption(Model):
    """A track's work for one model on one fast phone, for `budget` alone."""

    generations: Amount | None = None
    minutes: Annotated[float, Field(gt=0, le=1_000_000), NotSwitch] | None = None

    @model_validator(mode="after")
    def _is_one_of_the_two(self) -> Self:
        require((self.generations is None) != (self.minutes is None), "give either generations or minutes")
        return self


class Track(Model):
    """A part of a plan. What it leaves out is taken from the plan."""

    name: Text
    models: Annotated[list[ModelEntry], Field(min_length=1), OneOrMore] | None = None
    workloads: Annotated[list[WorkloadEntry], Field(min_length=1), OneOrMore] | None = None
    devices: Annotated[list[Text], Field(min_length=1), OneOrMore] | None = None
    replicates: Replicates | None = None
    protocol: Protocol | None = None
    """Its settings that differ from the defaults replace the plan's."""
    assume: Assumption | None = None


class Plan(Record):
    models: Annotated[list[ModelEntry], Field(min_length=1), OneOrMore]
    workloads: Annotated[list[WorkloadEntry], Field(min_length=1), OneOrMore]
    devices: Annotated[list[Text], Field(min_length=1), OneOrMore] = Field(default=["host"])
    """host, adb, adb:SERIAL, farm:NAME or farm:tier-a."""
    runtimes: Annotated[list[Text], OneOrMore] = Field(default=[])
    """ExecuTorch versions. By default, the pinned one on this machine, and the engine's own on a phone."""
    apk: Text | None = None
    """An ExecuServe APK to install on phones. By default, the app that is installed there is used."""
    apk_sha256: Annotated[Sha256, AnyCase] | None = None
    """Refuse any other build of ExecuServe."""
    require_contract: bool = False
    """Refuse an engine that does not speak the benchmark contract."""
    runner: Text | None = None
    """ExecuTorch's llama_main or executor_runner, or a folder with both. In a plan with no phone, it runs here."""
    runner_env: dict[Annotated[str, Field(pattern=r"^[A-Za-z_]\w*$")], str] = Field(default={})
    """Environment variables for the runner. They are stored, so put no secret among them."""
    reinstall: bool = False
    """Uninstall an ExecuServe that the APK can't replace. That deletes the app's models and settings."""
    threads: Annotated[int, Field(ge=1, le=1024), NotSwitch] | None = None
    """By default, one for each physical core that this process may use; on a phone, the engine chooses."""
    replicates: Replicates = 1
    """Jobs for each workload. A median gets its interval from five up."""
    force_fit: bool = False
    """Run a model even if it is predicted not to fit the device's memory."""
    protocol: Protocol = Protocol()
    max_device_minutes: Annotated[float, Field(ge=0), NotSwitch] | None = None
    """The ceiling for paid devices. Earlier attempts at the same work count towards it."""
    farm: FarmSettings = FarmSettings()
    tracks: list[Track] = Field(default=[])
    """If there are any, they are what runs, and the rest of the plan gives their defaults."""
