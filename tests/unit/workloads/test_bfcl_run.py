"""BFCL through the real harness, with the real simulators and checkers."""

import ast
import json
import sys

import pytest

from execubench.errors import NotApplicableError
from execubench.workloads.bfcl.conversation import MAX_RESULT_CHARACTERS
from tests.support.scripted_engine import NO_TOOLS, graded, in_order, planned, run_scripted

pytestmark = pytest.mark.integration


@pytest.fixture(scope="module")
def multi_turn():
    return planned("bfcl:multi_turn_base")


def only(spec, *ids):
    rows = {row.id: row for row in spec.rows}
    return spec.model_copy(update={"rows": [rows[name] for name in ids]})


def qwen_call(source, row):
    call = ast.parse(source, mode="eval").body
    function = next(each for each in row.data["functions"] if each["name"] == call.func.id)
    nodes = dict(zip(function["parameters"]["properties"], call.args, strict=False))
    nodes |= {keyword.arg: keyword.value for keyword in call.keywords}
    arguments = {name: ast.literal_eval(node) for name, node in nodes.items()}
    return f"<tool_call>\n{json.dumps({'name': call.func.id, 'arguments': arguments})}\n</tool_call>"


def reference_replies(row):
    """Each turn's calls in one reply, and then a reply in words."""
    for turn in row.data["answers"]:
        if turn:
            yield "\n".join(qwen_call(source, row) for source in turn)
        yield "Done."


@pytest.mark.slow
def test_the_reference_calls_score_200_of_200(multi_turn, tmp_path):
    script = in_order(*(reply for row in multi_turn.rows for reply in reference_replies(row)))
    conversations = run_scripted(multi_turn, script, tmp_path)
    scores = graded("bfcl", conversations)
    assert [(each["accuracy"], each["decision_accuracy"]) for each in scores] == [(1, 1)] * 200
    requests = [request for each in conversations for request in each.exchanges]
    assert {outcome for request in requests for outcome in request.notes["outcomes"]} == {"ran"}
    assert all(request.reuse_cache == (request.step > 0) for request in requests)


def test_the_trace_is_in_the_records_and_each_conversation_starts_fresh(multi_turn, tmp_path):
    spec = only(multi_turn, "multi_turn_base_0")
    for _ in range(2):
        script = in_order("[mkdir(dir_name='new'), ls()]", "Made.", "[cd(folder='new'), pwd()]", *["Done."] * 3)
        (conversation,) = run_scripted(spec, script, tmp_path)
        first, second, _, fourth, *_ = conversation.exchanges
        assert [(call.name, call.arguments) for call in first.calls] == [("mkdir", {"dir_name": "new"}), ("ls", {})]
        reply, made, listed = second.messages[1:]
        assert reply["content"] == first.reply
        assert made == {"role": "tool", "name": "mkdir", "content": "None"}
        assert "new" in listed["content"]
        assert "/new" in fourth.messages[-1]["content"]
        assert [request.notes["turn"] for request in conversation.exchanges] == [0, 0, 1, 1, 2, 3]
    assert graded("bfcl", [conversation]) == [{"accuracy": 0, "validity": 1, "decision_accuracy": 0.5}]


def test_python_in_a_call_runs_nothing_and_the_conversation_goes_on(multi_turn, tmp_path):
    marker = tmp_path / "ran"
    code = f"open({str(marker)!r}, 'w')"
    attempts = [
        f"[{code}]",
        f"[cd(folder={code})]",
        f"[cd(folder=[{code} for _ in 'a'])]",
        f"[cd(**{{'folder': {code}}})]",
        f'[cd(folder=f"{{{code}}}")]',
        "[_load_scenario(scenario={})]",
        json.dumps({"name": f"{code} and pwd", "parameters": {}}),
        json.dumps({"name": "cd", "parameters": {f"folder={code}, x": 1}}),
    ]
    only_text = json.dumps({"name": "cd", "parameters": {"folder": f"'+str({code})+'"}})
    spec = only(multi_turn, "multi_turn_base_0")
    script = in_order(*attempts, only_text, *reference_replies(spec.rows[0]))
    (conversation,) = run_scripted(spec, script, tmp_path)
    after = conversation.exchanges[1 : len(attempts) + 2]
    assert [request.notes["outcomes"] for request in after] == [["refused"]] * len(attempts) + [["ran"]]
    assert all(request.messages[-1]["content"].startswith("Error") for request in after[:-1])
    (scores,) = graded("bfcl", [conversation])
    assert scores["accuracy"] == 1
    assert scores["validity"] < 0.5
    assert not marker.exists()


