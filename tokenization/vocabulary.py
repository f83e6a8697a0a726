"""The bytes of every token. Answers, stop strings, logprobs and grammars all read this table."""

import copy
import re
from collections.abc import Callable
from operator import itemgetter

from protocol.errors import UsageError
from tokenization.pipeline import Pipeline

# Answers are parsed by these, so they stay in the text even where a tokenizer calls them special.
_MARKERS = ("<think>", "</think>", "<tool_call>", "</tool_call>")
# Byte-level BPE writes a printable byte as itself, and the others as U+0100 onwards.
_UNPRINTABLE = [*range(0x21), *range(0x7F, 0xA1), 0xAD]
_TO_LATIN_1 = {0x100 + index: byte for index, byte in enumerate(_UNPRINTABLE)}
_FALLBACK_BYTE = re.compile(r"<0x([0-9A-Fa-f]{2})>")


class Vocabulary:
    def __init__(self, pipeline: Pipeline) -> None:
        spell = _spelling(pipeline)
        self.token_id: Callable[[str], int | None] = pipeline.backend.token_to_id
        ids = pipeline.backend.get_vocab(with_added_tokens=False)
        added = pipeline.backend.get_added_tokens_decoder()
        # What each token adds to an answer: nothing for a special token or an unused id.
        self.pieces = [b""] * (max([*ids.values(), *added], default=-1) + 1)
        self.special: dict[int, bytes] = {}
        for token, index in ids.items():
            self.pieces[index] = spell(token)
        for index, entry in added.items():
            if entry.special and entry.content not in _MARKERS:
                self.pieces[index], self.special[index] = b"", entry.content.encode()
            elif spell is _byte_level:
                self.pieces[index] = entry.content.encode()
            else:
                self.pieces[index] = spell(entry.content)
        # SentencePiece puts a space before a text, and takes it off again when decoding.
        self.strips_first_space = any(
            (step["type"] == "Strip" and step["start"] > 0)
            or (step["type"] == "Metaspace" and step.get("prepend_scheme") != "never")
            or step["type"] == "WordPiece"
            for step in pipeline.decoder_steps
        )

    def piece(self, token: int) -> bytes:
        return self.pieces[token] if 0 <= token < len(self.pieces) else b""

    def token_bytes(self, token: int) -> bytes:
        """Its piece, or a special token's name."""
        return self.piece(token) or self.special.get(token, b"")

    def showing(self, markers: tuple[str, ...]) -> "Vocabulary":
        """The same vocabulary, in which these special tokens add their names to an answer."""
        shown = copy.copy(self)
        shown.pieces = self.pieces.copy()
        for token in map(self.token_id, markers):
            if token is not None:
                shown.pieces[token] = self.token_bytes(token)
        return shown

    def join(self, tokens: list[int]) -> bytes:
        pieces, size = self.pieces, len(self.pieces)
        if len(tokens) > 1 and max(tokens) < size:
            return b"".join(itemgetter(*tokens)(pieces))  # its cache misses overlap
        return b"".join([pieces[token] for token in tokens if token < size])


def _spelling(pipeline: Pipeline) -> Callable[[str], bytes]:
    kinds = {step["type"] for step in pipeline.decoder_steps}
    if "ByteLevel" in kinds:
        return _byte_level
    if "ByteFallback" in kinds:
        return _byte_fallback
    if kinds & {"Metaspace", "Replace"}:
        return _metaspace
    if "WordPiece" in kinds:
        return _word_piece
    raise UsageError(
        f"the tokenizer's decoder ({', '.join(sorted(kinds)) or 'none'}) is not supported; "
        "byte-level, SentencePiece and WordPiece decoders are"
    )


def _byte_level(token: str) -> bytes:
    try:
        return token.translate(_TO_LATIN_1).encode("latin-1")
    except UnicodeEncodeError:
        return token.encode()


def _byte_fallback(token: str) -> bytes:
    byte = _FALLBACK_BYTE.fullmatch(token)
    return bytes.fromhex(byte[1]) if byte else _metaspace(token)


def _word_piece(token: str) -> bytes:
    return (token[2:] if token.startswith("##") else f" {token}").encode()


def _metaspace(token: str) -> bytes:
    return token.replace("▁", " ").encode()
