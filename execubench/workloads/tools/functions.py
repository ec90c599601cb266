"""Functions as JSON Schema: how they are offered to a model, whether its calls fit them, and how results go back."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from typing import Any, Literal

from execubench.engines.requests import Generate
from execubench.errors import NotApplicableError
from execubench.models.chat_template import ChatTemplate, ChatTemplateError
from execubench.options import Option
from execubench.schemas.request import Message
from execubench.workloads.base import user
from execubench.workloads.replies import in_history
from execubench.workloads.tools.calls import Call, ParsedCalls, read_reply
from execubench.workloads.verdicts import Tally, Unscored

Function = Mapping[str, Any]
"""A ``name``, a ``description``, and ``parameters`` in JSON Schema."""

PYTHON_TYPES: dict[str, tuple[type, ...]] = {
    "string": (str,),
    "integer": (int,),
    "number": (int, float),
    "boolean": (bool,),
    "array": (list, tuple),
    "object": (dict,),
}
SYSTEM_PROMPT = """You can call these functions, each described in JSON:

{functions}

To call functions, reply with only a Python list of calls. Name every argument and give it a literal value:
[function_name(parameter="text", other=2), another_function()]
The results come back in the next message. When no function fits, or no more calls are needed, reply in plain words."""
RESULT = "Result of {name}: {result}"
NO_NATIVE_TOOLS = (
    "The model's chat template does not take tools. To offer them in a system prompt, set `tool_format: prompted` "
    "for this workload in a plan."
)
MARKER = "execubench_marker"
PROBE: Function = {
    "name": "execubench_probe",
    "description": "Looks a word up.",
    "parameters": {
        "type": "object",
        "properties": {"word": {"type": "string", "description": "The word."}},
        "required": ["word"],
    },
}


def names_of(functions: Sequence[Function]) -> list[str]:
    return [function["name"] for function in functions]


def read_calls(reply: str, functions: Sequence[Function]) -> ParsedCalls:
    """Read the calls in a reply. Where its syntax leaves that open, an argument is a string if its function says so."""
    reading = read_reply(reply, names_of(functions))
    properties = {function["name"]: function["parameters"].get("properties", {}) for function in functions}
    calls = []
    for call in reading.calls:
        types = {name: each.get("type") for name, each in properties.get(call.name, {}).items()}
        strings = {name: text for name, text in call.written.items() if types.get(name) == "string"}
        calls.append(replace(call, arguments={**call.arguments, **strings}))
    return replace(reading, calls=tuple(calls))


def validity(readings: Sequence[ParsedCalls], functions: Sequence[Function]) -> Tally | Unscored:
    """Tally, of the replies that try a call, those in which every call can be read and fits its function."""
    attempts = [reading for reading in readings if reading.attempted]
    if not attempts:
        return Unscored("No reply tried a call.")
    valid = [not each.broken and not any(misfit(call, functions) for call in each.calls) for each in attempts]
    return Tally(sum(valid), len(valid))


def misfit(call: Call, functions: Sequence[Function]) -> str | None:
    """Say why the call is not valid, if it is not."""
    schema = next((function["parameters"] for function in functions if function["name"] == call.name), None)
    if schema is None:
        return "there is no such function"
    if call.positional or not call.literal:
        return "each argument must be a literal with a name"
    properties = schema.get("properties", {})
    if missing := [name for name in schema.get("required", []) if name not in call.arguments]:
        return f"{missing[0]} is missing"
    for name, value in call.arguments.items():
        if name not in properties:
            return f"there is no parameter {name}"
        if not _fits(value, properties[name]):
            return f"{name} has the wrong type"
    return None


def _fits(value: Any, schema: Mapping[str, Any]) -> bool:
    """Say whether a value has exactly a schema's type: 10.0 and True are no integers.

    A schema with no type takes anything.
    """
    if "type" not in schema:
        return True
    if type(value) not in PYTHON_TYPES[schema["type"]]:
        return False
    if isinstance(value, dict):
        return all(_fits(part, schema.get("properties", {}).get(key, {})) for key, part in value.items())
    return not isinstance(value, list | tuple) or all(_fits(item, schema.get("items", {})) for item in value)


@dataclass(frozen=True)
class Offer:
    """Settled against the model's template when a job is planned, and kept in each row."""

    format: Literal["native", "prompted"]
    prompt_role: Literal["system", "user"] = "system"
    result_role: Literal["tool", "user"] = "user"

    def bucket_name(self, name: str) -> str:
        return name if self.format == "native" else f"{name}-prompted"

    @property
    def method(self) -> object:
        return [asdict(self), self.format == "prompted" and SYSTEM_PROMPT, self.result_role == "user" and RESULT]


