"""gpt-oss. A reply is several messages, each with a header that names its channel or recipient:

<|start|>assistant<|channel|>analysis<|message|>The thought.<|end|>
<|start|>assistant<|channel|>final<|message|>The answer.<|return|>
<|start|>assistant<|channel|>commentary to=functions.f <|constrain|>json<|message|>{"a": 1}<|call|>
"""

import json
import re
from typing import Any

from msgspec.structs import replace

from protocol.requests import Chat, Request, ToolCall
from tokenization.lark import Lark, any_of, literal
from tokenization.replies.arguments.typed import read_json_arguments
from tokenization.replies.base import ReplyFormat
from tokenization.replies.history import Message, one_call_per_message
from tokenization.replies.reader import Phase, Reader
from tokenization.replies.tool_calls import MALFORMED, Function, Schemas, name_pattern
from tokenization.vocabulary import Vocabulary

_START, _CHANNEL, _MESSAGE, _END = "<|start|>", "<|channel|>", "<|message|>", "<|end|>"
_CONSTRAIN = "<|constrain|>"
_ROLE = b"<|start|>assistant"
_HEADER_STARTS = (b"<|channel|>", b"<|constrain|>", b"to=")
_CHANNELS = (b"analysis", b"commentary", b"final")
_FRAME = re.compile(rb"\s*<\|channel\|>(?:analysis|commentary|final)?\s*(?:<\|constrain\|>\w*)?")
_RECIPIENT = re.compile(rb"\bto=(?!assistant\b)")
_ANALYSIS = re.compile(rb"<\|channel\|>\s*analysis")
_CALL_HEADER = re.compile(r"^(?:to=|<\|channel\|>).*?<\|message\|>\s*", re.MULTILINE)


class Harmony(ReplyFormat):
    thoughts = ()
    markers = (_START, _CHANNEL, _CONSTRAIN, _MESSAGE, _END)
    keeps_markers = False
    end_tokens = ("<|return|>", "<|call|>")
    required_tokens = (_START, _CHANNEL, _MESSAGE, _END)

    def __init__(self, vocabulary: Vocabulary) -> None:
        super().__init__(vocabulary)
        self.thought_ends = [self.marker_ids[_END]]
        self._marker_at = {token: marker for marker, token in self.marker_ids.items()}

    @staticmethod
    def recognises(template: str) -> bool:
        return _MESSAGE in template and (_CHANNEL in template or _END in template)

    def find_calls(self, text: str, schemas: Schemas) -> tuple[str, list[ToolCall]]:
        recipient = re.compile(rf"\bto=(?:functions\.)?{name_pattern(schemas)}(?:\s|<\|)")
        rest, calls, position = [], [], 0
        for header in _CALL_HEADER.finditer(text):
            if not (named := recipient.search(header[0])):
                continue
            try:
                arguments, end = read_json_arguments(text, header.end(), schemas[named[1]])
            except MALFORMED:
                continue
            rest.append(text[position : header.start()])
            calls.append(ToolCall(named[1], arguments))
            position = end
        return "".join(rest) + text[position:], calls

    def calls_rule(self, lark: Lark, functions: list[Function], parallel: bool) -> str:
        """A call ends the reply, so there is one. Its recipient may come before its channel."""
        channel, calls = lark.marker(_CHANNEL), []
        for name, schema in functions:
            to = f" to=functions.{name}"
            header = (
                f'({channel} {literal("commentary" + to)} | {literal(to)} {channel} "commentary")'
            )
            calls.append(f"{header} {self._json_header_end(lark)} {lark.json(schema)}")
        return any_of(calls)

    def start_rule(self, lark: Lark, answer: str | None, calls: str | None) -> str:
        start, channel = f'{lark.marker(_START)} "assistant"', lark.marker(_CHANNEL)
        thought = f'{channel} "analysis" {lark.marker(_MESSAGE)} {lark.marker(_END)} {start}'
        final = answer and f'{channel} "final" {self._json_header_end(lark)} {answer}'
        return f"{start} ({thought})? ({super().start_rule(lark, final, calls)})"

    def adapt(self, chat: Chat, template: str) -> Chat:
        """The template prints only a first system message and each message's first call."""
        instructions = [each["content"] for each in chat.messages if each["role"] == "system"]
        messages = [_with_thinking(each) for each in chat.messages if each["role"] != "system"]
        if instructions:
            messages.insert(0, {"role": "system", "content": "\n\n".join(instructions)})
        tools = chat.tools and [_printable(tool) for tool in chat.tools]
        return replace(chat, messages=one_call_per_message(messages), tools=tools)

    def _chat_reader(self, request: Request, prompt_ids: list[int]) -> Reader:
        return _Messages(self._marker_at, self._vocabulary, request, prompt_ids)

    def _json_header_end(self, lark: Lark) -> str:
        kind = f'(" json" | " "? {lark.marker(_CONSTRAIN)} "json")?'
        return lark.rule(f"{kind} {lark.marker(_MESSAGE)}")


