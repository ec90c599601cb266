"""Comparisons through the flow: on this machine, on the stand-in phone, and in a rehearsal."""

import json
import shutil
from pathlib import Path

import pytest

from execubench.compare.arms import parse_arm
from execubench.devices.adb.device import AdbDevice
from execubench.devices.shell import DeviceError
from execubench.engines.execuserve.app import App
from execubench.engines.execuserve.build import read_apk
from execubench.errors import ExecubenchError
from execubench.host.runtime import ensure_runtime
from execubench.store.seal import seal
from tests.stand_in.phone import APKS, RUNNERS, attached_phone
from tests.support import TINY, copy_of_tiny
from tests.test_farm_rehearsal import libraries  # noqa: F401
from tests.test_phone_flow import assert_nothing_names_the_phone
from tests.test_tensor import EXTERNAL, SMALL, VULKAN

QUICK = ("--looks", 4, "--threads", 1)


@pytest.fixture(scope="session")
def newest():
    """Its tensor worker starts in under a second."""
    return ensure_runtime("1.6.0")


def compared(cli, *arguments):
    """A tiny model's verdict is left to chance."""
    with cli.start("compare", "run", *arguments, *QUICK, "--json") as process:
        out, err = process.communicate(timeout=900)
    assert out, err
    return json.loads(out), process.returncode


def test_a_sweep_goes_on_past_failures_and_says_what_it_covered(cli, newest):
    for side, files in {"old": (SMALL, VULKAN, EXTERNAL), "new": (SMALL, SMALL, VULKAN)}.items():
        (cli.folder / side).mkdir()
        shutil.copy(EXTERNAL.with_suffix(".ptd"), cli.folder / side / "broken.ptd")
        for name, file in zip(("same", "mended|<b>", "broken"), files, strict=True):
            shutil.copy(file, cli.folder / side / f"{name}.pte")
    (cli.folder / "old/junk.pte").write_text("<html>")
    arguments = ["--a", "old,runtime=1.6.0", "--b", "new,runtime=1.6.0"]
    found, code = compared(cli, *arguments)

    rows = {row["model"]: row for row in found["models"]}
    assert (code, found["coverage"].startswith("Compared 1 of 4")) == (3, True)
    assert (rows["same"]["pairs"], rows["same"]["outputs"]["state"]) == (4, "identical")
    assert rows["same"]["ratio"]["low"] < rows["same"]["ratio"]["value"] < rows["same"]["ratio"]["high"]
    assert (rows["broken"]["reason"].startswith("Fails in B only"), "NotFound" in rows["broken"]["reason"]) == (
        True,
        True,
    )
    assert (rows["mended|<b>"]["reason"].startswith("Fails in A only"), rows["junk"]["verdict"]) == (True, "failed")
    order = "".join(each.name[-1] for each in sorted((cli.store / rows["same"]["folder"]).glob("*/")))
    assert order in ("abbaabba", "baabbaab")
    table = Path(found["results"], "compare.md").read_text()
    assert ("only B runs" in table, "mended\\|\\<b\\>" in table) == (True, True)
    assert "&lt;b&gt;" in Path(found["results"], "compare.svg").read_text()
    assert compared(cli, *arguments)[0]["models"] == found["models"]

    cli("verify", found["results"])
    results = Path(found["results"])
    (results / "compare.json").write_text((results / "compare.json").read_text().replace('"identical"', '"varies"'))
    (results / "manifest.json").unlink()
    seal(results)
    assert "same.outputs.state" in cli("verify", results, code=2).stderr
    (requests := next((cli.store / rows["same"]["folder"]).glob("003-*/requests.jsonl"))).write_text("")
    assert str(requests) in cli("verify", results, code=2).stderr


def test_an_llm_gives_its_first_differing_token_and_paired_accuracy(cli):
    data = TINY.read_bytes()
    middle = len(data) * 3 // 4
    other = copy_of_tiny(cli.folder / "other", change=lambda data: data[:middle] + bytes(3000) + data[middle + 3000 :])
    found, _ = compared(cli, "--a", TINY, "--b", other, "--prompt-tokens", 32, "--steps", 16)
    (row,) = found["models"]
    assert (row["outputs"]["state"], set(row["stages"])) == ("different", {"prefill", "decode"})
    assert row["outputs"]["first_difference"]["token"] >= 0
    (smoke,) = row["accuracy"]
    assert smoke["change"]["value"] == pytest.approx(smoke["b"] - smoke["a"])
    assert (smoke["change"]["n"], smoke["change"]["interval"]["method"]) == (20, "bonett_price")
    cli("verify", found["results"])


def test_two_stored_runs_are_called_unpaired(cli, newest):
    run = ["run", "--model", SMALL, "--workload", "tensor", "--runtime", "1.6.0", "--replicates", 3, "--threads"]
    a, b = (cli.json(*run, threads)["results"] for threads in (1, 2))
    with cli.start("compare", "results", a, b, "--out", "out", "--json") as process:
        (row,) = (found := json.loads(process.communicate(timeout=120)[0]))["models"]
    assert (found["paired"], row["a"]["launches"], row["outputs"]["state"], bool(row["ratio"])) == (
        False,
        3,
        "identical",
        True,
    )
    assert "unpaired" in (cli.folder / "out/compare.md").read_text()
    assert "no job of its own" in cli("compare", "results", a, a, code=4).stdout


def test_host_compare_shows_each_piece(cli, newest):
    found = cli.json("host", "compare", TINY, "--prompt", "What is the capital of France?", "--threads", 1)
    (reply,) = found["replies"]
    assert (found["b"]["executorch"], "Paris" in "".join(reply["a"]), len(reply["a"]) > 1) == ("1.6.0", True, True)
    assert (reply["first_difference"] is None) == (reply["a"] == reply["b"])


@pytest.mark.parametrize(
    "where", [("--device", "adb"), ("--device", "farm:pixel-10", "--rehearse-on", "adb")], ids=["adb", "farm"]
)
def test_two_runners_on_a_phone(newest, libraries, phone_cli, lab, where):  # noqa: F811
    arms = [
        "--a",
        f"{RUNNERS},env.STAND_IN_EXTRA_MS=10",
        "--b",
        f"runner={RUNNERS}/executor_runner,env.STAND_IN_EXTRA_MS=20",
    ]
    with attached_phone(lab, newest) as phone:
        found, code = compared(phone_cli, *arms, "--model", EXTERNAL, "--executions", 3, *where)
        (row,) = found["models"]
        assert (code, row["verdict"], row["outputs"]["state"], row["stand_in"]) == (3, "slower", "identical", True)
        assert row["ratio"]["value"] == pytest.approx(2, rel=0.05)
        assert (row["memory"], row["a"]["memory_mib"] > 20, row["a"]["load_ms"] > 0) == ("process", True, True)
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
    assert (parse_arm("Threads=4, runtime=1.5.1").threads, parse_arm(str(APKS / "newer.apk")).apk) == (
        4,
        str(APKS / "newer.apk"),
    )
    assert parse_arm(f"{RUNNERS},env.Paths=a,b").env == {"Paths": "a,b"}
    for text, message in (
        ("thread=4", "Did you mean 'threads'"),
        ("nothing", "no version and no file"),
        ("threads=0", "threads"),
    ):
        with pytest.raises(ExecubenchError, match=message):
            parse_arm(text)
