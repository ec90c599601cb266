"""`execubench inspect` on local files, good and bad."""

import json
import os
import shutil
import subprocess
import sys
from collections import Counter

import pytest

from benchmarks.pte_mutations import TARGET_MIB, outcomes
from execubench.cli import main
from execubench.inspection.npu import GraphSizes, memory_terms
from execubench.pte.program import read_program
from tests.support import EXPORTS, ROOT

FIXTURES = ROOT / "tests/fixtures"
PTE = FIXTURES / "pte/1.5.1"
TINY = FIXTURES / "tiny_llm/tiny.pte"
# What libQnnSystem of QNN 2.51 gives for ExecuTorch's sample.
SAMPLE_GRAPHS = [
    GraphSizes(430_080, 228_864, 8_704, 196_608, 0, 0),
    GraphSizes(425_984, 246_784, 16_896, 221_184, 0, 0),
]
LFS = "version https://git-lfs.github.com/spec/v1\r\noid sha256:00\r\nsize 5\r\n"


@pytest.fixture
def inspect(capsys, monkeypatch):
    monkeypatch.setattr("signal.signal", lambda *_: None)

    def run(*arguments, code=0):
        with pytest.raises(SystemExit) as ended:
            main(["inspect", *map(str, arguments)])
        out, err = capsys.readouterr()
        assert ended.value.code == code, err
        return json.loads(out) if "--json" in arguments and not code else " ".join((err if code else out).split())

    return run


def warnings(found):
    return [warning["code"] for warning in found["warnings"]]


def test_an_llm(inspect):
    found = inspect(TINY, "--json")
    (method,) = found["methods"]
    assert method["name"] == "forward"
    assert method["delegates"] == ["XnnpackBackend"]
    assert method["kv_cache"]["share_of_planned"] == 2048 * 512 / method["planned_bytes"]
    assert method["undelegated"]["llama::update_cache.out"] == 4
    assert found["metadata"]["get_max_context_len"] == [2048]
    assert sum(found["bytes"].values()) == TINY.stat().st_size
    assert found["prediction"]["tokenizer_bytes"] == TINY.with_name("tokenizer.json").stat().st_size
    assert found["shared"] is None
    assert found["warnings"] == []
    text = inspect(TINY)
    assert f"{found['predicted_peak_bytes'] / 2**20:.1f} MiB (derived) = {found['prediction']['formula']}" in text
    assert "2,048 tokens at 512 bytes each" in text


def test_another_window_changes_the_peak_by_the_cache(inspect):
    found = inspect(TINY, "--window", 1000, "--json")
    (other,) = found["prediction"]["other_windows"]
    assert other["predicted_peak_bytes"] == found["predicted_peak_bytes"] - 1048 * 512
    assert "No KV cache" in inspect(PTE / "shared.pte", "--window", 1000, code=1)
    assert "--window" in inspect(TINY, "--window", 0, code=1)


def test_a_backend_with_its_own_memory_has_no_prediction(inspect):
    found = inspect(PTE / "vulkan.pte", "--json")
    assert [method["planned_bytes"] for method in found["methods"]] == [0] * 8
    assert found["predicted_peak_bytes"] is None
    assert found["prediction"]["lower_bound_bytes"] == found["file_bytes"] - found["bytes"]["padding"]
    assert found["shared"]["delegates"] == ["VulkanBackend"]
    text = inspect(PTE / "vulkan.pte")
    for words in ("[0, 0] are expected", "unknown, not zero", "Lower bound", "PSS", "Methods step_1, step_2"):
        assert words in text


def test_methods_say_what_they_share(inspect):
    found = inspect(PTE / "shared.pte", "--json")
    assert found["shared"]["named_data_bytes"] == found["bytes"]["named_data"] == 4 * (8 * 64 + 64 + 64 * 4 + 4)
    assert found["shared"]["constants_bytes"] == 16
    assert all(method["predicted_peak_bytes"] < found["predicted_peak_bytes"] for method in found["methods"])


def test_weights_in_a_ptd(inspect, tmp_path):
    pte = PTE / "external.pte"
    ptd = PTE / "external.ptd"
    weights = 4 * (4 * 3 * 3 * 3 + 4)
    alone = inspect(pte, "--json")
    whole = inspect(pte, "--data", ptd, "--json")
    assert set(warnings(alone)) - set(warnings(whole)) == {"data_not_given"}
    assert alone["prediction"]["terms"]["constants"] == whole["data_files"][0]["bytes"]["named_data"] == weights
    assert sum(inspect(ptd, "--json")["bytes"].values()) == ptd.stat().st_size
    (tmp_path / "other.ptd").write_bytes(ptd.read_bytes().replace(b"0.bias", b"1.bias"))
    assert "'0.bias'" in inspect(pte, "--data", tmp_path / "other.ptd")
    assert "not a .ptd file but a .pte" in inspect(pte, "--data", pte, code=1)


