"""A reference as a model that answers a workload itself."""

from dataclasses import dataclass

from execubench.engines.base import Engine
from execubench.models.files import ModelFiles
from execubench.schemas.job import ModelIdentity


@dataclass(frozen=True)
class ReferenceModel:
    identity: ModelIdentity
    files: ModelFiles
    engine: Engine
