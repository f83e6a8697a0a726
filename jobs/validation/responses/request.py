"""The body of a response as the body of a chat, and what its answer must repeat of it."""

import re
from typing import Any, Literal, NamedTuple

import msgspec
from msgspec.structs import replace

from jobs.validation.dialects import openai_tool, translate_settings
from jobs.validation.fields import (
    IGNORED,
    REFUSED,
    Alternatives,
    ChatBody,
    Effort,
    Json,
    convert,
    invalid,
    near_miss,
    quoted,
    unsupported,
)
from jobs.validation.responses.items import chat_messages
from protocol.errors import Failure, RowError

URL = "/v1/responses"
_ROUTE = re.compile(r"(?:https?://[^/]+)?/?(?:v1/)?responses/?")

# They need stored state, except at the values listed.
_STATEFUL: dict[str, tuple[Any, ...]] = {
    "background": (False,),
    "background_options": ({},),
    "context_management": ([],),
    "conversation": (),
    "previous_response_id": (),
    "prompt": (),
}
# They would change the output, except at the values listed.
_REFUSED: dict[str, tuple[Any, ...]] = {
    "messages": (),
    "n": (1,),
    "reasoning.context": ("auto",),
    "reasoning.experimental": ({},),
    "reasoning.mode": ("standard",),
    "text.verbosity": ("medium",),
}
_IGNORED = (
    "access_programs",
    "max_tool_calls",  # it counts only the calls of hosted tools
    "reasoning.generate_summary",
    "reasoning.summary",
    "storage_routing",
)

_LOGPROBS = "message.output_text.logprobs"
# The others add to what no answer here has.
_INCLUDABLE = (
    _LOGPROBS,
    "code_interpreter_call.outputs",
    "computer_call_output.output.image_url",
    "file_search_call.results",
    "message.input_image.image_url",
    "reasoning.encrypted_content",
    "web_search_call.action.sources",
    "web_search_call.results",
)

_CHAT_NAMES = {
    "messages": "input",
    "max_tokens": "max_output_tokens",
    "reasoning_effort": "reasoning.effort",
    "response_format": "text.format",
}
# Not in a quoted value, nor `messages` as a word. A message's index is not that of its item.
_CHAT_NAME = re.compile(
    r"(?<![\w'\"])(max_tokens|reasoning_effort|response_format)\b"
    r"|(?:^|(?<=`))messages\b(?:\.\w+|\[\d+\])*"
)


class _Body(msgspec.Struct):
    """What is read here. Any other field is the chat's, such as `temperature` or `seed`."""

    input: str | list[Json]
    instructions: str | None = None
    include: list[str] = []
    metadata: Json = {}
    tools: list[Json] = []
    tool_choice: Literal["auto", "none", "required"] | Json = "auto"
    top_logprobs: Alternatives = 0
    truncation: Literal["auto", "disabled"] = "disabled"


_OWN_FIELDS = frozenset({*_Body.__struct_fields__, *_CHAT_NAMES.values(), "reasoning"})
_CHAT_FIELDS = frozenset({*ChatBody.__struct_fields__, *IGNORED, *REFUSED, "system"})
_MAX_MISSPELT = 20


class _Tool(msgspec.Struct, tag="function"):
    name: str
    description: str | None = None
    parameters: Json | None = None
    strict: bool | None = None


class _Format(msgspec.Struct, omit_defaults=True):
    type: Literal["text", "json_object", "json_schema"]
    name: str | None = None
    description: str | None = None
    schema: Json | None = None
    strict: bool | None = None


class _Settings(msgspec.Struct):
    """The chat's fields that a response repeats."""

    max_tokens: int | None = None
    max_completion_tokens: int | None = None
    parallel_tool_calls: bool = True
    reasoning_effort: Effort | None = None
    temperature: float = 1.0
    top_p: float = 1.0


class Translation(NamedTuple):
    chat: Json  # it is still to be validated
    repeated: Json
    ignored: list[str]
    misspelt: list[str]  # unknown fields that resemble one of a response's, as a warning has them

    def echo(self, defaults: Json) -> bytes:
        """What the response says of its request, as JSON. The chat must have proved valid."""
        settings = convert(defaults | self.chat, _Settings)
        of_chat = {
            "max_output_tokens": settings.max_completion_tokens or settings.max_tokens,
            "parallel_tool_calls": settings.parallel_tool_calls,
            "reasoning": {"effort": settings.reasoning_effort, "summary": None},
            "temperature": settings.temperature,
            "top_p": settings.top_p,
        }
        return msgspec.json.encode(self.repeated | of_chat)


def is_response(row: Json, body: Json) -> bool:
    if (url := row.get("url")) is not None:
        return isinstance(url, str) and bool(_ROUTE.fullmatch(url.strip()))
    if "input" not in body or "messages" in body or "prompt" in body:
        return False
    match body:  # `input` alone could be a text to embed, or a column of a data set
        case {"input": [dict(), *_]} | {"reasoning": dict()} | {"text": dict()} | {"tools": list()}:
            return True
    return "instructions" in body or "max_output_tokens" in body


