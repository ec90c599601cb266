"""All that a test host is told. Its paths start from the test package's folder."""

from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import Field, PlainSerializer, PlainValidator, SerializationInfo, TypeAdapter

from execubench.engines.base import Engine
from execubench.engines.registry import find_engine
from execubench.models.files import ModelFiles
from execubench.schemas.base import Model, Positive, Sha256, Text
from execubench.schemas.comparison import ComparisonSpec
from execubench.schemas.farm import Folder
from execubench.schemas.job import FarmOrigin, JobSpec


def _read_engine(value: Any) -> Engine:
    if isinstance(value, Engine):
        return value
    return TypeAdapter(find_engine(value["name"])).validate_python(value["settings"])


def _write_engine(engine: Engine, info: SerializationInfo) -> dict[str, Any]:
    mode: Literal["json", "python"] = "json" if info.mode_is_json() else "python"
    return {"name": engine.name, "settings": TypeAdapter(type(engine)).dump_python(engine, mode=mode)}


AnyEngine = Annotated[Engine, PlainValidator(_read_engine), PlainSerializer(_write_engine)]


class LaunchSetup(Model):
    files: ModelFiles
    engine: AnyEngine


class Assignment(Model):
    """One folder to fill. With neither a job's spec nor a comparison, it is a probe."""

    folder: Folder
    spec: JobSpec | None = None
    comparison: ComparisonSpec | None = None
    setups: list[LaunchSetup] = Field(default_factory=list)
    """One for a job, or one for each arm."""

    @property
    def job_specs(self) -> list[JobSpec]:
        if self.comparison:
            return [spec for arm in self.comparison.arms for spec in arm.jobs]
        return [self.spec] if self.spec else []


class Download(Model):
    path: Path
    url: Text = Field(repr=False)
    sha256: Sha256
    bytes: Positive


class RunInstructions(Model):
    origin: FarmOrigin
    assignments: list[Assignment]
    downloads: list[Download] = Field(default_factory=list)
    stop_after_s: Positive | None
    """From the start of the test spec. Null lets Device Farm end the job."""
    device: Text = "adb"
    unit_salt: Text = Field(repr=False)
