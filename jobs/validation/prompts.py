"""A row's messages, tools or prompts, checked and put in the one form that workers take."""

from typing import Any, Literal

import msgspec
from msgspec.structs import replace

from jobs.validation.dialects import openai_tool, openai_tool_choice
from jobs.validation.fields import (
    ChatBody,
    CompletionBody,
    Json,
    TokenId,
    invalid,
    quoted,
    unsupported,
)
from jobs.validation.images import ReadImage, is_image, listed_sources, read_images, required_source
from protocol.requests import Chat, Prompt, Text, Tokens

_ROLES = ("system", "user", "assistant", "tool", "function", "ipython")
# Keys under which Ollama and some data sets put media beside a message's content.
_MEDIA_KEYS = frozenset({"audio", "audios", "image", "image_url", "images", "video", "videos"})
_IDS = list[TokenId]


def plain_prompt(fields: Json, like: Prompt) -> Prompt | None:
    """The row's prompt with the settings of `like`, if it is valid just as it stands."""
    if type(like) is Text:
        text = fields.get("prompt")
        if text and type(text) is str:
            return Text(text, like.add_special_tokens)
        try:
            return Tokens(msgspec.convert(text, _IDS)) if text else None
        except msgspec.ValidationError:
            return None
    messages = fields.get("messages")
    if not (type(like) is Chat and messages and type(messages) is list):
        return None
    for message in messages:  # cheaper than all(map())
        if not _is_plain(message):
            return None
    return replace(like, messages=messages)


def _is_plain(message: Any) -> bool:
    if type(message) is not dict or type(message.get("content")) is not str:
        return False
    role = message.get("role")
    if len(message) == 2:
        return role in ("user", "system", "assistant")
    return role in ("user", "system") and _MEDIA_KEYS.isdisjoint(message)


def completion_prompts(body: CompletionBody, read_image: ReadImage) -> list[Prompt]:
    prompt = body.prompt
    if body.multi_modal_data and (sources := listed_sources(body.multi_modal_data)):
        if body.echo or not (prompt and isinstance(prompt, str)):
            raise invalid("multi_modal_data", "needs one text as the prompt, and no echo")
        return [Text(prompt, body.add_special_tokens, read_images(sources, read_image))]
    several = prompt and isinstance(prompt, list) and isinstance(prompt[0], (str, list))
    return [_prompt(one, body.add_special_tokens) for one in (prompt if several else [prompt])]


def _prompt(prompt: Any, add_special_tokens: bool) -> Prompt:
    if prompt in ("", []):
        raise invalid("prompt", "is empty")
    if isinstance(prompt, str):
        return Text(prompt, add_special_tokens)
    try:
        return Tokens(msgspec.convert(prompt, _IDS, strict=False))
    except msgspec.ValidationError as error:
        raise invalid("prompt", f"must be text, token ids or a list of either: {error}") from None


def chat_prompt(body: ChatBody, read_image: ReadImage) -> Chat:
    sources: list[str] = []
    chat = _chat(body, sources)
    if sources and chat.ending == "continued" and isinstance(chat.messages[-1]["content"], list):
        raise invalid("messages", "cannot continue a last message that has images")
    return replace(chat, images=read_images(sources, read_image)) if sources else chat


def _chat(body: ChatBody, sources: list[str]) -> Chat:
    """Adds its images to `sources`."""
    messages, prefixed = body.messages, False
    for index, message in enumerate(messages):
        if not _is_plain(message):
            messages[index] = _message(message, f"messages[{index}]", sources)
            prefixed = _take_prefix_flag(messages, index)
    variables, ending = _template_variables(body), chat_ending(body, prefixed)
    if not body.tools and body.tool_choice == "auto":
        return Chat(messages, template_kwargs=variables, ending=ending)
    tools, wanted = list(map(openai_tool, body.tools or ())), openai_tool_choice(body.tool_choice)
    parallel = body.parallel_tool_calls and not (
        isinstance(body.tool_choice, dict) and body.tool_choice.get("disable_parallel_tool_use")
    )
    names = [_function_name(tool, f"tools[{i}]") for i, tool in enumerate(tools)]
    if isinstance(wanted, dict) and wanted.get("type") == "allowed_tools":
        wanted, names = _allowed_tools(wanted.get("allowed_tools"), names)
        tools = [tool for tool in tools if tool["function"]["name"] in names]
    choice, name = _tool_choice(wanted, names)
    return Chat(messages, tools or None, choice, name, parallel, variables, ending)


def _template_variables(body: ChatBody) -> Json | None:
    """Some templates read a level of effort, and others only a switch."""
    if (effort := body.reasoning_effort) is None:
        return body.chat_template_kwargs
    implied = {"reasoning_effort": effort, "enable_thinking": effort != "none"}
    return implied | (body.chat_template_kwargs or {})


