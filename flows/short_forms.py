"""Short forms for the common jobs. Each fills in a plan, and goes on as the flow with the full form does.

No parameter may be None, for which Prefect's form would add a pair of tabs.
"""

import re
from pathlib import Path
from typing import Any, Literal

from prefect.runtime import flow_run
from pydantic import ValidationError

from execubench.compare.load import plan_from_flags
from execubench.errors import ExecubenchError
from execubench.flows.benchmark import benchmark
from execubench.flows.compare import compare
from execubench.flows.parameters import StoreAddress, run_name, subject
from execubench.flows.resilient import resilient_flow
from execubench.flows.units import HOOKS
from execubench.models.inventory.pins import DEFAULT
from execubench.schemas.base import first_problem
from execubench.schemas.plan import Plan

Work = Literal["speed and smoke", "speed", "tensor", "sustained", "smoke", "gsm8k", "ifeval", "bfcl", "long-context"]
SPEED = {"name": "speed", "prompt_tokens": [128], "steps": [64], "rows": 2, "replicates": 5}


def _measure_name() -> str:
    given = flow_run.get_parameters()
    return run_name(subject(_listed(given["models"]), [given["device"]]))


@resilient_flow(name="measure", flow_run_name=_measure_name, **HOOKS)
def measure(
    models: str = DEFAULT,
    work: Work = "speed and smoke",
    device: str = "host",
    rows: int = 0,
    label: str = "",
    max_device_minutes: float = 0,
    rehearse: bool = False,
    store: StoreAddress = "execubench-store",
    tokenizer: str = "",
    aar: str = "",
) -> Any:
    """Measure one model, or rank several.

    Args:
        models: The worker's path of a .pte file, an inventory name or an hf:// address. Several go on separate lines.
        work: What to measure. smoke is twenty easy questions, and tensor times a model that is no LLM.
        device: host, adb, or a phone in Device Farm such as farm:pixel-10.
        rows: How many questions to ask. 0 means all.
        label: A commit or a version, for the history.
        max_device_minutes: The ceiling for a phone in Device Farm.
        rehearse: Let the worker's machine play that phone, at no cost.
        store: The folder or s3:// address for raw files and results.
        tokenizer: The worker's path of an LLM's tokenizer, if none lies beside it.
        aar: The worker's path of an AAR of ExecuTorch, to run the models with.
    """
    for name, value in {"rows": rows, "max_device_minutes": max_device_minutes}.items():
        if value < 0:
            raise ExecubenchError(f'The field "{name}" is {value:g}. Give 0 or more.')
    entries = [{"model": each, "tokenizer": tokenizer.strip() or None} for each in _listed(models)]
    workloads = [SPEED if name == "speed" else {"name": name, "rows": rows or None} for name in work.split(" and ")]
    given = {"label": label or None, "max_device_minutes": max_device_minutes or None, "aar": aar.strip() or None}
    try:
        plan = Plan.model_validate({"models": entries, "workloads": workloads, "devices": [device], **given})
    except ValidationError as error:
        raise ExecubenchError(f"{first_problem(error)}.") from None
    return benchmark.fn(plan, store, rehearse_on="host" if rehearse else None)


def _builds_name() -> str:
    given = flow_run.get_parameters()
    return run_name(f"{Path(given['candidate']).name} against {Path(given['baseline']).name}")


@resilient_flow(name="compare-builds", flow_run_name=_builds_name, **HOOKS)
def compare_builds(
    baseline: str,
    candidate: str,
    models: str = "",
    device: str = "host",
    margin_percent: float = 5,
    store: StoreAddress = "execubench-store",
    tokenizer: str = "",
) -> Any:
    """Say whether a candidate is slower, heavier or less accurate than its baseline.

    Args:
        baseline: A: a .pte file, an AAR, an ExecuTorch version such as 1.5.1, or a setting such as threads=2.
        candidate: B, in the same way.
        models: What both run, unless they are .pte files. Several go on separate lines.
        device: host or adb.
        margin_percent: A smaller change in time counts as unchanged.
        store: The folder or s3:// address for raw files and results.
        tokenizer: The worker's path of an LLM's tokenizer, if none lies beside it.
    """
    given: dict[str, Any] = {
        "devices": [device],
        "margin": margin_percent / 100,
        "tokenizer": tokenizer.strip() or None,
    }
    return compare.fn(plan_from_flags(a=baseline, b=candidate, models=_listed(models), **given), store)


def _listed(text: str) -> list[str]:
    return [each.strip() for each in re.split("[,\n]", text) if each.strip()]
