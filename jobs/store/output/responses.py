"""A chat's answer as an object of the Responses API, and back."""

from typing import Any

Json = dict[str, Any]


def as_response(chat: Json, settings: Json) -> Json:
    """`chat` has one choice, and `settings` is what a response repeats of its request."""
    [choice], usage = chat["choices"], chat["usage"]
    name, cut_off = chat["id"].removeprefix("chatcmpl-"), choice["finish_reason"] == "length"
    response = {
        "id": f"resp_{name}",
        "object": "response",
        "created_at": chat["created"],
        "model": chat["model"],
        "status": "incomplete" if cut_off else "completed",
        "incomplete_details": {"reason": "max_output_tokens"} if cut_off else None,
        "error": None,
        "output": _items(choice, name, cut_off),
        "usage": {
            "input_tokens": usage["prompt_tokens"],
            "input_tokens_details": usage["prompt_tokens_details"] | {"cache_write_tokens": 0},
            "output_tokens": usage["completion_tokens"],
            "output_tokens_details": usage["completion_tokens_details"],
            "total_tokens": usage["total_tokens"],
        },
        **settings,
        "background": False,
        "previous_response_id": None,
        "store": False,
        "system_fingerprint": chat["system_fingerprint"],
    }
    if "token_ids" in choice:
        response |= {"prompt_token_ids": chat["prompt_token_ids"], "token_ids": choice["token_ids"]}
    return response


def _items(choice: Json, name: str, cut_off: bool) -> list[Json]:
    message, items = choice["message"], []
    thought, calls = message.get("reasoning_content"), message.get("tool_calls", ())
    if thought:
        part: Json = {"type": "reasoning_text", "text": thought}
        items.append({"id": f"rs_{name}", "type": "reasoning", "summary": [], "content": [part]})
    if message["content"] or not (calls or (thought and cut_off)):
        logprobs = choice["logprobs"]["content"] if choice["logprobs"] else []
        part = {"type": "output_text", "text": message["content"]}
        part |= {"annotations": [], "logprobs": logprobs}
        said = {"id": f"msg_{name}", "type": "message", "role": "assistant", "content": [part]}
        items.append(said)
    for item in items:
        item["status"] = "completed"
    # A call is always whole, as is the thought before it: one that was cut off stays in the text.
    if cut_off and (message["content"] or not calls):
        items[-1]["status"] = "incomplete"
    for number, call in enumerate(calls):
        ids = {"id": f"fc_{name}_{number}", "type": "function_call", "call_id": call["id"]}
        items.append(ids | call["function"] | {"status": "completed"})
    return items


def chat_choice(output: list[Json], status: str) -> Json:
    """A response's items as a chat's choice, for whatever shows answers of either kind."""
    parts = {part["type"]: part for item in output for part in item.get("content", ())}
    said, thought = parts.get("output_text", {}), parts.get("reasoning_text", {})
    calls = [
        {
            "id": item["call_id"],
            "type": "function",
            "function": {"name": item["name"], "arguments": item["arguments"]},
        }
        for item in output
        if item["type"] == "function_call"
    ]
    message = {
        "content": said.get("text", None if calls else ""),
        "reasoning_content": thought.get("text"),
    }
    finish_reason = "length" if status == "incomplete" else "tool_calls" if calls else "stop"
    logprobs = said.get("logprobs")
    return {
        "message": message | {"tool_calls": calls} if calls else message,
        "logprobs": {"content": logprobs, "refusal": None} if logprobs else None,
        "finish_reason": finish_reason,
    }
