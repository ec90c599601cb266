import json
from random import Random

import pytest

from execubench.errors import ExecubenchError
from execubench.workloads.retrievalqa import RetrievalQuestion, dataset_stats, grade_replies
from tests.support.scripted_engine import NO_TOOLS, graded, in_order, planned, run_scripted

LABEL = "param_knowledge_answerable"
SEARCH = '<tool_call>\n{"name": "search", "arguments": {"query": "Is it Oslo or Turin?"}}\n</tool_call>'


def question(name, answer, context=(), **more):
    return {"question_id": name, "question": f"About {name}?", "ground_truth": [answer], "context": context, **more}


ROWS = [
    question("capital", "Oslo", [{"title": "Norway", "text": "Its capital is Oslo."}], **{LABEL: 1}),
    question("fair", "Turin", [{"title": "Fairs"}, "The {fair} moved to Turin."], **{LABEL: 0}),
    question("late", "Porto", ["Nothing here.", "long " * 4000, "It is in Porto."], **{LABEL: 0}),
]


def data_dir(tmp_path, rows, encoding="utf-8", newline="\n"):
    path = tmp_path / "retrievalqa" / "retrievalqa.jsonl"
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("".join(json.dumps(row) + "\n" for row in rows), encoding=encoding, newline=newline)
    return tmp_path


def model(ask):
    """Knows the capital, reads what it is given, and searches for all but the late row."""
    last = ask.prompt[-1]["content"]
    if ask.tools and len(ask.prompt) == 1:
        return "Lisbon (Portugal)" if "late" in last else SEARCH
    return next((city for city in ("Turin", "Porto") if city in last), "Oslo" if "capital" in last else "I don't know")


def test_three_modes_through_the_real_loop(tmp_path):
    conversations = run_scripted(planned("retrievalqa", data_dir=data_dir(tmp_path, ROWS)), model, tmp_path)
    places = [(each.row.bucket, each.row.id) for each in conversations]
    scores = dict(zip(places, graded("retrievalqa", conversations), strict=True))

    def column(bucket, name):
        return [scores[bucket, row["question_id"]][name] for row in ROWS]

    assert column("closed-book", "accuracy") == [1, 0, 0]
    for bucket in ("context", "search"):
        assert column(bucket, "accuracy") == column(bucket, "answer_survived") == [1, 1, 0]
        assert column(bucket, "retrieval_gain") == [0, 1, 0]
    assert column("search", "validity") == [1, 1, "No reply tried a call."]
    assert column("search", "decision_accuracy_label") == column("search", "decision_accuracy_own") == [0, 1, 0]
    first, second = conversations[places.index(("search", "fair"))].exchanges
    assert first.calls[0].name == "search"
    assert first.reuse_cache is False
    assert second.reuse_cache
    assert second.messages[-1]["content"] == "Fairs\n\nThe {fair} moved to Turin."
    assert graded("retrievalqa", conversations[::-1])[::-1] == list(scores.values())


@pytest.mark.parametrize(
    ("replies", "results", "expected"),
    [
        ([SEARCH, SEARCH], ["Turin"], {"accuracy": 0, "validity": 1, "retrieval_gain": -1}),
        ([f"{SEARCH}\n{SEARCH}", "Turin"], ["Turin", "only one search"], {"accuracy": 1, "decision_accuracy_own": 0}),
        (["[search(q='x')]", "No idea"], ["query is missing"], {"validity": 0, "search_rate": 1}),
        (["[search(query='Turin", "No idea"], ["malformed"], {"accuracy": 0, "validity": 0}),
        ([SEARCH, None], ["Turin"], {"accuracy": 0, "f1": 0, "search_rate": 1}),
        ([None], [], {"accuracy": 0, "decision_accuracy_own": 0}),
        (["<think>Turin? [search(query='x')]</think>Rome"], [], {"accuracy": 0, "decision_accuracy_own": 1}),
    ],
)
def test_one_search_at_most_and_a_call_is_no_answer(tmp_path, replies, results, expected):
    spec = planned("retrievalqa:search", data_dir=data_dir(tmp_path, [question("fair", "Turin", ["In Turin."])]))
    closed, search = run_scripted(spec, in_order("Turin", *replies), tmp_path)
    assert len(search.exchanges) == len(replies)
    given = [message["content"] for message in search.exchanges[-1].messages if message["role"] == "tool"]
    assert all(part in text for part, text in zip(results, given, strict=True))
    scores = graded("retrievalqa", [closed, search])[1]
    assert {name: scores[name] for name in expected} == expected
    assert LABEL in scores["decision_accuracy_label"]


