"""Grading BFCL replies that were made elsewhere."""

import json
from random import Random

import pytest

from execubench.errors import ExecubenchError
from execubench.workloads.bfcl.conversation import MULTI_TURN, load_part
from execubench.workloads.bfcl.workload import dataset_stats, grade_replies

pytestmark = pytest.mark.integration

PASS = {"valid": True, "error_type": None}


def verdicts(lines):
    return [result["verdict"] for result in grade_replies(lines, None)]


def official(folder, kind):
    with (folder / "verdicts" / f"bfcl_{kind}.jsonl").open(encoding="utf-8") as file:
        return [json.loads(line) for line in file]


def row_of(name):
    return next(row for row in load_part(name.rpartition("_")[0]).rows if row.id == name)


def reference_steps(row):
    return [[turn] if turn else [] for turn in row.data["answers"]]


@pytest.mark.parametrize("kind", ["single_turn", "multi_turn"])
def test_every_official_verdict_in_a_shuffled_order(third_party_data, kind):
    lines = official(third_party_data, kind)
    Random(0).shuffle(lines)
    assert verdicts(lines) == [line["expected"] for line in lines]


@pytest.mark.slow
@pytest.mark.parametrize(("kind", "share"), [("single_turn", 0.99), ("multi_turn", 1)])
def test_raw_text_alone_agrees(third_party_data, kind, share):
    lines = official(third_party_data, kind)
    found = verdicts([{"id": line["id"], "response": line["response"]} for line in lines])
    agreeing = sum(verdict["valid"] == line["expected"]["valid"] for verdict, line in zip(found, lines, strict=True))
    assert agreeing >= share * len(lines)


@pytest.mark.parametrize(
    ("reply", "attempted"),
    [
        ('<tool_call>{"name": "f", "arguments": {"x": 1}}</tool_call>', 1),
        ('<tool_call>\n{"name": "f", "arguments": {"x": 1}\n</tool_call>', 1),
        ("", 0),
    ],
)
def test_irrelevance_passes_what_does_not_decode_and_counts_the_attempt(reply, attempted):
    line = {"id": "irrelevance_0", "response": reply}
    for result in grade_replies([line, {**line, "decoded": []}], None):
        assert result["verdict"] == PASS
        assert result["extra"]["attempted_calls"] == attempted


def test_a_right_call_on_one_line_passes_only_leniently():
    call = '{"name": "calculate_triangle_area", "arguments": {"base": 10, "height": 5}}'
    replies = [f"<tool_call>{call}</tool_call>", f"<tool_call>\n{call}\n</tool_call>"]
    results = grade_replies([{"id": "simple_python_0", "response": reply} for reply in replies], None)
    assert [(each["verdict"]["valid"], each["extra"]["accuracy_lenient"]) for each in results] == [(0, 1), (1, 1)]


def test_the_corrected_answers_are_the_ones_in_use(third_party_data):
    lines = official(third_party_data, "single_turn")
    (line,) = (each for each in lines if (each["id"], each["model"]) == ("parallel_158", "Qwen3-8B"))
    assert not line["published_valid"]
    assert verdicts([{"id": line["id"], "response": line["response"]}]) == [PASS]


def test_greedy_matching_stays_the_headline():
    name = next(iter(row_of("parallel_178").data["answers"][0]))

    def reply(*companies):
        calls = (f"{name}(company_name={each!r}, date='2022-0{month}-01')" for each in companies for month in (1, 2))
        return {"id": "parallel_178", "response": f"[{', '.join(calls)}]"}

    results = grade_replies([reply("Microsoft", "Apple"), reply("Apple", "Microsoft"), reply("Apple", "Sony")], None)
    scores = [(each["verdict"]["valid"], each["extra"]["accuracy_lenient"]) for each in results]
    assert scores == [(1, 1), (0, 1), (0, 0)]


def test_no_grading_leaves_state_for_the_next():
    rows = load_part(MULTI_TURN).rows[::10]
    right = [{"id": row.id, "decoded": reference_steps(row)} for row in rows]
    repeated = [{**line, "decoded": [turn * 2 for turn in line["decoded"]]} for line in right]
    lines = [*repeated, *right, *right]
    found = verdicts(lines)
    assert found[len(rows) :] == [PASS] * 2 * len(rows)
    assert any(verdict["error_type"] == "multi_turn:instance_state_mismatch" for verdict in found[: len(rows)])
    assert verdicts(lines[::-1]) == found[::-1]


def test_python_in_a_line_runs_nothing(tmp_path):
    marker = tmp_path / "ran"
    code = f"open({str(marker)!r}, 'w')"
    sources = [
        code,
        f"cd(folder={code})",
        f"pwd() and {code}",
        f"pwd(); {code}",
        f"cd.__call__({code})",
        f"ls(*{code})",
    ]
    first, *rest = reference_steps(row_of("multi_turn_base_0"))
    lines = [
        {"id": "multi_turn_base_0", "decoded": [[sources, *first], *rest]},
        {"id": "multi_turn_base_0", "response": [[f"[{source}]" for source in sources], [], [], []]},
        {"id": "multi_turn_base_0", "response": [[[{code: "{}"}, {"cd": json.dumps({f"a={code},b": 1})}]], [], [], []]},
        {"id": "simple_python_0", "response": f"[calculate_triangle_area(base=10, height=1 + {code}.write('1234'))]"},
    ]
    assert [verdict["valid"] for verdict in verdicts(lines)] == [True, False, False, False]
    with pytest.raises(ExecubenchError, match=r"simple_python_0.*literal"):
        verdicts([{"id": "simple_python_0", "decoded_repr": f"[{code}]"}])
    assert not marker.exists()


def test_a_runaway_call_costs_only_itself():
    row = next(row for row in load_part(MULTI_TURN).rows if "MathAPI" in row.data["scenario"]["involved_classes"])
    first, *rest = reference_steps(row)
    assert verdicts([{"id": row.id, "decoded": [[["power(base=9, exponent=99999999999)"], *first], *rest]}]) == [PASS]


@pytest.mark.parametrize(
    ("line", "error_type"),
    [
        ({"id": "simple_python_0", "decoded": None}, "ast_decoder:decoder_failed"),
        ({"id": "simple_python_0", "decoded": ["text"]}, "ast_decoder:decoder_wrong_output_format"),
        ({"id": "simple_python_0", "decoded": []}, "simple_function_checker:wrong_count"),
        ({"id": "multi_turn_base_0", "response": "Error during inference"}, "multi_turn:inference_error"),
        ({"id": "multi_turn_base_0", "decoded": [[]]}, "multi_turn:force_terminated"),
    ],
)
def test_replies_that_never_reach_a_checker(line, error_type):
    assert verdicts([line]) == [{"valid": False, "error_type": error_type}]


@pytest.mark.parametrize(
    "line",
    [
        {"id": "simple_python_9999", "response": ""},
        {"id": "simple_python_0"},
        {"id": "simple_python_0", "response": 7},
        {"id": "multi_turn_base_0", "response": ["flat"]},
        {"id": "multi_turn_base_0", "decoded": [["pwd()"]]},
    ],
)
def test_a_bad_line_is_named(line):
    with pytest.raises(ExecubenchError, match=line["id"]):
        verdicts([line])


def test_the_figures_in_the_docs():
    stats = dataset_stats(None)
    assert [part["rows"] for part in stats["parts"].values()] == [400, 200, 200, 200, 240, 200]
    assert stats["multi_turn"] == {
        "turns": 734,
        "turns_per_row": {"min": 1, "max": 7},
        "functions_per_row": {"min": 18, "max": 39},
        "simulators": 8,
    }
