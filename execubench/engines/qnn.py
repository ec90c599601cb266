"""Qualcomm's NPU: its licence, which chip a file is for, and the simulator that plays it on x86-64."""

import os
from collections.abc import Collection

from execubench.engines.registry import NoEngineError
from execubench.models.files import ModelFiles
from execubench.pte.delegates import CHIPS, QNN, QnnTarget
from execubench.pte.program import read_program

LICENCE_VARIABLE = "EXECUBENCH_ACCEPT_QUALCOMM_LICENCE"
SIMULATED = "Qualcomm's simulator played the NPU, so there are no times and no memory."
NO_SPEED = "Here a simulator plays Qualcomm's NPU, and its speed means nothing. Measure that on a phone."


def require_licence() -> None:
    if os.environ.get(LICENCE_VARIABLE, "").lower() not in ("1", "true", "yes"):
        raise NoEngineError(
            "A QNN model needs Qualcomm's libraries, and fetching them accepts Qualcomm's licence. "
            f"Read docs/licences.md, and set {LICENCE_VARIABLE}=1 if you accept it."
        )


def npu_of(files: ModelFiles) -> QnnTarget | None:
    """Return what a model was compiled for. None if it holds no compiled QNN context."""
    contexts = {} if files.is_remote else read_program(files.pte).qnn_contexts
    return next(filter(None, (each.target for each in contexts.values())), None)


def is_simulated(backends: Collection[str], architecture: str) -> bool:
    return QNN in backends and architecture == "x86_64"


def chip_refusal(npu: QnnTarget, soc: str | None, is_paid: bool) -> str | None:
    """Say why a phone with this chip can't load the file. Only a phone that costs nothing may try on a doubt."""
    if npu.chip not in CHIPS.values() or soc is None:
        doubt = f"The model is compiled for the NPU of {npu.chip}, and the phone is not known to have that."
        return f"{doubt} Probe it with `execubench devices build`." if is_paid else None
    if soc.upper().startswith(npu.chip):
        return None
    return f"The model is compiled for the NPU of {npu.chip}, and the phone has {soc}. Export it for that chip."
