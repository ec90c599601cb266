"""What differs for a run that a worker started from a deployment's form."""

import logging
import os
import sys
from collections.abc import Mapping

from prefect.client.orchestration import get_client
from prefect.client.schemas.actions import ArtifactUpdate
from prefect.client.schemas.filters import FlowRunFilter
from prefect.exceptions import FailedRun
from prefect.runtime import flow_run

from execubench.errors import ExecubenchError
from execubench.options import Option

ATTEMPT = "Attempt "


def is_from_a_form() -> bool:
    return "PREFECT__FLOW_RUN_ID" in os.environ


def form_fields(parameters: Mapping[str, object]) -> dict[Option, str]:
    """Say where each option is set, for a run with these parameters."""
    plan = parameters.get("plan")
    fields = {}
    for option in Option:
        key = option.fields[0]
        if own := next((name for name in option.fields if name in parameters), None):
            fields[option] = f'the field "{own}"'
        elif plan is None:
            fields[option] = f'the key "{key}" of a plan (in `benchmark` or `compare`)'
        elif isinstance(plan, str):
            fields[option] = f'the plan\'s key "{key}"'
        else:  # The form spells a plan's keys as titles.
            title = key.replace("_", " ").title()
            fields[option] = f'the field "{title}"'
    return fields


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
    # The worker's process raises a failed state once more as it ends.
    return not isinstance(record.exc_info[1] if record.exc_info else None, ExecubenchError | FailedRun)


def label_earlier_cards() -> None:
    """Say on each card of this flow run that it is from before a retry."""
    own = FlowRunFilter.model_validate({"id": {"any_": [flow_run.get_id()]}})
    with get_client(sync_client=True) as client:
        for card in client.read_artifacts(flow_run_filter=own):
            if card.id and not (card.description or "").startswith(ATTEMPT):
                said = f"{ATTEMPT}{flow_run.get_run_count() - 1}, before a retry: {card.description}"
                client.update_artifact(card.id, ArtifactUpdate(description=said))
