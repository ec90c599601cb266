"""Any method of any file, as tensors."""

import re

import numpy as np
import pytest

from execubench.errors import ExecubenchError
from execubench.inspection.facts import inspect_file
from execubench.models.interface import Input, Interface
from execubench.models.resolve import resolve_model
from execubench.models.tensor_inputs import InputMaker
from execubench.models.tensor_task import input_file
from execubench.pte.method import WIDTHS, Value
from execubench.schemas.plan import ModelEntry
from tests.support import EXPORTS, PROGRAMS
from tests.support.local_runs import cells_of

TENSOR = [{"name": "tensor", "rows": 1, "executions": 2}]
METHODS = str(PROGRAMS / "methods.pte")


@pytest.mark.integration
def test_several_methods_have_a_job_each_and_one_together(store):
    cells = cells_of(store, {"model": str(EXPORTS / "qualcomm-llama-static.pte"), "method": "all"}, TENSOR)
    by_bucket = {cell.bucket: cell for cell in cells}
    predicted = {name: cell.metrics["predicted_memory_mib"].value for name, cell in by_bucket.items()}
    assert by_bucket.keys() == {"kv_forward", "prefill_forward", "kv_forward@together", "prefill_forward@together"}
    assert len({cell.jobs[0] for cell in cells}) == 3
    assert by_bucket["kv_forward"].outputs == by_bucket["kv_forward@together"].outputs
    assert predicted["kv_forward@together"] > max(predicted["kv_forward"], predicted["prefill_forward"])


@pytest.mark.integration
@pytest.mark.parametrize("engine", ["builtin", "python"])
def test_scalars_have_the_exports_values(store, engine):
    (cell,) = cells_of(store, {"model": METHODS, "method": "scalars"}, TENSOR, engine=engine)
    assert cell.state == "measured", cell.reason


@pytest.mark.integration
def test_an_input_may_be_smaller_than_its_bound_and_its_output_says_so(store, tmp_path):
    entry = {"model": METHODS, "method": "dynamic", "inputs": str(tmp_path / "x.npy")}
    np.save(entry["inputs"], np.ones((3, 2), np.float32))
    (cell,) = cells_of(store, entry, TENSOR)
    assert store.raw_job(cell.jobs[0]).requests[0].execution.outputs[0].shape == [3, 2]
    np.save(entry["inputs"], np.ones((9, 2), np.float32))
    assert "holds float32[9, 2], and the input is float32[8, 2] at most" in cells_of(store, entry, TENSOR)[0].reason


@pytest.mark.parametrize("dtype", WIDTHS)
def test_an_input_of_every_type_can_be_seeded(dtype):
    value = Value("tensor", dtype, (2, 3), bytes=6 * WIDTHS[dtype])
    (seeded,) = InputMaker(Interface("forward", [Input(value)], [])).seeded(0).inputs
    assert input_file(seeded.sha256).stat().st_size == value.bytes


def test_inputs_belong_to_one_method(tmp_path):
    with pytest.raises(ExecubenchError, match="Inputs belong to one method"):
        resolve_model(ModelEntry(model=METHODS, method=["int8", "int16"], inputs=["x.npy"]), None)


@pytest.mark.integration
@pytest.mark.parametrize(
    ("file", "reason"),
    [
        ("cases/programs/bundled.bpte", None),
        ("cases/programs/npu_style_llm.pte", None),
        ("cases/programs/old_layout_no_weights.pte", "old layout.*Export it again"),
        ("cases/programs/vendor_operator.pte", "calls acme::add.out, which no wheel"),
        ("third-party/pte/add_2023.pte", "old layout"),
        ("third-party/pte/bundled_program.bpte", None),
        ("third-party/pte/ethos_u_minimal.pte", "needs EthosUBackend"),
        ("third-party/pte/keyword_spotting_cortex_m.pte", "calls cortex_m::"),
        ("third-party/pte/linear_2024_inline_constants.pte", "old layout"),
        ("third-party/pte/maxpool2d.pte", None),
        ("third-party/pte/openvino_tiny.pte", "OpenVINO"),
        ("third-party/pte/scalar_input.pte", None),
        ("third-party/pte/stories260k_qnn.pte", "QNN"),
    ],
)
def test_other_peoples_programs_are_inspected_and_run_or_get_a_true_reason(third_party_data, store, file, reason):
    assert inspect_file(str(third_party_data / file))["methods"]
    (cell,) = cells_of(store, third_party_data / file, TENSOR)
    assert cell.state == ("failed" if reason else "measured"), cell.reason
    assert not reason or re.search(reason, cell.reason)


@pytest.mark.integration
@pytest.mark.parametrize("engine", ["builtin", "python"])
def test_a_large_input_is_held_once(cases, store, engine):
    (cell,) = cells_of(store, cases / "programs/big_input.pte", [{"name": "tensor", "rows": 2}], engine=engine)
    assert cell.metrics["model_memory_mib"].value == pytest.approx(cell.metrics["predicted_memory_mib"].value, abs=16)


@pytest.mark.integration
def test_each_method_of_a_hybrid_export_runs(cases, store):
    cells = cells_of(store, {"model": str(cases / "exports/hybrid/hybrid_xnnpack.pte"), "method": "all"}, TENSOR)
    assert [cell.state for cell in cells] == ["measured"] * 4
