import random

import pytest

from execubench.common.locations import cache_dir
from execubench.errors import ExecubenchError, UnavailableError
from execubench.workloads import ifeval as instructions
from execubench.workloads.ifeval import Attempt, check, grade_replies
from tests.support.quality import converse, grade, plan, totals, write_lines

NO_COMMA = ("punctuation:no_comma", {})
TITLE = ("detectable_format:title", {})
LOWERCASE = ("change_case:english_lowercase", {})
SENTENCES = ("length_constraints:number_sentences", {"relation": "at least", "num_sentences": 2})
HASHTAGS = ("keywords:letter_frequency", {"letter": "#", "let_frequency": 4, "let_relation": "at least"})
FEW_BANGS = ("keywords:letter_frequency", {"letter": "!", "let_frequency": 2, "let_relation": "less than"})
TWEET = "great trip to japan with my friends #japan #tokyo #sushi #fun"

# The instruction, the reply, and whether it is followed: strict, loose, corrected.
CASES = {
    "a random letter fails a good reply": (HASHTAGS, TWEET, (False, False, True)),
    "a random letter passes a bad reply": (FEW_BANGS, "Go! Go! Go!", (True, True, False)),
    "a real letter needs no correction": (
        ("keywords:letter_frequency", {"letter": "T", "let_frequency": 4, "let_relation": "at least"}),
        TWEET,
        (True, True, True),
    ),
    "short text is taken for another language": (LOWERCASE, "we like tea", (False, False, False)),
    "a doubtful language has one verdict": (LOWERCASE, "so long and good luck", (False, False, False)),
    "longer text is English": (LOWERCASE, "the weather is very nice this morning", (True, True, True)),
    "reasoning is not graded": (
        NO_COMMA,
        "<think>\nWell, no commas.\n</think>\n\nThe sky is blue.",
        (True, True, True),
    ),
    "unfinished reasoning is no answer": (NO_COMMA, "<think>\nThe sky is blue.", (False, False, False)),
    "loose drops the first line": (NO_COMMA, "Red, green.\nBlue.\nYellow.", (False, True, False)),
    "also after reasoning": (NO_COMMA, "<think>\n</think>\n\nRed, green.\nBlue.\nYellow.", (False, True, False)),
    "a reply's own blank lines stay": (NO_COMMA, "\n\nRed, green.\nBlue.\nYellow.", (False, False, False)),
    "white space follows nothing": (NO_COMMA, " \n", (False, False, False)),
    "curly quotes are no quotes": (("startend:quotation", {}), "“Hello”", (False, False, False)),
    "endless brackets are not JSON": (("detectable_format:json_format", {}), "[" * 50_000, (False, False, False)),
}


def attempt(name):
    (kind, kwargs), reply, _ = CASES[name]
    return Attempt(name, [{"id": kind, "kwargs": kwargs}], reply)


def own_file(folder, *rows):
    records = [
        {"key": key, "prompt": f"Task {key}", "instruction_id_list": [k for k, _ in row], "kwargs": [v for _, v in row]}
        for key, row in enumerate(rows, 1)
    ]
    write_lines(folder / "ifeval/ifeval_input_data.jsonl", records)
    return folder


@pytest.fixture(scope="module")
def checked():
    return dict(zip(CASES, check(list(map(attempt, CASES)), None), strict=True))


@pytest.fixture
def cache_without_punkt(tmp_path, monkeypatch):
    environments = cache_dir("environments")
    monkeypatch.setenv("EXECUBENCH_CACHE", str(tmp_path / "cache"))
    (cache_dir() / "environments").symlink_to(environments)


@pytest.mark.integration
@pytest.mark.parametrize("name", CASES)
def test_official_and_corrected_verdicts(checked, name):
    assert (*checked[name].strict, *checked[name].loose, *checked[name].strict_corrected) == CASES[name][2]


@pytest.mark.integration
def test_neither_order_nor_repetition_changes_a_verdict(checked):
    # Unseeded, these two pass 15% and 8% of the time.
    names = [*CASES, *["a random letter fails a good reply", "a doubtful language has one verdict"] * 60]
    random.Random(1).shuffle(names)
    assert check(list(map(attempt, names)), None) == [checked[name] for name in names]