def test_without_tools_only_search_is_not_applicable(tmp_path):
    folder = data_dir(tmp_path, ROWS)
    native = planned("retrievalqa", NO_TOOLS, data_dir=folder)
    assert [bucket.not_applicable is None for bucket in native.buckets] == [True, True, False]
    assert "tool_format: prompted" in native.buckets[2].not_applicable
    prompted = planned("retrievalqa", NO_TOOLS, data_dir=folder, tool_format="prompted")
    assert prompted.buckets[:2] == native.buckets[:2]
    assert prompted.buckets[2].name == "search-prompted"
    assert len(prompted.rows) == 9
    assert [bucket.name for bucket in planned("retrievalqa:closed_book", data_dir=folder).buckets] == ["closed-book"]


def test_the_budget_is_part_of_the_method(tmp_path):
    folder = data_dir(tmp_path, ROWS)
    small, full, large = (planned("retrievalqa", window=size, data_dir=folder).buckets for size in (2048, 8192, 32768))
    assert full == large
    assert [one == other for one, other in zip(small, full, strict=True)] == [True, False, False]


@pytest.mark.parametrize(("budget", "kept"), [(3, 0), (4, 1), (10, 1), (11, 2), (14, 3)])
def test_passages_are_whole_and_in_order(budget, kept):
    passages = ["aaaa", "bbbbb", "c"]
    assert RetrievalQuestion("q", "?", ["a"], passages, None, "").within(budget) == passages[:kept]


@pytest.mark.parametrize(
    ("answer", "reply", "match", "whole_words"),
    [
        ("A", "banana", 1, 0),
        ("15%", "150 people", 1, 0),
        ("No", "I don't know", 1, 0),
        ("A", "A.", 1, 1),
        ("15%", "About 15%.", 1, 1),
        ("The Old Mill", "an old\nmill!<|im_end|>", 1, 1),
        ("Oslo", "<think>Oslo?</think>Bergen", 0, 0),
    ],
)
def test_substring_match_stays_the_headline(tmp_path, answer, reply, match, whole_words):
    (result,) = grade_replies([{"id": "q", "response": reply}], data_dir(tmp_path, [question("q", answer)]))
    assert result["verdict"]["match"] == match
    assert result["extra"]["match_whole_words"] == whole_words


def test_the_authors_four_scores(tmp_path):
    lines = [{"id": "q", "response": reply} for reply in ("the old mill", "Old Mill by a river")]
    assert [each["verdict"] for each in grade_replies(lines, data_dir(tmp_path, [question("q", "Old Mill")]))] == [
        {"match": 1, "em": 1, "f1": 1, "accuracy": 0},
        {"match": 1, "em": 0, "f1": pytest.approx(2 / 3), "accuracy": 1},
    ]


def test_a_file_saved_on_windows_is_the_same_file(tmp_path):
    clean = data_dir(tmp_path / "a", ROWS)
    saved = data_dir(tmp_path / "b", ROWS, "utf-8-sig", "\r\n")
    assert planned("retrievalqa", data_dir=clean) == planned("retrievalqa", data_dir=saved)


@pytest.mark.parametrize("fault", [{"ground_truth": []}, {"context": "text"}, {LABEL: "maybe"}, {"question_id": ""}])
def test_a_bad_row_is_named(tmp_path, fault):
    with pytest.raises(ExecubenchError, match=f"jsonl:2: '{next(iter(fault))}'"):
        dataset_stats(data_dir(tmp_path, [ROWS[0], ROWS[1] | fault]))


@pytest.mark.parametrize("line", [{"id": "absent", "response": ""}, {"id": "fair"}, {"id": "fair", "response": []}])
def test_a_bad_line_is_named(tmp_path, line):
    with pytest.raises(ExecubenchError, match=line["id"]):
        grade_replies([line], data_dir(tmp_path, ROWS))


def test_every_official_verdict_in_a_shuffled_order(third_party_data):
    with (third_party_data / "verdicts" / "retrievalqa_smollm2.jsonl").open(encoding="utf-8") as file:
        lines = [json.loads(line) for line in file]
    Random(0).shuffle(lines)
    results = grade_replies(lines, third_party_data / "datasets")
    assert [result["verdict"] for result in results] == [line["expected"] for line in lines]


def test_the_figures_in_the_docs(third_party_data):
    stats = dataset_stats(third_party_data / "datasets")
    assert stats["rows"] == 250
    assert stats["labels"]["missing"] == 250
    assert stats["answer_in_any_passage"] == 153
    assert stats["answer_within_budget"] == {"2048": 147, "4096": 150, "8192": 153}
