"""Opens a reference by its spelling, for the use that is made of it."""

from pathlib import Path

from execubench.errors import ExecubenchError
from execubench.models.reference import Reference, TensorReference
from execubench.models.resolve import ResolvedModel
from execubench.plans.references.base import ReferenceModel
from execubench.plans.references.checkpoint import CheckpointReference
from execubench.plans.references.program import ProgramReference, TensorProgramReference, program_as_model
from execubench.plans.references.saved import SavedOutputs, names_saved_outputs
from execubench.schemas.workload import WorkloadSpec


def open_reference(spelling: str) -> Reference:
    """Open the reference of an LLM."""
    return ProgramReference(spelling) if _names_a_program(spelling) else CheckpointReference(spelling)


def open_tensor_reference(spelling: str) -> TensorReference:
    if _names_a_program(spelling):
        return TensorProgramReference(spelling)
    if names_saved_outputs(spelling):
        return SavedOutputs(Path(spelling).expanduser())
    raise ExecubenchError(
        f"{spelling} can't be the reference of a model that is no LLM. "
        "Name another .pte, or its outputs: a .npy or .npz file, or a folder of those."
    )


def reference_as_model(export: ResolvedModel, work: WorkloadSpec) -> ReferenceModel | None:
    """Return the export's reference as a model for this work. None if it has none that can do it."""
    spelling = export.entry.reference
    if spelling and _names_a_program(spelling):
        return program_as_model(spelling, export, work)
    return CheckpointReference(spelling).as_model(export) if spelling and not work.is_tensor else None


def _names_a_program(spelling: str) -> bool:
    return spelling.lower().endswith(".pte")
