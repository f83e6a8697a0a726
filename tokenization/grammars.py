"""Token masks for constrained answers, computed by llguidance on all cores."""

import re
import threading
import time
from collections.abc import Callable, Iterable
from functools import cached_property, partial

import numpy as np
from llguidance import LLExecutor, LLMatcher, LLParserLimits, LLTokenizer, TokenizerWrapper
from llguidance.numpy import fill_next_token_bitmask_par
from numpy.typing import NDArray

from protocol.errors import RowError
from protocol.host import count_cores
from protocol.requests import Constraint, Request
from tokenization.grammar_source import GrammarKey, begun_json, grammar_key, write_grammar
from tokenization.limits import MAX_OPTIONAL_MEMBERS, LimitError
from tokenization.replies.reader import Phase, Reader
from tokenization.replies.thinking import is_line_break
from tokenization.replies.tool_calls import is_constrained
from tokenization.tokenizer import Tokenizer

Masks = NDArray[np.int32]

_CACHED_GRAMMARS, _CACHED_CHARACTERS = 256, 32 << 20
# llguidance does not tell a grammar's size, but it allocates at most a few hundred MB a second. So
# the CPU time of compiling stands for memory: of the whole cache, and of one grammar's lexers.
_CACHED_SECONDS, _LANE_SECONDS = 1.5, 0.5
_THREADS = min(max(count_cores() * 3 // 4, 1), 32)
_USES_PER_LANE = 32
_LONG_CHARACTERS = 4096
_MAX_ITEMS = 5 * MAX_OPTIONAL_MEMBERS  # the parser takes four for each key that may come next
# llguidance allows a whole class of tokens at once where it can. Its own classes stop helping near
# a string's `maxLength`; these finer ones make such masks almost twice as fast.
_TOKEN_CLASSES = [
    r"[\x20\x0A\x0D\x09]+",
    *(rf'[^"\\\x00-\x1F\x7F]{{1,{length}}}' for length in (2, 4, 6, 8, 10, 12, 15, 20, 30)),
    r'[^"\\\x00-\x1F\x7F]+',
]
_MAX_CAUSE, _MAX_ERROR = 500, 2 << 20
# Positions in the generated grammar, and its listing, mean nothing to the user.
_NOISE = re.compile(r"\Aat \d+\(\d+\): |\n *\d+ \| .*|<non-verbose/>", re.DOTALL)
_OUT_OF_FUEL = re.compile(r"_fuel|fuel exhausted|schema too large|too big|too many expressions")


class _CompiledGrammar:
    """A compiled grammar. Copies of an LLMatcher share its lexer, behind one lock, so they take
    turns whatever the number of threads. A grammar in heavy use therefore gets more lexers."""

    def __init__(self, compile_once: Callable[[], LLMatcher]) -> None:
        """Raises ValueError if it does not compile."""
        self._compile_again, started = compile_once, time.thread_time()
        first = compile_once()
        first.compute_bitmask()  # finds a grammar that nothing can match
        if first.is_error():
            raise ValueError(first.get_error())
        self._starts, self._uses = [first], 0
        self._lane_seconds = time.thread_time() - started

    @property
    def seconds(self) -> float:
        return self._lane_seconds * len(self._starts)

    def widen(self) -> None:
        """May compile, so it belongs off the step loop."""
        wanted = min(1 + self._uses // _USES_PER_LANE, 2 * _THREADS - 1)
        while len(self._starts) < wanted and self.seconds < _LANE_SECONDS:
            self._starts.append(self._compile_again())

    def take(self) -> tuple[LLMatcher, int]:
        """A matcher at the start, and a number that it shares with those of its lexer."""
        self._uses += 1
        start = self._starts[self._uses % len(self._starts)]
        return start.deep_copy(), id(start)


class Matcher:
    """One choice's place in its grammar. Once finished or failed, it allows only EOS."""

    __slots__ = ("inner", "lane", "lanes", "owed", "pending", "reader", "stop_ids")

    def __init__(
        self,
        origin: "_CompiledGrammar | Matcher",
        reader: Reader | None,
        owed: int,
        stop_ids: tuple[int, ...],
    ) -> None:
        # Kept until the first token: a copy may take any lane.
        self.lanes: _CompiledGrammar | None = None
        if isinstance(origin, _CompiledGrammar):
            self.lanes = origin
            self.inner, self.lane = origin.take()
        else:
            self.inner, self.lane = origin.inner.deep_copy(), origin.lane
        self.reader = reader  # None once the answer has begun
        self.owed = owed  # tokens still short of `min_tokens`
        self.stop_ids = stop_ids
        self.pending: int | None = None  # left for `Grammars.fill` to parse in parallel

    def push(self, token: int) -> None:
        self.owed -= 1
        self.lanes = None
        if (reader := self.reader) is not None:
            # The grammar has a message's header and the answer, but not what is thought.
            before = reader.phase
            in_grammar = reader.push(token) is not None or Phase.HEADER in (before, reader.phase)
            if reader.phase is Phase.ANSWER:
                self.reader = None
            if not in_grammar:
                return
        if self.pending is not None:
            self.inner.consume_token(self.pending)
        self.pending = token

    def skip(self, tokens: list[int]) -> bool:
        """Moves past the start of a reply that the prompt has, if the grammar allows it."""
        self.lanes, inner = None, self.inner.deep_copy()
        if fits := inner.try_consume_tokens(tokens) == len(tokens):
            self.inner = inner
        return fits

    def copy(self) -> "Matcher":
        self._catch_up()
        reader = self.reader and self.reader.copy()
        return Matcher(self.lanes or self, reader, self.owed, self.stop_ids)

    @property
    def error(self) -> str | None:
        """Why the answer cannot go on: a token outside the mask, or a limit of the parser."""
        self._catch_up()
        return _cause(self.inner.get_error()) if self.inner.is_error() else None

    def _catch_up(self) -> None:
        if self.pending is not None:
            self.inner.consume_token(self.pending)
            self.pending = None


class _GrammarVocabulary:
    """The model's vocabulary as llguidance reads it: the same bytes that answers are made of."""

    bos_token_id = None

    def __init__(self, tokenizer: Tokenizer, vocab_size: int) -> None:
        self._tokenizer = tokenizer
        self.eos_token_id = min(tokenizer.eos_ids)
        # llguidance never allows an empty token. It allows EOS at the end, and any other special
        # token only where the grammar names it.
        self.tokens = [tokenizer.vocabulary.piece(token) for token in range(vocab_size)]
        markers = tokenizer.reply_format.marker_ids.values()
        self.special_token_ids = sorted(tokenizer.eos_ids.union(markers))
        for token in self.special_token_ids:
            self.tokens[token] = b"<special %d>" % token

    def __call__(self, text: bytes) -> list[int]:
        return self._tokenizer.encode(text.decode(errors="replace"), special_tokens=False)


class _Engine:
    """All that is costly to set up: llguidance's token trie, its threads, and the fixed masks."""

    def __init__(self, tokenizer: Tokenizer, vocab_size: int) -> None:
        self._vocab_size = vocab_size
        vocabulary = _GrammarVocabulary(tokenizer, vocab_size)
        self.tokenizer = LLTokenizer(
            TokenizerWrapper(vocabulary),
            eos_token=sorted(tokenizer.eos_ids),
            slices=_TOKEN_CLASSES,
        )
        self.executor = LLExecutor(_THREADS)
        pieces, reply_format = vocabulary.tokens, tokenizer.reply_format
        text = self.mask(i for i, piece in enumerate(pieces) if piece)
        text &= ~self.mask(vocabulary.special_token_ids)
        self.eos = self.mask(tokenizer.eos_ids)
        # Before the answer, these are allowed beside the grammar's first tokens. A thought cannot
        # end the choice, so an answer always follows.
        self.before_answer = {
            Phase.START: self.mask(reply_format.thought_starts),
            Phase.HEADER: self.mask([]),
            Phase.THOUGHT: text | self.mask(reply_format.thought_ends),
            Phase.GAP: self.mask(i for i, piece in enumerate(pieces) if is_line_break(piece)),
        }

    def mask(self, tokens: Iterable[int]) -> Masks:
        bits = np.zeros(-(-self._vocab_size // 32) * 32, np.bool_)
        bits[[token for token in tokens if token < self._vocab_size]] = True
        return np.packbits(bits, bitorder="little").view(np.int32)


class Grammars:
    """Costs nothing until a row has a constraint. Thread-safe; a matcher belongs to one thread."""

    def __init__(self, tokenizer: Tokenizer, vocab_size: int) -> None:
        self._tokenizer = tokenizer
        self._vocab_size = vocab_size
        self._lock, self._engine_lock = threading.Lock(), threading.Lock()
        # The last one is the most recently used. Why one fails is as well worth keeping.
        self._cache: dict[GrammarKey, _CompiledGrammar | tuple[str, str]] = {}

    def is_slow(self, request: Request) -> bool:
        """Whether `matcher` would have to compile a long grammar."""
        if not is_constrained(request):
            return False
        key = grammar_key(request, self._tokenizer.shows_tools)
        return key.characters > _LONG_CHARACTERS and key not in self._cache

    def compile_ahead(self, request: Request) -> None:
        """Fills the cache for `matcher`, while other threads go on using it."""
        key = grammar_key(request, self._tokenizer.shows_tools)
        for part in {key.without_calls, key} if key.constraint else {key}:
            if part not in self._cache:
                entry = self._compile(part)
                with self._lock:
                    self._cache[part] = entry
                    self._trim()

    def matcher(self, request: Request, prompt_ids: list[int]) -> Matcher | None:
        """A matcher at the start of a choice, or None if the request has no grammar."""
        if not is_constrained(request):
            return None
        key = grammar_key(request, self._tokenizer.shows_tools)
        with self._lock:
            # The constraint is first compiled alone, so that an error names the right field.
            if key.constraint is not None:
                start = self._start(key.without_calls, key.constraint.param)
            if key.functions is not None:
                start = self._start(key, "tools")
            start.widen()
        reader = self._tokenizer.reply_format.reader(request, prompt_ids)
        matcher = Matcher(
            start,
            None if reader.phase is Phase.ANSWER else reader,
            request.sampling.min_tokens,
            request.sampling.stop_token_ids,
        )
        if reader.begun_header:
            matcher.skip(reader.begun_header)
        if key.constraint is not None and reader.begun_answer:
            self._continue(matcher, key.constraint, reader.begun_answer)
        return matcher

    def _continue(self, matcher: Matcher, constraint: Constraint, begun: str) -> None:
        """Text that cannot start the answer leads up to it, as "It is: " does, unless it has
        opened JSON: a second value after that would be of no use."""
        tokenize = self._engine.tokenizer.greedy_tokenize
        if matcher.skip(tokenize(begun)) or constraint.kind != "json_schema":
            return
        if not matcher.skip(tokenize(begun_json(begun))):
            raise RowError(
                "invalid_value",
                f"the JSON that the last message begins does not fit `{constraint.param}`; "
                "its keys must come in the schema's order",
                "messages",
            )

    def fill(self, matchers: list[Matcher], masks: Masks) -> None:
        """Sets the bit of each allowed token in `masks` [matchers, ceil(vocab_size / 32)].

        No row is left empty.
        """
        if not matchers:
            return
        engine = self._engine
        pushed, rows, adjusted = [], [], []
        # The executor gives each thread a run of neighbours, so a lane's matchers go together.
        lanes = [matcher.lane for matcher in matchers]
        for row in sorted(range(len(matchers)), key=lanes.__getitem__):
            matcher = matchers[row]
            if matcher.pending is not None:
                pushed.append((matcher.inner, matcher.pending))
                matcher.pending = None
            if matcher.reader is not None or matcher.owed > 0:
                adjusted.append(row)
            if matcher.reader is None or matcher.reader.phase is not Phase.THOUGHT:
                rows.append((matcher.inner, row))
        if pushed:
            engine.executor.consume_token_par(pushed)
        if rows:
            fill_next_token_bitmask_par(engine.executor, rows, masks)
        for row in adjusted:
            self._adjust(matchers[row], masks[row])

    def _adjust(self, matcher: Matcher, mask: Masks) -> None:
        """Makes room for thinking, and holds off the end for as long as the grammar can go on."""
        engine = self._engine
        if (reader := matcher.reader) is not None:
            if reader.phase is Phase.THOUGHT:
                mask[:] = engine.before_answer[Phase.THOUGHT]
            else:
                mask |= engine.before_answer[reader.phase]
        if matcher.owed > 0:
            ends = engine.eos | engine.mask(matcher.stop_ids) if matcher.stop_ids else engine.eos
            others = mask & ~ends
            if others.any():
                mask[:] = others

    @cached_property
    def _engine(self) -> _Engine:
        """First used by `_compile`, under its lock."""
        return _Engine(self._tokenizer, self._vocab_size)

    def _compile(self, key: GrammarKey) -> _CompiledGrammar | tuple[str, str]:
        """The grammar, or an error's code and cause."""
        if not self._tokenizer.eos_ids:
            return "invalid_value", "the model has no EOS token to end a constrained answer with"
        try:
            grammar = write_grammar(key, self._tokenizer.reply_format)
            limits = LLParserLimits(max_items_in_row=_MAX_ITEMS, verbose_errors=False)
            with self._engine_lock:
                vocabulary = self._engine.tokenizer
            build = partial(LLMatcher, vocabulary, grammar, log_level=0, limits=limits)
            return _CompiledGrammar(build)
        except (ValueError, RecursionError) as error:
            cause = _cause(str(error))
            if isinstance(error, LimitError):
                return "limit_exceeded", cause
            if _OUT_OF_FUEL.search(cause):
                return "limit_exceeded", "it is past llguidance's limit on a grammar's complexity"
            return "invalid_value", cause

    def _start(self, key: GrammarKey, field: str) -> _CompiledGrammar:
        cached = self._cache.pop(key, None)
        start = self._cache[key] = cached or self._compile(key)
        if cached is None:
            self._trim()
        if isinstance(start, tuple):
            raise RowError(start[0], f"`{field}` cannot be enforced: {start[1]}", field)
        return start

    def _trim(self) -> None:
        """Keeps the newest that fit, and always two: a row may need one with and without tools."""
        seconds, characters = 0.0, 0
        for count, (key, entry) in enumerate(reversed([*self._cache.items()]), 1):
            seconds += 0 if isinstance(entry, tuple) else entry.seconds
            characters += key.characters
            full = seconds > _CACHED_SECONDS or characters > _CACHED_CHARACTERS
            if count > (2 if full else _CACHED_GRAMMARS):
                del self._cache[key]


def _cause(error: str) -> str:
    cause = " ".join(_NOISE.sub("", error[:_MAX_ERROR]).split())
    cause = cause.encode(errors="backslashreplace").decode()
    if len(cause) > _MAX_CAUSE:  # it quotes a regex, and ends with what is wrong there
        cause = f"{cause[: _MAX_CAUSE // 2]} ... {cause[-_MAX_CAUSE // 2 :]}"
    return "no text can match it" if cause == "NoExtensionBias" else cause
