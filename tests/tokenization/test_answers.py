import math
import random

import pytest
from transformers import AutoTokenizer

from protocol.requests import LOWEST_LOGPROB, Generation, Score, Text, Tokens, ToolCall
from tests.tokenization import styles
from tests.tokenization.rows import TOOLS, answer, chat, eos, row, spell
from tokenization.answers import build_choice
from tokenization.stop_rules import StopRules
from tokenization.tokenizer import Tokenizer


@pytest.mark.parametrize("style", [styles.llama_3, styles.llama_2])
def test_text_equals_a_decode_of_the_whole_sequence_wherever_it_is_split(style, tmp_path):
    ours, theirs = Tokenizer(style(tmp_path)), AutoTokenizer.from_pretrained(tmp_path)
    ids = ours.encode("one  two 🦜 日本語の川\n three")
    whole = theirs.decode(ids, skip_special_tokens=True)
    for split in range(1, len(ids)):
        before = ours.decode(ids[1:split]).rstrip("\ufffd")
        choice = answer(ours, row(Tokens(ids[:split])), [*ids[split:], eos(ours)])
        assert before + choice.text == whole


def test_any_tokens_give_transformers_text(tmp_path):
    ours, theirs = Tokenizer(styles.llama_3(tmp_path)), AutoTokenizer.from_pretrained(tmp_path)
    rng = random.Random(0)
    for _ in range(100):
        tokens = rng.choices(range(len(theirs) + 40), k=20)
        choice = answer(ours, row(ignore_eos=True), tokens, max_tokens=20)
        assert choice.text == theirs.decode(tokens, skip_special_tokens=True)


@pytest.mark.parametrize(
    ("stop", "text", "found"),
    [
        (("o thr",), " one tw", "o thr"),
        (("iv",), " one two three 🦜 r", "iv"),
        (("🦜",), " one two three ", "🦜"),
        (("🦆", "", "rivers"), " one two three 🦜 river", None),
        (("ee", "three"), " one two ", "three"),
        ((" ",), "", " "),
    ],
)
def test_text_is_cut_just_before_a_stop_string(tokenizer, stop, text, found):
    for prompt in (Text("one"), chat()):
        choice = answer(tokenizer, row(prompt, stop=stop), " one two three 🦜 river")
        assert (choice.text, choice.finish_reason, choice.stop_reason) == (text, "stop", found)


def test_a_stop_string_in_the_last_allowed_token_is_a_stop(qwen):
    assert answer(qwen, row(stop=("w",)), " river two", max_tokens=2).finish_reason == "stop"
    assert answer(qwen, row(stop=("w",)), " river two", max_tokens=1).finish_reason == "length"


def test_every_eos_id_stops_unless_ignored(llama_3):
    word = spell(llama_3, " two")
    assert len(llama_3.eos_ids) == 2
    for token in llama_3.eos_ids:
        first = answer(llama_3, row(), [token, *word])
        assert (first.text, first.finish_reason, first.completion_tokens) == ("", "stop", 1)
        ignored = answer(llama_3, row(ignore_eos=True), [token, *word, token], max_tokens=3)
        assert (ignored.text, ignored.finish_reason) == (" two", "length")


def test_a_stop_token_ends_the_choice_even_with_ignore_eos(qwen):
    (token,) = spell(qwen, " three")
    choice = answer(qwen, row(stop_token_ids=(token,), ignore_eos=True), " two three river")
    assert (choice.text, choice.stop_reason, choice.completion_tokens) == (" two", token, 2)


def test_the_stop_string_or_token_may_be_kept(qwen):
    (token,) = spell(qwen, " three")
    for stop, text in (
        ({"stop": ("o th",)}, " two th"),
        ({"stop_token_ids": (token,)}, " two three"),
    ):
        request = row(include_stop_str_in_output=True, **stop)
        assert answer(qwen, request, " two three river").text == text


@pytest.mark.parametrize("prompt", [Text("one"), chat()])
def test_special_tokens_may_be_kept_and_then_meet_stop_strings(qwen, prompt):
    says, kept = "one<|im_start|>two", {"skip_special_tokens": False}
    assert answer(qwen, row(prompt), says).text == "onetwo"
    assert answer(qwen, row(prompt, **kept), says).text == says
    assert answer(qwen, row(prompt, stop=("<|im_start|>",), **kept), says).text == "one"


