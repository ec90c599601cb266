"""verify, trace, validate and report."""

import json
import shutil
from pathlib import Path

import pytest

from execubench.analysis.stages import raw_problems
from execubench.store.raw import RawJob
from tests.support import cell_of, summary_of
from tests.support.alterations import reseal, results_problems


def test_verify_passes_after_a_store_is_moved_and_its_tables_deleted(plain_cli, finished):
    shutil.rmtree(plain_cli.store / "tables")
    moved = plain_cli.store.rename(plain_cli.folder / "elsewhere")
    assert "Verified" in plain_cli("verify", moved / "results" / Path(finished["results"]).name).stdout
    assert plain_cli.json("validate", "--runs", moved)["valid"]


def test_a_changed_raw_byte_exits_2_and_names_the_file(plain_cli, finished):
    path = Path(finished["jobs"][1]["raw"], "requests.jsonl")
    path.write_bytes(path.read_bytes().replace(b"Paris", b"Parix", 1))
    for command in (
        ("verify", "latest"),
        ("trace", "latest", "smoke", "accuracy"),
        ("validate", "--runs", plain_cli.store),
    ):
        assert str(path) in plain_cli(*command, code=2).stderr


def test_any_changed_missing_or_added_file_is_named(finished):
    results = Path(finished["results"])
    raw = Path(finished["jobs"][0]["raw"])
    for path in [*results.iterdir(), *(path for path in raw.rglob("*") if path.is_file())]:
        original = path.read_bytes()
        path.write_bytes(original[:-9] + bytes([original[-9] ^ 1]) + original[-8:])
        assert any(str(path) in problem for problem in results_problems(results)), path
        path.unlink()
        assert any(str(path) in problem for problem in results_problems(results)), path
        path.write_bytes(original)
    assert results_problems(results) == []
    (raw / "extra.txt").touch()
    assert results_problems(results) == [f"{raw / 'extra.txt'}: was added after sealing"]


@pytest.mark.parametrize("name", ["summary.json", "cells.csv"])
def test_a_changed_number_is_found_even_under_a_new_manifest(plain_cli, finished, name):
    path = Path(finished["results"], name)
    value = cell_of(finished, "speed", "p32-d16")["metrics"]["decode_tps"]["value"]
    path.write_text(path.read_text().replace(str(value), str(value + 1), 1))
    reseal(path.parent)
    assert f"{path}: " in plain_cli("verify", path.parent, code=2).stderr


def test_a_raw_folder_sealed_again_is_not_the_source(finished):
    raw = Path(finished["jobs"][0]["raw"])
    (raw / "server.log").write_text("")
    reseal(raw)
    assert "is not the manifest" in results_problems(Path(finished["results"]))[0]


@pytest.mark.parametrize(
    ("change", "said"),
    [
        ({"decode_tps": 1e6}, "decode_tps is 1000000.0, but the evidence gives"),
        ({"prompt": "another"}, "prompt_sha256 is"),
        ({"model_sha256": "0" * 64}, "model_sha256 is"),
        ({"model_sha256": None}, "a successful request needs model_sha256"),
        ({"protocol_sha256": "0" * 64}, "protocol_sha256 is"),
        ({"cached_tokens": 3}, "although the cache was switched off"),
        ({"sampled_tokens": 3}, "one rising time for each sampled token"),
        ({"row": "99"}, "not in the job's spec"),
        ({"started_ns": 0}, "starts before the request above"),
        ({"format_version": 2}, "Upgrade execubench"),
    ],
)
def test_validate_trusts_no_field_even_under_a_new_manifest(finished, change, said):
    raw = Path(finished["jobs"][0]["raw"])
    lines = (raw / "requests.jsonl").read_text().splitlines()
    lines[4] = json.dumps(json.loads(lines[4]) | change)
    (raw / "requests.jsonl").write_text("\n".join(lines) + "\n")
    reseal(raw)
    assert any("requests.jsonl:5: " in problem and said in problem for problem in raw_problems(RawJob(raw)))


def test_trace_leads_from_a_decode_rate_to_its_raw_lines(plain_cli, finished):
    traced = plain_cli.json("trace", finished["results"], "p128-d16", "decode_tps")
    (source,) = traced["sources"]
    lines = Path(source["file"]).read_text().splitlines()
    rates = []
    for observation in source["observations"]:
        record = json.loads(lines[observation["lines"][0] - 1])
        clock = record["engine_stats"]["monotonic"]
        rates.append((record["sampled_tokens"] - 1) * 1e9 / (clock["call_end_ns"] - clock["first_sampled_token_ns"]))
    assert sorted(rates)[2] == pytest.approx(traced["value"])
    shown = plain_cli("trace", "latest", "p128-d16", "decode_tps").stdout
    assert all(
        text in shown for text in (traced["formula"], source["sha256"], "line 5: sampled_tokens=17 call_end_ns=")
    )


def test_trace_names_the_choices(plain_cli, finished):
    assert "speed-p32-d16-" in plain_cli("trace", "latest", "speed", "decode_tps", code=1).stderr
    assert "Did you mean 'decode_tps'?" in plain_cli("trace", "latest", "p32", "decode", code=1).stderr


def test_report_regrades_with_no_model_runtime_or_prefect(plain_cli, finished):
    for link in filter(Path.is_symlink, plain_cli.cache.iterdir()):
        link.unlink()
    plain_cli.env["PREFECT_API_URL"] = "http://127.0.0.1:9/api"
    again = plain_cli.json("report", "latest")
    assert again["results"] != finished["results"]
    assert summary_of(again)["cells"] == summary_of(finished)["cells"]
    assert cell_of(plain_cli.json("report"), "smoke")["metrics"] == cell_of(finished, "smoke")["metrics"]
    assert [each for each in plain_cli.cache.iterdir() if each.is_dir()] == []
    plain_cli("verify", again["results"])


def test_the_shipped_data_is_valid(plain_cli):
    assert "schema request" in plain_cli.json("validate")["checked"]
