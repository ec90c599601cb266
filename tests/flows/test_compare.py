"""Comparisons through the flow: on this machine, on the stand-in phone, and in a rehearsal."""

import json
import shutil
from pathlib import Path
from statistics import geometric_mean

import pytest

from execubench.compare.arms import parse_arm
from execubench.devices.adb.device import AdbDevice
from execubench.devices.base import DeviceError
from execubench.engines.builtin.build import ensure_runner
from execubench.engines.execuserve.app import App, read_apk
from execubench.errors import ExecubenchError
from execubench.models.tokenizer import Tokenizer
from execubench.store.raw import RawJob
from execubench.store.records import seal
from tests.stand_in.phone import APKS, RUNNERS, attached_phone
from tests.support import EXTERNAL, SMALL, TINY, VULKAN, copy_of_tiny
from tests.support.phone_plans import assert_nothing_names_the_phone
from tests.support.records import recorded_runs

QUICK = ("--looks", 4, "--threads", 1)


@pytest.fixture(scope="session")
def newest():
    return ensure_runner("1.6.0", "x86_64")


def compared(cli, *arguments):
    """A tiny model's verdict is left to chance."""
    done = cli("compare", "run", *arguments, *QUICK, "--json", code=None)
    assert done.stdout, done.stderr
    return json.loads(done.stdout), done.returncode


def launch_latencies(folder, side):
    return [RawJob(launch).requests[0].latency_ms for launch in sorted(folder.glob(f"[0-9]*-{side}"))]


def reply_tokens(folder, side, row):
    requests = (request for job in sorted(folder.glob(f"*-{side}")) for request in RawJob(job).requests)
    reply = next(each.reply for each in requests if f"{each.workload} {each.bucket} {each.row}" == row)
    return Tokenizer(TINY.parent / "tokenizer.json").encode(reply)


@pytest.mark.slow
def test_a_sweep_goes_on_past_failures_and_says_what_it_covered(cli, newest):
    for side, files in {"old": (SMALL, VULKAN, EXTERNAL), "new": (SMALL, SMALL, VULKAN)}.items():
        (cli.folder / side).mkdir()
        shutil.copy(EXTERNAL.with_suffix(".ptd"), cli.folder / side / "broken.ptd")
        for name, file in zip(("same", "mended|<b>", "broken"), files, strict=True):
            shutil.copy(file, cli.folder / side / f"{name}.pte")
    (cli.folder / "old/junk.pte").write_text("<html>")
    arguments = ["--a", "old,runtime=1.6.0", "--b", "new,runtime=1.6.0", "--design", "launches"]
    found, code = compared(cli, *arguments)

    rows = {row["model"]: row for row in found["models"]}
    assert code == 3
    assert found["coverage"].startswith("Compared 1 of 4")
    assert rows["same"]["pairs"] == 4
    assert rows["same"]["outputs"]["state"] == "identical"
    a_ms, b_ms = (launch_latencies(cli.store / rows["same"]["folder"], side) for side in "ab")
    assert rows["same"]["ratio"]["value"] == pytest.approx(geometric_mean(b_ms) / geometric_mean(a_ms))
    assert rows["broken"]["fails_in"] == "b"
    assert "NotFound" in rows["broken"]["reason"]
    assert rows["mended|<b>"]["fails_in"] == "a"
    assert rows["junk"]["verdict"] == "failed"
    order = "".join(each.name[-1] for each in sorted((cli.store / rows["same"]["folder"]).glob("[0-9]*/")))
    assert order in ("abbaabba", "baabbaab")
    table = Path(found["results"], "compare.md").read_text()
    assert "only B runs" in table
    assert "mended\\|\\<b\\>" in table
    assert "&lt;b&gt;" in Path(found["results"], "compare.svg").read_text()
    assert compared(cli, *arguments)[0]["models"] == found["models"]

    cli("verify", found["results"])
    results = Path(found["results"])
    (results / "compare.json").write_text((results / "compare.json").read_text().replace('"identical"', '"varies"'))
    (results / "manifest.json").unlink()
    seal(results)
    assert "outputs.state is 'varies'" in cli("verify", results, code=2).stderr
    (requests := next((cli.store / rows["same"]["folder"]).glob("003-*/requests.jsonl"))).write_text("")
    assert str(requests) in cli("verify", results, code=2).stderr


