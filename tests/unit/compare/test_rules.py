"""What a comparison counts, caches and exits with. A scripted engine gives the times, so verdicts are certain."""

import time
from dataclasses import dataclass, field
from datetime import UTC, datetime
from itertools import count
from types import SimpleNamespace

import pytest

from execubench.analysis.merging import merged_grid
from execubench.analysis.summarise import rebuild
from execubench.compare.design import design_for
from execubench.compare.gates import conclusion_of, with_gates
from execubench.compare.markdown import comparison_markdown
from execubench.compare.planning import PlannedComparison, stored
from execubench.compare.rows import comparison_problems, row_of
from execubench.compare.work import in_turns
from execubench.devices.host import Host
from execubench.errors import ExecubenchError
from execubench.harness.job import run_job
from execubench.harness.pairs import run_comparison
from execubench.harness.ratios import Launch
from execubench.models.files import ModelFiles
from execubench.report.results import write_grid, write_results
from execubench.schemas.comparison import ComparisonResults, Margins
from execubench.schemas.job import ModelIdentity
from execubench.schemas.pairs import ArmSpec, ComparisonSpec
from execubench.schemas.request import Exchange
from execubench.store.base import new_job_id
from execubench.store.raw import RawJob
from tests.support.alterations import results_problems
from tests.support.scripted_engine import NO_TOOLS, TINY, ScriptedEngine, planned, scripted_job

FILES = ModelFiles("scripted", TINY / "tiny.pte", TINY / "tokenizer.json", NO_TOOLS)
MS = 1_000_000


@dataclass
class TimedEngine(ScriptedEngine):
    """``script`` maps the number of a request, from 0, to its milliseconds."""

    template: object = NO_TOOLS
    prompt_tokens: int = 32
    prefill_share: float = 0.5
    numbers: count = field(default_factory=count)

    def generate(self, ask, timeout_s, clock):
        started = clock()
        end_ns = int(self.script(next(self.numbers)) * MS)
        time.sleep(end_ns / 1e9)
        marks = {"call_start_ns": 0, "first_sampled_token_ns": int(end_ns * self.prefill_share), "call_end_ns": end_ns}
        return Exchange(
            status="ok",
            max_tokens=ask.max_tokens,
            reuse_cache=ask.reuse_cache,
            ignore_eos=ask.ignore_eos,
            started_ns=started,
            ended_ns=clock(),
            prompt=ask.prompt,
            finish_reason="length",
            prompt_tokens=self.prompt_tokens,
            cached_tokens=0,
            sampled_tokens=ask.max_tokens,
            engine_stats={"monotonic": marks},
        )


def steady(milliseconds, **settings):
    return TimedEngine(lambda number: milliseconds, **settings)


def failing_at(bad_number):
    def script(number):
        if number == bad_number:
            raise ExecubenchError("The request timed out.")
        return 2

    return TimedEngine(script)


@pytest.fixture(scope="module")
def job_spec(tmp_path_factory):
    work = planned("speed", NO_TOOLS, prompt_tokens=[32], steps=[16], rows=1)
    smoke = scripted_job(planned("smoke", NO_TOOLS, rows=1), lambda ask: "", tmp_path_factory.mktemp("a") / "job")
    return smoke.job.spec.model_copy(update={"workloads": [work]})


def sweep_of(job_spec, size):
    arm = ArmSpec(launch=job_spec)
    return ComparisonSpec(arms=(arm, arm), design=design_for([4, 8], 0.05, size))


def compared(store, spec, a, b):
    """Return the row of a new comparison, and the exit code of a sweep with only that row."""
    setups = [SimpleNamespace(files=FILES, engine=engine) for engine in (a, b)]
    folder = PlannedComparison("scripted", None, spec, setups).new_folder()
    run_comparison(spec, store.root / folder, setups, Host())
    store.seal(store.root / folder)
    assert comparison_problems(store.root / folder) == []
    row = row_of(store, folder, "scripted", "host", spec.design.comparisons, None)
    about = {"run_id": "run", "created": datetime.now(UTC), "a": "a", "b": "b", "paired": True, "margin": 0.05}
    results = with_gates(ComparisonResults(**about, margins=Margins(**spec.design.stage_margins), models=[row]))
    return results.models[0], conclusion_of(results).exit_code


def test_a_request_that_run_rejects_makes_no_build_faster(store, job_spec):
    row, code = compared(store, sweep_of(job_spec, 1), steady(2), steady(1, prompt_tokens=16))
    assert row.verdict == "failed"
    assert row.fails_in == "b"
    assert "prompt_length" in row.reason
    assert code == 3


class FlakyEngine(TimedEngine):
    def generate(self, ask, timeout_s, clock):
        self.asked = getattr(self, "asked", 0) + 1
        return super().generate(ask, timeout_s, clock).model_copy(update={"reply": "odd" * (self.asked % 7 == 0)})


@pytest.mark.parametrize(("is_a_flaky", "verdict"), [(False, "worse"), (True, "not_checked")])
def test_a_gpu_whose_outputs_do_not_repeat_does_not_pass(store, job_spec, monkeypatch, is_a_flaky, verdict):
    monkeypatch.setattr(ModelIdentity, "is_off_cpu", True)
    work = planned("speed", NO_TOOLS, prompt_tokens=[32], steps=[16], rows=4)
    spec = sweep_of(job_spec.model_copy(update={"workloads": [work]}), 1)
    a = FlakyEngine(lambda _: 2) if is_a_flaky else steady(2)
    row, code = compared(store, spec, a, FlakyEngine(lambda _: 2))
    (gate,) = (each for each in row.gates if "other outputs for the same input" in each.finding)
    assert (gate.name, gate.verdict) == ("outputs", verdict)
    assert code != 0