@pytest.mark.integration
def test_a_run_from_plan_to_scores(tmp_path):
    spec = plan("ifeval", own_file(tmp_path, [NO_COMMA, TITLE], [NO_COMMA, TITLE], [HASHTAGS], [NO_COMMA]))
    replies = {"1": ["<<Sky>> Blue."], "2": ["Well, yes\n<<Sky>>"], "3": [TWEET], "4": [None]}
    assert converse(spec, replies)[0].exchanges[0].messages == [{"role": "user", "content": "Task 1"}]
    verdicts = grade(spec, replies)
    assert [(name, totals(verdicts, name)) for name in verdicts[0].scores] == [
        ("prompt_strict", (1, 4)),
        ("instruction_strict", (3, 6)),
        ("prompt_loose", (2, 4)),
        ("instruction_loose", (4, 6)),
        ("prompt_strict_corrected", (2, 4)),
    ]
    assert verdicts[1].detail == "missed punctuation:no_comma"


@pytest.mark.integration
def test_kwargs_padded_by_a_table_work(tmp_path):
    nth = {"num_paragraphs": 2.0, "nth_paragraph": 2.0, "first_word": "then", "num_highlights": None}
    row = [("punctuation:no_comma", {"num_highlights": None}), ("length_constraints:nth_paragraph_first_word", nth)]
    [result] = grade_replies([{"id": 1, "response": "First.\n\nThen more."}], own_file(tmp_path, row))
    assert result["verdict"]["strict"] == [True, True]


@pytest.mark.integration
def test_kwargs_decide_where_the_prompt_disagrees(third_party_data):
    # Key 337 asks for 400 words and checks for 336. Key 30 lists its quotation marks twice.
    lines = [{"id": 337, "response": "<<Riddle>> " + "house " * 340}, {"id": 30, "response": '"short"'}]
    results = grade_replies(lines, third_party_data / "datasets")
    assert [result["verdict"]["strict"] for result in results] == [[True, True], [True, False, True]]


@pytest.mark.integration
def test_an_instruction_that_cannot_be_graded_stops_the_plan(tmp_path):
    with pytest.raises(ExecubenchError, match=r"Row 2 can't be graded.*no:such"):
        plan("ifeval", own_file(tmp_path, [NO_COMMA], [("no:such", {})]))


def test_kwargs_that_do_not_pair_up_are_refused(tmp_path):
    record = {"key": 1, "prompt": "Hi", "instruction_id_list": ["punctuation:no_comma"], "kwargs": []}
    write_lines(tmp_path / "ifeval/input_data.jsonl", [record])
    with pytest.raises(ExecubenchError, match=r"jsonl:1: each instruction id needs one object"):
        plan("ifeval", tmp_path)


@pytest.mark.usefixtures("cache_without_punkt")
def test_the_plan_stops_without_the_sentence_model(tmp_path):
    with pytest.raises(UnavailableError, match=r"--data-dir DIR .*punkt_tab"):
        plan("ifeval", own_file(tmp_path, [SENTENCES]))


@pytest.mark.integration
def test_the_plan_stops_without_the_checkers(tmp_path, monkeypatch):
    monkeypatch.setenv("EXECUBENCH_CACHE", str(tmp_path / "cache"))
    monkeypatch.setenv("UV_OFFLINE", "1")
    monkeypatch.setenv("UV_NO_CACHE", "1")
    with pytest.raises(UnavailableError, match="Grading needs the official checkers"):
        plan("ifeval", own_file(tmp_path, [NO_COMMA]))


@pytest.mark.integration
@pytest.mark.usefixtures("cache_without_punkt")
def test_a_run_is_regraded_without_the_data_folder(tmp_path, third_party_data):
    (tmp_path / "punkt_tab").symlink_to(third_party_data / "datasets/punkt_tab")
    spec = plan("ifeval", own_file(tmp_path, [SENTENCES], [SENTENCES]))
    verdicts = grade(spec, {"1": ["Dr. Lee left. He ran."], "2": ["Dr. Lee left."]}, data_dir=None)
    assert [verdict.scores["prompt_strict"].hits for verdict in verdicts] == [True, False]


def test_rows_that_cannot_fit_need_no_grader(tmp_path, monkeypatch):
    monkeypatch.setattr(instructions, "grader_process", None)
    [bucket] = plan("ifeval", own_file(tmp_path, [SENTENCES]), window=512).buckets
    assert bucket.not_applicable
    assert [each.row for each in bucket.ineligible] == ["1"]
