"""What a report calls files of questions and devices. Records keep their own names."""

from collections.abc import Mapping

from execubench.schemas.summary import Summary
from execubench.workloads.registry import USER_FILE


def as_shown(summary: Summary, file_names: Mapping[str, str]) -> Summary:
    """Return a summary to show, in which a user's files and devices go by their names. It must never be stored."""
    by_label = device_labels(summary)
    cells = []
    for cell in summary.cells:
        own = summary.device_names.get(cell.key.device_id) if cell.key else None
        changes = {"device": own or by_label.get(cell.device, cell.device)}
        if cell.workload == USER_FILE and cell.bucket in file_names:
            changes["workload"] = file_names[str(cell.bucket)]
        cells.append(cell.model_copy(update=changes))
    return summary.model_copy(update={"cells": cells})


def device_labels(summary: Summary) -> dict[str, str]:
    """Return the devices' names by their labels in the grid. `host` has none if it stands for several machines."""
    hosts = {cell.key.device_id for cell in summary.cells if cell.key and cell.device == "host"}
    host = summary.device_names.get(min(hosts)) if len(hosts) == 1 else None
    return summary.device_names | ({"host": host} if host else {})
