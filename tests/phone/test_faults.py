"""A phone that heats up, is capped, goes away or loses its server."""

import json
import signal

import pytest

from execubench.store.raw import RawJob
from tests.stand_in.phone import PACKAGE
from tests.support import cell_of, states, wait_for
from tests.support.phone_plans import RELEASED, SPEED, assert_nothing_names_the_phone, plan

SLOW_SPEED = SPEED | {"rows": 6}


def await_requests(cli, count):
    """Returns in the middle of the next one."""

    def started():
        files = list(cli.store.glob("raw/*/samples.jsonl"))
        return files and files[0].read_text().count("request_start") > count and files[0].parent

    return wait_for(started)


def finish(process, code):
    out, err = process.communicate(timeout=300)
    assert (process.returncode, "Traceback" in err) == (code, False), err
    return json.loads(out), err


def test_heat_and_a_cap_are_flagged_and_a_pause_is_waited_out(phone_cli, phone):
    phone.set("token_delay_ms", 40)
    phone.set("cpuset", 1)  # So the clock that counts is that of CPU 0, and not of the fastest.
    arguments = ["run", plan(phone_cli, SLOW_SPEED, warmups=0, cooldown_limit_s=4, heat_period_ms=200), *RELEASED]
    with phone_cli.start(*arguments, "--json") as process:
        await_requests(phone_cli, 3)
        phone.heat(status=1, skin_c=41)
        phone.cap(policy=0, khz=1_200_000)
        folder = await_requests(phone_cli, 4)
        phone.heat(status=3, skin_c=46)
        assert any("paused because the phone is too hot" in line for line in process.stderr)
        wait_for(lambda: '"skin_c":46' in (folder / "samples.jsonl").read_text().rpartition("request_start")[2])
        phone.heat(status=1, skin_c=41)
        outcome, _ = finish(process, 0)

    cell = cell_of(outcome, "speed")
    assert cell["state"] == "measured"
    assert cell["rows_finished"] == 6
    assert {cell["flags"][name] for name in ("thermal_event", "clock_capped", "clock_drop")} <= {2, 3}
    assert cell["flags"]["not_cooled"] == 2
    assert any("kept the engine off its fastest cores (CPU 7)" in each for each in cell["caveats"])
    assert cell["metrics"]["skin_c"]["value"] == 46
    assert [each.outcome for each in RawJob(folder).job.cooldowns][-3:] == ["cool", "timed_out", "timed_out"]
    phone_cli("verify", outcome["results"])
    assert phone.leftovers() == []


@pytest.mark.parametrize(
    ("fault", "reason"),
    [
        (lambda phone: phone.unplug(), "The phone was disconnected in mid-request"),
        (lambda phone: phone.shell(f"kill -9 $(pidof {PACKAGE})"), "ExecuServe was killed"),
    ],
    ids=["unplugged", "killed"],
)
def test_a_job_that_is_cut_short_says_why_keeps_its_requests_and_leaves_the_phone_clean(
    phone_cli, phone, fault, reason
):
    phone.set("token_delay_ms", 100)
    arguments = ["run", plan(phone_cli, SLOW_SPEED, warmups=0), *RELEASED, "--fixed-performance", "--json"]
    with phone_cli.start(*arguments) as process:
        folder = await_requests(phone_cli, 2)
        assert phone.leftovers()
        fault(phone)
        outcome, err = finish(process, 1)

    assert states(outcome) == ["failed"]
    assert reason in outcome["jobs"][0]["reason"]
    *finished, last = (request.status for request in RawJob(folder).requests)
    assert set(finished) == {"ok"}
    assert len(finished) >= 2
    assert last == "error"
    assert cell_of(outcome, "speed")["state"] == "partial"
    phone_cli("verify", outcome["results"])
    assert_nothing_names_the_phone(phone_cli, phone, err)
    phone.plug_in()
    wait_for(lambda: phone.leftovers() == [], 30)


@pytest.mark.parametrize("stop", [signal.SIGINT, signal.SIGKILL], ids=lambda stop: stop.name)
def test_the_phone_restores_itself_when_execubench_is_stopped(phone_cli, phone, stop):
    phone.set("token_delay_ms", 100)
    with phone_cli.start("run", plan(phone_cli, SLOW_SPEED), *RELEASED, "--fixed-performance") as process:
        await_requests(phone_cli, 1)
        process.send_signal(stop)
        process.wait(120)
    if stop == signal.SIGKILL:  # A forward belongs to the adb server, and only its maker could remove it.
        phone.lab.adb("forward", "--remove-all")
    wait_for(lambda: phone.leftovers() == [], 30)