def test_known_traps(inspect, tmp_path):
    assert warnings(inspect(PTE / "empty.pte", "--json")) == ["empty_constants"]
    assert "0x23" in inspect(PTE / "empty.pte")
    assert warnings(inspect(PTE / "cached.pte", "--json")) == ["prefill_bound"]
    assert "heavy_undelegated" in warnings(inspect(PTE / "external.pte", "--json"))
    (tmp_path / "long.pte").write_bytes(TINY.read_bytes() + b"extra")
    assert warnings(inspect(tmp_path / "long.pte", "--json")) == ["trailing_bytes"]


@pytest.mark.parametrize(
    ("name", "expected", "words"),
    [
        ("all_logits", ["all_logits"], "float32[1, 2047, 2048] at most. They take 16 MiB"),
        ("capped_logits", ["all_logits"], "They take 48 MiB of the predicted 51"),
        ("last_logits", [], ""),
        ("any_size", ["dynamic_bound"], "`forward` takes float32[1, 3, 1024, 1024] at most"),
        ("prompted", [], ""),
        ("seg_head_1024", [], ""),
    ],
)
def test_a_choice_of_the_export_that_makes_most_of_the_memory_is_a_warning(inspect, cases, name, expected, words):
    assert warnings(inspect(cases / f"memory/{name}.pte", "--json")) == expected
    assert words in inspect(cases / f"memory/{name}.pte")


def test_a_phone_can_be_given_by_its_ram(inspect, cases):
    spellings = ["4GB", "4 gb", " 4G ", "4GiB", "4.0GB", "4096MB", "4 GB RAM", "4\N{NO-BREAK SPACE}GB"]
    devices = [word for name in [*spellings, "galaxy-a17", "1.5GB", "0.5GB"] for word in ("--device", name)]
    by_size, listed, *smaller = inspect(cases / "memory/seg_head_1024.pte", *devices, "--json")["devices"]
    assert (by_size["id"], by_size["name"], by_size["verdict"]) == ("4GB", "4 GB phone", "fits")
    assert 0.99 < by_size["budget_bytes"] / listed["budget_bytes"] <= 1
    assert [each["verdict"] for each in smaller] == ["tight", "does not fit"]


@pytest.mark.parametrize(("name", "words"), [("0GB", "from 0.25GB"), ("128GB", "to 64GB"), ("4", "such as 4GB")])
def test_a_size_that_is_no_phones_ram_is_refused(inspect, name, words):
    assert words in inspect(TINY, "--device", name, code=1)


def test_metadata_stays_text_and_valid_json(inspect, tmp_path):
    assert inspect(PTE / "cached.pte", "--json")["metadata"]["get_limit"] == ["inf"]
    (tmp_path / "odd.pte").write_bytes((PTE / "cached.pte").read_bytes().replace(b"get_name", b"\x1b[2Jname"))
    assert "\\x1b[2Jname" in inspect(tmp_path / "odd.pte")


@pytest.mark.parametrize(
    ("content", "named"),
    [
        (LFS.encode(), "Git LFS pointer"),
        (LFS.encode("utf-8-sig"), "Git LFS pointer"),
        (LFS.encode("utf-16"), "Git LFS pointer"),
        (b"GGUF\x03\0\0\0" + bytes(64), "GGUF file"),
        (b"\r\n<!DOCTYPE HTML>\r\n<title>404</title>", "HTML page"),
        (b'<?xml version="1.0"?>\n<html lang="en">', "HTML page"),
        (b'<?xml version="1.0"?><Error>AccessDenied</Error>', "XML document"),
        (b'{"error": "Entry not found"}', "JSON"),
        (b"PK\x03\x04" + bytes(64), "zip archive"),
        (b"\x10\0\0\0ET11" + bytes(64), "another format"),
        (b"", "is empty"),
        (bytes(64), "is not a .pte file"),
    ],
)
def test_other_files_are_named_for_what_they_are(inspect, tmp_path, content, named):
    (tmp_path / "model.pte").write_bytes(content)
    assert named in inspect(tmp_path / "model.pte", code=1)


def test_what_is_no_file(inspect, tmp_path):
    os.mkfifo(tmp_path / "pipe")
    assert "a pipe" in inspect(tmp_path / "pipe", code=1)
    assert "a folder" in inspect(tmp_path, code=1)
    assert "does not exist" in inspect(tmp_path / "gone.pte", code=1)
    assert "Did you mean" in inspect("SmolLM2-135M-Instruct-8da4w-8k", code=1)


