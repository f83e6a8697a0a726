import json
import re
from pathlib import Path

import pytest
from openai.types.chat.completion_create_params import CompletionCreateParamsBase as ChatParams
from openai.types.completion_create_params import CompletionCreateParamsBase as CompletionParams

from jobs.input.reader import RawRow
from jobs.validation import dialects
from jobs.validation.fields import IGNORED, REFUSED, ChatBody, CompletionBody
from jobs.validation.rows import RowParser
from protocol.requests import Constraint, Sampling, Text, Tokens
from tests.jobs.samples import chat, results, submit

TOOL = {"type": "function", "function": {"name": "look", "parameters": {"type": "object"}}}


def parse(value, number=1, seed=0):
    return RowParser("tiny", seed, 1234).parse(number, RawRow(1, value))


def request(value, **options):
    return parse(value, **options).payload.requests[0]


def test_defaults_are_openais():
    assert request({"prompt": "a", "seed": 3}).sampling == Sampling(seed=3, max_tokens=16)
    assert request(chat("a", seed=3)).sampling == Sampling(seed=3)
    assert request(chat("a")).submitted_at == 1234
    assert parse({"prompt": "a"}, number=4).custom_id == "row-4"


def test_every_setting_arrives():
    same = {
        "seed": -5,
        "max_tokens": 9,
        "min_tokens": 2,
        "temperature": 0.5,
        "top_p": 0.9,
        "top_k": 7,
        "min_p": 0.1,
        "presence_penalty": -1,
        "frequency_penalty": 2,
        "repetition_penalty": 1.2,
        "ignore_eos": True,
        "logprobs": 0,
        "echo": True,
        "skip_special_tokens": False,
        "include_stop_str_in_output": True,
    }
    row = {"prompt": "a", "logit_bias": {"12": -100}, "stop": "x", "stop_token_ids": [3], **same}
    expected = Sampling(logit_bias={12: -100}, stop=("x",), stop_token_ids=(3,), **same)
    assert request(row).sampling == expected


@pytest.mark.parametrize(
    ("settings", "name", "expected"),
    [
        ({"max_tokens": 5, "max_completion_tokens": 7}, "max_tokens", 7),
        ({"max_tokens": 10**18}, "max_tokens", 2**31 - 1),
        ({"logprobs": True}, "logprobs", 0),
        ({"logprobs": True, "top_logprobs": 3}, "logprobs", 3),
        ({"top_k": -1}, "top_k", 0),
        ({"top_p": 0}, "top_k", 1),
        ({"temperature": 1e-30}, "temperature", 0),
        ({"seed": 2**64 - 1}, "seed", -1),
        ({"stop": ["", "a"]}, "stop", ("a",)),
    ],
)
def test_settings_are_normalised(settings, name, expected):
    assert getattr(request(chat("a", **settings)).sampling, name) == expected


def test_loose_spellings_equal_the_strict_one():
    loose = chat(12, [{"type": "text", "text": "Hi"}], max_tokens=12.0, temperature="0", n=None)
    loose |= {"method": "post", "url": "chat/completions/"}
    assert parse(loose) == parse(chat("12", "Hi", max_tokens=12, temperature=0))


def test_lists_of_prompts():
    payload = parse({"prompt": ["a", [1, 2]], "n": 3}).payload
    assert [r.prompt for r in payload.requests] == [Text("a"), Tokens([1, 2])]
    assert payload.n == 3
    assert request({"prompt": [4, 5]}).prompt == Tokens([4, 5])


@pytest.mark.parametrize("n", [1, 3])
@pytest.mark.parametrize(
    "prompt", [[4, 5], [4.0, "5"], [[4], [5]], ["4"], [], [-1], [True], [1 << 40], 7, {"a": 1}]
)
def test_token_ids_are_read_alike_under_settings_that_were_seen_before(prompt, n):
    seasoned, fresh = RowParser("m", 0, 0), RowParser("m", 0, 0)
    assert seasoned.parse(1, RawRow(1, {"prompt": [9], "n": n, "echo": True})).payload
    row = RawRow(2, {"prompt": prompt, "n": n, "echo": True})
    assert seasoned.parse(2, row) == fresh.parse(2, row)


def test_unseeded_rows_differ_by_job_row_and_prompt():
    def seeds():
        rows = [parse({"prompt": ["a", "a"]}, n, seed) for n in (1, 2) for seed in (1, 2)]
        return [r.sampling.seed for row in rows for r in row.payload.requests]

    assert seeds() == seeds()
    assert len(set(seeds())) == 8


@pytest.mark.parametrize(
    ("param", "value", "kind", "source"),
    [
        ("response_format", {"type": "json_object"}, "json_schema", '{"type":"object"}'),
        (
            "response_format",
            {"type": "json_schema", "json_schema": {"name": "x", "schema": {"z": 1, "a": 2}}},
            "json_schema",
            '{"z":1,"a":2}',
        ),
        ("guided_json", '{"type": "integer"}', "json_schema", '{"type":"integer"}'),
        ("guided_regex", "a+", "regex", "a+"),
        ("guided_choice", ["y", "n"], "choice", '["y","n"]'),
        ("structured_outputs.choice", {"choice": ["y"], "regex": None}, "choice", '["y"]'),
    ],
)
def test_constraints(param, value, kind, source):
    row = chat("a", **{param.partition(".")[0]: value})
    assert request(row).sampling.constraint == Constraint(kind, source, param)