def test_an_llm_gives_its_first_differing_token_and_paired_accuracy(cli):
    data = TINY.read_bytes()
    middle = len(data) * 3 // 4
    other = copy_of_tiny(cli.folder / "other", change=lambda data: data[:middle] + bytes(3000) + data[middle + 3000 :])
    found, _ = compared(cli, "--a", TINY, "--b", other, "--prompt-tokens", 32, "--steps", 16)
    (row,) = found["models"]
    assert row["outputs"]["state"] == "different"
    assert set(row["stages"]) == {"prefill", "decode"}
    first = row["outputs"]["first_difference"]
    a, b = (reply_tokens(cli.store / row["folder"], side, first["row"]) for side in "ab")
    assert a[: first["token"]] == b[: first["token"]]
    assert a[: first["token"] + 1] != b[: first["token"] + 1]
    (smoke,) = row["accuracy"]
    assert smoke["change"]["value"] == pytest.approx(smoke["b"] - smoke["a"])
    assert smoke["change"]["n"] == 20
    assert smoke["change"]["interval"]["method"] == "bonett_price"
    cli("verify", found["results"])


@pytest.mark.integration
def test_two_stored_runs_are_called_unpaired(plain_cli):
    a, b = (run["results"] for run in recorded_runs("one_then_two_threads", plain_cli.store))
    found = plain_cli.json("compare", "results", a, b, "--out", "out", code=None)
    (row,) = found["models"]
    assert found["paired"] is False
    assert row["a"]["launches"] == 3
    assert row["outputs"]["state"] == "identical"
    assert bool(row["ratio"])
    assert "unpaired" in (plain_cli.folder / "out/compare.md").read_text()
    assert "no job of its own" in plain_cli("compare", "results", a, a, code=4).stdout


@pytest.mark.slow
def test_host_compare_shows_each_piece(plain_cli, newest):
    found = plain_cli.json("host", "compare", TINY, "--prompt", "What is the capital of France?", "--threads", 1)
    (reply,) = found["replies"]
    assert found["b"]["executorch"] == "1.6.0"
    assert "Paris" in "".join(reply["a"])
    assert len(reply["a"]) > 1
    assert reply["b"] == reply["a"]
    assert reply["first_difference"] is None


@pytest.mark.parametrize(
    "where", [("--device", "adb"), ("--device", "farm:pixel-10", "--rehearse-on", "adb")], ids=["adb", "farm"]
)
def test_two_runners_on_a_phone(libraries, phone_cli, lab, where):
    arms = [
        "--a",
        f"{RUNNERS},env.STAND_IN_EXTRA_MS=10",
        "--b",
        f"runner={RUNNERS}/executor_runner,env.STAND_IN_EXTRA_MS=20",
    ]
    with attached_phone(lab) as phone:
        found, code = compared(phone_cli, *arms, "--model", EXTERNAL, "--executions", 3, *where)
        (row,) = found["models"]
        assert code == 3
        assert row["verdict"] == "slower"
        assert row["outputs"]["state"] == "identical"
        assert row["stand_in"]
        assert row["ratio"]["value"] == pytest.approx(2, rel=0.05)
        assert row["memory"] == "process"
        assert row["a"]["memory_mib"] > 5
        assert row["a"]["load_ms"] > 0
        phone_cli("verify", found["results"])
        assert phone.leftovers() == []
        assert_nothing_names_the_phone(phone_cli, phone)


def test_an_older_apk_replaces_a_newer_only_when_that_is_allowed(phone):
    older, newer = (App(AdbDevice(), read_apk(APKS / name)) for name in ("released.apk", "newer.apk"))
    newer.install()
    with pytest.raises(DeviceError, match="--reinstall"):
        older.install()
    older.install(reinstall=True)
    assert len(phone.state("installs").split()) == 2


def test_arms_are_read_as_people_write_them():
    assert parse_arm("v1.6.0").runtime == "1.6.0"
    assert parse_arm("Threads=4, runtime=1.5.1").threads == 4
    assert parse_arm(str(APKS / "newer.apk")).apk == str(APKS / "newer.apk")
    assert parse_arm(f"{RUNNERS},env.Paths=a,b").env == {"Paths": "a,b"}
    for text, message in (
        ("thread=4", "Did you mean 'threads'"),
        ("nothing", "no version and no file"),
        ("threads=0", "threads"),
    ):
        with pytest.raises(ExecubenchError, match=message):
            parse_arm(text)