@pytest.mark.integration
def test_damaged_files_give_a_result_or_a_clear_error():
    found = list(outcomes(600, seed=1))
    kinds = Counter(outcome.kind for outcome in found)
    assert kinds.keys() == {"result", "error"}
    assert min(kinds.values()) > 60
    assert max(outcome.allocated_bytes for outcome in found) < TARGET_MIB * 2**20


def test_a_local_file_loads_no_heavy_package(tmp_path):
    command = [sys.executable, "-X", "importtime", "-m", "execubench", "inspect", shutil.copy(TINY, tmp_path / "A.PTE")]
    log = subprocess.run(command, capture_output=True, text=True, check=True, timeout=120).stderr
    loaded = {line.split()[-1].partition(".")[0] for line in log.splitlines()}
    assert "click" in loaded
    assert not loaded & {"pydantic", "huggingface_hub", "numpy", "rich", "torch", "executorch", "prefect"}


def test_the_precision_of_delegated_weights_and_the_convention_are_shown(inspect):
    (method,) = inspect(TINY, "--json")["methods"]
    assert list(method["delegated_weights"]) == ["int4 in groups of 32"]
    assert "LLM: a window of 2,048, its own KV cache, a start position" in inspect(TINY)


@pytest.mark.parametrize(
    ("name", "reason"), [("optimum-qwen2-default", "its square"), ("optimum-gemma3-custom", "ties the prefill chunk")]
)
def test_another_window_has_no_figure_where_more_than_the_cache_grows(inspect, name, reason):
    (other,) = inspect(EXPORTS / f"{name}.pte", "--window", 4096, "--json")["prediction"]["other_windows"]
    assert other["predicted_peak_bytes"] is None
    assert reason in other["reason"]
    assert "No figure for another window" in inspect(EXPORTS / f"{name}.pte", "--window", 4096)


def test_a_window_that_a_sliding_layer_cuts_short_is_a_warning(inspect):
    assert warnings(inspect(EXPORTS / "optimum-gemma3-default.pte", "--json")) == ["short_window"]


def test_the_lower_bound_for_another_window_holds(inspect, cases):
    files = {2048: "optimum_qwen3_default", 4096: "optimum_qwen3_default_4k"}
    for window, other in ((2048, 4096), (4096, 2048)):
        (guess,) = inspect(cases / "exports" / files[window] / "model.pte", "--window", other, "--json")["prediction"][
            "other_windows"
        ]
        assert guess["predicted_peak_bytes"] is None
        assert (
            guess["lower_bound_bytes"]
            <= inspect(cases / "exports" / files[other] / "model.pte", "--json")["predicted_peak_bytes"]
        )


@pytest.mark.parametrize("name", ["hybrid_xnnpack", "hybrid_qnn_lookalike"])
def test_a_cache_that_the_caller_holds_is_counted(inspect, cases, name):
    found = inspect(cases / f"exports/hybrid/{name}.pte", "--json")
    planned = sum(method["planned_bytes"] for method in found["methods"])
    assert found["prediction"]["caller_cache_bytes"] == 511 * 1024
    assert found["prediction"]["lower_bound_bytes"] > planned + 511 * 1024
    assert found["prediction"]["estimate_bytes"] is None


def test_old_layouts_and_bundles_are_named(inspect, cases, tmp_path):
    assert warnings(inspect(cases / "programs/old_layout_no_weights.pte", "--json")) == ["old_layout"]
    assert warnings(inspect(cases / "programs/vendor_operator.pte", "--json")) == ["vendor_operators"]
    assert inspect(cases / "programs/bundled.bpte", "--json")["bundle"]["test_cases"] == {"forward": 1}
    (tmp_path / "cut.bpte").write_bytes((cases / "programs/bundled.bpte").read_bytes()[:600])
    assert "bundled program that is cut short" in inspect(tmp_path / "cut.bpte", code=1)


def test_a_qnn_file_gets_its_chip_and_an_estimate(inspect, third_party_data):
    sample = third_party_data / "third-party/pte/stories260k_qnn.pte"
    found = inspect(sample, "--json")
    terms = found["prediction"]["estimate"]["terms"]
    assert found["predicted_peak_bytes"] is None
    assert found["qnn"].items() >= {"chip": "SM8650", "htp_architecture": "V75", "vtcm_mb": 8, "shards": 1}.items()
    assert terms["contexts"] == 1_331_200
    assert terms["runner_cache"] == 50_880
    assert terms["qnn_io"] == sum(graph.io_tensors for graph in SAMPLE_GRAPHS)
    low, high = found["prediction"]["estimate_bytes"]
    assert low < 1_868_620 < high
    assert "unconfirmed on hardware" in inspect(sample)
    assert "library failed. It can't be loaded" in inspect(sample, "--qnn-library", sample)
    exact = memory_terms(read_program(sample), [SAMPLE_GRAPHS])
    assert exact["contexts"] + exact["qnn_io"] == 1_775_104
