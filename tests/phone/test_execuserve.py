"""The app as an engine: which build it is, and what the released one gets wrong."""

import threading
import time
from contextlib import contextmanager
from dataclasses import replace

import pytest

from execubench.devicefarm.target import FARM_PLATFORM
from execubench.devices.adb.device import AdbDevice
from execubench.devices.base import DeviceError
from execubench.engines.execuserve.app import App, read_apk
from execubench.engines.registry import choose_engines
from execubench.engines.requests import Generate
from execubench.engines.timing import derive
from execubench.errors import ExecubenchError
from execubench.plans.rows import choose_rows
from execubench.schemas.job import JobSpec
from execubench.schemas.plan import Plan, WorkloadEntry
from execubench.schemas.protocol import Protocol
from tests.stand_in.phone import APKS, PACKAGE
from tests.support import TINY, wait_for

FINE = Protocol(min_prefill_ms=0, min_decode_ms=0, min_decode_steps=0)
QUESTION = Generate([{"role": "user", "content": "What is the capital of France?"}], 32)


def engine_of(apk, **settings):
    plan = Plan(models=["x"], workloads=["smoke"], apk=apk and str(APKS / apk), **settings)
    return choose_engines(plan, FARM_PLATFORM)[0].engine


@contextmanager
def started(engine, tiny, log, threads=1):
    device = AdbDevice()
    work = choose_rows(WorkloadEntry(name="smoke"), tiny, 0, None)
    about = {"device_id": device.probe().id, "runtime": engine.identity(threads, FINE), "protocol": FINE}
    spec = JobSpec(model=tiny.identity, workloads=[work], replicate=1, **about)
    with engine.start(device, tiny.files, spec, log) as running:
        yield running


def test_the_apks_version_gives_the_runtime():
    assert [engine_of(apk).executorch for apk in ("released.apk", "newer.apk")] == ["1.5.1", "1.6.0"]
    assert engine_of("contract.apk", runtimes=["1.7.0"]).identity(None, FINE).executorch_declared


@pytest.mark.parametrize(
    ("apk", "settings", "message"),
    [
        ("newer.apk", {"runtimes": ["1.5.1"]}, "runs ExecuTorch 1.6.0, and the plan names 1.5.1"),
        ("contract.apk", {}, r"Name that one version with --runtime\..*--runtime 1\.6\.0"),
        ("released.apk", {"require_contract": True}, "does not speak the benchmark contract"),
        ("released.apk", {"apk_sha256": "0" * 64}, "the plan pins 0000"),
        ("other.apk", {}, "not ExecuServe"),
        (TINY, {}, "not an APK"),
        (None, {"engine": "execuserve"}, "needs its APK"),
    ],
)
def test_a_plan_that_does_not_match_its_apk_is_refused(apk, settings, message):
    with pytest.raises(ExecubenchError, match=message):
        engine_of(apk, **settings)


def test_a_refused_install_comes_with_advice(phone):
    phone.set("install_failure", "INSTALL_FAILED_UPDATE_INCOMPATIBLE: signatures do not match")
    with pytest.raises(DeviceError, match="adb uninstall"):
        App(AdbDevice(), read_apk(APKS / "released.apk")).install()
    assert phone.leftovers() == []


def test_the_released_apps_figures_are_corrected(phone, tiny, tmp_path):
    long = "Light falls on the wall. " * 70
    with started(engine_of("released.apk"), tiny, tmp_path / "log") as running:

        def timed_chat():  # The app's clock counts milliseconds, and the tiny model can decode within one.
            exchange = running.endpoint.generate(QUESTION, 120, time.monotonic_ns)
            return derive(exchange, running.runtime.timing_source, FINE).decode_tps and exchange

        chat = wait_for(timed_chat)
        raw = running.endpoint.generate(Generate(long, 4), 120, time.monotonic_ns)
        too_long = running.endpoint.generate(Generate(long, 2000), 120, time.monotonic_ns)

    claimed = chat.engine_stats["timings"]
    found = derive(chat, running.runtime.timing_source, FINE)
    count = claimed["predicted_n"]
    assert found.decode_tps == pytest.approx(claimed["predicted_per_second"] * (count - 1) / count)
    assert found.ttft_ms == claimed["first_token_ms"] - claimed["queue_ms"] < claimed["first_token_ms"]
    assert raw.engine_stats["run"]["prompt_tokens"] != raw.prompt_tokens == len(tiny.tokenizer.encode_raw(long))
    assert too_long.status == "overflow"
    assert phone.state("overran") == ""
    assert running.load.baseline_rss_kib, "the app must not load the model by itself"
    assert f"over {running.endpoint.prompts.chunk - 1} characters in pieces" in running.caveats[0]


def test_a_model_of_no_known_family_gives_clean_replies_and_is_not_barred_by_a_kill(phone, tiny, tmp_path):
    model = replace(tiny, identity=tiny.identity.model_copy(update={"name": "my"}))
    with started(engine_of("released.apk"), model, tmp_path / "log") as running:
        phone.set("token_delay_ms", 2000)
        killing = f"until [ -f /data/stand-in/in_native_call ]; do sleep 0.1; done; am force-stop {PACKAGE}"
        threading.Thread(target=phone.shell, args=[killing]).start()
        assert running.endpoint.generate(QUESTION, 120, time.monotonic_ns).status == "error"
    phone.set("token_delay_ms", 0)
    with started(engine_of("released.apk"), model, tmp_path / "log") as running:
        answer = running.endpoint.generate(QUESTION, 120, time.monotonic_ns)
    assert "my-execubench" in phone.state("broken")
    assert "Paris" in answer.reply
    assert "<|" not in answer.reply
    assert answer.finish_reason == "stop"
    assert len(list(phone.root.glob("sdcard/**/*.pte"))) == 1


def test_the_app_is_told_its_threads_and_a_cached_prompt_that_differs_is_marked(phone, tiny, tmp_path):
    phone.set("cpuset", 1)
    phone.set("think_tokens", 4)
    with started(engine_of("released.apk"), tiny, tmp_path / "log", threads=None) as running:
        first = running.endpoint.generate(QUESTION, 120, time.monotonic_ns)
        history = [*QUESTION.prompt, {"role": "assistant", "content": first.reply}, *QUESTION.prompt]
        second = running.endpoint.generate(Generate(history, 4, reuse_cache=True), 120, time.monotonic_ns)
        conditions = AdbDevice().conditions(running.process.pid())
    assert phone.state("app_threads") == "1"
    assert running.runtime.threads == 1
    assert conditions.allowed_cpus == [0]
    assert conditions.clock_domains == ["policy0"]
    assert first.uncertain is None
    assert "prompt" in second.uncertain


def test_an_app_whose_battery_use_is_restricted_is_refused_with_the_cause(phone):
    phone.set("appops", "RUN_ANY_IN_BACKGROUND: ignore; time=+1h2m ago")
    with (
        pytest.raises(DeviceError, match="set to Restricted"),
        App(AdbDevice(), read_apk(APKS / "released.apk")).awake(),
    ):
        pass
