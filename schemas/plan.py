"""What to measure. The same model reads plan files, takes flags and gives the Prefect UI its form."""

import re
from collections.abc import Callable
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import BeforeValidator, Field, ValidationError, WrapValidator, model_validator

from execubench.schemas.base import AnyCase, Model, Record, Sha256, Text, require
from execubench.schemas.job import BackendOption
from execubench.schemas.protocol import Protocol


def _not_a_switch(value: Any) -> Any:
    if isinstance(value, bool):
        raise ValueError("a number is needed here")
    return value


def _as_list(value: Any) -> Any:
    return value if isinstance(value, list | tuple) else [value]


def _joined(value: Any) -> Any:
    return ",".join(map(str, value)) if isinstance(value, list | tuple) else value


def _counts(value: Any) -> Any:
    """Read `1,2,4`, or a list of such, as a list. A single count stays a number."""
    parts = [part for each in _as_list(value) for part in (each.split(",") if isinstance(each, str) else [each])]
    return parts[0] if len(parts) == 1 else parts


def _thread_count(value: Any, validate: Callable[[Any], Any]) -> Any:
    """Give one error in place of one for each form."""
    try:
        return validate(value)
    except ValidationError:
        raise ValueError("a count from 1 to 1024 is needed here, or `app`") from None


def _sizes(value: Any) -> Any:
    """Read `64,128`, `1 x 64` or `[[1, 64]]` as a list of sizes such as 1x64."""
    spelled = ("x".join(map(str, each)) if isinstance(each, list | tuple) else str(each) for each in _as_list(value))
    sizes = [re.sub(r"\s*[xX×*]\s*", "x", part.strip()) for each in spelled for part in each.split(",")]  # noqa: RUF001
    for size in sizes:
        require(
            re.fullmatch(r"[1-9][0-9]{0,8}(x[1-9][0-9]{0,8}){0,15}", size), "a size is written as 64 or 1x3x224x224"
        )
    return sizes


def _typed_option(value: Any) -> Any:
    """Plan files give every value as text."""
    if isinstance(value, str) and value.lower() in ("true", "false"):
        return value.lower() == "true"
    return int(value) if isinstance(value, str) and re.fullmatch(r"-?[0-9]{1,9}", value) else value


def _share(value: Any) -> Any:
    """Read `2%` as 0.02."""
    is_percentage = isinstance(value, str) and re.fullmatch(r"\s*[0-9]*\.?[0-9]+\s*%\s*", value)
    return float(value.replace("%", "")) / 100 if is_percentage else value


NotSwitch = BeforeValidator(_not_a_switch)
Percentage = BeforeValidator(_share)
OneOrMore = BeforeValidator(_as_list)
Amount = Annotated[int, Field(ge=1, le=1_000_000), NotSwitch]
Replicates = Annotated[int, Field(ge=1, le=1000), NotSwitch]
Minutes = Annotated[float, Field(ge=0.01, le=240), NotSwitch]
Threads = Annotated[int, Field(ge=1, le=1024), NotSwitch]
ThreadCount = Annotated[Threads | Annotated[Literal["app"], AnyCase], WrapValidator(_thread_count)]
"""`app` is the count that an app's library would take."""
Share = Annotated[float, Field(ge=0, le=1), Percentage, NotSwitch]
Label = Annotated[str, Field(pattern=r"^[^\x00-\x1f\x7f]{1,80}$")]
BackendOptions = dict[
    Annotated[str, Field(pattern=r"^\w{1,63}\.\w{1,63}$")], Annotated[BackendOption, BeforeValidator(_typed_option)]
]


class _Entry(Model):
    """May be written as a bare string, which is then its first field."""

    shorthand: ClassVar[str]

    @model_validator(mode="before")
    @classmethod
    def _expand_shorthand(cls, data: Any) -> Any:
        return {cls.shorthand: data} if isinstance(data, str) else data


