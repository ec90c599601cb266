import pytest

from execubench.errors import NotApplicableError
from execubench.models.chat_template import ChatTemplate
from execubench.workloads.retrievalqa import SEARCH
from execubench.workloads.tools.functions import ToolChat, choose_offer
from tests.support.scripted_engine import NO_TOOLS

# Small templates with the habits of each family.
QWEN_LIKE = """{% if tools %}<tools>{{ tools | tojson }}</tools>{% endif %}
{% for m in messages %}
{% if m.role == "tool" %}[user]<tool_response>{{ m.content }}</tool_response>
{% elif m.role in ("system", "user", "assistant") %}[{{ m.role }}]{{ m.content }}{% endif %}
{% endfor %}"""
LLAMA_LIKE = """{% for m in messages %}
{% if "tool_calls" in m and m.tool_calls | length != 1 %}{{ raise_exception("one call at a time") }}
{% elif m.role in ("tool", "ipython") %}[ipython]{{ m.content | tojson }}
{% else %}[{{ m.role }}]{% if loop.first and tools %}{{ tools | tojson(indent=4) }}{% endif %}{{ m.content }}{% endif %}
{% endfor %}"""
LFM_LIKE = """{% if tools %}[system]Tools: {{ tools | tojson }}{% endif %}
{% for m in messages %}[{{ m.role }}]{{ m.content }}{% endfor %}"""
DROPS_RESULTS = """{{ tools | tojson }}
{% for m in messages if m.role != "tool" %}[{{ m.role }}]{{ m.content }}{% endfor %}"""
TWO_ROLES = """{% for m in messages %}
{% if m.role != loop.cycle("user", "assistant") %}{{ raise_exception("roles must alternate") }}{% endif %}
[{{ m.role }}]{{ m.content }}{% endfor %}"""
REPLY = '[search(query="tides"), search(query="moon")]'


@pytest.mark.parametrize(
    ("source", "tool_format", "result"),
    [
        (QWEN_LIKE, None, "<tool_response>high</tool_response>"),
        (LLAMA_LIKE, "native", '[ipython]"high"'),
        (LFM_LIKE, "native", "[tool]high"),
        (DROPS_RESULTS, "native", "[user]Result of search: high"),
        (QWEN_LIKE, "prompted", "[user]Result of search: high"),
        (TWO_ROLES, "prompted", "[user]Result of search: high"),
        (NO_TOOLS.source, "prompted", "user\nResult of search: high"),
    ],
    ids=["qwen", "llama", "lfm", "drops results", "prompted", "no system role", "no tools"],
)
def test_functions_calls_and_results_all_reach_the_prompt(source, tool_format, result):
    template = ChatTemplate(source)
    chat = ToolChat(choose_offer(tool_format, template), [SEARCH]).with_question("When is the tide in?")
    ask = chat.with_reply(REPLY).with_results([("search", "high"), ("search", "waxing")]).ask(8)
    prompt = template.render(ask.prompt, ask.tools)
    places = [prompt.index(part) for part in (SEARCH["description"], "When is the tide in?", REPLY, result, "waxing")]
    assert places == sorted(places)
    assert prompt.count(SEARCH["description"]) == 1
    assert chat.ask(8).reuse_cache is False
    assert ask.reuse_cache


@pytest.mark.parametrize("template", [NO_TOOLS, ChatTemplate(TWO_ROLES)])
def test_a_template_that_ignores_tools_is_not_applicable(template):
    with pytest.raises(NotApplicableError, match="tool_format: prompted"):
        choose_offer(None, template)
