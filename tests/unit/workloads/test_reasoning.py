"""Reasoning is no answer, whoever opened it: in every grader of text, and in the history of a conversation."""

import json

import pytest

from execubench.analysis.merging import merged_grid
from execubench.analysis.summarise import rebuild
from execubench.models.chat_template import ChatTemplate
from execubench.schemas.request import Exchange
from execubench.schemas.workload import Row
from execubench.workloads.bfcl.workload import grade_replies
from execubench.workloads.registry import find_workload
from execubench.workloads.replies import answer_of
from execubench.workloads.tools.functions import Offer, ToolChat
from execubench.workloads.verdicts import Conversation
from tests.support.local_runs import cells_of
from tests.support.records import reported
from tests.support.scripted_engine import WITH_TOOLS, in_order, planned, run_scripted, scripted_job
from tests.unit.workloads.test_retrievalqa import ROWS, SEARCH, data_dir

TAGS = [("<think>", "</think>"), ("[THINK]", "[/THINK]")]
OPENS = ChatTemplate(WITH_TOOLS.source + "<think>")
NO_COMMA = [{"id": "punctuation:no_comma", "kwargs": {}}]
ADD = {"name": "add", "description": "Adds.", "parameters": {"type": "dict", "properties": {}, "required": []}}


def conversation(data, reply, prompt="<|user|>Why?<|assistant|>", question="Why?"):
    asked = {"max_tokens": 9, "reuse_cache": False, "messages": [{"role": "user", "content": question}]}
    exchange = Exchange(status="ok", prompt=prompt, reply=reply, started_ns=0, ended_ns=1, **asked)
    return Conversation(Row(id="1", bucket="all", data=data), [exchange])


def headlines(workload, conversations):
    return [next(iter(each.scores.values())).hits for each in find_workload(workload).grade(conversations, None)]


@pytest.mark.parametrize(
    ("reply", "answer"),
    [
        ("[THINK]Oslo?[/THINK]\n\nLima", "Lima"),
        ("Oslo?[/THINK]Lima", "Lima"),
        ("\n[THINK]Oslo? Or </think> Rome?", ""),
        ("<thought>\nOslo?\n</thought>\n\nLima", "Lima"),
        ("<|channel>thought\nOslo?\n<channel|>Lima", "Lima"),
        ("<think></think>\n<think>Oslo?</think>Lima", "Lima"),
        ("<think>a</think>Lima\n<think>Or Oslo?", "Lima\n"),
        (" Write <think> or [THINK] first. ", " Write <think> or [THINK] first. "),
    ],
)
def test_the_answer_is_what_is_outside_the_reasoning(reply, answer):
    assert answer_of(reply) == answer


