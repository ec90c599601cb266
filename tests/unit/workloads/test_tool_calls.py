import ast
import json
from keyword import iskeyword

import pytest
from hypothesis import given
from hypothesis import strategies as st

from execubench.models.chat_template import read_chat_template
from execubench.schemas.request import ToolCall
from execubench.workloads.bfcl.conversation import admitted
from execubench.workloads.offline import grade_file
from execubench.workloads.tools.calls import MAX_CALLS, MAX_CHARACTERS, Call, ParsedCalls, read_reply, recorded_calls
from execubench.workloads.tools.functions import read_calls, validity
from execubench.workloads.verdicts import Tally, Unscored


def as_json(calls, key):
    return [json.dumps({"name": name, key: arguments}) for name, arguments in calls]


def as_python(calls):
    written = (f"{name}({', '.join(f'{k}={v!r}' for k, v in arguments.items())})" for name, arguments in calls)
    return f"[{', '.join(written)}]"


def as_qwen(calls):
    return "\n".join(f"<tool_call>\n{call}\n</tool_call>" for call in as_json(calls, "arguments"))


def as_gemma(value):
    if isinstance(value, dict):
        return (
            "{"
            + ",".join(
                f"{key if key.isidentifier() else as_gemma(key)}:{as_gemma(each)}" for key, each in value.items()
            )
            + "}"
        )
    if isinstance(value, list):
        return f"[{','.join(map(as_gemma, value))}]"
    return f'<|"|>{value}<|"|>' if isinstance(value, str) else json.dumps(value)


SYNTAXES = {
    "gemma4": lambda calls: "".join(f"<|tool_call>call:{name}{as_gemma(given)}<tool_call|>" for name, given in calls),
    "phi4": lambda calls: f"<|tool_call|>[{', '.join(as_json(calls, 'arguments'))}]<|/tool_call|>",
    "llama, tags": lambda calls: (
        "Sure. " + "".join(f"<function={n}>{json.dumps(given)}</function>" for n, given in calls)
    ),
    "qwen2.5": lambda calls: f"I'll check.\n{as_qwen(calls)}",
    "qwen3": lambda calls: f"<think>\n{as_qwen([('draft', {})])}\n</think>\n\n{as_qwen(calls)}",
    "llama, commas": lambda calls: ", \n  ".join(as_json(calls, "parameters")),
    "llama, semicolons": lambda calls: f"<|python_tag|>{'; '.join(as_json(calls, 'parameters'))}<|eom_id|>",
    "lfm2.5": lambda calls: f"<|tool_call_start|>{as_python(calls)}<|tool_call_end|>I'm checking (wait).",
    "smollm2": lambda calls: f"<tool_call>[{', '.join(as_json(calls, 'arguments'))}]</tool_call>",
    "python": as_python,
    "python, in backticks": lambda calls: f"```\n{as_python(calls)}\n```",
}
words = st.from_regex(r"[a-z_][a-z0-9_]{0,6}", fullmatch=True).filter(lambda word: not iskeyword(word))
texts = st.text() | st.text("'\"\\[](){},;#\n `")
scalars = st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False, allow_infinity=False) | texts
values = st.recursive(scalars, lambda inner: st.lists(inner) | st.dictionaries(texts, inner), max_leaves=5)
names = st.lists(words, min_size=1, max_size=2).map(".".join)
call_lists = st.lists(st.tuples(names, st.dictionaries(words, values, max_size=3)), min_size=1, max_size=3)
PIECES = ["<function=f>", "</function>", "<parameter=x>", "</parameter>", "<|tool_call>call:f", '<|"|>']
PIECES += ["<tool_call>", "</tool_call>", "<|tool_call_start|>", '{"name": "f", "arguments": ', "f(", "x=", "g()"]
soup = st.lists(st.sampled_from([*PIECES, *"[](){},;'\"\\\n-*.1", '"\\ud800"', "1e999", "f(x=1)", '{"x": 1}'])).map(
    "".join
)


@given(call_lists)
def test_calls_survive_every_syntax(calls):
    for syntax, write in SYNTAXES.items():
        assert read_reply(write(calls)) == ParsedCalls(tuple(Call(*call) for call in calls)), syntax


@given(call_lists, st.data())
def test_a_list_cut_short_is_an_attempt_and_no_call(calls, data):
    text = as_python(calls)
    cut = data.draw(st.integers(text.index("(") + 1, len(text) - 1))
    assert read_reply(text[:cut]) == ParsedCalls(broken=True)


@given(soup | st.text())
def test_any_text_gives_calls_that_a_record_can_hold(text):
    for call in recorded_calls(text):
        assert ToolCall.model_validate_json(call.model_dump_json()) == call


@given(st.dictionaries(words | texts, values, max_size=3))
def test_the_guard_lets_out_one_offered_call_with_the_same_literals(arguments):
    (call,) = read_reply(json.dumps({"name": "f", "parameters": arguments})).calls
    assert admitted(call, ["g"]) is None
    if (source := admitted(call, ["f"])) is not None:
        node = ast.parse(source, mode="eval").body
        assert node.func.id == "f"
        assert node.args == []
        assert {keyword.arg: ast.literal_eval(keyword.value) for keyword in node.keywords} == arguments


@pytest.mark.parametrize(
    "reply",
    [
        "",
        "[]",
        "None of these functions can do that (sorry).",
        "The function f() takes no city, and sqrt(x) is not on offer.",
        '{"name": "Ada", "age": 36}',
        "[1, 2, 3]",
        "[Ada](https://example.org) wrote it.",
        "<think>\n[f(x=1)]\n</think>\n\nNo function fits.",
        '<think>\n<tool_call>\n{"name": "f", "arguments": {}}\n</tool_call>',
    ],
)
def test_prose_and_reasoning_hold_no_call(reply):
    assert read_reply(reply, ["f"]) == ParsedCalls()