class Preprocess(Model):
    """How an image becomes a model's input: each value is (pixel * scale - mean) / std."""

    resize: Annotated[int, Field(ge=1, le=8192), NotSwitch] | None = None
    """The length that the shorter side gets, before the centre is cut out. By default the image is stretched."""
    interpolation: Annotated[Literal["bilinear", "bicubic", "nearest"], AnyCase] = "bilinear"
    channels: Annotated[Literal["rgb", "bgr"], AnyCase] = "rgb"
    scale: Annotated[float, Field(gt=0), NotSwitch] = 1 / 255
    mean: Annotated[list[float], Field(min_length=1, max_length=3), OneOrMore] = Field(default=[0.0])
    std: Annotated[list[Annotated[float, Field(gt=0)]], Field(min_length=1, max_length=3), OneOrMore] = Field(
        default=[1.0]
    )


class ModelEntry(_Entry):
    shorthand = "model"

    model: Text
    """A path, an inventory name, or hf://repo@revision/file."""
    name: Label | None = None
    """What the results call it. By default, its file's name."""
    tokenizer: Text | None = None
    """A tokenizer.json, tokenizer.model or tekken.json. Needed if none lies beside the model."""
    chat_template: Text | None = None
    """A Jinja file or a tokenizer_config.json."""
    method: Annotated[Text, BeforeValidator(_joined)] | None = None
    """For the tensor workload: one, several with commas, or `all`. By default `forward`, or else the first.
    Of a file with several LLMs, as with LoRA, the one for every workload."""
    inputs: Annotated[list[Text], Field(min_length=1), OneOrMore] | None = None
    """For the tensor workload: a file for each tensor that the method takes, or one .npz file or text for them all. By
    default, seeded values."""
    sizes: Annotated[list[str], Field(min_length=1, max_length=32), BeforeValidator(_sizes)] | None = None
    """For a dynamic model: the shapes to seed its first dynamic input at, as in 1x64. By default, its bound."""
    data: Text | None = None
    """The .ptd with the weights. By default, the one of the model's name."""
    reference: Text | None = None
    """A checkpoint's folder or Hub repository, another .pte, a .pt2 file, or saved outputs. The fidelity workload
    measures the distance from it, and it answers the quality workloads too."""
    preprocess: Preprocess | None = None
    """For inputs that are images."""


class WorkloadEntry(_Entry):
    shorthand = "name"

    name: Text
    """speed, smoke, gsm8k, ifeval, multi-if, bfcl, retrievalqa, long-context, fidelity, tensor, classify, transcribe,
    sustained, or the path of your own file of questions."""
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
    image: Text | None = None
    """For speed, of an LLM that sees: the picture to ask about. By default, one that execubench draws."""
    audio: Text | None = None
    """For speed, of an LLM that hears: the clip to ask about. By default, a tone of ten seconds."""
    executions: Annotated[int, Field(ge=1, le=10_000), NotSwitch] | None = None
    """For tensor: timed executions in each row."""
    profile: bool | None = None
    """For speed and tensor: also show the time by operator, from a launch of its own."""
    profile_at: Amount | None = None
    """For speed: profile a prompt of so many tokens, and the decode step after it. By default the shortest prompt."""
    minutes: Minutes | None = None
    """For sustained: how long it goes on. By default 10."""
    pause_s: Annotated[float, Field(ge=0, le=600), NotSwitch] | None = None
    """For sustained, of an LLM: the pause between two turns."""
    fps: Annotated[float, Field(ge=0.01, le=10_000), NotSwitch] | None = None
    """For sustained, of another model: the frame rate. By default it runs flat out."""
    language: Annotated[str, Field(pattern=r"^[a-z]{2,3}$"), AnyCase] | None = None
    """For transcribe: the code of the language that is spoken. By default `en`."""
    max_kl: Annotated[float, Field(ge=0), NotSwitch] | None = None
    """For fidelity: the run exits with 3 if kl_nats is higher."""
    min_cosine: Annotated[float, Field(ge=-1, le=1), NotSwitch] | None = None
    """For fidelity, of a model that is no LLM: the run exits with 3 if cosine is lower."""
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


