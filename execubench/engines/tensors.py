"""What engines share for tensor work."""

import hashlib
import math
from pathlib import Path

from execubench.common.files import MIB
from execubench.devices.base import Device
from execubench.engines.base import Execute
from execubench.errors import ExecubenchError
from execubench.models.files import ModelFiles
from execubench.models.tensor_task import Signature, TensorTask
from execubench.pte.values import WIDTHS
from execubench.schemas.job import JobSpec
from execubench.schemas.request import Output
from execubench.schemas.workload import Row
from execubench.store.raw import OUTPUTS

MAX_KEPT_BYTES = 16 * MIB


def stage_inputs(device: Device, files: ModelFiles, spec: JobSpec) -> dict[str, str]:
    """Put the inputs of all the job's rows on the device, and return their paths there by sha256."""
    return {sha256: device.stage(files.inputs[sha256], sha256) for sha256 in spec.workloads[0].input_hashes}


def request_of(row: Row, warmups: int) -> Execute:
    """Return the request that a row of tensor work holds."""
    inputs = [Signature(**each) for each in row.data["inputs"]]
    outputs = [Signature(**each) if each else None for each in row.data["outputs"]]
    if not row.data.get("warm_up", True):
        warmups = 0
    elif row.data.get("turn"):  # The first turn has warmed up. A later one only takes the caches back.
        warmups = min(warmups, 1)
    return Execute(row.data["method"], inputs, outputs, row.data["executions"], warmups)


def profiled_request(spec: JobSpec) -> Execute | None:
    """Return the request to keep an ETDump of, if the job asks for one."""
    row = spec.workloads[0].profiled_row
    return request_of(row, warmups=0) if row else None


def require_room(task: TensorTask, rows: int) -> None:
    """Refuse work whose outputs are to be graded, if a job could not keep them all."""
    row_bytes = sum(math.prod(each.shape) * WIDTHS.get(each.dtype, 1) for each in task.outputs if each)
    if rows * row_bytes > MAX_KEPT_BYTES:
        most = MAX_KEPT_BYTES // row_bytes
        advice = f"Pass --rows {most} or fewer." if most else "Choose a method with smaller outputs."
        raise ExecubenchError(f"A job keeps {MAX_KEPT_BYTES // MIB} MiB of outputs. {advice}")


def keep_output(signature: Signature, data: bytes | bytearray, raw_folder: Path) -> Output:
    """Hash an output. One that is not too large is kept under its hash, so that graders and comparisons can read it."""
    sha256 = hashlib.sha256(data).hexdigest()
    output = Output(dtype=signature.dtype, shape=list(signature.shape), bytes=len(data), sha256=sha256)
    kept = raw_folder / OUTPUTS / f"{output.sha256}.bin"
    kept.parent.mkdir(exist_ok=True)
    if output.bytes + sum(each.stat().st_size for each in kept.parent.iterdir()) <= MAX_KEPT_BYTES:
        kept.write_bytes(data)
    return output
