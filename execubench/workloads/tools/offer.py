"""How functions are offered to a model, and how their results go back to it."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field, replace
from typing import Any, Literal

from execubench.engines.base import Generate
from execubench.errors import NotApplicableError
from execubench.models.chat_template import ChatTemplate, ChatTemplateError
from execubench.schemas.request import Message
from execubench.workloads.base import user
from execubench.workloads.tools.schema import Function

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
    history: Sequence[Message] = field(default=())

    def with_question(self, text: str) -> "ToolChat":
        return self._with(user(text))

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
        refusal = "The model's chat template can't hold a conversation. Pass another with --chat-template."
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