@pytest.mark.parametrize(
    ("begun", "reasoning", "text"),
    [("<think>one", "two", "three"), ("<think>one</think>So", None, " two</think>three")],
)
def test_a_continued_message_goes_on_thinking_or_answering(qwen, begun, reasoning, text):
    choice = answer(qwen, row(chat(begun, ending="continued")), " two</think>three")
    assert (choice.reasoning, choice.text) == (reasoning, text)


def test_thinking_tokens_are_counted(tokenizer):
    thought, rest = spell(tokenizer, "<think>one two</think>"), spell(tokenizer, "\nthree")
    for tokens, count in ((thought + rest, len(thought)), (rest, 0)):
        assert answer(tokenizer, row(chat()), [*tokens, eos(tokenizer)]).reasoning_tokens == count


def test_an_echo_says_how_much_of_its_tokens_the_text_lacks(tokenizer):
    ids = tokenizer.encode("one two")
    for prompt in (Text("one two"), Tokens(ids), Tokens(ids[1:])):
        prompt_ids = tokenizer.encode_prompt(prompt, 0)
        scores = [Score(-1.0, [])] * len(prompt_ids)
        request = row(prompt, echo=True, logprobs=0)
        choice = build_choice(tokenizer, request, prompt_ids, 0, 0, Generation(), scores)
        spelled = b"".join(entry.token for entry in choice.logprobs).decode()
        assert spelled[choice.unseen :] == choice.text


def test_min_tokens_bans_end_tokens_and_disarms_stop_strings(qwen):
    rules = StopRules(qwen, row(min_tokens=2, stop_token_ids=(9,)), [1], 10)
    banned = []
    for _ in range(3):
        banned.append(set(rules.banned()))
        rules.push(5)
    assert banned == [{9, eos(qwen)}, {9, eos(qwen)}, set()]
    assert answer(qwen, row(min_tokens=2, stop=("two",)), " two" * 5).text == " two two "


@pytest.mark.parametrize("ignore_eos", [False, True])
def test_tokens_end_at_the_same_place_together_as_one_by_one(qwen, ignore_eos):
    rng, request = random.Random(0), row(stop_token_ids=(8, 9), ignore_eos=ignore_eos)
    for _ in range(500):
        tokens = rng.choices([*range(10), eos(qwen)], k=rng.randrange(8))
        max_tokens = rng.randrange(8)
        together, singly = (StopRules(qwen, request, [1], max_tokens) for _ in range(2))
        ends = [count for count, token in enumerate(tokens, 1) if singly.push(token)]
        assert together.push_all(tokens) == min(ends, default=len(tokens))


def test_logprobs_have_true_bytes_and_are_finite(tokenizer):
    tokens = spell(tokenizer, "🦜")
    values = [-1.5, -math.inf, math.nan, math.inf]
    scores = [Score(value, [(tokens[0], value)]) for value in values]
    choice = build_choice(tokenizer, row(logprobs=1), [5], 4, 3, Generation(tokens, scores))
    assert (choice.index, choice.text) == (3, "🦜")
    assert [entry.token for entry in choice.logprobs] == [b"\xf0", b"\x9f", b"\xa6", b"\x9c"]
    finite = [-1.5, LOWEST_LOGPROB, LOWEST_LOGPROB, 0.0]
    assert [entry.logprob for entry in choice.logprobs] == finite
    assert [entry.top for entry in choice.logprobs] == [[(b"\xf0", value)] for value in finite]


def test_echo_puts_the_prompt_and_its_scores_first(llama_3):
    ids = llama_3.encode(" two three")
    scores = [Score(-1.0, []), Score(-2.0, [])]
    request = row(Text(" two three"), echo=True, logprobs=0, stop=("two",))
    scored = build_choice(llama_3, request, ids, 0, 0, Generation(), scores)
    assert (scored.text, scored.finish_reason) == (" two three", "length")
    assert scored.completion_tokens == 0
    generation = Generation(spell(llama_3, " river"), [Score(-3.0, [])])
    choice = build_choice(llama_3, request, ids, 1, 0, generation, scores)
    assert choice.text == " two three river"
    assert choice.logprobs[:3] == scored.logprobs
    assert [(entry.token, entry.logprob) for entry in choice.logprobs] == [
        (b"<|begin_of_text|>", None),
        (b" two", -1.0),
        (b" three", -2.0),
        (b" river", -3.0),
    ]


