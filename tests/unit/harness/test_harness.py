"""The real server in a job, on a device whose /sys is a folder that the test writes."""

import os
import shutil
from contextlib import contextmanager, nullcontext
from dataclasses import replace

import pytest

from execubench.analysis.merging import merged_grid
from execubench.analysis.summarise import rebuild, rejection
from execubench.devices.base import Watched
from execubench.devices.host import Host, HostSensors
from execubench.engines.requests import RunningEngine
from execubench.harness.job import run_job
from execubench.plans.rows import choose_rows
from execubench.report.overview import sections
from execubench.schemas.job import Conditions, JobSpec, Load
from execubench.schemas.plan import WorkloadEntry
from execubench.schemas.protocol import Protocol
from execubench.schemas.sample import SampleRecord
from execubench.store.base import new_job_id
from execubench.store.opening import LocalStore
from execubench.store.records import seal
from execubench.workloads.base import user
from execubench.workloads.smoke import Smoke
from tests.support.mac import pretend_to_be_a_mac

POLICY = "sys/devices/system/cpu/cpufreq/policy"
SPEED = WorkloadEntry(name="speed", prompt_tokens=[32], steps=[600], rows=4)


class Board(Host):
    def __init__(self, root):
        self.root = root
        self.write(
            {f"{POLICY}0/{name}": 2_000_000 for name in ("cpuinfo_max_freq", "scaling_max_freq", "scaling_cur_freq")}
        )
        self.write(
            {f"{POLICY}4/{name}": 3_000_000 for name in ("cpuinfo_max_freq", "scaling_max_freq", "scaling_cur_freq")}
        )
        for number, (kind, value) in enumerate([("cpu-big", 61_500), ("cpu-little", -273_000), ("skin", 30_000)]):
            self.write(
                {f"sys/class/thermal/thermal_zone{number}/{name}": v for name, v in (("type", kind), ("temp", value))}
            )

    def write(self, files):
        for name, value in files.items():
            (self.root / name).parent.mkdir(parents=True, exist_ok=True)
            (self.root / name).write_text(f"{value}\n")

    def conditions(self, pid):
        return Conditions()

    def sensors(self, watched):
        return nullcontext(HostSensors(watched, self.root))


class Meddler:
    """The session's server as an engine, with a hook before and after each request."""

    def __init__(self, served, before=lambda number, ask: ask, after=lambda number, exchange: exchange):
        self.served = served
        self.before = before
        self.after = after
        self.sent = 0

    def cold_load_ms(self, device, files, spec, log):
        return 2.0

    @contextmanager
    def start(self, device, files, spec, log):
        yield RunningEngine(
            self,
            Watched(lambda: self.served.process.pid),
            spec.runtime,
            Load(load_ms=1, baseline_rss_kib=None),
            lambda: None,
        )

    def generate(self, ask, timeout_s, clock):
        self.sent += 1
        return self.after(self.sent, self.served.client.generate(self.before(self.sent, ask), timeout_s, clock))


@pytest.fixture
def measure(tmp_path, served, tiny):
    store = LocalStore(tmp_path / "store")

    def run(entry, engine, device=None, runtime=None, model=None, **protocol):
        device = device or Host()
        spec = JobSpec(
            model=tiny.identity.model_copy(update=model),
            device_id=device.probe().id,
            runtime=served.runtime.model_copy(update=runtime),
            protocol=Protocol(warmups=0, **protocol),
            workloads=[choose_rows(entry, tiny, 0, None)],
            replicate=1,
        )
        folder = store.raw(new_job_id(spec))
        run_job(spec, folder, tiny.files, device, engine)
        seal(folder)
        return rebuild(merged_grid(store, []), store, None)

    return run


def test_a_throttled_device_is_flagged(measure, served, tmp_path):
    board = Board(tmp_path / "board")

    def throttle(number, ask):
        if number == 3:
            board.write({f"{POLICY}4/scaling_cur_freq": 2_500_000})
        if number == 4:
            board.write({f"{POLICY}4/scaling_max_freq": 2_500_000})
        return ask

    (cell,) = measure(SPEED, Meddler(served, throttle), board, sample_period_ms=10).cells
    assert cell.flags["clock_drop"] == 2
    assert cell.flags["clock_capped"] == 1
    assert cell.metrics["soc_c"].value == 61.5
    assert cell.metrics["skin_c"].value == 30
    # The board has no /proc, like macOS.
    assert cell.metrics["peak_rss_mib"].value > 0
    assert cell.metrics["anon_mib"].value is None
    assert cell.metrics["anon_mib"].reason == "this system has no /proc"


def test_a_system_with_no_sensors_gives_reasons_and_no_zeros(tmp_path):
    sensors = HostSensors(Watched(os.getpid), tmp_path)
    readings = sensors.memory_and_clocks() | sensors.processor_times() | sensors.pss() | sensors.heat()
    assert readings.keys() == {"rss_kib"}
    assert sensors.missing.keys() == SampleRecord.model_fields.keys() - {
        "format_version",
        "t_ns",
        "trigger",
        "rss_kib",
        "raw",
        "footprint_kib",
        "peak_footprint_kib",
    }


def test_an_early_stop_leaves_the_speed_cell(measure, served):
    def stop_early(number, ask):
        return replace(ask, prompt=[user("Say hello.")], ignore_eos=False) if number == 2 else ask

    (cell,) = measure(SPEED, Meddler(served, stop_early)).cells
    assert cell.left_out == {"early_stop": 1}
    assert cell.metrics["kept"].value == 0.75
    assert cell.metrics["decode_tps"].n == 3


