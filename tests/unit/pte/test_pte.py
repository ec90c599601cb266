"""The reader, against what ExecuTorch's own deserializer says of the same files."""

import json
import math
import struct
import subprocess

import pytest

from execubench.environments import ensure_runtime, runtime_pins
from execubench.errors import ExecubenchError
from execubench.pte.flatbuffer import PAGE_BYTES, Buffer, MalformedError, open_file
from execubench.pte.memory import FIRST_RUN_MIB, predict_peak
from execubench.pte.method import KvCache
from execubench.pte.program import read_program
from execubench.pte.storage import ByteAccount, Extent, account, parse_data_file
from tests.support import ROOT

FIXTURES = ROOT / "tests/fixtures/pte"
CURRENT = FIXTURES / "1.5.1"
TINY = FIXTURES.parent / "tiny_llm/tiny.pte"
RECORDED = [
    pytest.param(FIXTURES / version / name, said, id=f"{version}/{name}")
    for version in runtime_pins().versions
    for name, said in json.loads((FIXTURES / version / "deserialized.json").read_text()).items()
]


def as_the_deserializer_puts_it(path):
    if path.suffix == ".ptd":
        with open_file(path) as source:
            return {"named_data": parse_data_file(source).entries}
    program = read_program(path)
    methods = {
        name: {
            "inputs": [[value.dtype, list(value.shape)] for value in method.inputs],
            "outputs": [[value.dtype, list(value.shape)] for value in method.outputs],
            "planned_buffers": method.planned_buffers,
            "instructions": method.instructions,
            "operators": method.operators,
            "kernel_calls": method.kernel_calls,
            "delegate_calls": method.delegate_calls,
            "blobs": [[partition.backend, partition.blob.size] for partition in method.partitions],
            "external": sorted(method.external_tensors),
        }
        for name, method in program.methods.items()
    }
    return {
        "methods": methods,
        "metadata": {
            name: ["inf" if each == math.inf else each for each in values] for name, values in program.metadata.items()
        },
        "constants": program.account.constants,
        "mutable_data": program.account.mutable_data,
        "named_data": {key: extent.size for key, extent in program.named_data.items()},
    }


@pytest.mark.slow
def assert_agrees_with_the_live_deserializer(files):
    command = [ensure_runtime().python, "-I", FIXTURES / "deserialize.py", *files]
    said = subprocess.run(command, check=True, capture_output=True, text=True, timeout=600).stdout.splitlines()
    for path, line in zip(files, said, strict=True):
        assert as_the_deserializer_puts_it(path) == json.loads(line), path


@pytest.mark.parametrize(("path", "said"), RECORDED)
def test_agrees_with_the_deserializer_of_the_version_that_exported_it(path, said):
    assert as_the_deserializer_puts_it(path) == said


@pytest.mark.slow
def test_agrees_with_the_live_deserializer():
    assert_agrees_with_the_live_deserializer([TINY, *CURRENT.glob("*.pt[ed]")])


@pytest.mark.slow
def test_agrees_with_the_live_deserializer_on_others_files(third_party_data):
    folder = third_party_data / "pte"
    assert_agrees_with_the_live_deserializer(sorted(folder.glob("*.pt[ed]")))
    for name, expected in json.loads((folder / "expected.json").read_text()).items():
        methods = read_program(folder / name).methods
        assert {k: {"planned_bytes": m.planned_bytes, "delegates": m.delegates} for k, m in methods.items()} == expected


@pytest.mark.parametrize(
    ("path", "expected"),
    [
        (
            CURRENT / "cached.pte",
            KvCache(tensors=3, tokens=32, bytes=(32 + 32 + 16) * 32, bytes_per_token=2 * 32, shortest_tokens=16),
        ),
        (CURRENT / "indexed.pte", KvCache(tensors=1, tokens=32, bytes=32 * 32, bytes_per_token=32, shortest_tokens=32)),
        (CURRENT / "external.pte", None),
    ],
)
def test_finds_the_kv_cache(path, expected):
    assert read_program(path).methods["forward"].kv_cache == expected


def test_each_byte_is_accounted_for_once():
    parts = {"constants": [Extent(20, 10)], "named_data": [Extent(128, 7), Extent(128, 7), Extent(256, 4)]}
    found = account(300, 100, {**parts, "unreferenced": [Extent(128, 7), Extent(200, 3), Extent(999, 0)]})
    assert found == ByteAccount(90, constants=10, named_data=11, unreferenced=3, padding=28 + 65 + 53, trailing=40)
    with pytest.raises(MalformedError, match="overlap"):
        account(300, 100, {"named_data": [Extent(128, 8), Extent(135, 4)]})


def test_a_blob_among_the_tables_counts_as_a_blob():
    program = read_program(CURRENT / "inline.pte")
    assert program.account.delegate_blobs == sum(part.blob.size for part in program.methods["forward"].partitions) > 0
    assert len(program.graphs) == 2


def test_weights_are_held_twice_only_until_later_ones_outweigh_them():
    first = 4 * (8 * 64 + 64)
    second = 4 * (64 * 4 + 4)
    terms = predict_peak(read_program(CURRENT / "inline.pte")).terms
    assert terms["packed_weights"] == first + second
    assert terms["loading"] == first - second


def test_the_peak_is_its_formula():
    program = read_program(TINY)
    prediction = predict_peak(program, tokenizer_bytes=1000)
    assert prediction.peak_bytes == eval(prediction.formula, dict(prediction.terms))
    assert prediction.peak_bytes - predict_peak(program).peak_bytes == 8000
    assert program.methods["forward"].planned_bytes < prediction.lower_bound_bytes
    assert prediction.lower_bound_bytes <= prediction.peak_bytes - FIRST_RUN_MIB * 2**20


def test_an_unreadable_xnnpack_blob_costs_only_the_prediction(tmp_path):
    (tmp_path / "newer.pte").write_bytes(TINY.read_bytes().replace(b"XH00", b"XH99", 1))
    program = read_program(tmp_path / "newer.pte")
    assert program.methods == read_program(TINY).methods
    assert predict_peak(program).peak_bytes is None
    assert "XNNPACK blob" in predict_peak(program).reason


@pytest.mark.parametrize("kept", [20, 100, 30_000, -1])
def test_a_truncated_file_says_so_with_the_runtimes_code(tmp_path, kept):
    (tmp_path / "cut.pte").write_bytes(TINY.read_bytes()[:kept])
    with pytest.raises(ExecubenchError, match=r"cut.pte is truncated.*0x23"):
        read_program(tmp_path / "cut.pte")


def test_reads_across_pages(tmp_path):
    data = bytes(range(251)) * 1000
    (tmp_path / "data").write_bytes(data)
    with open_file(tmp_path / "data") as source:
        buffer = Buffer(source, 5, len(data))
        for offset in range(PAGE_BYTES - 4, PAGE_BYTES + 8):
            assert buffer.scalar("Q", offset) == struct.unpack_from("<Q", data, offset)[0]
        assert buffer.scalars("I", 7, 50_000) == struct.unpack_from("<50000I", data, 7)


def test_tables_that_are_read_over_and_over_are_refused():
    with open_file(CURRENT / "empty.pte") as source:
        root = Buffer(source, 0, source.size).root(0)
        with pytest.raises(MalformedError, match="without end"):
            for _ in range(source.size * 10):
                list(root.tables(1))