@pytest.mark.parametrize(
    "reply",
    [
        '<tool_call>\n{"name": "f", "arguments": {"x": 1}\n</tool_call>',
        '<tool_call>\n{"name": "f"}\n</tool_call>',
        '{"name": "f", "parameters": {"x": "1}}',
        '{"name": "f", "parameters": {"x": NaN}}',
        '{"name": "f", "parameters": {"x": "\\ud800"}}',
        'You could try {"name": "f", "parameters": {"x": 1}} next.',
        "I would call f(x=1) here.",
        "[f(x=1, x=2)]",
        "[f(x=1)], [f(x=",
        "[f(x=" + "[" * 30 + "]" * 30 + ")]",
        "[f(x=" + "-" * 50_000 + "1)]",
        "[f(x=0x" + "f" * 20_000 + ")]",
        "[f(x='" + "a" * MAX_CHARACTERS + "')]",
        "[" + "f(), " * (MAX_CALLS + 1) + "]",
        "<tool_call>" * 100_000,
    ],
    ids=lambda reply: reply[:40],
)
def test_a_broken_or_oversized_call_is_an_attempt(reply):
    assert read_reply(reply, ["f"]) == ParsedCalls(broken=True)


@pytest.mark.parametrize(
    "reply",
    [
        '<tool_call>{"name": "f", "arguments": {"x": 1}}</tool_call>',
        '<tool_call>\n{"name": "f", "arguments": {"x": 1}}',
        '{"name": "f", "arguments": "{\\"x\\": 1}"}',
        "```python\n[f(x=1)]\n```",
        "[f(x=1)]I'm checking.",
    ],
)
def test_loose_framing_is_read_and_marked(reply):
    assert read_reply(reply) == ParsedCalls((Call("f", {"x": 1}, loose=True),))


def test_a_broken_block_leaves_the_others():
    assert read_reply(as_qwen([("f", {})]) + '\n<tool_call>\n{"name": "g') == ParsedCalls((Call("f", {}),), broken=True)


def test_expressions_are_kept_as_text_and_not_evaluated():
    (call,) = read_reply("f('a', x=2**3, y=true, z=(1, -2.5))").calls
    assert call == Call("f", {"x": "2 ** 3", "y": True, "z": (1, -2.5)}, ("a",), literal=False)
    assert call.record().arguments == {"#1": "a", "x": "2 ** 3", "y": True, "z": [1, -2.5]}


@pytest.mark.parametrize(
    ("reply", "valid"),
    [
        ("[f(n=1)]", True),
        ("[f(n=1, xs=[1, 2.5])]", True),
        ("[f(n=1), g(n=1)]", False),
        ("[f()]", False),
        ("[f(n=1, other=1)]", False),
        ("[f(n='1')]", False),
        ("[f(n=1.0)]", False),
        ("[f(n=True)]", False),
        ("[f(n=1, xs=['1'])]", False),
        ("[f(2, n=1)]", False),
        ("[f(n=1", False),
    ],
)
def test_validity(reply, valid):
    properties = {"n": {"type": "integer"}, "xs": {"type": "array", "items": {"type": "number"}}}
    functions = [{"name": "f", "parameters": {"type": "object", "properties": properties, "required": ["n"]}}]
    assert validity([read_reply(reply), read_reply("Done.")], functions) == Tally(valid, 1)
    assert isinstance(validity([read_reply("Done.")], functions), Unscored)


def test_qwen35s_arguments_get_the_types_that_their_function_states():
    given = {"zip": "0123", "code": "42", "count": "42", "flag": "True", "items": '["a", 1]', "note": "two\nlines"}
    parameters = "".join(f"<parameter={name}>\n{text}\n</parameter>\n" for name, text in given.items())
    reply = f"<tool_call>\n<function=f>\n{parameters}</function>\n</tool_call>"
    function = {"name": "f", "parameters": {"properties": {"code": {"type": "string"}, "count": {"type": "integer"}}}}
    expected = given | {"count": 42, "flag": True, "items": ["a", 1]}
    assert read_calls(reply, [function]) == ParsedCalls((Call("f", expected),))


def test_calls_as_the_real_templates_write_them(third_party_data):
    arguments = {"city": 'Oslo, "N": {x}', "days": 3, "metric": True, "hours": [1, 2], "where": {"lat": -1.5}}
    call = {"id": "1", "type": "function", "function": {"name": "weather.get", "arguments": arguments}}
    messages = [{"role": "user", "content": "Q"}, {"role": "assistant", "content": "", "tool_calls": [call]}]
    for name, tag in (("qwen3_5_nothink", "<tool_call>"), ("diffusion_gemma", "<|tool_call>")):
        text = read_chat_template(third_party_data / f"third-party/templates/{name}.jinja", None).render(messages)
        reply = text[text.index(tag) :].partition("<think>")[0]
        assert read_reply(reply) == ParsedCalls((Call("weather.get", arguments),)), name


@pytest.mark.parametrize(
    "reply",
    ['[TOOL_CALLS]f[ARGS]{"x": 1}', "<|tool_call>call:f{x:", "<function=f>{", '<invoke name="f">', "call:f{x:1"],
)
def test_a_call_in_any_known_syntax_is_an_attempt(reply):
    assert read_reply(reply).attempted


@pytest.mark.integration
def test_the_cases(cases):
    results = grade_file("bfcl", cases / "replies/bfcl.jsonl", None)
    assert [each["verdict"]["valid"] for each in results] == [True, True, False, True, False, False, True]
    for line in (3, 5, 6):
        assert results[line - 1]["extra"]["attempted_calls"] == 1
        assert results[line - 1]["extra"]["decision_accuracy"] == 0