def failing(when):
    return lambda number, exchange: exchange.model_copy(
        update={"status": "timeout", "error": "slow"} if when(number) else {}
    )


def test_a_failed_row_is_wrong_and_the_job_goes_on(measure, served):
    (cell,) = measure(WorkloadEntry(name="smoke"), Meddler(served, after=failing(lambda number: number == 1))).cells
    assert cell.state == "measured"
    assert cell.metrics["errors"].value == 0.05
    assert cell.metrics["accuracy"].n == 20
    assert cell.metrics["accuracy"].value == 0.75


def test_a_broken_engine_ends_the_job_and_later_rows_are_not_run(measure, served):
    (cell,) = measure(WorkloadEntry(name="smoke"), Meddler(served, after=failing(lambda number: number > 3))).cells
    assert cell.state == "partial"
    assert "5 requests in a row failed" in cell.reason
    assert cell.metrics["accuracy"].n == cell.rows_finished < cell.rows_planned


def test_a_job_without_one_answer_has_failed_and_a_rerun_replaces_it(measure, served):
    entry = WorkloadEntry(name="smoke", rows=2)
    (failed,) = measure(entry, Meddler(served, after=failing(lambda number: True))).cells
    assert failed.state == "failed"
    assert failed.reason == "Every request failed, the last with: slow"
    (cell,) = measure(entry, Meddler(served)).cells
    assert cell.state == "measured"
    assert cell.rows_planned == 2
    assert cell.metrics["errors"].value == 0


def test_a_device_that_stays_warm_is_flagged(measure, served, tmp_path):
    entry = WorkloadEntry(name="smoke", rows=2)
    (cell,) = measure(entry, Meddler(served), Board(tmp_path / "board"), max_skin_c=25, cooldown_limit_s=0).cells
    assert cell.flags["not_cooled"] >= 2


def test_unlike_results_are_never_shown_alike(measure, served):
    entry = WorkloadEntry(name="smoke", rows=1)
    measure(entry, Meddler(served))
    measure(entry, Meddler(served), seed=1)
    summary = measure(entry, Meddler(served), model={"sha256": "f" * 64})
    names, versions = zip(*(model.name.split(" · ") for model in summary.models), strict=True)
    assert (names, len(set(versions))) == (("tiny", "tiny"), 2)
    assert ["protocol" in section.title for section in sections(summary, details=True)[1:]] == [True, True, False]


def test_a_grader_that_breaks_costs_only_its_own_job(measure, served, monkeypatch, tmp_path):
    measure(WorkloadEntry(name="smoke", rows=1), Meddler(served))
    shutil.rmtree(tmp_path / "store/tables")
    monkeypatch.setattr(Smoke, "grade", lambda *arguments: 1 / 0)
    summary = measure(WorkloadEntry(name="speed", prompt_tokens=[8], steps=[4], rows=1), Meddler(served))
    assert [(cell.workload, cell.state) for cell in summary.cells] == [("speed", "measured"), ("smoke", "failed")]
    assert rejection(summary, LocalStore(tmp_path / "store")).exit_code == 1


def test_two_runtimes_never_pool_and_their_agreement_is_given(measure, served):
    def reword(number, exchange):
        return exchange.model_copy(update={"reply": exchange.reply.replace("Paris", "Lyon").replace("Tokyo", "TOKYO")})

    measure(WorkloadEntry(name="smoke"), Meddler(served))
    summary = measure(WorkloadEntry(name="smoke"), Meddler(served, after=reword), runtime={"executorch": "1.6.0"})
    assert [cell.metrics["accuracy"].value for cell in summary.cells] == [0.8, 0.75]
    (agreement,) = summary.agreements
    assert agreement.rows == 20
    assert agreement.texts_differ == 2
    assert agreement.verdicts_differ == 1
    assert agreement.difference.value == -0.05
    assert agreement.difference.interval.method == "bonett_price"


def test_a_device_that_idles_capped_is_flagged_only_below_its_own_ceiling(measure, served, tmp_path):
    board = Board(tmp_path / "board")
    board.write({f"{POLICY}4/scaling_max_freq": 2_100_000})

    def throttle(number, ask):
        if number == 4:
            board.write({f"{POLICY}4/scaling_max_freq": 1_500_000})
        return ask

    (cell,) = measure(SPEED, Meddler(served, throttle), board, sample_period_ms=10).cells
    assert cell.flags["clock_capped"] == 1
    assert cell.caveats == ["Even when idle, the device holds its fastest cores to 70% of their top clock."]


def test_a_macs_footprint_stands_beside_its_rss(measure, served, monkeypatch):
    pretend_to_be_a_mac(monkeypatch, footprint_mib=900, peak_mib=1100, pressure=0)
    summary = measure(WorkloadEntry(name="smoke", rows=1), Meddler(served))
    (cell,) = summary.cells
    assert cell.metrics["peak_footprint_mib"].value == 1100
    assert cell.metrics["peak_rss_mib"].value < 100
    assert cell.caveats == ["The machine was on battery.", "Low Power Mode was on."]
    assert sections(summary)[1].tables[-1].columns[1:4] == [
        "peak footprint, MiB",
        "footprint added by the model, MiB",
        "peak memory, MiB",
    ]