def _take_prefix_flag(messages: list[Json], index: int) -> bool:
    """Whether this message asks to be continued, in DeepSeek's and Mistral's way or in Qwen's."""
    flags = [name for name in ("prefix", "partial") if messages[index].pop(name, False)]
    if flags and (index < len(messages) - 1 or messages[index]["role"] != "assistant"):
        raise invalid(f"messages[{index}].{flags[0]}", "is only for a last, assistant message")
    return bool(flags)


def chat_ending(body: ChatBody, prefixed: bool = False) -> Literal["new", "closed", "continued"]:
    if not (body.continue_final_message or prefixed):
        return "closed" if body.add_generation_prompt is False else "new"
    if body.add_generation_prompt:
        param = "prefix" if prefixed else "continue_final_message"
        raise invalid(param, "cannot be combined with add_generation_prompt")
    return "continued"


def _message(message: Json, param: str, sources: list[str]) -> Json:
    role = "system" if message.get("role") == "developer" else message.get("role")
    if role not in _ROLES:
        raise invalid(f"{param}.role", f"is {quoted(role)}, not one of {', '.join(_ROLES[:4])}")
    has_no_parts = message.get("content") == []  # LangChain's result of a tool that found nothing
    # Templates test for a key's presence, so a null or empty `tool_calls` must go.
    message = {key: value for key, value in message.items() if value not in (None, [])}
    if "audio" in message or "function_call" in message:
        raise unsupported(param, "a message with audio or function_call")
    refuse_media(message, param)
    calls = message.get("tool_calls", [])
    if not isinstance(calls, list):
        raise invalid(f"{param}.tool_calls", "must be a list")
    for index, call in enumerate(calls):
        _function_name(call, f"{param}.tool_calls[{index}]")
    content = message.get("content", message.get("refusal"))
    if content is None and has_no_parts and role == "tool":
        content = ""
    if isinstance(content, list) and any(map(is_image, content)):
        parts = [_part(x, f"{param}.content[{i}]", sources) for i, x in enumerate(content)]
        return message | {"role": role, "content": parts}
    if isinstance(content, list):
        content = "\n".join(_text(part, f"{param}.content[{i}]") for i, part in enumerate(content))
    if not (isinstance(content, str) or (content is None and (calls or role == "function"))):
        raise invalid(f"{param}.content", "must be text or a list of text and image parts")
    return message | {"role": role, "content": content}


def refuse_media(message: Json, param: str) -> None:
    if found := [key for key in message if key in _MEDIA_KEYS and message[key]]:
        advice = "would not be seen; images count only as parts of a message's content"
        raise invalid(f"{param}.{found[0]}", advice)


def _part(part: Any, param: str, sources: list[str]) -> Json:
    if not is_image(part):
        return {"type": "text", "text": _text(part, param)}
    sources.append(required_source(part, param))
    return {"type": "image"}


def _text(part: Any, param: str) -> str:
    if isinstance(part, str):
        return part
    if isinstance(part, dict):
        kind = part.get("type", "text")
        if kind not in ("text", "input_text", "output_text", "refusal"):
            raise unsupported(param, f"{param}: a part of type {quoted(kind)}")
        if isinstance(text := part.get("refusal" if kind == "refusal" else "text"), str):
            return text
    raise invalid(param, 'must be like {"type": "text", "text": "..."}')


def _function_name(item: Any, param: str) -> str:
    match item:
        case {"type": kind} if kind not in ("function", None):
            raise unsupported(param, f"{param}: the type {quoted(kind)}")
        case {"function": {"parameters": schema}} if not isinstance(schema, dict | None):
            raise invalid(f"{param}.function.parameters", "must be a JSON schema object")
        case {"function": {"name": str(name)}} if name:
            return name
    raise invalid(param, 'must be like {"type": "function", "function": {"name": "..."}}')


def _allowed_tools(allowed: Any, names: list[str]) -> tuple[str, list[str]]:
    """The mode, and the names of the tools that it applies to."""
    match allowed:
        case {"mode": "auto" | "required" as mode, "tools": list(tools)}:
            return mode, [_chosen_name(tool, names) for tool in tools]
    raise invalid("tool_choice", "needs allowed_tools with tools and the mode auto or required")


def _chosen_name(tool: Any, names: list[str]) -> str:
    name = _function_name(tool, "tool_choice")
    if name not in names:
        raise invalid("tool_choice", f"names {quoted(name)}, which is not in tools")
    return name


def _tool_choice(
    choice: str | Json, names: list[str]
) -> tuple[Literal["auto", "none", "required"], str | None]:
    if choice == "auto":
        return "auto", None
    if choice == "none":
        return "none", None
    if isinstance(choice, str) and choice != "required":
        raise invalid("tool_choice", "must be none, auto, required, a function or allowed_tools")
    if not names:
        raise invalid("tool_choice", "needs tools")
    return "required", None if isinstance(choice, str) else _chosen_name(choice, names)
