"""The rows of a workload for one model."""

from functools import partial
from pathlib import Path
from typing import Any

from execubench.models.reference import TensorReference
from execubench.models.resolve import PinnedModel, ResolvedModel
from execubench.plans.references import open_reference
from execubench.schemas.plan import WorkloadEntry
from execubench.schemas.workload import WorkloadSpec
from execubench.workloads import fingerprint
from execubench.workloads.base import Subject
from execubench.workloads.registry import find_workload

AnyModel = ResolvedModel | PinnedModel


def needs_the_model_file(entry: WorkloadEntry) -> bool:
    """Say whether planning a workload takes more of an LLM than its window, tokenizer and chat template."""
    return find_workload(entry.name).modality != "text" and entry.name != fingerprint.NAME


def choose_rows(entry: WorkloadEntry, model: AnyModel, seed: int, data_dir: Path | None) -> WorkloadSpec:
    """Return the rows of a workload for this model."""
    workload = find_workload(entry.name)
    if isinstance(model, PinnedModel):
        if model.text_error:
            raise model.text_error
        template = model.files.chat_template
        window = model.identity.window
        known: dict[str, Any] = {"files": model.files, "template_error": model.template_error}
        subject = Subject(model.tokenizer, template, window, seed, data_dir, **known)
        return workload.plan(entry, subject)
    if model.is_for_tensors and workload.tensor_counterpart:
        workload = find_workload(workload.tensor_counterpart)
    elif workload.modality == "tensor_to_text" and model.is_for_tensors:
        model = model.with_tokenizer()
    elif workload.modality in ("text", "tokens", "tensor_to_text"):
        model.require_llm()  # Before any dataset is fetched.
    return workload.plan(entry, subject_of(model, seed, data_dir))


def subject_of(model: ResolvedModel, seed: int, data_dir: Path | None) -> Subject:
    reference = model.entry.reference
    return Subject(
        llm_tokenizer=model.tokenizer,
        chat_template=model.files.chat_template,
        window=model.identity.window,
        seed=seed,
        data_dir=data_dir,
        open_input_maker=model.input_maker,
        inputs=[Path(name).expanduser() for name in model.entry.inputs or ()],
        sizes=model.entry.sizes or (),
        methods=[method.name for method in model.tensor_methods],
        vocabulary=model.vocabulary,
        program=model.program,
        files=model.files,
        open_reference=partial(open_reference, reference) if reference else None,
        open_tensor_reference=partial(_open_tensor_reference, reference) if reference else None,
        template_error=model.template_error,
    )


def _open_tensor_reference(spelling: str) -> TensorReference:
    from execubench.plans.tensor_references import open_tensor_reference  # It loads Pillow, which no LLM needs.

    return open_tensor_reference(spelling)
