import pytest
from hypothesis import given
from hypothesis import strategies as st

from execubench.errors import ExecubenchError
from execubench.workloads.gsm8k import grade_reply
from execubench.workloads.offline import grade_file
from tests.support.quality import grade, plan, totals, write_lines


def hits(reply, answer="18"):
    return {name: score.hits for name, score in grade_reply(reply, answer).scores.items()}


@pytest.mark.parametrize(
    ("reply", "official", "lenient"),
    [
        ("#### 18", True, True),
        ("#### 19", False, False),
        ("", False, False),
        # An equal number, written another way.
        ("#### 18.00", False, True),
        ("#### $18", False, True),
        ("#### 18.", False, True),
        ("####18", False, True),
        ("#### **18**", False, True),
        ("\\boxed{18}", False, True),
        ("#### 1. Add\n9 + 9\n#### 18", False, True),
        # What a last-number rule gets wrong.
        ("#### 18\nQ: 2+3?\n#### 5", True, True),
        ("#### $18\nQ: 2+3?\n#### 5", False, True),
        ("It is 18, in total, yes.", False, True),
        ("It is 18.5", False, False),
        ("It is -18", False, False),
        # Reasoning is not the answer.
        ("<think>#### 5</think>\n#### 18", True, True),
        ("<think>#### 18", False, False),
    ],
)
def test_official_and_lenient_verdicts(reply, official, lenient):
    assert hits(reply)["accuracy"] == official
    assert hits(reply)["accuracy_lenient"] == lenient


@given(st.integers(-(10**9), 10**9), st.text("abc 123.,\n"))
def test_a_marked_answer_passes_with_or_without_commas(number, before):
    for written in (f"{number}", f"{number:,}"):
        assert hits(f"{before}\n#### {written}", str(number)) == {
            "accuracy": 1,
            "accuracy_lenient": 1,
            "missing_marker": 0,
        }


@given(st.text("#$ *18.,-\n\\boxed{}"))
def test_lenient_never_scores_under_official(reply):
    assert hits(reply)["accuracy_lenient"] >= hits(reply)["accuracy"]


def test_a_run_from_plan_to_scores(tmp_path):
    rows = [{"question": f"What is {n} thousand?", "answer": f"Easy.\n#### {n},000"} for n in (1, 2, 3)]
    write_lines(tmp_path / "gsm8k/test.jsonl", rows)
    verdicts = grade(plan("gsm8k", tmp_path), {"0": ["#### 1000"], "1": ["It is 2,000."], "2": [None]})
    assert next(iter(verdicts[0].scores)) == "accuracy"
    assert [totals(verdicts, name)[0] for name in ("accuracy", "accuracy_lenient", "missing_marker")] == [1, 2, 2]


def test_a_file_without_marked_answers_is_refused(tmp_path):
    write_lines(tmp_path / "gsm8k/test.jsonl", [{"question": "One?", "answer": "1"}])
    with pytest.raises(ExecubenchError, match="row 1 has no `#### ` number"):
        plan("gsm8k", tmp_path)


def test_latex_thousands_count_in_the_lenient_score_alone(cases, third_party_data):
    results = grade_file("gsm8k", cases / "replies/gsm8k.jsonl", third_party_data / "datasets")
    assert [each["extra"]["correct_lenient"] for each in results] == [True, True, True, False, True]
    assert not any(each["verdict"]["correct"] for each in results)
