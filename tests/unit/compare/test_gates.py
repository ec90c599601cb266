"""Gates and their conclusion, from a row's values alone."""

import random
import struct
from datetime import UTC, datetime

import numpy as np
import pytest

from execubench.compare.gates import conclusion_of, with_gates
from execubench.compare.markdown import comparison_markdown
from execubench.compare.release_note import release_note
from execubench.engines.tensors import count_not_finite
from execubench.schemas.comparison import GATES, ComparisonResults, ComparisonRow


def ratio(value, half=0.01):
    return {"value": value, "low": value - half, "high": value + half}


def arm(memory_mib=100):
    figures = {"median_ms": 10, "memory_mib": memory_mib, "memory_range_mib": (memory_mib - 1, memory_mib + 1)}
    return {"runtime": "ExecuTorch 1.5.1", "launches": 4, "file_bytes": 1000, **figures}


def row(**facts):
    sound = {
        "verdict": "unchanged",
        "ratio": ratio(1),
        "pairs": 4,
        "design": "turns",
        "outputs": {"state": "identical"},
    }
    return ComparisonRow.model_validate({"model": "m", "device": "host", "a": arm(), "b": arm(), **sound, **facts})


def sweep(*rows, **rules):
    about = {"run_id": "run", "created": datetime.now(UTC), "a": "1.5.1", "b": "1.6.0", "paired": True, "margin": 0.05}
    return with_gates(ComparisonResults.model_validate({**about, **rules, "models": rows}))


def exit_code(*rows, **rules):
    return conclusion_of(sweep(*rows, **rules)).exit_code


def test_memory_that_can_drift_between_two_runs_is_undecided_unless_they_are_paired():
    drifted, grown = (row(a=arm(11.4), b=arm(mib)) for mib in (15.2, 30))
    assert (exit_code(drifted), exit_code(drifted, paired=False), exit_code(grown, paired=False)) == (3, 4, 3)


def tensors(**measures):
    return {"state": "different", "largest_difference": 0.5, "closeness": [{"name": "logits", "measures": measures}]}


def passages(change, agreement=0.9, half=0.01):
    found = {"passages": 24, "a_perplexity": 20, "b_perplexity": 20 * change, "perplexity": ratio(change, half)}
    return {"state": "different", "detail": "3 of 21 replies differ", "passages": found | {"top1_agreement": agreement}}


def score(a, b, low, high, workload="classify", rows_worse=5):
    change = {"value": b - a, "n": 20, "interval": {"low": low, "high": high, "method": "bonett_price"}}
    facts = {"texts_differ": 5, "rows_worse": rows_worse, "workload": workload}
    return {"name": f"{workload} all", "a": a, "b": b, "change": change, **facts}


def test_an_undecided_stage_is_no_pass_although_the_whole_time_is_unchanged():
    found = conclusion_of(sweep(row(stages={"prefill": {"value": 1.3, "low": 1.04, "high": 1.62}, "decode": ratio(1)})))
    assert (found.state, found.exit_code) == ("undecided", 4)
    assert found.headline.startswith("Undecided: m on host: prefill (1.300 times as long")
    assert found.headline.endswith("or a wider margin. Or waive that with --skip-gate prefill.")


@pytest.mark.parametrize(
    ("facts", "rules", "code"),
    [
        ({"outputs": tensors(cosine=0.99, sqnr_db=17)}, {}, 0),
        ({"outputs": tensors(cosine=0.99, sqnr_db=17), "same_files": True}, {}, 3),
        ({"outputs": tensors(cosine=0.97, sqnr_db=12)}, {}, 3),
        ({"outputs": tensors(cosine=0.97, sqnr_db=12), "min_cosine": 0.9}, {}, 0),
        ({"outputs": tensors(cosine=0.99, sqnr_db=17)}, {"margins": {"min_cosine": 0.995}}, 3),
        ({"outputs": tensors(cosine=1, sqnr_db=0)}, {}, 3),
        ({"outputs": tensors(equal=0.4)}, {}, 3),
        ({"outputs": tensors(equal=0.95)}, {}, 0),
        ({"outputs": tensors(other_size=1)}, {}, 3),
        ({"outputs": tensors(cosine=1, sqnr_db=90) | {"new_not_finite": True}}, {}, 3),
        ({"outputs": tensors(cosine=1, sqnr_db=90)}, {"require_identical": True}, 3),
        ({"outputs": {"state": "not_comparable", "detail": "the arms take different inputs"}}, {}, 4),
        ({"outputs": {"state": "not_comparable"}, "accuracy": [score(0.9, 0.9, -0.01, 0.01)]}, {}, 0),
        ({"outputs": {"state": "different"}, "accuracy": [score(0.9, 0.9, -0.01, 0.01, "smoke")]}, {}, 4),
        ({"outputs": passages(1.02)}, {}, 0),
        ({"outputs": passages(1.1, half=0.05)}, {}, 4),
        ({"outputs": passages(1.3)}, {}, 3),
        ({"outputs": passages(0.8, agreement=0.1)}, {}, 3),
        ({"accuracy": [score(0.8, 0.7, -0.3, 0.1, "smoke")]}, {}, 0),
        ({"accuracy": [score(0.8, 0.55, -0.44, -0.012, "smoke")]}, {}, 4),
        ({"accuracy": [score(0.8, 0.7, -0.3, 0.1)]}, {}, 4),
        ({"accuracy": [score(0, 0, -0.1, 0.1, rows_worse=0)]}, {}, 4),
        ({"b": arm(150)}, {}, 3),
        ({"a": arm() | {"gpu_memory_mib": 50}, "b": arm() | {"gpu_memory_mib": 60}}, {}, 3),
        ({"a": arm() | {"gpu_memory_mib": 50}, "b": arm() | {"gpu_memory_mib": 54}}, {}, 0),
        ({"b": arm() | {"memory_mib": None}}, {}, 4),
        ({"lacks": [{"gate": "accuracy", "reason": "it crashed", "fails_in_b": True}]}, {}, 3),
    ],
)
def test_exit_codes(facts, rules, code):
    assert exit_code(row(**facts), **rules) == code


