"""The requests that the server takes, and its errors."""

from typing import Annotated, Any, Literal, TypeVar

from pydantic import BaseModel, ConfigDict, Field, TypeAdapter, ValidationError

ERROR_TYPES = {401: "authentication_error", 500: "server_error", 503: "server_error"}
# Parameters that would change the reply, with the values that don't. Ignoring one silently would mislead.
UNSUPPORTED: dict[str, tuple[Any, ...]] = {
    "n": (1,),
    "best_of": (1,),
    "logprobs": (False,),
    "echo": (False,),
    "suffix": (),
    "logit_bias": ({},),
    "frequency_penalty": (0,),
    "presence_penalty": (0,),
    "response_format": ({"type": "text"},),
    "tool_choice": ("auto", "none"),
}

ARGUMENTS = TypeAdapter(dict[str, Any])

Stop = Annotated[str, Field(min_length=1, max_length=512)]
Cap = Annotated[int, Field(gt=0)]


class ApiError(Exception):
    def __init__(self, status: int, message: str, *, code: str | None = None, param: str | None = None) -> None:
        super().__init__(message)
        self.status = status
        kind = ERROR_TYPES.get(status, "invalid_request_error")
        self.body = {"error": {"message": message, "type": kind, "param": param, "code": code}}


class Extension(BaseModel):
    model_config = ConfigDict(extra="forbid", strict=True)

    cache: Literal["on", "off"] = "on"
    ignore_eos: bool = False


class StreamOptions(BaseModel):
    include_usage: bool = False


class Options(BaseModel):
    model_config = ConfigDict(extra="allow", strict=True, allow_inf_nan=False)

    model: str | None = None
    max_tokens: Cap | None = None
    max_completion_tokens: Cap | None = None
    temperature: Annotated[float, Field(ge=0, le=2)] | None = None
    top_p: Annotated[float, Field(gt=0, le=1)] | None = None
    seed: int | None = None
    stop: Stop | Annotated[list[Stop], Field(max_length=4)] | None = None
    stream: bool | None = None
    stream_options: StreamOptions | None = None
    ignore_eos: bool = False
    x_execuserve: Extension = Extension()

    @property
    def cap(self) -> int | None:
        return self.max_completion_tokens or self.max_tokens

    @property
    def stops(self) -> list[str]:
        return [self.stop] if isinstance(self.stop, str) else self.stop or []

    @property
    def ignores_eos(self) -> bool:
        return self.ignore_eos or self.x_execuserve.ignore_eos


class CompletionRequest(Options):
    prompt: str


class TextPart(BaseModel):
    type: Literal["text"]
    text: str


class Message(BaseModel):
    model_config = ConfigDict(extra="allow")

    role: Literal["system", "developer", "user", "assistant", "tool", "ipython"]
    content: str | list[TextPart] | None = None

    def for_template(self) -> dict[str, Any]:
        text = "".join(part.text for part in self.content) if isinstance(self.content, list) else self.content or ""
        extra = {key: value for key, value in (self.model_extra or {}).items() if value is not None}
        if isinstance(extra.get("tool_calls"), list):
            extra["tool_calls"] = list(map(_with_decoded_arguments, extra["tool_calls"]))
        return {"role": "system" if self.role == "developer" else self.role, "content": text, **extra}


def _with_decoded_arguments(call: Any) -> Any:
    """OpenAI's API has a call's arguments as JSON text, and chat templates take an object."""
    function = call.get("function") if isinstance(call, dict) else None
    if not (isinstance(function, dict) and isinstance(function.get("arguments"), str)):
        return call
    try:
        arguments = ARGUMENTS.validate_json(function["arguments"].strip() or "{}")
    except ValidationError:
        raise ApiError(400, "A tool call's `arguments` must be a JSON object, or its text.", param="messages") from None
    return {**call, "function": {**function, "arguments": arguments}}


class ChatRequest(Options):
    messages: Annotated[list[Message], Field(min_length=1)]
    tools: Annotated[list[dict[str, Any]], Field(max_length=128)] | None = None
    chat_template_kwargs: dict[str, Any] | None = None

    @property
    def offered_tools(self) -> list[dict[str, Any]] | None:
        return None if (self.model_extra or {}).get("tool_choice") == "none" else self.tools


Request = TypeVar("Request", bound=Options)


def parse_request(kind: type[Request], body: bytes) -> Request:
    try:
        request = kind.model_validate_json(body)
    except ValidationError as error:
        first = error.errors()[0]
        param = ".".join(map(str, first["loc"])) or None
        raise ApiError(400, f"{param or 'The body'}: {first['msg']}.", param=param) from None
    for name, value in (request.model_extra or {}).items():
        if name in UNSUPPORTED and value is not None and value not in UNSUPPORTED[name]:
            message = f"This value of `{name}` is not supported. Leave it out."
            raise ApiError(400, message, code="unsupported_parameter", param=name)
    return request
