"""The deployments. `prefect.yaml` is written from this table, and `execubench ui` registers it."""

from typing import Any

from execubench.models.inventory.pins import DEFAULT, DEFAULT_ORGANISATION
from execubench.plans.load import DEFAULT_PLAN, load_plan

POOL = "execubench"
NIGHTLY = "17 3 * * *"


def deployments(store: str, cron: str | None = NIGHTLY, **nightly: Any) -> list[dict[str, Any]]:
    """Describe the deployments in the form of `prefect.yaml`. The parameters are what each form starts from."""
    plan = load_plan(DEFAULT_PLAN).model_dump(mode="json", exclude_defaults=True)
    arms = {"a": {}, "b": {}, "models": [{"model": DEFAULT}]}
    table: dict[str, tuple[str, dict[str, Any]]] = {
        "measure": ("short_forms.measure", {}),
        "compare-builds": ("short_forms.compare_builds", {}),
        "benchmark": ("benchmark.benchmark", {"plan": plan}),
        "compare": ("compare.compare", {"plan": arms}),
        "probe": ("upkeep.probe", {}),
        "pull": ("upkeep.pull", {}),
        "report": ("upkeep.report", {}),
        "reconcile": ("upkeep.reconcile", {}),
        "nightly-scan": (
            "nightly.nightly_scan",
            {"organisation": DEFAULT_ORGANISATION, "benchmark_new": False, **nightly},
        ),
    }
    return [
        {
            "name": name,
            "entrypoint": f"execubench.flows.{entrypoint}",
            "work_pool": {"name": POOL},
            "parameters": {"store": store, **parameters},
            "schedules": [{"cron": cron, "timezone": "UTC"}] if cron and name == "nightly-scan" else [],
        }
        for name, (entrypoint, parameters) in table.items()
    ]