class PlanLimits(Model):
    """What a model must achieve on a device. The results say who does."""

    max_memory_mib: Annotated[float, Field(gt=0), NotSwitch] | None = None
    """The peak of the process that runs it."""
    max_first_token_ms: Annotated[float, Field(gt=0), NotSwitch] | None = None
    min_decode_tps: Annotated[float, Field(gt=0), NotSwitch] | None = None
    """Tokens a second."""
    max_energy_mj: Annotated[float, Field(gt=0), NotSwitch] | None = None
    """For each token of an LLM, or each execution of another model, in the sustained workload."""
    min_score: Share | None = None
    """For each workload that counts right answers, as in 80% or 0.8."""
    enforce: bool = False
    """Fail the run, with exit code 3, if any model misses a limit."""

    @property
    def is_empty(self) -> bool:
        return not self.model_dump(exclude={"enforce"}, exclude_none=True)

    @model_validator(mode="after")
    def _enforces_something(self) -> Self:
        require(not (self.enforce and self.is_empty), "there is no limit to enforce. State one")
        return self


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
    engine: Annotated[Text, AnyCase] | None = None
    protocol: Protocol | None = None
    """The settings that it names replace the plan's."""
    assume: Assumption | None = None


class Plan(Record):
    models: Annotated[list[ModelEntry], Field(min_length=1), OneOrMore]
    workloads: Annotated[list[WorkloadEntry], Field(min_length=1), OneOrMore]
    devices: Annotated[list[Text], Field(min_length=1), OneOrMore] = Field(default=["host"])
    """host, adb, adb:SERIAL, farm:NAME or farm:tier-a."""
    runtimes: Annotated[list[Text], OneOrMore] = Field(default=[])
    """ExecuTorch versions. By default the pinned one, or that of the app or runner."""
    engine: Annotated[Text, AnyCase] | None = None
    """builtin, aar, python, execuserve, llama_main or executor_runner. By default, aar on a phone and builtin here."""
    aar: Text | None = None
    """An AAR of ExecuTorch, or a folder with its libraries, to run models with."""
    apk: Text | None = None
    """An ExecuServe APK to install on phones, and to run models with."""
    apk_sha256: Annotated[Sha256, AnyCase] | None = None
    """Refuse any other build of ExecuServe."""
    require_contract: bool = False
    """Refuse an engine that does not speak the benchmark contract."""
    runner: Text | None = None
    """llama_main, executor_runner, a folder with both, or a build of our runner. With no phone, it runs here."""
    runner_env: dict[Annotated[str, Field(pattern=r"^[A-Za-z_]\w*$")], str] = Field(default={})
    """Environment variables for the runner. They are stored, so put no secret among them."""
    backend_options: BackendOptions = Field(default={})
    """For builtin and python, by BACKEND.OPTION, as in XnnpackBackend.weight_cache_enabled."""
    reinstall: bool = False
    """Uninstall an ExecuServe that the APK can't replace. That deletes the app's models and settings."""
    threads: (
        Annotated[
            ThreadCount | Annotated[list[ThreadCount], Field(min_length=1, max_length=32)], BeforeValidator(_counts)
        ]
        | None
    ) = None
    """A count, `app` for that of an app, or several to try. By default, one for each physical performance core."""
    replicates: Replicates = 1
    """Jobs for each workload. A median gets its interval from five up."""
    precision: Annotated[float, Field(gt=0, lt=1), Percentage, NotSwitch] | None = None
    """Add jobs until the headline times are known to within this share, as in 2%."""
    max_replicates: Annotated[int, Field(ge=8, le=1000), NotSwitch] = 32
    """The most jobs that `precision` may ask for."""
    force_fit: bool = False
    """Run a model even if it is predicted not to fit the device's memory."""
    share_quality: bool = False
    """Run quality rows once for all devices that compute the same bits, and audit the others with a few rows."""
    limits: PlanLimits = PlanLimits()
    label: Label | None = None
    """A commit or a version, by which `execubench history` names the run."""
    title: Label | None = None
    """The report's heading."""
    device_names: dict[Text, Label] = Field(default={})
    """What the report calls a device, by its name in `devices`."""
    protocol: Protocol = Protocol()
    max_device_minutes: Annotated[float, Field(ge=0), NotSwitch] | None = None
    """The ceiling for paid devices. Earlier attempts at the same work count towards it."""
    farm: FarmSettings = FarmSettings()
    tracks: list[Track] = Field(default=[])
    """If there are any, they are what runs, and the rest of the plan gives their defaults."""

    @property
    def thread_counts(self) -> list[ThreadCount | None]:
        return list(dict.fromkeys(self.threads)) if isinstance(self.threads, list) else [self.threads]

    @property
    def thread_count(self) -> int | None:
        """The count of a track, which has only one. None if it is no number."""
        return count if isinstance(count := self.thread_counts[0], int) else None
