"""Why a row is wrong, in words, on the datasets' own rows."""

import pytest

from execubench.schemas.workload import Row
from execubench.workloads import ifeval
from execubench.workloads.bfcl.conversation import PARTS, load_part
from execubench.workloads.ifeval import WORDING, in_words
from execubench.workloads.registry import find_workload
from execubench.workloads.sources import find_source
from execubench.workloads.verdicts import Conversation


def explained(workload, row, detail):
    return find_workload(workload).explain(Conversation(row, []), detail)


def test_every_instruction_of_ifeval_has_words(third_party_data):
    rows = ifeval.read_rows(find_source("ifeval", third_party_data / "datasets"))
    instructions = [each for row in rows for each in row.data["instructions"]]
    assert {each["id"] for each in instructions} == WORDING.keys()
    assert [each for each in instructions if "?" in in_words(each) and "?" not in str(each["kwargs"])] == []


def test_multi_if_names_the_turn_and_the_instruction():
    no_comma = {"id": "punctuation:no_comma", "kwargs": {}}
    words = {"id": "length_constraints:number_words", "kwargs": {"relation": "at least", "num_words": 300}}
    row = Row(
        id="1", bucket="english", data={"turns": [{"instructions": [no_comma]}, {"instructions": [no_comma, words]}]}
    )
    found = explained("multi-if", row, f"turn 1: followed all; turn 2: missed {words['id']}")
    assert found.why == "Turn 2: The reply does not have at least 300 words."
    assert found.expected[0] == "Turn 1: It must have no comma"


@pytest.mark.integration
def test_every_row_of_bfcl_says_which_calls_it_expects():
    rows = {row.id: row for part in PARTS for row in load_part(part).rows}
    assert all(explained("bfcl", row, None).expected for row in rows.values())
    found = explained("bfcl", rows["simple_python_0"], "simple_function_checker:wrong_count")
    assert found.expected == ["calculate_triangle_area(base=10, height=5, unit='units' or (left out))"]
    assert found.why.startswith("The reply does not make the expected number of calls.")