@pytest.mark.parametrize(
    ("workload", "data", "right"),
    [
        ("file", {"answers": ["Oslo"]}, "Oslo"),
        ("smoke", {"turns": [{"accept": ["Oslo"]}]}, "Oslo"),
        ("gsm8k", {"answer": "18"}, "#### 18"),
        ("retrievalqa", {"mode": "closed-book", "answers": ["Oslo"]}, "Oslo"),
        pytest.param("ifeval", {"instructions": NO_COMMA}, "Oslo", marks=pytest.mark.integration),
        pytest.param("multi-if", {"turns": [{"instructions": NO_COMMA}]}, "Oslo", marks=pytest.mark.integration),
        pytest.param(
            "bfcl",
            {"part": "simple_python", "functions": [ADD], "answers": [{"add": {}}]},
            "[add()]",
            marks=pytest.mark.integration,
        ),
        pytest.param("bfcl", {"part": "irrelevance", "functions": [ADD]}, "None fits.", marks=pytest.mark.integration),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_no_grader_credits_reasoning_that_never_ends(workload, data, right):
    talks = [
        talk
        for opening, closing in TAGS
        for talk in (
            conversation(data, right, f"Why?<|assistant|>{opening}\n"),
            conversation(data, f"{opening}{right}"),
            conversation(data, f"Well, [add(x=1)] #### 5{closing}{right}", f"Why?<|assistant|>{opening}"),
        )
    ]
    assert headlines(workload, talks) == [0, 0, 1] * len(TAGS)


@pytest.mark.parametrize(
    ("question", "prompt", "score"),
    [
        ("Why?", "Why?<|assistant|><think>\n\n</think>\n\n", 1),
        ("Why?", "Reason after [THINK]. Why?[/INST]", 1),
        ("What is <think>", "What is <think><|assistant|>", 1),
        ("Why?", "<think>Earlier<|user|>Why?<|assistant|>", 1),
        ("Why?", "Why? Reason in <think> tags.<|assistant|>", 1),
        ("Why?", "Why?<|assistant|><think>\nOkay, so", 0),
        ("Why?", "User: Why? Assistant: <think>", 0),
        ("think", "think<|assistant|><think>\n", 0),
        ('"a"', '\\"a\\"<|assistant|><think>', 0),
    ],
)
def test_only_the_template_opens_reasoning_for_a_reply(question, prompt, score):
    assert headlines("file", [conversation({"answers": ["Oslo"]}, "Oslo", prompt, question)]) == [score]


def test_later_turns_see_the_answers_alone(tmp_path):
    spec = planned("smoke", OPENS, rows=1)
    row = spec.rows[0].model_copy(update={"data": {"turns": [{"prompt": "Go."}] * 3}})
    script = in_order("Oslo?</think>\n\nLima", "Rome, or", "")
    (talk,) = run_scripted(spec.model_copy(update={"rows": [row]}), script, tmp_path, OPENS)
    assert [each["content"] for each in talk.exchanges[-1].messages[1::2]] == ["Lima", " "]
    assert talk.exchanges[0].reply == "Oslo?</think>\n\nLima"


def test_a_call_in_reasoning_is_not_run_and_reasoning_is_kept_until_the_next_question(tmp_path):
    spec = planned("retrievalqa:search", OPENS, data_dir=data_dir(tmp_path, ROWS[:2]))
    rows = [row for row in spec.rows if row.bucket == "search"]
    spec = spec.model_copy(update={"rows": rows, "buckets": [each for each in spec.buckets if each.name == "search"]})
    drafted, called = run_scripted(spec, in_order(SEARCH, f"Hm.</think>{SEARCH}", "</think>Oslo"), tmp_path, OPENS)
    assert [each.calls for each in drafted.exchanges] == [[]]
    whole = called.exchanges[1].messages[1]["content"]
    assert whole == f"<think>Hm.</think>{SEARCH}"
    chat = ToolChat(Offer("native"), []).with_question("<think>?").with_reply(whole).with_question("And?")
    assert [each["content"] for each in chat.history] == ["<think>?", SEARCH, "And?"]


def test_a_stored_job_is_graded_by_its_recorded_prompts_and_the_report_says_why(store, cases):
    spec = planned(str(cases / "kinds/reasoning-opened-by-prompt/questions.csv"), OPENS)
    store.seal(scripted_job(spec, lambda ask: "Oslo, Lima or Cairo?", store.raw("a"), OPENS).folder)
    assert rebuild(merged_grid(store, []), store, None).cells[0].metrics["contains"].value == 0
    assert "The reply ends in its reasoning" in reported(store).read_text()


@pytest.mark.integration
def test_tags_in_the_arguments_of_a_parsed_call_are_text():
    arguments = json.dumps({"base": 10, "height": 5, "unit": "[/THINK] </think>"})
    (result,) = grade_replies([{"id": "simple_python_0", "response": [{"calculate_triangle_area": arguments}]}], None)
    assert result["verdict"]["error_type"] == "value_error:string"


@pytest.mark.integration
def test_a_model_that_the_cap_stops_in_its_reasoning_has_no_score(store, cases):
    folder = cases / "kinds/reasoning-opened-by-prompt"
    (cell,) = cells_of(store, folder / "model.pte", [str(folder / "questions.csv")])
    found = {"contains": cell.metrics["contains"].value, "rows": cell.rows_finished}
    assert found == json.loads((folder / "expected.json").read_text())["expected"]
