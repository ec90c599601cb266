"""The deployments. `prefect.yaml` is written from this table, and `execubench ui` registers it."""

from typing import Any

from execubench.models.inventory.pins import DEFAULT, DEFAULT_ORGANISATION
from execubench.plans.load import DEFAULT_PLAN, shipped_plans

POOL = "execubench"
NIGHTLY = "17 3 * * *"


def deployments(store: str, cron: str | None = NIGHTLY, **nightly: Any) -> list[dict[str, Any]]:
    """Describe the deployments in the form of `prefect.yaml`. The parameters are what each form starts from."""
    # As fields, a plan fills a dozen screens. Its text takes one.
    plan = shipped_plans()[DEFAULT_PLAN].read_text(encoding="utf-8")
    arms = f"a: threads=1\nb: threads=2\nmodels: [{DEFAULT}]\n"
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
