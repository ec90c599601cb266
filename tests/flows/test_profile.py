"""Profiles, from the command line and against ExecuTorch's own reader."""

import json
import subprocess
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from execubench.errors import EvidenceError
from execubench.pte.etdump import read_runs
from execubench.report.profiles import read_events
from execubench.store.opening import LocalStore
from tests.support import EXPORTS, PROGRAMS, SMALL, TINY, summary_of
from tests.support.local_runs import summary_of_run

INSPECTOR = """
import json, statistics, sys
from executorch.devtools import Inspector
totals = {}
for block in Inspector(etdump_path=sys.argv[1]).event_blocks:
    for event in block.events if block.name == "Execute" else ():
        totals[event.name] = totals.get(event.name, 0) + statistics.median(event.perf_data.raw)
print(json.dumps(totals))
"""


def test_an_llm_gets_a_prefill_and_a_decode_step_by_operator_shape_and_call(cli, tab):
    arguments = ["run", "--model", TINY, "--profile-at", 40, "--rows", 1, "--threads", 1]
    shown = cli(*arguments).stdout
    outcome = cli.json(*arguments)
    prefill, decode = summary_of(outcome)["profiles"]

    assert [prefill["stage"], decode["stage"]] == ["prefill of 40 tokens", "decode step at position 40"]
    assert "no delegate took" in shown
    for profile in (prefill, decode):
        linear = {
            row["name"].rpartition(", weights ")[2]: row["calls"]
            for row in profile["shapes"]
            if "weights" in row["name"]
        }
        kernels = [row["share"] for row in profile["operators"] if "::" in row["name"]]
        assert sum(row["share"] for row in profile["operators"]) == pytest.approx(1)
        assert profile["undelegated_share"] == pytest.approx(sum(kernels))
        assert sorted(linear.values()) == [1, 2, 2, 2, 2], "four in each of two layers, and the head"
        assert len(profile["delegate_calls"]) == 9
    cli("verify", "latest")
    assert "at position 40" in cli("host", "profile", outcome["jobs"][0]["raw"]).stdout
    tab.page.goto(Path(outcome["results"], "report.html").as_uri())
    assert "llama::custom_sdpa" in tab.page.inner_text("[id='Profiles and comparisons']")
    assert "below that" in cli("run", "--model", TINY, "--profile-at", 100_000, code=1).stderr
    assert "--workload speed" in cli("run", "--workload", "smoke", "--profile", code=1).stderr


@pytest.mark.integration
@pytest.mark.parametrize("engine", ["builtin", "python"])
@pytest.mark.parametrize("name", ["export_llm-llama-no_cache", "qualcomm-llama-static", "optimum-gemma3-custom"])
def test_each_convention_is_profiled(store, name, engine):
    model = {"model": str(EXPORTS / f"{name}.pte"), "tokenizer": str(TINY.with_name("tokenizer.json"))}
    speed = {"name": "speed", "rows": 1, "prompt_tokens": 20, "steps": 2, "profile": True}
    prefill, decode = summary_of_run(store, model, [speed], engine=engine).profiles
    assert decode.stage == "decode step at position 20"
    assert decode.repetitions == 8
    assert "unknown instruction" not in {row.name for row in (*prefill.operators, *decode.operators)}


@pytest.fixture(scope="module")
def dump(tmp_path_factory):
    store = LocalStore(tmp_path_factory.mktemp("store"))
    (cell,) = summary_of_run(store, SMALL, [{"name": "tensor", "rows": 1, "profile": True}]).cells
    return store.raw(cell.jobs[0]) / "profile.etdump"


@pytest.mark.slow
def test_the_events_are_those_that_executorchs_inspector_reads(dump, runtime):
    done = subprocess.run([runtime.python, "-c", INSPECTOR, dump], capture_output=True, check=True, timeout=300)
    expected = json.loads(done.stdout.splitlines()[-1])
    assert {each["name"]: each["ms"] for each in read_events(dump)} == pytest.approx(expected)


@pytest.mark.integration
@given(st.floats(0, 1, exclude_max=True), st.binary(min_size=1, max_size=8))
def test_a_damaged_dump_is_read_or_refused(dump, where, junk):
    data = dump.read_bytes()
    at = int(where * len(data))
    damaged = dump.parents[2] / "damaged.etdump"
    damaged.write_bytes(data[:at] + junk + data[at + len(junk) :])
    try:
        assert all(event.ns >= 0 for run in read_runs(damaged) for event in run)
    except EvidenceError as error:
        assert "no ETDump, or is damaged" in str(error)


def test_a_comparison_shows_which_operators_changed(cli):
    arms = ["--a", PROGRAMS / "classifier.pte", "--b", SMALL]
    found = cli.json("compare", "run", *arms, "--profile", "--looks", 4, "--threads", 1, code=None)
    (linear,) = (each for each in found["models"][0]["operators"] if each["name"].startswith("Fully Connected"))
    assert linear["a_calls"] == 0
    assert linear["b_calls"] > 0
    assert "Fully Connected" in Path(found["results"], "compare.md").read_text()
    cli("verify", found["results"])