def test_tools_and_a_conversation_that_used_them():
    messages = [
        {"role": "developer", "content": "Be brief."},
        {"role": "assistant", "content": None, "tool_calls": [TOOL]},
        {"role": "tool", "content": "3", "tool_call_id": "c"},
    ]
    prompt = request({"messages": messages, "tools": [TOOL], "tool_choice": TOOL}).prompt
    assert [message["role"] for message in prompt.messages] == ["system", "assistant", "tool"]
    assert (prompt.tools, prompt.tool_choice, prompt.tool_name) == ([TOOL], "required", "look")


def test_a_function_message_may_have_null_content():
    message = {"role": "function", "name": "look", "content": None}
    assert request({"messages": [message]}).prompt.messages == [message]


def allowed(mode, *tools):
    return {"type": "allowed_tools", "allowed_tools": {"mode": mode, "tools": list(tools)}}


@pytest.mark.parametrize("mode", ["auto", "required"])
def test_allowed_tools_narrow_the_tools(mode):
    tools = [{"type": "function", "function": {"name": "other"}}, TOOL]
    choice = allowed(mode, {"type": "function", "function": {"name": "look"}})
    prompt = request(chat("a", tools=tools, tool_choice=choice)).prompt
    assert (prompt.tools, prompt.tool_choice, prompt.tool_name) == ([TOOL], mode, None)


@pytest.mark.parametrize(
    ("row", "code", "param"),
    [
        *(
            (chat("a", **{name: value}), "invalid_value", name)
            for name, value in [
                ("max_tokens", 0),
                ("max_tokens", 1.5),
                ("max_tokens", True),
                ("temperature", -1),
                ("temperature", float("nan")),
                ("top_p", "nan"),
                ("repetition_penalty", float("inf")),
                ("logit_bias", {"x": 1}),
                ("logit_bias", {"1": float("nan")}),
                ("top_logprobs", 2),
                ("messages", []),
                ("n", 0),
                ("tool_choice", "required"),
                ("guided_choice", []),
                ("response_format", {"type": "json_schema"}),
            ]
        ),
        *(
            (chat("a", tools=[TOOL], tool_choice=choice), "invalid_value", "tool_choice")
            for choice in [
                allowed("none", TOOL),
                allowed("required"),
                allowed("auto", {"function": {"name": "other"}}),
                {"type": "allowed_tools"},
            ]
        ),
        (chat("a", max_tokens=2, min_tokens=3), "invalid_value", "min_tokens"),
        (chat("a", guided_regex="a", guided_choice=["a"]), "invalid_value", "guided_choice"),
        (chat("a", None), "invalid_value", "messages[0].content"),
        (chat("a", [{"type": "image_url"}]), "invalid_value", "messages[0].content[0]"),
        (chat("a", [{"type": "video_url"}]), "unsupported_parameter", "messages[0].content[0]"),
        (chat("a", tools=[{"type": "web_search"}]), "unsupported_parameter", "tools[0]"),
        (
            chat("a", continue_final_message=True, add_generation_prompt=True),
            "invalid_value",
            "continue_final_message",
        ),
        (chat("a", thinking_token_budget=9), "unsupported_parameter", "thinking_token_budget"),
        (chat("a", n=4097), "limit_exceeded", "n"),
        (chat("a", best_of=4), "unsupported_parameter", "best_of"),
        (chat("a", echo=True), "unsupported_parameter", "echo"),
        (chat(["a"]), "invalid_value", "custom_id"),
        (chat("a") | {"url": "/v1/moderations"}, "invalid_url", "url"),
        (chat("a") | {"method": "GET"}, "invalid_value", "method"),
        (chat("a") | {"body": "text"}, "invalid_value", "body"),
        ({"prompt": "a", "suffix": "b"}, "unsupported_parameter", "suffix"),
        ({"prompt": ""}, "invalid_value", "prompt"),
        ({"prompt": [1, -1]}, "invalid_value", "prompt"),
        ({"prompt": ["a"] * 17, "n": 4096}, "limit_exceeded", "prompt"),
        ({"url": "/v1/completions", "body": {}}, "invalid_value", "prompt"),
        ({"question": "a"}, "invalid_value", None),
    ],
)
def test_a_bad_row_names_its_field(store, row, code, param):
    [result] = results(store, submit(store, json.dumps(row).encode()))
    assert (result["error"]["code"], result["error"]["param"]) == (code, param)


