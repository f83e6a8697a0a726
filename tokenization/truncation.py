"""Cuts a prompt for `truncate_prompt_tokens`. Of a huge text, little more is encoded than stays."""

from bisect import bisect_right
from collections.abc import Iterator
from typing import Any

from msgspec.structs import replace

from protocol.errors import RowError
from protocol.requests import Chat, Request, Sampling, Text, Tokens
from tokenization.tokenizer import Tokenizer

_MOST_ANSWER_ROOM = 1024
_MARGIN = 64  # tokens: slicing a text changes only those close to the slice's edge

Place = tuple[int, int | None]  # of a text: its message, and its part if that has images


def prompt_limit(sampling: Sampling, max_len: int) -> int | None:
    """-1 leaves room for `max_tokens`, or if that is no bound, for an answer of some length."""
    if sampling.truncate_prompt_tokens != -1:
        return sampling.truncate_prompt_tokens
    if sampling.max_tokens is not None and sampling.max_tokens < max_len:
        return max_len - sampling.max_tokens
    return max_len - min(max(max_len // 4, 1), _MOST_ANSWER_ROOM)


def truncate(tokenizer: Tokenizer, request: Request, limit: int) -> list[int]:
    """At most `limit` ids, for a prompt that has more."""
    prompt = request.prompt
    if isinstance(prompt, Chat):
        return _cut_chat(tokenizer, prompt, request.submitted_at, limit)
    if isinstance(prompt, Tokens):
        return prompt.ids[-limit:]
    if prompt.images:
        message = f"the prompt cannot be cut to {limit} tokens, since it is a text with images"
        raise RowError("context_length_exceeded", message, "truncate_prompt_tokens")
    ids = _encode_edge(tokenizer, prompt, limit, end=True)
    if prompt.add_special_tokens and limit > 1 and ids[:1] == tokenizer.encode("")[:1]:
        return ids[:1] + ids[1 - limit :]  # BOS stays
    return ids[-limit:]


def was_cut(tokenizer: Tokenizer, request: Request, prompt_ids: list[int]) -> bool:
    """Whether the ids are only the end of the request's text."""
    if not (request.sampling.truncate_prompt_tokens and isinstance(request.prompt, Text)):
        return False
    return len(_encode_edge(tokenizer, request.prompt, len(prompt_ids), end=True)) > len(prompt_ids)


def _encode_edge(tokenizer: Tokenizer, prompt: Text, count: int, end: bool) -> list[int]:
    """The ids of all of a text, or of enough of its start or end to have more than `count`."""
    size = 8 * (count + _MARGIN)
    while True:
        part = prompt.text[-size:] if end else prompt.text[:size]
        ids = tokenizer.encode_rendered(prompt, part)
        if len(part) == len(prompt.text) or len(ids) > count + _MARGIN:
            return ids
        size *= 2


def _cut_chat(tokenizer: Tokenizer, chat: Chat, submitted_at: int, limit: int) -> list[int]:
    """Cuts the longest message, or if that cannot be enough, all long ones to the same length."""
    # The answer goes on from the end of a continued message, so that end must stay.
    messages = chat.messages[:-1] if chat.ending == "continued" else chat.messages
    texts = {place: text for place, text in _texts(messages) if text}
    longest = sorted(texts.items(), key=lambda item: len(item[1]))[-1:]
    for cuttable in (dict(longest), texts):
        if ids := _cut_messages(tokenizer, chat, submitted_at, cuttable, limit):
            return ids
    raise RowError(
        "context_length_exceeded",
        f"the chat cannot be cut to {limit} tokens: its template, with any images, tools and "
        "continued message, leaves no room for the messages",
        "truncate_prompt_tokens",
    )


def _texts(messages: list[dict[str, Any]]) -> Iterator[tuple[Place, str | None]]:
    for at, message in enumerate(messages):
        if isinstance(content := message["content"], list):
            yield from (((at, n), part.get("text")) for n, part in enumerate(content))
        else:
            yield (at, None), content


def _with_texts(messages: list[dict[str, Any]], texts: dict[Place, str]) -> list[dict[str, Any]]:
    messages = messages.copy()
    for (at, part), text in texts.items():
        content: Any = text
        if part is not None:
            content = messages[at]["content"].copy()
            content[part] = {"type": "text", "text": text}
        messages[at] = messages[at] | {"content": content}
    return messages


def _cut_messages(
    tokenizer: Tokenizer, chat: Chat, submitted_at: int, texts: dict[Place, str], limit: int
) -> list[int] | None:
    """`texts` are the messages that may be cut, by place. None if that cannot be enough."""

    def encode(contents: dict[Place, str]) -> list[int]:
        messages = _with_texts(chat.messages, contents)
        text = tokenizer.render(replace(chat, messages=messages), submitted_at)
        return _encode_edge(tokenizer, Text(text, False), limit, end=False)

    shortest = encode({at: text[0] for at, text in texts.items()})
    if len(shortest) > limit:
        return None
    starts = {
        at: _encode_edge(tokenizer, Text(text, False), limit, end=False)
        for at, text in texts.items()
    }
    lengths = [len(ids) for ids in starts.values()]
    spare = room = limit - len(shortest)  # tokens, beside each message's first
    # Tokens merge across a message's edges, and a template may print it twice, so measure.
    while room > 0:
        kept = _level(lengths, room + len(lengths))
        ids = encode(
            {
                at: tokenizer.decode_bytes(start[:kept]).decode(errors="ignore")
                for at, start in starts.items()
                if len(start) > kept
            }
        )
        if len(ids) <= limit:
            return ids
        room = room * spare // (len(ids) - len(shortest))
    return shortest


def _level(lengths: list[int], total: int) -> int:
    """The most that each may keep, so that together they have at most `total`."""
    levels = range(1, total + 1)
    return bisect_right(levels, total, key=lambda level: sum(min(n, level) for n in lengths))
