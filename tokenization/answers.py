"""Turns a finished choice's tokens into its text, reasoning, tool calls and logprobs."""

import codecs
from typing import NamedTuple

from msgspec.structs import replace

from protocol.requests import (
    LOWEST_LOGPROB,
    Chat,
    Choice,
    FinishReason,
    Generation,
    Prompt,
    Request,
    Score,
    Text,
    TokenIds,
    TokenLogprob,
    Tokens,
    ToolCall,
)
from tokenization.replies.reader import Phase
from tokenization.replies.tool_calls import is_constrained
from tokenization.stop_rules import StopRules
from tokenization.tokenizer import Tokenizer
from tokenization.truncation import was_cut


class _Ending(NamedTuple):
    generated: int  # tokens, with the one that ended the choice
    text_tokens: int  # the same, without a stop token or EOS that is left out
    finish_reason: FinishReason
    stop_reason: str | int | None = None
    cut: int | None = None  # bytes of the answer that a stop string leaves


def build_choice(
    tokenizer: Tokenizer,
    request: Request,
    prompt_ids: list[int],
    max_tokens: int,
    index: int,
    generation: Generation,
    prompt_scores: list[Score] | None = None,
) -> Choice:
    """A pure function of the tokens. Any that follow the choice's end are dropped."""
    if request.sampling.echo and was_cut(tokenizer, request, prompt_ids):
        request = replace(request, prompt=Tokens(prompt_ids))  # so it echoes what was kept
    prompt = request.prompt
    ending = _find_ending(tokenizer, request, prompt_ids, max_tokens, generation.tokens)
    reply_format = tokenizer.reply_format
    reader = reply_format.reader(request, prompt_ids)
    answer, reasoning_tokens = reader.read(generation.tokens[: ending.text_tokens])
    text = _text(tokenizer, request, prompt_ids, answer[: ending.cut])

    reasoning, finish_reason = reader.reasoning(), ending.finish_reason
    calls: tuple[ToolCall, ...] = ()
    if isinstance(prompt, Chat) and prompt.tools:
        text, calls = reply_format.parse_calls(text, prompt)
        ends_in_thought = reader.phase is Phase.THOUGHT and finish_reason == "stop"
        if reply_format.calls_end_thoughts and ends_in_thought and not calls:
            reasoning, calls = reply_format.parse_calls(reasoning, prompt)
        # OpenAI says "stop" when the request named the function.
        if calls and finish_reason == "stop" and prompt.tool_name is None:
            finish_reason = "tool_calls"

    logprobs, unseen = None, 0
    if request.sampling.logprobs is not None:
        logprobs = _logprobs(tokenizer, generation.tokens[: ending.generated], generation.scores)
        if request.sampling.echo:
            first = TokenLogprob(tokenizer.token_bytes(prompt_ids[0]), None, [])
            logprobs[:0] = [first, *_logprobs(tokenizer, prompt_ids[1:], prompt_scores or [])]
            unseen = _unseen(tokenizer, prompt, prompt_ids)
    ids = None
    if request.sampling.return_token_ids:
        ids = _ids(request, prompt_ids, index, generation, ending.generated, prompt_scores or [])
    return Choice(
        index=index,
        text=text,
        finish_reason=finish_reason,
        completion_tokens=ending.generated,
        stop_reason=ending.stop_reason,
        reasoning=reasoning or None,
        tool_calls=calls,
        logprobs=logprobs,
        reasoning_tokens=reasoning_tokens,
        unseen=unseen,
        ids=ids,
    )


def _find_ending(
    tokenizer: Tokenizer,
    request: Request,
    prompt_ids: list[int],
    max_tokens: int,
    tokens: list[int],
) -> _Ending:
    rules = StopRules(tokenizer, request, prompt_ids, max_tokens)
    count = rules.push_all(tokens)
    last = tokens[count - 1] if count else None
    keep_stop = request.sampling.include_stop_str_in_output
    text_tokens = count - (last in rules.end_ids and not keep_stop)
    if (strings := rules.strings) is not None:
        if count > request.sampling.min_tokens:
            strings.flush()
        if strings.found is not None:
            cut = strings.cut + (len(strings.found.encode()) if keep_stop else 0)
            return _Ending(count, text_tokens, "stop", strings.found, cut)
    if last in rules.end_ids:
        asked = last in request.sampling.stop_token_ids
        return _Ending(count, text_tokens, "stop", last if asked else None)
    return _Ending(count, text_tokens, "length")


def _text(tokenizer: Tokenizer, request: Request, prompt_ids: list[int], answer: bytes) -> str:
    """What the answer adds to a decode of the whole sequence; with `echo`, after the prompt."""
    vocabulary = tokenizer.vocabulary
    if request.sampling.echo:
        prompt = request.prompt
        if isinstance(prompt, Text):
            return prompt.text + answer.decode(errors="replace")
        return (tokenizer.decode_bytes(prompt_ids) + answer).decode(errors="replace")
    if is_constrained(request):
        return answer.decode(errors="replace")
    if vocabulary.strips_first_space and not any(map(vocabulary.piece, prompt_ids)):
        answer = answer.removeprefix(b" ")
    if b"\x80" <= answer[:1] <= b"\xbf":
        # A prompt of token ids may end inside the character that the answer completes.
        tail = vocabulary.join(prompt_ids[-3:])
        _, whole = codecs.utf_8_decode(tail, "replace", False)
        answer = tail[whole:] + answer
    return answer.decode(errors="replace")


def _unseen(tokenizer: Tokenizer, prompt: Prompt, prompt_ids: list[int]) -> int:
    """Encoding may have put BOS and a space before the text."""
    spelled = b"".join(map(tokenizer.token_bytes, prompt_ids)).decode(errors="replace")
    return max(len(spelled) - len(tokenizer.render(prompt, 0)), 0)


def _logprobs(tokenizer: Tokenizer, tokens: list[int], scores: list[Score]) -> list[TokenLogprob]:
    spell = tokenizer.token_bytes
    return [
        TokenLogprob(
            spell(token),
            _finite(score.logprob),
            [(spell(other), _finite(logprob)) for other, logprob in score.top],
        )
        for token, score in zip(tokens, scores[: len(tokens)], strict=True)
    ]


def _ids(
    request: Request,
    prompt_ids: list[int],
    index: int,
    generation: Generation,
    generated: int,
    prompt_scores: list[Score],
) -> TokenIds:
    scores = generation.scores[:generated]
    if request.sampling.echo and request.sampling.logprobs is not None:
        scores = [Score(0.0, []), *prompt_scores, *scores]
    top = [[token for token, _ in score.top] for score in scores]
    return TokenIds([] if index else prompt_ids, generation.tokens[:generated], top)


def _finite(logprob: float) -> float:
    return min(logprob, 0.0) if logprob > LOWEST_LOGPROB else LOWEST_LOGPROB  # NaN compares false
