"""What differs for a run that a worker started from a deployment's form."""

import os
import re

from pydantic import BaseModel

from execubench.schemas.comparison import Arm, ComparePlan
from execubench.schemas.plan import ModelEntry, Plan, PlanLimits, WorkloadEntry

FORMS: tuple[type[BaseModel], ...] = (Plan, ComparePlan, Arm, ModelEntry, WorkloadEntry, PlanLimits)
RENAMED = {"device": "devices", "workload": "workloads", "input": "inputs", "enforce_limits": "enforce"}
# A form spells a plan's keys as titles, and a flow's own parameters as they are.
FIELDS = {name: name.replace("_", " ").title() for form in FORMS for name in form.model_fields}
FIELDS |= {name: name for name in ("data_dir", "fresh", "rehearse_on", "store")}
FLAG = re.compile(r"(?<![\w`-])--([a-z]+(?:-[a-z]+)*)(?: [A-Z]{2,}\b)?")
# A form has no field for these.
VARIABLES = {"project_arn": "the worker's EXECUBENCH_PROJECT_ARN"}


def is_from_a_form() -> bool:
    return "PREFECT__FLOW_RUN_ID" in os.environ


def in_the_forms_words(text: str) -> str:
    """Name the form's fields where a message names the command line's flags."""
    return FLAG.sub(_field, text) if is_from_a_form() else text


def _field(flag: re.Match[str]) -> str:
    name = flag[1].replace("-", "_")
    if title := FIELDS.get(RENAMED.get(name, name)):
        return f'the field "{title}"'
    return VARIABLES.get(name, flag[0])