def test_a_runaway_call_is_stopped_and_the_state_is_kept(multi_turn, tmp_path):
    row = next(row for row in multi_turn.rows if "MathAPI" in row.data["scenario"]["involved_classes"])
    first, *rest = reference_replies(row)
    runaway = "[power(base=9, exponent=99999999999), square_root(number=2, precision=30000)]"
    (conversation,) = run_scripted(only(multi_turn, row.id), in_order(first, runaway, *rest), tmp_path)
    after = conversation.exchanges[2]
    assert after.notes["outcomes"] == ["stopped", "ran"]
    assert "took too long" in after.messages[-2]["content"]
    assert len(after.messages[-1]["content"]) == MAX_RESULT_CHARACTERS
    assert graded("bfcl", [conversation])[0]["accuracy"] == 1


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux limits address space")
def test_a_call_that_wants_gigabytes_gets_an_error(multi_turn, tmp_path):
    row = next(row for row in multi_turn.rows if "MathAPI" in row.data["scenario"]["involved_classes"])
    script = in_order("[square_root(number=2, precision=3000000000)]", *reference_replies(row))
    (conversation,) = run_scripted(only(multi_turn, row.id), script, tmp_path)
    after = conversation.exchanges[1]
    assert after.notes["outcomes"] == ["ran"]
    assert after.messages[-1]["content"].startswith("Error")
    assert graded("bfcl", [conversation])[0]["accuracy"] == 1


def test_the_step_limit_and_a_failed_request_end_the_conversation(multi_turn, tmp_path):
    spec = only(multi_turn, "multi_turn_base_0", "multi_turn_base_1")
    replies = [*["[pwd()]"] * 21, *list(reference_replies(spec.rows[1]))[:-1], None]
    looping, overflowing = run_scripted(spec, in_order(*replies), tmp_path)
    assert len(looping.exchanges) == 21
    assert [each["accuracy"] for each in graded("bfcl", [looping, overflowing])] == [0, 0]


def test_single_turn_parts(tmp_path):
    simple = only(planned("bfcl:simple_python", NO_TOOLS, tool_format="prompted"), "simple_python_0")
    replies = ["[calculate_triangle_area(base=10, height=5)]", "[calculate_triangle_area(base=1, height=5)]", "25"]
    conversations = [run_scripted(simple, in_order(reply), tmp_path, NO_TOOLS)[0] for reply in replies]
    assert '"type": "object"' in conversations[0].exchanges[0].prompt
    assert [list(each.values()) for each in graded("bfcl", conversations)] == [
        [1, 1, 1, 1],
        [0, 1, 1, 0],
        [0, "No reply tried a call.", 0, 0],
    ]
    script = in_order("No function fits.", "[f(x=1)]", "[f(x=", None)
    scores = graded("bfcl", run_scripted(planned("bfcl:irrelevance", rows=4), script, tmp_path))
    assert [(each["accuracy"], each["decision_accuracy"], each["attempted_calls"]) for each in scores] == [
        (1, 1, 0),
        (0, 0, 1),
        (1, 0, 1),
        (0, 0, "No request succeeded."),
    ]


def test_each_part_and_format_is_a_cell_of_its_own():
    native = planned("bfcl", rows=2)
    prompted = planned("bfcl", rows=2, tool_format="prompted")
    assert [row.id for row in native.rows] == [row.id for row in prompted.rows]
    assert len(native.rows) == 12
    assert len({bucket.dataset.sha256 for bucket in native.buckets}) == 6
    for one, other in zip(native.buckets, prompted.buckets, strict=True):
        assert other.name == f"{one.name}-prompted"
        assert one.method_sha256 != other.method_sha256
    with pytest.raises(NotApplicableError, match="tool_format: prompted"):
        planned("bfcl", NO_TOOLS)


def test_the_offered_functions_count_towards_the_window():
    spec = planned("bfcl", NO_TOOLS, window=4096, rows=2, tool_format="prompted")
    assert [bucket.name for bucket in spec.buckets if bucket.not_applicable] == ["multi_turn_base-prompted"]