def translate(body: Json) -> Translation:
    chat = _flattened(translate_settings(body))
    _take_refused(chat)
    ignored = [name for name in _IGNORED if chat.pop(name, None) is not None]
    own = convert(chat, _Body)
    for name in _Body.__struct_fields__:
        chat.pop(name, None)
    chat["messages"] = chat_messages(own.instructions, own.input)
    tools = [_tool(tool, f"tools[{index}]") for index, tool in enumerate(own.tools)]
    tool_choice, chat["tool_choice"] = _tool_choice(own.tool_choice)
    chat["tools"] = list(map(_chat_tool, tools))
    answer_format = _format(chat.get("text.format", {"type": "text"}))
    for name in ("response_format", "reasoning_effort"):
        _rename(chat, _CHAT_NAMES[name], name)
    for name in own.include:
        if name not in _INCLUDABLE:
            raise invalid("include", f"has {quoted(name)}; only {_LOGPROBS} adds anything here")
    if own.top_logprobs or _LOGPROBS in own.include:
        chat |= {"logprobs": True, "top_logprobs": own.top_logprobs}
    if own.truncation == "auto":
        chat.setdefault("truncate_prompt_tokens", -1)
    repeated = {
        "instructions": own.instructions,
        "metadata": {key: _as_text(value) for key, value in own.metadata.items()},
        "text": {"format": answer_format},
        "tool_choice": tool_choice,
        "tools": tools,
        "top_logprobs": own.top_logprobs,
        "truncation": own.truncation,
    }
    return Translation(chat, repeated, ignored, _take_misspelt(chat))


def given_fields(body: Json) -> set[str]:
    """The fields that a body gives, under their chat names too. Raises RowError."""
    fields = _flattened(body)
    given = {*body, *(name for name, own in _CHAT_NAMES.items() if own in fields)}
    if "truncation" in fields:
        given.add("truncate_prompt_tokens")
    match fields:
        case {"instructions": str(text)} if text:
            given.add("system")
        case {"input": [{"role": "system" | "developer"}, *_]}:
            given.add("system")
    return given


def in_its_own_terms(failure: Failure) -> Failure:
    """The failure of a response's chat, naming the fields that the user wrote."""

    def renamed(text: str) -> str:
        return _CHAT_NAME.sub(lambda found: _CHAT_NAMES[found[1] or "messages"], text)

    param = failure.param and renamed(failure.param)
    return replace(failure, message=renamed(failure.message), param=param)


def _flattened(body: Json) -> Json:
    """Without nulls, and with the fields of `text` and `reasoning` under names like `text.format`.
    What is left of those in the chat is then reported as unknown."""
    fields = dict(body)
    for outer in ("reasoning", "text"):
        inner = fields.pop(outer, None)
        if not isinstance(inner, dict | None):
            raise invalid(outer, "must be a JSON object")
        fields |= {f"{outer}.{name}": value for name, value in (inner or {}).items()}
    return {name: value for name, value in fields.items() if value is not None}


def _take_refused(fields: Json) -> None:
    for name, harmless in _STATEFUL.items():
        if name in fields and fields.pop(name) not in harmless:
            message = f"{name} is not supported, since nothing is stored between requests"
            raise RowError("unsupported_parameter", f"{message}; put all turns in input", name)
    for name, harmless in _REFUSED.items():
        if name in fields and (value := fields.pop(name)) not in harmless:
            raise unsupported(name, f"{name}={quoted(value)} on {URL}")


def _take_misspelt(chat: Json) -> list[str]:
    """Other unknown fields are left for the chat's validation to report."""
    found = []
    for name in [name for name in chat if name not in _CHAT_FIELDS][:_MAX_MISSPELT]:
        if len(name) <= 32 and (meant := near_miss(name, _OWN_FIELDS)) in _OWN_FIELDS:
            found.append(f"{name} (did you mean {meant}?)")
            del chat[name]
    return found


def _rename(fields: Json, old: str, new: str) -> None:
    if old in fields:
        value = fields.pop(old)
        if fields.setdefault(new, value) != value:
            raise invalid(old, f"cannot be combined with {new}")


def _tool(tool: Json, param: str) -> _Tool:
    """A chat's spelling is taken too, since `--set tools` gives one to every kind of row."""
    if (kind := tool.get("type")) not in ("function", None):
        raise unsupported(param, f"{param}: a tool of type {quoted(kind)}")
    function = openai_tool(tool)["function"]
    if not (isinstance(function, dict) and function.get("name")):
        raise invalid(param, 'must be like {"type": "function", "name": "..."}')
    return convert(function, _Tool, f"{param}.")


def _chat_tool(tool: _Tool) -> Json:
    given = {key: value for key, value in msgspec.structs.asdict(tool).items() if value is not None}
    return {"type": "function", "function": given}


def _tool_choice(choice: str | Json) -> tuple[str | Json, str | Json]:
    """As a response has it, and as a chat does."""
    match choice:
        case str():
            return choice, choice
        case {"type": "allowed_tools", "mode": "auto" | "required" as mode, "tools": list(tools)}:
            named = list(map(_named_function, tools))
            allowed = {"mode": mode, "tools": list(map(openai_tool, named))}
            kind = {"type": "allowed_tools"}
            return kind | {"mode": mode, "tools": named}, kind | {"allowed_tools": allowed}
        case {"type": "allowed_tools"}:
            raise invalid("tool_choice", "needs tools, and the mode auto or required")
    function = _named_function(choice)
    return function, function


def _named_function(choice: Any) -> Json:
    match choice:
        case {"type": "function", "name": str(name)} | {"function": {"name": str(name)}} if name:
            return {"type": "function", "name": name}
        case {"type": kind} if kind != "function":
            raise unsupported("tool_choice", f"tool_choice: a tool of type {quoted(kind)}")
    raise invalid("tool_choice", 'must name a function as {"type": "function", "name": "..."}')


def _format(given: Any) -> _Format:
    if not isinstance(given, dict):
        raise invalid("text.format", "must be a JSON object")
    wanted = convert(given, _Format, "text.format.")
    if wanted.type != "json_schema":
        return _Format(wanted.type)
    if wanted.schema is None:
        raise invalid("text.format.schema", "is missing")
    return replace(wanted, name=wanted.name or "answer")


def _as_text(value: Any) -> str:
    """OpenAI's type for `metadata` holds only strings."""
    return value if isinstance(value, str) else msgspec.json.encode(value).decode()