def test_one_warning_for_each_kind(store):
    rows = [chat(str(i), model="other", user="u", colour=1, echo=False) for i in range(3)]
    job = submit(store, [*rows, chat("x", model="tiny", **{"\x1b[2J": 1}) | {"seed": 1}])
    assert job.totals.failed == 0
    assert (job.other_models, job.ignored_fields) == (["other"], ["user"])
    assert job.unknown_fields == ["'\\x1b[2J'", "colour", "seed (outside body)"]
    assert len(job.warnings) == 2


@pytest.mark.parametrize("special", [False, True])
def test_add_special_tokens_is_a_choice_for_a_text_and_off_for_a_chat(special):
    assert request({"prompt": "a", "add_special_tokens": special}).prompt == Text("a", special)
    assert bool(parse(chat("a", add_special_tokens=special)).payload) is not special


@pytest.mark.parametrize(
    ("settings", "ending"),
    [
        ({"add_generation_prompt": True}, "new"),
        ({"add_generation_prompt": False}, "closed"),
        ({"continue_final_message": True}, "continued"),
        ({"continue_final_message": True, "add_generation_prompt": False}, "continued"),
    ],
)
def test_how_a_chat_ends(settings, ending):
    for tools in ([], [TOOL]):
        assert request(chat("a", tools=tools, **settings)).prompt.ending == ending


def test_every_field_of_the_openai_package_is_known():
    known = {*ChatBody.__struct_fields__, *CompletionBody.__struct_fields__, *IGNORED, *REFUSED}
    assert {*ChatParams.__annotations__, *CompletionParams.__annotations__} - known == set()


def test_a_refusal_names_what_works_instead():
    failure = parse({"prompt": "a", "prompt_logprobs": 0}).failure
    assert failure.message.endswith("not supported; use echo with logprobs, on /v1/completions")


def test_the_docs_list_every_field():
    page = (Path(__file__).parents[3] / "docs/reference/requests.md").read_text()
    fields = {*ChatBody.__struct_fields__, *CompletionBody.__struct_fields__, *IGNORED, *REFUSED}
    assert (fields | dialects.FIELDS) - set(re.findall(r"`(\w+)`", page)) == set()


def test_a_setting_at_its_default_is_not_stored():
    spelled_out = {"top_p": 1.0, "min_p": 0.0, "presence_penalty": 0, "repetition_penalty": 1.0}
    packed = parse(chat("a", **spelled_out)).packed
    assert packed == parse(chat("a")).packed
    assert b"top_p" not in packed and b"temperature" not in packed


def test_a_row_does_not_depend_on_the_rows_before_it():
    user = {"role": "user", "content": "a"}
    conversations = [
        [user],
        [user, {"role": "assistant", "content": "b"}],
        [user, {"role": "assistant", "content": "b", "tool_calls": None}],
        [{"role": "developer", "content": ["b"]}],
        [user, {"role": "assistant", "content": "b", "prefix": True}],
        [{"role": "nobody", "content": "a"}],
        [{"role": ["user"], "content": "a"}],
        [user | {"big": 2**70}],
        [user, 1],
        [],
        "a",
        None,
    ]
    prompts = [{"messages": one} for one in conversations]
    prompts += [{"prompt": one} for one in ("a", "b", "", [1], ["a", "b"], [], 1, None)]
    prompts += [{"messages": one, "prompt": "a"} for one in (None, [user], True)]
    prompts += [{"messages": [user], "prompt": None}, {"prompt": True}, {}]
    settings = [{}, {"n": 2}, {"n": 1}, {"n": True}, {"temperature": 0}, {"tools": [TOOL]}]
    settings += [{"seed": 2**70}, {"seed": 2**70 + 1}, {"top_p": float("nan")}, {"suffix": "x"}]
    settings += [{"add_special_tokens": False}, {"continue_final_message": True}]
    settings += [{"system": "s"}, {"system": "t"}, {"extra_body": {"n": 2}}]
    parser = RowParser("tiny", 0, 1234)
    bodies = [prompt | setting for setting in settings for prompt in prompts] * 2
    for number, body in enumerate(bodies, 1):
        for url in (None, "/v1/completions", "/v1/chat/completions"):
            wrapped = {"url": url, "body": body}
            bare = {"custom_id": number, "url": url} | body
            for row in (wrapped, wrapped | {"method": "GET"}, bare):
                alone = parse(json.loads(json.dumps(row)), number)
                assert parser.parse(number, RawRow(1, json.loads(json.dumps(row)))) == alone


def test_a_seed_of_minus_one_is_no_seed():
    seeds = [request(chat("a", seed=-1), number=number).sampling.seed for number in (1, 2)]
    assert seeds == [request(chat("a"), number=number).sampling.seed for number in (1, 2)]


@pytest.mark.parametrize("field", ["messages", "input"])
@pytest.mark.parametrize("key", ["image", "images", "image_url", "audio", "video"])
def test_media_beside_a_messages_content_fail_the_row(field, key):
    def row(value):
        url = "/v1/responses" if field == "input" else "/v1/chat/completions"
        return {"url": url, "body": {field: [{"role": "user", "content": "What?", key: value}]}}

    assert key in parse(row("cat.png")).failure.message
    assert parse(row(None)).payload
