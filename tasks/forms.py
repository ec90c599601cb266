"""What differs for a run that a worker started from a deployment's form."""

import logging
import os
import re
import sys

from prefect.client.orchestration import get_client
from prefect.client.schemas.actions import ArtifactUpdate
from prefect.client.schemas.filters import FlowRunFilter
from prefect.context import FlowRunContext
from prefect.runtime import flow_run
from pydantic import BaseModel

from execubench.errors import ExecubenchError
from execubench.schemas.comparison import Arm, ComparePlan
from execubench.schemas.plan import ModelEntry, Plan, PlanLimits, WorkloadEntry

FORMS: tuple[type[BaseModel], ...] = (Plan, ComparePlan, Arm, ModelEntry, WorkloadEntry, PlanLimits)
RENAMED = {
    "device": "devices",
    "workload": "workloads",
    "input": "inputs",
    "size": "sizes",
    "enforce_limits": "enforce",
}
SHORT_NAMES = {"workload": "work", "a": "baseline", "b": "candidate", "margin": "margin_percent"}
# A form spells a plan's keys as titles, and a flow's own parameters as they are.
FIELDS = {name: name.replace("_", " ").title() for form in FORMS for name in form.model_fields}
FIELDS |= {name: name for name in ("data_dir", "fresh", "rehearse_on", "store")}
ATTEMPT = "Attempt "
FLAG = re.compile(r"(?<![\w`-])--([a-z]+(?:-[a-z]+)*)")
# A form has no field for these.
VARIABLES = {"project_arn": "the worker's EXECUBENCH_PROJECT_ARN"}


def is_from_a_form() -> bool:
    return "PREFECT__FLOW_RUN_ID" in os.environ


def in_the_forms_words(text: str) -> str:
    """Add the form's field for each flag that a message names. The message stays whole, with any flag's value."""
    if not is_from_a_form():
        return text
    named = [f"--{flag} is {field}" for flag in dict.fromkeys(FLAG.findall(text)) if (field := _field(flag))]
    return f"{text}\n\nFrom a form, {', and '.join(named)}." if named else text


def _field(flag: str) -> str | None:
    name = flag.replace("-", "_")
    context = FlowRunContext.get()
    own = (context.parameters if context else None) or {}
    if found := next((each for each in (name, f"{name}s", SHORT_NAMES.get(name)) if each in own), None):
        return f'the field "{found}"'
    title = FIELDS.get(RENAMED.get(name, name))
    elsewhere = " of the full form, `benchmark` or `compare`" if own and "plan" not in own else ""
    return f'the field "{title}"{elsewhere}' if title else VARIABLES.get(name)


def set_up_run_log() -> None:
    """Make the run's log say what execubench does, and little else."""
    logging.getLogger("execubench").setLevel(logging.INFO)
    for name in ("prefect.task_runs", "prefect.flow_runs"):
        # Prefect would add lines about states and hooks, which the run's page shows anyway.
        logging.getLogger(name).setLevel(logging.WARNING)
        # It would also call a requested stop a crash. A stop, unlike a failure, is no `Exception`.
        logging.getLogger(name).addFilter(lambda _record: isinstance(sys.exception(), Exception | None))
        logging.getLogger(name).addFilter(_is_unforeseen)


def _is_unforeseen(record: logging.LogRecord) -> bool:
    """An error of execubench's is said once, in words, and needs no traceback."""
    return not isinstance(record.exc_info[1] if record.exc_info else None, ExecubenchError)


def label_earlier_cards() -> None:
    """Say on each card of this flow run that it is from before a retry."""
    own = FlowRunFilter.model_validate({"id": {"any_": [flow_run.get_id()]}})
    with get_client(sync_client=True) as client:
        for card in client.read_artifacts(flow_run_filter=own):
            if card.id and not (card.description or "").startswith(ATTEMPT):
                said = f"{ATTEMPT}{flow_run.get_run_count() - 1}, before a retry: {card.description}"
                client.update_artifact(card.id, ArtifactUpdate(description=said))
