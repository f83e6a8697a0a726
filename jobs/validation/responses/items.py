"""The `input` of a response, as a chat's messages."""

from typing import Any

from jobs.validation.fields import Json, invalid, quoted, unsupported
from jobs.validation.prompts import refuse_media

_ROLES = ("user", "assistant", "system", "developer")
# Each kind of text part, and the key that has its text.
_TEXT_KEYS = {"input_text": "text", "output_text": "text", "text": "text", "refusal": "refusal"}

Content = str | list[Json]


def chat_messages(instructions: str | None, items: str | list[Json]) -> list[Json]:
    """The thought, the text and the calls of one reply are several items, but one message."""
    if not items:
        raise invalid("input", "is empty")
    messages: list[Json] = [{"role": "system", "content": instructions}] if instructions else []
    if isinstance(items, str):
        return [*messages, {"role": "user", "content": items}]
    call_ids: set[str] = set()
    for index, item in enumerate(items):
        param = f"input[{index}]"
        match item.get("type") or ("item_reference" if item.keys() == {"id"} else "message"):
            case "message":
                _add_message(messages, item, param)
            case "reasoning":
                _add_thought(messages, item, param)
            case "function_call":
                call = _call(item, param)
                call_ids.add(call["id"])
                if not (messages and messages[-1]["role"] == "assistant"):
                    messages.append({"role": "assistant", "content": None})
                messages[-1].setdefault("tool_calls", []).append(call)
            case "function_call_output":
                messages.append(_result(item, call_ids, param))
            case "item_reference":
                raise unsupported(param, f"{param}: an item_reference, which needs stored state,")
            case kind:
                raise unsupported(param, f"{param}: an item of type {quoted(kind)}")
    if not messages:
        raise invalid("input", "has no message")
    return messages


def _add_message(messages: list[Json], item: Json, param: str) -> None:
    if (role := item.get("role")) not in _ROLES:
        raise invalid(f"{param}.role", f"is {quoted(role)}, not one of {', '.join(_ROLES)}")
    if item.get("tool_calls"):
        raise invalid(f"{param}.tool_calls", "must be given as items of the type function_call")
    refuse_media(item, param)
    role = "system" if role == "developer" else role
    content = _content(item.get("content"), f"{param}.content")
    # Many templates take one system message only, and `instructions` may have been that one.
    opens = role == "system" and len(messages) == 1 and messages[0]["role"] == "system"
    if opens or (role == "assistant" and _is_open_reply(messages)):
        earlier = messages[-1]["content"]
        messages[-1]["content"] = [*_parts(earlier), *_parts(content)] if earlier else content
    else:
        messages.append({"role": role, "content": content})
    messages[-1] |= {flag: True for flag in ("prefix", "partial") if item.get(flag)}


def _add_thought(messages: list[Json], item: Json, param: str) -> None:
    """One without text, such as OpenAI's encrypted ones, has nothing that a model could read."""
    key = "content" if item.get("content") else "summary"
    parts = item.get(key) or []
    if not (isinstance(parts, list) and all(isinstance(part, dict) for part in parts)):
        raise invalid(f"{param}.{key}", "must be a list of parts with text")
    texts = [_string(part, "text", f"{param}.{key}[{i}]") for i, part in enumerate(parts)]
    if not any(texts):
        return
    if not _is_open_reply(messages):
        messages.append({"role": "assistant", "content": ""})
    earlier = messages[-1].get("reasoning_content")
    messages[-1]["reasoning_content"] = "\n".join(filter(None, [earlier, *texts]))


def _is_open_reply(messages: list[Json]) -> bool:
    """Whether the last message has only thought so far, or has calls that await their results."""
    last = messages[-1] if messages else {}
    return "tool_calls" in last or ("reasoning_content" in last and not last["content"])


def _call(item: Json, param: str) -> Json:
    function = {key: _string(item, key, param) for key in ("name", "arguments")}
    if not function["name"]:
        raise invalid(f"{param}.name", "is empty")
    return {"id": _string(item, "call_id", param), "type": "function", "function": function}


def _result(item: Json, call_ids: set[str], param: str) -> Json:
    if (call_id := _string(item, "call_id", param)) not in call_ids:
        problem = f"is {quoted(call_id)}, which no earlier function_call in input has"
        raise invalid(f"{param}.call_id", f"{problem}; nothing is stored, so send the call too")
    content = _content(item.get("output"), f"{param}.output")
    return {"role": "tool", "tool_call_id": call_id, "content": content}


def _content(content: Any, param: str) -> Content:
    if isinstance(content, str):
        return content
    if not isinstance(content, list):
        raise invalid(param, "must be text or a list of parts")
    match [_part(part, f"{param}[{index}]") for index, part in enumerate(content)]:
        case []:
            return ""
        case [{"text": str(text)}]:  # rows of plain text take the parser's short way
            return text
        case parts:
            return parts


def _parts(content: Content) -> list[Json]:
    return [{"type": "text", "text": content}] if isinstance(content, str) else content


def _part(part: Any, param: str) -> Json:
    match part:
        case {"type": str(kind)} if kind in _TEXT_KEYS:
            return {"type": "text", "text": _string(part, _TEXT_KEYS[kind], param)}
        case {"type": "input_image"}:
            if part.get("file_id") is not None:
                raise unsupported(f"{param}.file_id", f"{param}: an image by its file_id")
            image = {"url": _string(part, "image_url", param), "detail": part.get("detail")}
            return {"type": "image_url", "image_url": {k: v for k, v in image.items() if v}}
        case {"type": kind}:
            raise unsupported(param, f"{param}: a part of type {quoted(kind)}")
    raise invalid(param, 'must be like {"type": "input_text", "text": "..."}')


def _string(holder: Json, key: str, param: str) -> str:
    if not isinstance(value := holder.get(key), str):
        raise invalid(f"{param}.{key}", "is missing" if value is None else "must be a string")
    return value
