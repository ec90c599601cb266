"""What fails a comparison besides time, and arms that differ in a setting."""

import lzma
import shutil
from pathlib import Path

import pytest

from execubench.compare.arms import arm_labels, parse_arm
from execubench.pte.program import read_program
from execubench.schemas.comparison import Arm
from execubench.store.raw import RawJob
from tests.support import PROGRAMS, SMALL, TINY
from tests.support.other_models import with_other_weights
from tests.support.records import recorded_runs

# A tiny model's time is left to chance, so its margin is too wide to trip.
QUICK = ("--looks", 4, "--threads", 1, "--executions", 2, "--margin", "99%")
SHORT = ("--prompt-tokens", 32, "--steps", 4)
OPTION = "XnnpackBackend.weight_cache_enabled"


def gates_of(found):
    return {gate["name"]: gate["verdict"] for gate in found["models"][0]["gates"]}


@pytest.mark.integration
@pytest.mark.parametrize(("name", "cause"), [("net-nan.pte", "NaN"), ("net-heavier.pte", "memory (")])
def test_a_net_that_regresses_fails_with_its_cause_on_the_first_line(cli, cases, name, cause):
    (cli.folder / "net-heavier.pte").write_bytes(lzma.decompress((cases / "compare/net-heavier.pte.xz").read_bytes()))
    shutil.copy(cases / "compare/net-nan.pte", cli.folder)
    shown = cli("compare", "run", "--a", cases / "compare/net.pte", "--b", name, *QUICK, code=3).stdout
    (markdown,) = cli.store.glob("results/*/compare.md")
    assert shown.startswith("Regressed: ")
    assert cause in shown.splitlines()[0]
    assert markdown.read_text().splitlines()[0] == shown.splitlines()[0]
    cli("verify", "latest")
    assert cli.json("compare", "run", "--a", name, "--b", name, *QUICK, code=None)["regressions"] == []


@pytest.mark.integration
def test_a_fall_in_accuracy_fails_and_an_export_without_a_tokenizer_takes_that_of_a(cli):
    (cli.folder / "other.pte").write_bytes(with_other_weights(TINY.read_bytes()))
    arms = ["--a", TINY, "--b", "other.pte"]
    found = cli.json("compare", "run", *arms, *QUICK, *SHORT, code=3)
    assert "accuracy (smoke all 80.0% → 0.0%" in found["headline"]
    tolerant = cli.json("compare", "run", *arms, *QUICK, *SHORT, "--accuracy-margin", "99%", code=None)
    assert gates_of(tolerant)["accuracy"] != "worse"
    assert tolerant["models"][0]["folder"] == found["models"][0]["folder"], "such a margin needs no new launch"


def test_a_stored_run_whose_model_does_not_load_fails_with_its_error(plain_cli):
    a, b = (run["results"] for run in recorded_runs("sound_then_broken", plain_cli.store))
    first_line = plain_cli("compare", "results", a, b, code=3).stdout.splitlines()[0]
    assert "does not load" in first_line
    assert "ExecuTorch error" in first_line


def test_a_tolerance_and_a_margin_of_size_are_held_to(cli):
    convolution = PROGRAMS / "convolution.pte"
    data = bytearray(convolution.read_bytes())
    for weights in read_program(convolution).named_data.values():
        data[weights.start + 1] ^= 4  # A ten-thousandth of its first float.
    (cli.folder / "other.pte").write_bytes(data + bytes(len(data) // 10))
    arguments = ["compare", "run", "--a", convolution, "--b", "other.pte", *QUICK]

    free = gates_of(cli.json(*arguments, code=None))
    wide = gates_of(cli.json(*arguments, "--tolerance", 0.01, "--size-margin", "20%", code=None))
    narrow = gates_of(cli.json(*arguments, "--tolerance", 1e-9, "--size-margin", "5%", code=3))
    assert [each["outputs"] for each in (free, wide, narrow)] == ["unchanged", "unchanged", "worse"]
    assert [each["file size"] for each in (free, wide, narrow)] == ["not_gated", "unchanged", "worse"]
    cli("verify", "latest")


@pytest.mark.parametrize("engine", ["builtin", "python"])
def test_arms_that_differ_in_settings_are_keyed_apart_and_labelled(cli, engine):
    arms = ["--a", "default", "--b", f"env.MALLOC_ARENA_MAX=1,option.{OPTION}=true"]
    found = cli.json("compare", "run", *arms, "--model", SMALL, "--engine", engine, *QUICK, code=None)
    (row,) = found["models"]
    a, b = (RawJob(next((cli.store / row["folder"]).glob(f"*-{side}"))).job for side in "ab")
    assert row["design"] == "turns"
    assert row["pairs"] == 4
    assert a.cache_key != b.cache_key
    assert b.runtime.backend_options == {OPTION: True}
    assert found["b"] == f"MALLOC_ARENA_MAX=1, {OPTION}=True"
    assert row["b"]["settings"] == found["b"].split(", ")


def test_launches_one_after_the_other_can_be_asked_for(cli):
    arguments = ["compare", "run", "--a", SMALL, "--b", SMALL, *QUICK]
    for design in ("launches", "turns"):
        (row,) = cli.json(*arguments, "--design", design, code=None)["models"]
        first, second = (RawJob(each).job for each in sorted((cli.store / row["folder"]).glob("00[01]-*")))
        assert (second.started < first.ended) == (design == "turns")


def test_files_of_one_name_are_told_apart():
    def labels(a, b):
        return arm_labels(Arm(model=a), Arm(model=b))

    assert labels("/w/old/m.pte", "/w/new/m.pte") == ("old/m.pte", "new/m.pte")
    assert labels("/w/old/out/m.pte", "/w/new/out/m.pte") == ("old/.../m.pte", "new/.../m.pte")
    assert labels("/w/a.pte", "/w/b.pte") == ("a.pte", "b.pte")
    assert labels(str(Path.home() / "m.pte"), "/w/m.pte") == ("home/m.pte", "w/m.pte")
    assert parse_arm(f"Option.{OPTION}=false").options == {OPTION: False}