@pytest.mark.parametrize(
    ("says", "reasoning", "text"),
    [
        ("<think>\none\ntwo.\n</think>\n\nthree\nriver", "one\ntwo.", "three"),
        ("\n<think>one</think>The end", "one", "The end"),
        ("<think>never closed\n", "never closed", ""),
        ("<think>\n\n</think>\n\nthree", None, "three"),
        ("one <think>two</think>", None, "one <think>two</think>"),
        ("<thin", None, "<thin"),
        (" \n", None, " "),
    ],
)
def test_thinking_is_split_off_and_stop_strings_spare_it(tokenizer, says, reasoning, text):
    choice = answer(tokenizer, row(chat(), stop=("\n",)), says)
    assert (choice.reasoning, choice.text) == (reasoning, text)


def test_a_template_may_open_the_thought(qwen):
    choice = answer(qwen, row(chat(template_kwargs={"open_thought": True})), "one</think>\n\ntwo")
    assert (choice.reasoning, choice.text) == ("one", "two")


def test_a_completion_keeps_its_thinking_as_text(qwen):
    assert answer(qwen, row(), "<think>one</think>two").text == "<think>one</think>two"


ARGUMENTS = '{"city": "</tool_call>; é", "days": 1e999}'
CALLS = (ToolCall("weather", ARGUMENTS), ToolCall("time", "{}"))
HERMES = (
    f'<tool_call>\n{{"name": "weather", "arguments": {ARGUMENTS}}}\n</tool_call>\n'
    '<tool_call>{"name": "time", "arguments": {}}</tool_call>'
)


def test_hermes_calls_follow_thinking_and_text(qwen):
    choice = answer(qwen, row(chat(tools=TOOLS)), f"<think>hm</think>\n\nOne moment.\n{HERMES}")
    assert (choice.reasoning, choice.text, choice.tool_calls) == ("hm", "One moment.", CALLS)
    assert choice.finish_reason == "tool_calls"
    single = answer(qwen, row(chat(tools=TOOLS, parallel_tool_calls=False)), HERMES)
    assert single.tool_calls == CALLS[:1]


def test_llama_3_calls(llama_3):
    says = (
        f'<|python_tag|>{{"name": "weather", "parameters": {ARGUMENTS}}}; '
        '{"name": "time", "parameters": {}}'
    )
    choice = answer(llama_3, row(chat(tools=TOOLS)), says)
    assert (choice.text, choice.tool_calls, choice.finish_reason) == ("", CALLS, "tool_calls")


def test_a_call_cut_off_by_length_stays_text(qwen):
    choice = answer(qwen, row(chat(tools=TOOLS)), HERMES, len(spell(qwen, HERMES)) - 2)
    assert (choice.tool_calls, choice.finish_reason) == (CALLS[:1], "length")
    assert choice.text.startswith('<tool_call>{"name"')


@pytest.mark.parametrize(
    "call",
    [
        '{"name": "other", "arguments": {}}',
        '{"name": "time", "arguments": 3}',
        '{"name": "time", "arguments": {"a": NaN}}',
        '{"name": "time", "arguments": {',
        '{"name": ["time"]}',
        '{"name": "time", "age": 3}',
        pytest.param("[" * 5000, id="deep"),
    ],
)
def test_what_is_not_a_call_stays_text(qwen, llama_3, call):
    for tokenizer, says in [(llama_3, call), (qwen, f"<tool_call>{call}</tool_call>")]:
        choice = answer(tokenizer, row(chat(tools=TOOLS)), says, max_tokens=9999)
        assert (choice.text, choice.tool_calls, choice.finish_reason) == (says, (), "stop")


def test_tool_choice_none_parses_nothing(qwen):
    assert answer(qwen, row(chat(tools=TOOLS, tool_choice="none")), HERMES).text == HERMES
