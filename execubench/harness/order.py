"""All that a test host is told. Its paths start from the test package's folder."""

from pathlib import Path
from typing import Annotated

from pydantic import Field

from execubench.engines.base import ModelFiles
from execubench.engines.execuserve.engine import ExecuServe
from execubench.engines.executor_runner import ExecutorRunner
from execubench.engines.host_server import HostServer
from execubench.engines.host_tensor import HostTensor
from execubench.engines.llama_main import LlamaMain
from execubench.schemas.base import Model, Positive, Sha256, Text
from execubench.schemas.comparison import ComparisonSpec
from execubench.schemas.farm import Folder
from execubench.schemas.job import FarmOrigin, JobSpec

AnyEngine = Annotated[ExecuServe | LlamaMain | ExecutorRunner | HostServer | HostTensor, Field(discriminator="kind")]


class Kit(Model):
    files: ModelFiles
    engine: AnyEngine


class Errand(Model):
    """One folder to fill. With neither a job's spec nor a comparison, it is a probe."""

    folder: Folder
    spec: JobSpec | None = None
    comparison: ComparisonSpec | None = None
    kits: list[Kit] = Field(default_factory=list)
    """One for a job, or one for each arm."""

    @property
    def job_specs(self) -> list[JobSpec]:
        if self.comparison:
            return [spec for arm in self.comparison.arms for spec in (arm.launch, *arm.quality)]
        return [self.spec] if self.spec else []


class Download(Model):
    path: Path
    url: Text = Field(repr=False)
    sha256: Sha256
    bytes: Positive


class Order(Model):
    origin: FarmOrigin
    errands: list[Errand]
    downloads: list[Download] = Field(default_factory=list)
    stop_after_s: Positive | None
    """From the start of the test spec. Null lets Device Farm end the job."""
    device: Text = "adb"
    unit_salt: Text = Field(repr=False)