@pytest.mark.parametrize("seed", range(40))
def test_a_lack_passes_only_when_its_own_gate_is_skipped_and_the_first_line_says_so(seed):
    chance = random.Random(seed)
    gate = chance.choice(["time", "accuracy", "outputs"])
    outputs = tensors(cosine=1, sqnr_db=90) if gate == "outputs" else {"state": "identical"}
    lacking = row(
        model="x", outputs=outputs, **{chance.choice(["unplanned", "lacks"]): [{"gate": gate, "reason": "gone"}]}
    )
    rows = chance.sample([lacking, row(), row(model="n", verdict="faster", ratio=ratio(0.5))], 3)
    others = chance.sample([each for each in GATES if each != gate], chance.randrange(len(GATES)))
    found = conclusion_of(sweep(*rows, skip_gates=others))
    assert found.exit_code == 4
    assert found.headline.startswith(f"Not checked: x on host: {gate} (gone).")
    waived = conclusion_of(sweep(*rows, skip_gates=[gate]))
    assert (waived.exit_code, waived.headline) == (0, f"Nothing regressed. Skipped: {gate} (not checked).")


def test_a_regression_comes_before_a_failure_and_that_before_an_open_gate():
    slower = row(verdict="slower", ratio=ratio(2))
    failed = ComparisonRow(model="f", device="host", verdict="failed", reason="It is no model.")
    undecided = row(verdict="undecided", ratio=ratio(1, 0.2))
    assert [exit_code(slower, failed, undecided), exit_code(failed, undecided), exit_code(undecided)] == [3, 1, 4]


def zoo():
    rows = []
    for device in ("pixel", "galaxy"):
        mended = {"verdict": "failed", "fails_in": "a", "reason": "Fails in A only: it aborted.", "ratio": None}
        facts = [
            {"verdict": "faster", "ratio": ratio(0.515), "b": arm(60)},
            {},
            mended,
            {"outputs": tensors(cosine=0.9991, sqnr_db=27)},
            {"stages": {"prefill": ratio(0.8), "decode": ratio(1.01)}},
            {"outputs": passages(1.02), "accuracy": [score(0.8, 0.8, -0.1, 0.1, "smoke")]},
            {"verdict": "slower", "ratio": ratio(1.25), "b": arm(150)} if device == "galaxy" else {},
        ]
        rows += [row(**{"model": f"model {n}", "device": device} | each) for n, each in enumerate(facts)]
    return rows


def test_seven_models_on_two_devices_fit_in_fifteen_lines():
    lines = release_note(sweep(*zoo())).splitlines()
    assert len(lines) == 15
    assert lines[0].startswith("Regressed: model 6 on galaxy: time")
    assert lines[2:11] == [
        "| Model | pixel | galaxy |",
        "|---|---|---|",
        "| model 0 | 1.94x faster | 1.94x faster |",
        "| model 1 | unchanged | unchanged |",
        "| model 2 | aborted → runs | aborted → runs |",
        "| model 3 | unchanged | unchanged |",
        "| model 4 | unchanged (prefill 1.25x faster) | unchanged (prefill 1.25x faster) |",
        "| model 5 | unchanged | unchanged |",
        "| model 6 | unchanged | 1.25x slower |",
    ]
    assert lines[12] == "- Memory: model 0 100.0 → 60.0 MiB; model 6 on galaxy 100.0 → 150.0 MiB."
    assert lines[13].startswith("- Outputs: model 3 cosine 0.999100; model 5 smoke all 80.0% → 80.0%")
    assert lines[14].startswith("- Method: 1.6.0 against 1.5.1, 4 pairs")


def test_a_table_of_a_plain_pass_starts_with_the_table_and_names_a_stand_in():
    assert release_note(sweep(row(stand_in=True))).startswith("| Model | host (a stand-in, no phone) |")
    assert release_note(sweep(row(), skip_gates=["memory"])).startswith("Nothing regressed. Skipped: memory.")


def test_the_full_output_says_each_thing_once():
    text = comparison_markdown(sweep(*zoo()[:6]))
    assert text.startswith("Nothing regressed. Only B runs model 2.")
    for said in ("took turns", "100.0 → 60.0", "ExecuTorch 1.5.1", "0.515", "it aborted", "3 of 21 replies"):
        assert text.count(said) == 1, said


@pytest.mark.parametrize("dtype", ["float16", "float32", "float64", "complex64"])
def test_values_that_are_not_finite_are_counted_as_numpy_counts_them(dtype):
    data = random.Random(dtype).randbytes(80_000) + struct.pack("<4e2f1d", *[float("inf")] * 7) + bytes(8)
    values = np.frombuffer(data, dtype)
    assert count_not_finite(dtype, data) == np.count_nonzero(~np.isfinite(values.view(values.real.dtype))) > 0