def _with_thinking(message: Message) -> Message:
    """The template shows the thought that led to a call. It takes `thinking` or `content` for
    that, and refuses both."""
    keys = ("thinking", "reasoning_content", "reasoning")
    thought = next(filter(None, map(message.get, keys)), None)
    if not (isinstance(thought, str) and message.get("tool_calls")):
        return message
    said = "\n\n".join(filter(None, (thought, message.get("content"))))
    return message | {"thinking": said, "content": None}


def _printable(tool: dict[str, Any]) -> dict[str, Any]:
    """The template adds a function's description, and some defaults, to text as they are."""
    function = tool["function"] | {"description": tool["function"].get("description") or ""}
    match function:
        case {"parameters": {"properties": dict(properties)} as schema}:
            printable = {name: _with_printable_default(each) for name, each in properties.items()}
            function["parameters"] = schema | {"properties": printable}
    return tool | {"function": function}


def _with_printable_default(schema: Any) -> Any:
    is_choice = isinstance(schema, dict) and (schema.get("enum") or schema.get("oneOf"))
    if not is_choice or isinstance(default := schema.get("default", ""), str):
        return schema
    return schema | {"default": json.dumps(default, ensure_ascii=False)}


class _Messages(Reader):
    """Analysis is thinking, and the other channels are the answer. A call stays in the answer with
    its header, on a line of its own. Only the markers' tokens count, and not their text."""

    def __init__(
        self,
        marker_at: dict[int, str],
        vocabulary: Vocabulary,
        request: Request,
        prompt_ids: list[int],
    ) -> None:
        super().__init__(vocabulary, request)
        self._marker_at = self._interruptions = marker_at
        self._header = b""
        self._has_answer = False
        self.phase = Phase.HEADER
        self.begun_header = self._open_header(prompt_ids)
        for token in self.begun_header:
            self.push(token)
        self._has_answer = False
        chat = request.prompt
        if isinstance(chat, Chat) and chat.ending == "continued":
            self.begun_answer = chat.messages[-1]["content"] or ""

    def push(self, token: int) -> bytes | None:
        marker = self._marker_at.get(token)
        if marker in (_START, _END) or (marker == _CHANNEL and self.phase is not Phase.HEADER):
            unfinished = self.flush()
            self.phase, self._header = Phase.HEADER, b"" if marker == _END else marker.encode()
            return unfinished or None
        if self.phase is Phase.HEADER:
            return self._read_header(marker, token)
        if self.phase is Phase.ANSWER:
            return self._spell(token)
        self._thoughts[-1] += self._spell(token)
        return None

    def flush(self) -> bytes:
        """A header without a message is text, apart from what every header has."""
        header, self._header = self._header, b""
        text = b"" if _ROLE.startswith(header) else _without_role(header)
        if not _RECIPIENT.search(text) and (frame := _FRAME.match(text)):
            cut_off = any((b"<|channel|>" + name).startswith(text) for name in _CHANNELS)
            text = b"" if cut_off else text[frame.end() :]
        return self._begin_answer(text.lstrip()) if text.strip() else b""

    def _open_header(self, prompt_ids: list[int]) -> list[int]:
        """The header of the prompt's last message, unless that message has ended."""
        end = len(prompt_ids)
        for position in reversed(range(end)):
            marker = self._marker_at.get(prompt_ids[position])
            if marker == _START:
                return prompt_ids[position:end]
            if marker == _MESSAGE:
                end = position + 1
            elif marker == _END:
                break
        return []

    def _read_header(self, marker: str | None, token: int) -> bytes | None:
        if marker == _MESSAGE:
            header, self._header = _without_role(self._header).strip(), b""
            if _RECIPIENT.search(header):
                return self._begin_answer(header + _MESSAGE.encode())
            if _ANALYSIS.search(header):
                self._begin_thought()
                return None
            return self._begin_answer(b"")
        self._header += marker.encode() if marker else self._spell(token)
        text = _without_role(self._header).lstrip()
        starts = (start.startswith(text[: len(start)]) for start in _HEADER_STARTS)
        if _ROLE.startswith(self._header) or any(starts):
            return None
        text, self._header = _without_role(self._header), b""  # the model has left out the header
        return self._begin_answer(text)

    def _begin_answer(self, text: bytes) -> bytes:
        separator = b"\n" if self._has_answer else b""
        self.phase, self._has_answer = Phase.ANSWER, True
        return separator + text


def _without_role(header: bytes) -> bytes:
    return header.removeprefix(_ROLE).removeprefix(_START.encode())