@dataclass(frozen=True)
class ToolChat:
    """A conversation so far. Replies stay raw text: some templates drop structured calls, and some refuse several."""

    offer: Offer
    functions: Sequence[Function]
    history: Sequence[Message] = ()

    def with_question(self, text: str) -> "ToolChat":
        """Add a question. The reasoning of the replies before it is dropped."""
        history = [
            {**each, "content": in_history(str(each["content"]))} if each["role"] == "assistant" else each
            for each in self.history
        ]
        return replace(self, history=[*history, user(text)])

    def with_reply(self, reply: str) -> "ToolChat":
        return self._with({"role": "assistant", "content": reply})

    def with_results(self, results: Sequence[tuple[str, str]]) -> "ToolChat":
        """Add the results of calls, each a function's name and what it gave."""
        if self.offer.result_role == "tool":
            turns: list[Message] = [{"role": "tool", "name": name, "content": result} for name, result in results]
            return self._with(*turns)
        return self._with(user("\n".join(RESULT.format(name=name, result=result) for name, result in results)))

    def ask(self, max_tokens: int, notes: Mapping[str, Any] | None = None) -> Generate:
        ask = Generate(self.history, max_tokens, reuse_cache=len(self.history) > 1, notes=notes or {})
        if self.offer.format == "native":
            return replace(ask, tools=[{"type": "function", "function": function} for function in self.functions])
        listed = "\n".join(json.dumps(function, ensure_ascii=False) for function in self.functions)
        prompt = SYSTEM_PROMPT.format(functions=listed)
        if self.offer.prompt_role == "system":
            return replace(ask, prompt=[{"role": "system", "content": prompt}, *self.history])
        return replace(ask, prompt=[user(f"{prompt}\n\n{self.history[0]['content']}"), *self.history[1:]])

    def _with(self, *messages: Message) -> "ToolChat":
        return replace(self, history=[*self.history, *messages])


def choose_offer(tool_format: str | None, template: ChatTemplate) -> Offer:
    """Choose the first form whose function and result both reach the prompt.

    Templates drop what they don't know, silently.
    """
    if tool_format == "prompted":
        forms = [Offer("prompted", prompt_role="system"), Offer("prompted", prompt_role="user")]
        refusal = f"The model's chat template can't hold a conversation. Pass another with {Option.CHAT_TEMPLATE}."
    else:
        forms = [Offer("native", result_role="tool"), Offer("native", result_role="user")]
        refusal = NO_NATIVE_TOOLS
    for offer in forms:
        if _reaches_the_prompt(offer, template):
            return offer
    raise NotApplicableError(refusal)


def _reaches_the_prompt(offer: Offer, template: ChatTemplate) -> bool:
    chat = ToolChat(offer, [PROBE]).with_question("Hello.").with_reply("One moment.").with_results([("f", MARKER)])
    ask = chat.ask(1)
    assert not isinstance(ask.prompt, str)
    try:
        prompt = template.render(ask.prompt, ask.tools)
    except ChatTemplateError:
        return False
    return PROBE["name"] in prompt and MARKER in prompt
