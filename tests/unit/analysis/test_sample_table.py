"""The quick ways of a campaign's analysis give what the plain ones give."""

import json

import pyarrow as pa
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from benchmarks.synthetic import Campaign
from execubench.analysis.merging import merged_grid
from execubench.analysis.parse import COLUMNS, is_degenerate, quick_table
from execubench.analysis.summarise import rebuild
from execubench.errors import EvidenceError, GateError
from execubench.publish.build import build_publication
from execubench.schemas.sample import SampleRecord
from execubench.store.records import parse_record
from tests.support.alterations import results_problems
from tests.support.records import reported

CLOCK = {"domain": "policy0", "current_khz": 5, "ceiling_khz": 6, "hardware_max_khz": 7}
SAMPLE = {"format_version": 1, "t_ns": 5, "trigger": "tick", "rss_kib": 9, "anon_kib": 4, "file_kib": 4, "hwm_kib": 9}
SAMPLE |= {"swap_kib": 0, "pss_kib": 3, "thermal_status": 0, "skin_c": 31.5, "clocks": [CLOCK], "raw": {"status": "é"}}
EDGES = [None, True, "", "5", "tick", "Tick", [], {}, [{}], [None], -41, -40, -1, 0, 1, 2, 6, 7, 8, 10, 150, 151]
EDGES += [1.0, 1.5, 150.5, 2**62, 2**63, 10**30, float("nan"), float("inf"), {"status": 1}, {"new": "x"}]


def by_pydantic(data):
    try:
        samples = [parse_record(SampleRecord, line, "") for line in data.splitlines()]
    except EvidenceError:
        return None
    return pa.Table.from_pylist([sample.model_dump(exclude={"raw"}) for sample in samples], COLUMNS)


def assert_never_more_lenient(data):
    quick = quick_table(data)
    assert quick is None or ((checked := by_pydantic(data)) is not None and quick.equals(checked)), data


def line_of(sample):
    return json.dumps(sample, ensure_ascii=False).encode() + b"\n"


def test_a_sound_file_takes_the_quick_way():
    assert quick_table(line_of(SAMPLE) * 3).equals(by_pydantic(line_of(SAMPLE) * 3))


def test_a_null_is_seen_wherever_a_block_ends(monkeypatch):
    sound = line_of(SAMPLE) * 2
    unsound = line_of(SAMPLE) + line_of(SAMPLE | {"raw": {"status": None}})
    assert by_pydantic(unsound) is None
    for size in range(1, 12):
        monkeypatch.setattr("execubench.analysis.parse.BLOCK_BYTES", size)
        assert quick_table(sound).num_rows == 2
        assert quick_table(unsound) is None
        assert quick_table(b"{}\n") is None


@pytest.mark.parametrize("name", [*SampleRecord.model_fields, *CLOCK, "stray"])
def test_no_field_can_take_a_value_that_pydantic_refuses(name):
    def changed(change):
        return SAMPLE | {"clocks": [change(CLOCK)]} if name in CLOCK else change(SAMPLE)

    absent = changed(lambda fields: {key: value for key, value in fields.items() if key != name})
    for sample in [absent, *(changed(lambda fields, value=value: fields | {name: value}) for value in EDGES)]:
        assert_never_more_lenient(line_of(SAMPLE) + line_of(sample))


@settings(max_examples=600)
@given(
    st.lists(
        st.tuples(st.integers(0, 700), st.integers(0, 3), st.text('{}[]",:\n\r -.e019\\u', max_size=3)), max_size=3
    )
)
def test_no_damage_gets_past_the_columns_that_pydantic_would_see(edits):
    data = line_of(SAMPLE) * 2
    for at, length, text in edits:
        data = data[:at] + text.encode() + data[at + length :]
    assert_never_more_lenient(data)


@settings(max_examples=300)
@given(st.text("ab ", max_size=30), st.text("ab ", min_size=1, max_size=60), st.integers(1, 130), st.integers(0, 5))
def test_a_loop_is_found_as_by_trying_every_period(start, passage, times, cut):
    text = (start + passage * times)[: 400 - cut]
    tails = ((period, text[-max(3 * period, 120) :]) for period in range(1, len(text) // 3 + 1))
    assert is_degenerate(text) == (len(text) >= 120 and any(tail[period:] == tail[:-period] for period, tail in tails))


def test_a_synthetic_campaign_verifies_grows_by_one_job_and_cannot_be_published(store, tmp_path):
    campaign = Campaign(store, generations=20, samples_each=6, sample_files=2)
    for number in range(3):
        campaign.add_job(number)
    results = reported(store).parent
    assert results_problems(results) == []
    before = {file: file.stat().st_mtime_ns for file in store.root.glob("tables/*/*")}
    added = campaign.add_job(3)
    assert len(rebuild(merged_grid(store, []), store, None).cells) == 10 + 3
    written = {file for file in store.root.glob("tables/*/*") if file.stat().st_mtime_ns != before.get(file)}
    assert {file.parent.name for file in written} == {added}
    with pytest.raises(GateError, match="Synthetic"):
        build_publication(results, tmp_path / "out", None)
