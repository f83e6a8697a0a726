"""Reads a chat's reply in which the thinking stands between two tags."""

from typing import NamedTuple

from protocol.requests import Chat, Request
from tokenization.replies.reader import Phase, Reader
from tokenization.vocabulary import Vocabulary

_MAX_LEADING_SPACE = 4
_PROMPT_TAIL = 16  # tokens: enough for a marker and its line breaks at one byte each


class Tags(NamedTuple):
    opening: bytes
    closing: bytes
    label: bytes = b""  # a word after the opening, which is not part of the thought
    anywhere: bool = False  # its token also opens a thought once the answer has begun


THINK = Tags(b"<think>", b"</think>")


class ThoughtTokens:
    """A format's tags, and those of them that are tokens of the model."""

    def __init__(self, tags: tuple[Tags, ...], vocabulary: Vocabulary) -> None:
        self.tags = tags
        self.openings: dict[int, Tags] = {}
        self.closings: dict[int, Tags] = {}
        for each in tags:
            for text, by_id in ((each.opening, self.openings), (each.closing, self.closings)):
                if (token := vocabulary.token_id(text.decode())) is not None:
                    by_id[token] = each
        self.anywhere = {token for token, each in self.openings.items() if each.anywhere}


def is_line_break(piece: bytes) -> bool:
    return bool(piece) and not piece.strip(b"\n")


class Thinking(Reader):
    """Under a grammar the answer starts on a token's edge, so that masks can follow it.

    There, only an opening tag's own token opens a thought, and only at the start, and the gap is at
    most one line-break token.
    """

    def __init__(
        self, known: ThoughtTokens, vocabulary: Vocabulary, request: Request, prompt_ids: list[int]
    ) -> None:
        super().__init__(vocabulary, request)
        self._known = known
        self._tags = THINK  # of the latest thought
        self._held = b""
        self._gap = b""
        self._has_answer = False  # more than white space
        if not self._constrained:
            self._interruptions = known.anywhere
        chat = request.prompt
        assert isinstance(chat, Chat)
        if chat.ending == "continued" and (begun := chat.messages[-1]["content"]):
            self._follow_message(begun.encode())
        else:
            self._follow_prompt(b"".join(map(vocabulary.token_bytes, prompt_ids[-_PROMPT_TAIL:])))

    def push(self, token: int) -> bytes | None:
        piece = self._read_token(token)
        if piece and not self._has_answer:
            self._has_answer = not piece.isspace()
        return piece

    def _read_token(self, token: int) -> bytes | None:
        piece = self._spell(token)
        if self.phase is Phase.THOUGHT:
            closes = self._known.closings.get(token) is self._tags
            return self._think(self._tags.closing if closes else piece)
        if token in self._interruptions:
            return self._open(self._known.openings[token])
        if self.phase is Phase.ANSWER:
            return piece
        if self.phase is Phase.GAP:
            return self._cross_gap(piece)
        if not self._constrained:
            return self._start(piece)
        if token in self._known.openings:
            return self._open(self._known.openings[token])
        self.phase = Phase.ANSWER
        return piece

    def flush(self) -> bytes:
        held, self._held = self._held, b""
        return held

    def _thought_text(self, thought: bytes) -> bytes:
        label = self._tags.label
        return thought[len(label) :] if thought[: len(label) + 1].rstrip() == label else thought

    def _follow_message(self, begun: bytes) -> None:
        """The model goes on with a continued message's open thought, or else with its answer."""
        answer = begun
        for tags in self._known.tags:
            _, closed, rest = answer.rpartition(tags.closing)
            if tags.opening in rest if tags.anywhere else rest.lstrip().startswith(tags.opening):
                self._open(tags)
                return
            answer = rest.lstrip(b"\n") if closed else rest
        self.begun_answer = answer.decode()

    def _follow_prompt(self, tail: bytes) -> None:
        tail = tail.rstrip()
        for tags in self._known.tags:
            if tail.removesuffix(tags.label).endswith(tags.opening):
                self._open(tags)
                return
            if tail.endswith(tags.closing):  # a template turns thinking off with an empty thought
                return
        if self._known.openings or not self._constrained:
            self.phase = Phase.START

    def _open(self, tags: Tags) -> bytes | None:
        self._tags = tags
        self._begin_thought()
        held = self.flush()
        return held if held.strip() else None

    def _start(self, piece: bytes) -> bytes | None:
        self._held += piece
        text = self._held.lstrip()
        if len(self._held) - len(text) <= _MAX_LEADING_SPACE:
            for tags in self._known.tags:
                if text.startswith(tags.opening):
                    self._held = b""
                    self._open(tags)
                    return self._think(text.removeprefix(tags.opening))
            if any(tags.opening.startswith(text) for tags in self._known.tags):
                return None
        self.phase = Phase.ANSWER
        return self.flush()

    def _think(self, piece: bytes) -> bytes | None:
        thought, closing = self._thoughts[-1], self._tags.closing
        thought += piece
        end = thought.find(closing, -len(piece) - len(closing))
        if end < 0:
            return None
        rest = bytes(thought[end + len(closing) :])
        del thought[end:]
        self.phase, self._gap = Phase.GAP, b""
        return None if self._constrained else self._cross_gap(rest)

    def _cross_gap(self, piece: bytes) -> bytes | None:
        if self._constrained:
            self.phase = Phase.ANSWER
            return None if is_line_break(piece) else piece
        self._gap += piece
        if not (text := piece.lstrip()):
            return None
        self.phase = Phase.ANSWER
        if self._has_answer:
            return self._gap
        # Code may start with an indent, but a single space only comes with a word's token.
        indent = self._gap[: -len(text)].rpartition(b"\n")[2]
        return text if indent == b" " else indent + text
