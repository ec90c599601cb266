"""Sustained work, cold loads and resets on the real runtime."""

import mmap
from pathlib import Path

import pytest

from execubench.analysis.parse import memory_peaks, request_rows, sample_table
from execubench.devicefarm.budget import cost
from execubench.devicefarm.budget.estimate import estimate
from execubench.engines.wire.runner import Runner
from execubench.errors import ExecubenchError
from execubench.harness import recorder
from execubench.plans.load import plan_from_flags
from execubench.store.raw import SAMPLES, RawJob
from execubench.store.records import journal
from tests.support import EXPORTS, PROGRAMS, TINY, cell_of, copy_of_tiny
from tests.support.local_runs import cells_of
from tests.support.records import reported
from tests.support.sustained import spec_of, sustained_job

CONVOLUTION = PROGRAMS / "convolution.pte"
LFM2 = {"model": str(EXPORTS / "export_llm-lfm2-custom.pte"), "tokenizer": str(TINY.with_name("tokenizer.json"))}
SHORT = {"name": "speed", "prompt_tokens": [16], "steps": [4]}


@pytest.mark.integration
def test_a_conversation_fills_its_cache_starts_again_and_verifies(cli):
    outcome = cli.json("run", "--model", TINY, "--minutes", 0.05, "--pause-s", 0.01, "--threads", 1)
    raw = RawJob(Path(outcome["jobs"][0]["raw"]))
    turns = [each for each in raw.requests if each.phase == "measure"]
    assert 2048 - 128 < max(each.prompt_tokens + each.sampled_tokens for each in turns) <= 2048
    assert sum(not each.cached_tokens for each in turns) > 1
    assert {each.prompt_tokens - each.cached_tokens for each in turns} <= {64, 65}
    assert len(raw.job.cooldowns) == 1
    cell = cell_of(outcome, "sustained")
    assert cell["metrics"]["sustained_share"]["value"] > 0
    assert "under 10 s" in cell["metrics"]["energy_mj_per_token"]["reason"]
    cli("verify", outcome["results"])
    assert "requests.jsonl" in cli("trace", "latest", "sustained", "sustained_share").stdout


@pytest.mark.integration
@pytest.mark.parametrize("engine", ["builtin", "python"])
def test_frames_are_missed_only_by_a_model_that_is_too_slow(store, engine):
    def cell(model, fps):
        (found,) = cells_of(store, model, [{"name": "sustained", "minutes": 0.02, "fps": fps}], engine=engine)
        return found

    easy = cell(CONVOLUTION, 10)
    assert easy.metrics["missed_frames"].value < 0.5
    requests = [each for each in RawJob(store.raw(easy.jobs[0])).requests if each.phase == "measure"]
    assert sum(each.execution.executions for each in requests) <= 12
    assert cell({"model": str(TINY), "method": "forward"}, 10_000).metrics["missed_frames"].value > 0.5


@pytest.mark.integration
def test_a_request_that_fails_ends_the_job(store, monkeypatch):
    def fail_the_fifth(self, exchange):
        return exchange.model_copy(update={"status": "error", "error": "lost"}) if len(self.spans) == 4 else exchange

    monkeypatch.setattr(recorder.Recorder, "_judge", fail_the_fifth)
    (cell,) = cells_of(store, CONVOLUTION, [{"name": "sustained", "minutes": 0.05}])
    assert cell.state == "partial"
    assert cell.metrics["sustained_share"].value is None


@pytest.mark.slow
def test_a_comparison_that_asks_for_energy_does_not_pass_without_it(cli):
    arms = ("--a", "default", "--b", "threads=1", "--model", CONVOLUTION, "--looks", 4, "--minutes", 0.01)
    found = cli.json("compare", "run", *arms, "--skip-gate", "time,memory", code=4)
    (gate,) = (each for each in found["models"][0]["gates"] if each["name"] == "energy")
    assert gate["verdict"] == "not_checked"
    cli("verify", found["results"])


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ({"minutes": 0}, "--minutes"),
        ({"minutes": 1, "pause_s": 30}, "a tenth of the minutes"),
        ({"minutes": 1, "rows": 3}, "one row"),
        ({"minutes": 1, "workloads": ["speed"]}, "Add --workload sustained"),
        ({"max_energy_mj": 5}, "Only the sustained workload"),
    ],
)
def test_flags_that_would_waste_the_minutes_are_refused(flags, message):
    with pytest.raises(ExecubenchError, match=message):
        plan_from_flags(None, **flags)