def test_a_failure_in_the_first_pair_is_a_cached_finding(store, job_spec):
    spec = sweep_of(job_spec, 1)
    row, code = compared(store, spec, steady(2), failing_at(0))
    assert row.fails_in == "b"
    assert code == 3
    assert stored(spec, store) == {1: row.folder}


def test_a_later_failure_is_no_regression_and_is_not_cached(store, job_spec):
    spec = sweep_of(job_spec, 1)
    row, code = compared(store, spec, steady(2), failing_at(3))
    assert row.fails_in is None
    assert "timed out" in row.reason
    assert code == 1
    assert stored(spec, store) == {}


def test_a_comparison_with_a_clear_verdict_stays_cached_when_its_sweep_grows(store, job_spec):
    row, _ = compared(store, sweep_of(job_spec, 1), steady(2), TimedEngine(lambda number: 4 + number / 100))
    assert stored(sweep_of(job_spec, 2), store) == {1: row.folder}
    among_two = row_of(store, row.folder, "scripted", "host", 2, None)
    assert among_two.verdict == "slower"
    assert among_two.ratio.low < row.ratio.low


def test_a_close_verdict_is_measured_again_for_a_larger_sweep(store, job_spec):
    row, _ = compared(store, sweep_of(job_spec, 1), steady(2), TimedEngine(lambda number: (2.4, 2.6)[number % 2]))
    assert row.verdict == "slower"
    assert row.pairs == 4
    assert stored(sweep_of(job_spec, 20), store) == {}


def test_one_program_with_two_sets_of_weights_gives_two_cells(store, job_spec):
    for digit, milliseconds in (("1", 1), ("9", 9)):
        model = job_spec.model.model_copy(update={"data_sha256": digit * 64})
        spec = job_spec.model_copy(update={"model": model})
        folder = store.raw(new_job_id(spec))
        run_job(spec, folder, FILES, Host(), steady(milliseconds))
        store.seal(folder)
        assert Launch(RawJob(folder)).times() == pytest.approx([milliseconds])
    grid = merged_grid(store, [])
    summary = rebuild(grid, store, None)

    assert [list(cell.metrics["ttft_ms"].by_job.values()) for cell in summary.cells] == [[0.5], [4.5]]
    assert [model.data_sha256[0] for model in summary.models] == ["1", "9"]
    write_grid(grid, store)
    assert results_problems(write_results(summary, store)) == []


def in_turns_of(job_spec, turns, **stage_margins):
    arm = in_turns(ArmSpec(launch=job_spec), turns, turn_steps=16)
    return ComparisonSpec(arms=(arm, arm), design=design_for([4, 8], 0.05, 1, "turns", stage_margins))


def test_turns_go_in_abba_order_and_cancel_noise_that_both_arms_meet(store, job_spec):
    order = []

    def arm(name, factor):
        def script(number):
            order.append(name)
            return factor * (1, 3, 2)[(len(order) - 1) // 2 % 3]

        return TimedEngine(script)

    row, code = compared(store, in_turns_of(job_spec, 4), arm("a", 1), arm("b", 1.1))
    assert "".join(order[:8]) in ("abbaabba", "baabbaab")
    assert row.design == "turns"
    assert row.pairs == 4
    assert row.ratio.value == pytest.approx(1.1, rel=1e-4)
    assert row.ratio.high - row.ratio.low < 1e-4
    assert code == 3


def test_an_arm_that_fails_in_its_turn_is_a_finding(store, job_spec):
    row, code = compared(store, in_turns_of(job_spec, 4), steady(1), failing_at(1))
    assert row.fails_in == "b"
    assert row.a.launches == 1
    assert code == 3


def test_an_interrupt_in_one_arms_turn_closes_and_seals_both(store, job_spec):
    def script(number):
        raise KeyboardInterrupt

    setups = [SimpleNamespace(files=FILES, engine=engine) for engine in (steady(1), TimedEngine(script))]
    with pytest.raises(KeyboardInterrupt):
        run_comparison(in_turns_of(job_spec, 4), store.root / "one", setups, Host())
    launches = sorted((store.root / "one").glob("*/"))
    assert [RawJob(each).job.state for each in launches] == ["interrupted"] * 2
    assert all((each / "manifest.json").exists() for each in launches)


def test_a_slower_prefill_fails_although_the_whole_time_is_unchanged(store, job_spec):
    spec = in_turns_of(job_spec, 2, prefill=0.05, decode=0.5)
    row, code = compared(store, spec, steady(2), steady(2, prefill_share=0.6))
    verdicts = {each.name: each.verdict for each in row.gates}
    assert row.verdict == "unchanged"
    assert verdicts["prefill"] == "worse"
    assert verdicts["decode"] == "unchanged"
    assert code == 3


def test_medians_that_point_the_other_way_get_a_word(store, job_spec):
    row, _ = compared(store, sweep_of(job_spec, 1), steady(2), steady(3))
    about = {"run_id": "run", "created": datetime.now(UTC), "a": "a", "b": "b", "paired": True, "margin": 0.05}
    odd = row.model_copy(update={"b": row.b.model_copy(update={"median_ms": 1})})
    assert "other way" not in comparison_markdown(ComparisonResults(**about, models=[row]))
    assert "other way" in comparison_markdown(ComparisonResults(**about, models=[odd]))
