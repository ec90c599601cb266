import csv
import json
from statistics import fmean

import pytest

from execubench.errors import ExecubenchError
from execubench.workloads.multi_if import COLUMNS, MultiIf, grade_replies
from execubench.workloads.verdicts import Unscored
from tests.support.quality import converse, grade, plan, totals

NO_COMMA = "punctuation:no_comma"
TITLE = "detectable_format:title"
QUOTED = "startend:quotation"
ROWS = {
    "a": ("English", "Describe rain.", [[NO_COMMA], [NO_COMMA, TITLE], [NO_COMMA, TITLE, QUOTED]]),
    "b": ("English", "Describe rain.", [[NO_COMMA], [NO_COMMA, TITLE, QUOTED], [NO_COMMA, TITLE, QUOTED]]),
    "c": ("English", "Describe snow.", [[QUOTED], [QUOTED, NO_COMMA]]),
    "d": ("French", "Décris la pluie.", [[NO_COMMA]]),
}
GOOD = '"<<Rain>> It falls."'


def write_rows(folder, **changes):
    (folder / "multi_if").mkdir()
    with (folder / "multi_if/multiIF_20241018.csv").open("w", newline="", encoding="utf-8") as file:
        writer = csv.DictWriter(file, COLUMNS)
        writer.writeheader()
        for key, (language, opening, turns) in ROWS.items():
            record = {"key": key, "language": language}
            for n, ids in enumerate(turns, 1):
                record[f"turn_{n}_prompt"] = json.dumps({"role": "user", "content": opening if n == 1 else f"Rule {n}"})
                record[f"turn_{n}_instruction_id_list"] = json.dumps(ids)
                record[f"turn_{n}_kwargs"] = json.dumps(['{"num_words": null}'] * len(ids))
            writer.writerow(record | changes)
    return folder


@pytest.fixture(scope="module")
def data_dir(tmp_path_factory):
    return write_rows(tmp_path_factory.mktemp("data"))


@pytest.fixture(scope="module")
def spec(data_dir):
    return plan("Multi_IF", data_dir)


@pytest.fixture(scope="module")
def verdicts(spec):
    return grade(spec, {"a": ["Wet, cold.", GOOD, GOOD], "b": [GOOD, None], "c": [GOOD, 'Well, here:\n"Snow."']})


@pytest.mark.integration
def test_english_rows_cluster_by_their_first_prompt(spec):
    clusters = {row.id: row.cluster for row in spec.rows}
    assert clusters.keys() == {"a", "b", "c"}
    assert clusters["a"] == clusters["b"] != clusters["c"]


@pytest.mark.integration
def test_the_history_holds_the_models_own_replies(spec):
    [conversation] = converse(spec, {"a": ["one", "two", "three"]})
    said = [message["content"] for message in conversation.exchanges[2].messages]
    assert said == ["Describe rain.", "one", "Rule 2", "two", "Rule 3"]


@pytest.mark.integration
def test_a_miss_does_not_carry_over_but_an_overflow_does(verdicts):
    passed = [[each.scores[f"turn_{n}_prompt_strict"].hits for n in (1, 2, 3)] for each in verdicts[:2]]
    assert passed == [[False, True, True], [True, False, False]]


@pytest.mark.integration
def test_a_row_without_a_third_turn_leaves_that_denominator(verdicts):
    assert isinstance(verdicts[2].scores["turn_3_average"], Unscored)
    assert totals(verdicts, "turn_3_prompt_strict") == (1, 2)
    assert totals(verdicts, "prompt_strict") == (4, 8)
    assert all(list(verdict.scores) == list(MultiIf.scores) for verdict in verdicts)


@pytest.mark.integration
def test_the_turn_average_is_the_mean_of_four_accuracies(verdicts):
    hits, of = totals(verdicts, "turn_2_average")
    assert hits / of == pytest.approx(fmean([1 / 3, 2 / 7, 2 / 3, 4 / 7]))


@pytest.mark.integration
def test_the_differences_from_ifeval(data_dir):
    quotes = [{"id": "c", "turn": 1, "response": text} for text in ("“Snow”", "「Snow」", "“Snow」", "'Snow'")]
    blanks = [{"id": "a", "turn": "1", "response": text} for text in (" ", "")]
    results = [result["verdict"] for result in grade_replies(quotes + blanks, data_dir)]
    assert [each["strict"][0] for each in results] == [True, True, False, False, True, False]
    assert [each["loose"][0] for each in results] == [True, True, False, False, False, False]


@pytest.mark.parametrize("turn", [None, 0, 3, "last", True])
def test_a_line_needs_a_turn_that_its_row_has(data_dir, turn):
    with pytest.raises(ExecubenchError, match="id 'c' needs a 'turn' from 1 to 2"):
        grade_replies([{"id": "c", "turn": turn, "response": "x"}], data_dir)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"turn_2_kwargs": "[oops"}, r"csv:2: turn 2 is not in Multi-IF's JSON form"),
        ({"language": "Hindi"}, "no row whose language is English"),
        ({"key": "a"}, "two rows have the key 'a'"),
    ],
)
def test_a_damaged_file_is_refused(tmp_path, change, message):
    with pytest.raises(ExecubenchError, match=message):
        plan("multi-if", write_rows(tmp_path, **change))