def test_the_budget_counts_the_minutes_and_the_reloads(store):
    plan = plan_from_flags(None, minutes=30, devices=["farm:pixel-10"])
    assert estimate(plan, store)["work_minutes"] == 31

    def seconds(model, work, **identity):
        spec = spec_of(model, work)
        spec = spec.model_copy(update={"model": spec.model.model_copy(update=identity)})
        return cost.row_seconds(spec, spec.workloads[0], cost.Rates(1e9, 1e9))

    (one_row,) = seconds(TINY, {"name": "sustained", "minutes": 30})
    assert one_row == pytest.approx(31 * 60, abs=1)
    large = {"bytes": 5 * cost.LOAD_BYTES_PER_S}
    assert seconds(LFM2, SHORT, **large)[0] - seconds(TINY, SHORT, **large)[0] == pytest.approx(5)


@pytest.mark.integration
def test_a_load_is_cold_only_if_the_file_has_left_the_cache(store, tmp_path):
    model = copy_of_tiny(tmp_path / "model")
    (cell,) = cells_of(store, model, [SHORT | {"rows": 1}])
    metric = cell.metrics["cold_load_ms"]
    assert metric.by_job or "stayed in the page cache" in metric.reason  # The latter where /tmp is in memory.
    with model.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as held:
        assert held.read()
        (cell,) = cells_of(store, model, [SHORT | {"rows": 2}])
    assert "100% of the file stayed" in cell.metrics["cold_load_ms"].reason


@pytest.mark.integration
def test_lfm2_has_the_same_peak_after_5_rows_and_after_100(store):
    few, many = (cells_of(store, LFM2, [SHORT | {"rows": rows}])[0] for rows in (5, 100))
    assert many.metrics["peak_rss_mib"].value == pytest.approx(few.metrics["peak_rss_mib"].value, rel=0.02)
    replies = {each.reply for each in RawJob(store.raw(many.jobs[0])).requests if each.phase == "measure"}
    assert len(replies) == 1, "each started from a clear state"


@pytest.mark.integration
def test_a_reload_comes_before_the_cool_down(store, monkeypatch):
    events = []
    send, wait = Runner.send, recorder.CooldownGate.wait
    monkeypatch.setattr(Runner, "send", lambda self, name, **fields: events.append(name) or send(self, name, **fields))
    monkeypatch.setattr(recorder.CooldownGate, "wait", lambda self: events.append("cool") or wait(self))
    cells_of(store, LFM2, [SHORT | {"rows": 2}], protocol={"warmups": 1, "cooldown_limit_s": 0})
    steps = [each for each in events if each in ("reset", "cool", "generate")]
    assert steps[-6:] == ["reset", "cool", "generate"] * 2


def test_the_peak_counts_what_was_swapped_out(store):
    raw = sustained_job(store, 1)
    samples = raw.samples
    samples[300] = samples[300].model_copy(update={"rss_kib": 8192, "swap_kib": 4096})
    (raw.folder / SAMPLES).unlink()
    with journal(raw.folder / SAMPLES) as written:
        for each in samples:
            written.append(each)
    changed = RawJob(raw.folder)
    assert memory_peaks(sample_table(changed))["peak_rss_mib"].mib == 12
    assert 1 <= sum("swapped" in each["flags"] for each in request_rows(changed)) <= 2


@pytest.mark.integration
def test_the_report_draws_rate_heat_and_clock_over_one_axis(store, tab):
    sustained_job(store, 3, speed=lambda at_s: 1 if at_s < 60 else 0.7, load_mw=3000)
    page = tab.page
    page.goto(reported(store).as_uri())
    assert "mJ a token (package)" in page.inner_text("[data-table=ranking]")
    page.click("[data-table=sustained] >> text=job 1")
    figures = page.locator(".stacked figure")
    figures.first.wait_for()
    assert [each.split(",")[0] for each in figures.locator("figcaption").all_inner_texts()[:3]] == [
        "Decode",
        "Temperature",
        "Fastest clock domain",
    ]
    assert len({(box["x"], box["width"]) for box in (each.bounding_box() for each in figures.all())}) == 1
    assert tab.errors == []
