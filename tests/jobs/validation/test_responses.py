"""A response's row gives the very request that its chat does."""

import copy
import json

import pytest

from jobs.input.reader import RawRow
from jobs.validation.responses.items import chat_messages
from jobs.validation.responses.request import is_response
from jobs.validation.rows import RowParser

USER = {"role": "user", "content": "Hi"}
SCHEMA = {"type": "object", "properties": {"schema": {"type": "string"}}}
F, G = ({"type": "function", "name": name, "parameters": SCHEMA} for name in "fg")
TOOLS = [{"type": "function", "function": {"name": name, "parameters": SCHEMA}} for name in "fg"]


def parse(fields, parser=None, url="/v1/responses"):
    row = copy.deepcopy({"url": url, "body": fields})
    return (parser or RowParser("tiny", 0, 0)).parse(1, RawRow(1, row))


def said(role, *texts, kind="input_text"):
    return {"type": "message", "role": role, "content": [{"type": kind, "text": t} for t in texts]}


def thought(text):
    return {"type": "reasoning", "id": "rs_1", "summary": [], "content": [{"text": text}]}


def call(call_id):
    return {"type": "function_call", "call_id": call_id, "name": "f", "arguments": "{}"}


def result(call_id, output="ok"):
    return {"type": "function_call_output", "call_id": call_id, "output": output}


def calling(*ids, **fields):
    function = {"name": "f", "arguments": "{}"}
    calls = [{"id": each, "type": "function", "function": function} for each in ids]
    return {"role": "assistant", "tool_calls": calls, **fields}


def tool(call_id, content="ok"):
    return {"role": "tool", "tool_call_id": call_id, "content": content}


def system(text):
    return {"role": "system", "content": text}


@pytest.mark.parametrize(
    ("items", "messages"),
    [
        ([USER], [USER]),
        ([said("user", "a", "b")], [{"role": "user", "content": "a\nb"}]),
        (
            [said("developer", "a"), system("b"), USER, system("c")],
            [system("a\nb"), USER, system("c")],
        ),
        (
            [USER, thought("Hm."), said("assistant", "Yes", kind="output_text"), USER],
            [USER, {"role": "assistant", "content": "Yes", "reasoning_content": "Hm."}, USER],
        ),
        (
            [USER, thought("Cut"), USER],
            [USER, {"role": "assistant", "content": "", "reasoning_content": "Cut"}, USER],
        ),
        (
            [USER, thought("Hm."), said("assistant", "So"), call("a"), call("b"), result("b")],
            [USER, calling("a", "b", content="So", reasoning_content="Hm."), tool("b")],
        ),
        (
            [call("a"), said("assistant", "So"), thought("Hm."), call("b"), result("a")],
            [calling("a", "b", content="So", reasoning_content="Hm."), tool("a")],
        ),
        (
            [call("a"), result("a", [{"type": "input_text", "text": "1"}]), call("b")],
            [calling("a"), tool("a", "1"), calling("b")],
        ),
        (
            [{"type": "reasoning", "summary": [{"text": "a"}, {"text": "b"}]}, call("a")],
            [calling("a", content="", reasoning_content="a\nb")],
        ),
        ([USER, {"type": "reasoning", "summary": [], "encrypted_content": "x"}], [USER]),
        (
            [{"role": "assistant", "content": [{"type": "refusal", "refusal": "No"}]}],
            [{"role": "assistant", "content": "No"}],
        ),
    ],
)
def test_items_become_messages(items, messages):
    ours, chat = parse({"input": items}), parse({"messages": messages}, url=None)
    assert ours.payload == chat.payload and chat.payload


def test_an_image_becomes_a_chats_image_part():
    image = {"type": "input_image", "image_url": "data:,", "detail": "low", "file_id": None}
    [message] = chat_messages(None, [{"role": "user", "content": [image]}])
    part = {"type": "image_url", "image_url": {"url": "data:,", "detail": "low"}}
    assert message["content"] == [part]


@pytest.mark.parametrize(
    ("theirs", "ours"),
    [
        ({"instructions": "a"}, {"messages": [system("a"), USER]}),
        ({"instructions": "a", "input": [system("b"), USER]}, {"messages": [system("a\nb"), USER]}),
        ({"system": "a"}, {"messages": [system("a"), USER]}),
        ({"instructions": None, "text": {"format": None}, "previous_response_id": None}, {}),
        ({"background": False, "text": {"format": {"type": "text"}, "verbosity": "medium"}}, {}),
        ({"max_output_tokens": 5, "top_p": 0.5}, {"max_tokens": 5, "top_p": 0.5}),
        ({"seed": 3, "extra_body": {"stop": "a"}}, {"seed": 3, "stop": "a"}),
        ({"enable_thinking": False}, {"enable_thinking": False}),
        ({"reasoning": {"effort": "low", "summary": "auto"}}, {"reasoning_effort": "low"}),
        ({"include": ["reasoning.encrypted_content"]}, {}),
        ({"include": ["message.output_text.logprobs"]}, {"logprobs": True}),
        ({"top_logprobs": 2}, {"logprobs": True, "top_logprobs": 2}),
        ({"truncation": "auto"}, {"truncate_prompt_tokens": -1}),
        (
            {"text": {"format": {"type": "json_object"}}},
            {"response_format": {"type": "json_object"}},
        ),
        (
            {"text": {"format": {"type": "json_schema", "name": "a", "schema": SCHEMA}}},
            {"response_format": {"type": "json_schema", "json_schema": {"schema": SCHEMA}}},
        ),
        (
            {"tools": [F | {"strict": None}, TOOLS[1]], "parallel_tool_calls": False},
            {"tools": TOOLS, "parallel_tool_calls": False},
        ),
        (
            {"tools": [F, G], "tool_choice": {"type": "function", "name": "g"}},
            {"tools": TOOLS, "tool_choice": TOOLS[1]},
        ),
        (
            {
                "tools": [F, G],
                "tool_choice": {"type": "allowed_tools", "mode": "required", "tools": [G]},
            },
            {"tools": TOOLS[1:], "tool_choice": "required"},
        ),
    ],
)
def test_fields_become_a_chats(theirs, ours):
    parser = RowParser("tiny", 0, 0)
    chat = parse({"messages": [USER]} | ours, url=None)
    for _ in range(2):  # the second time, its settings are remembered
        assert parse({"input": "Hi"} | theirs, parser).payload == chat.payload
    assert chat.payload and not parser.unknown_fields


@pytest.mark.parametrize(
    ("fields", "param", "named"),
    [
        ({"previous_response_id": "resp_1"}, "previous_response_id", "nothing is stored"),
        ({"conversation": {"id": "c"}}, "conversation", "nothing is stored"),
        ({"prompt": {"id": "p"}, "input": None}, "prompt", "nothing is stored"),
        ({"extra_body": {"background": True}}, "background", "nothing is stored"),
        ({"input": [{"id": "msg_1"}]}, "input[0]", "item_reference"),
        ({"input": [USER, {"type": "web_search_call"}]}, "input[1]", "web_search_call"),
        ({"input": [said("user", "", kind="input_file")]}, "input[0].content[0]", "input_file"),
        (
            {"input": [USER | {"content": [{"type": "input_image", "file_id": "f"}]}]},
            "input[0].content[0].file_id",
            "file_id",
        ),
        ({"tools": [F, {"type": "web_search"}]}, "tools[1]", "web_search"),
        ({"tool_choice": {"type": "file_search"}}, "tool_choice", "file_search"),
        ({"n": 2}, "n", "n=2"),
        ({"messages": [USER]}, "messages", "/v1/responses"),
        ({"text": {"verbosity": "low"}}, "text.verbosity", "low"),
        ({"bad_words": ["a"]}, "bad_words", "bad_words"),
    ],
)
def test_what_cannot_be_done_is_refused_by_name(fields, param, named):
    failure = parse({"input": "Hi"} | fields).failure
    assert (failure.code, failure.param) == ("unsupported_parameter", param)
    assert named in failure.message


@pytest.mark.parametrize(
    ("fields", "param"),
    [
        *(({"input": value}, "input") for value in (None, "", [], 5, ["a"])),
        ({"input": [{"role": "tool", "content": "a"}]}, "input[0].role"),
        ({"input": [{"role": "user"}]}, "input[0].content"),
        ({"input": [calling("a", content="")]}, "input[0].tool_calls"),
        ({"input": [call("a") | {"arguments": {}}]}, "input[0].arguments"),
        ({"input": [call("a"), result("b")]}, "input[1].call_id"),
        ({"instructions": ["a"]}, "instructions"),
        ({"max_output_tokens": 0}, "max_output_tokens"),
        ({"temperature": "warm"}, "temperature"),
        ({"reasoning": "low"}, "reasoning"),
        ({"reasoning": {"effort": "some"}}, "reasoning.effort"),
        ({"reasoning": {"effort": "low"}, "reasoning_effort": "high"}, "reasoning.effort"),
        ({"text": {"format": {"type": "yaml"}}}, "text.format.type"),
        ({"text": {"format": {"type": "json_schema"}}}, "text.format.schema"),
        ({"text": {"format": {"type": "text", "schema": SCHEMA}}}, "text.format"),
        ({"include": ["logprobs"]}, "include"),
        ({"tools": [{"type": "function"}]}, "tools[0]"),
        ({"tools": [F | {"parameters": []}]}, "tools[0].parameters"),
        ({"tools": [F], "tool_choice": {"type": "function", "name": "g"}}, "tool_choice"),
        ({"tool_choice": "required"}, "tool_choice"),
    ],
)
def test_a_bad_value_is_named_as_the_user_wrote_it(fields, param):
    failure = parse({"input": "Hi"} | fields).failure
    assert (failure.code, failure.param) == ("invalid_value", param)
    assert failure.message.startswith(param)


def test_ignored_and_unknown_fields_are_listed():
    parser = RowParser("tiny", 0, 0)
    fields = {"store": True, "metadata": {"a": "b"}, "reasoning": {"summary": "auto", "efort": 1}}
    assert parse({"input": "Hi", "instruction": "a"} | fields, parser).payload
    assert parser.ignored_fields == {"store", "reasoning.summary"}
    assert parser.unknown_fields == {
        "instruction (did you mean instructions?)",
        "reasoning.efort (did you mean reasoning.effort?)",
    }


@pytest.mark.parametrize(
    "row",
    [
        {"url": "https://api.openai.com/v1/responses", "input": "Hi"},
        {"input": [USER]},
        {"custom_id": "a", "input": "Hi", "max_output_tokens": 5},
        {"body": {"input": "Hi", "instructions": ""}},
    ],
)
def test_a_response_is_known_by_its_url_or_its_fields(row):
    parsed = RowParser("tiny", 0, 0).parse(1, RawRow(1, row))
    assert parsed.payload.requests[0].prompt.messages == [USER]
    assert isinstance(parsed.form, bytes)


def test_a_data_sets_columns_are_not_taken_for_a_response():
    row = {"input": "2+2", "reasoning": "Two and two.", "text": "4"}
    assert not is_response(row, row)


def test_the_settings_that_are_repeated_are_those_that_were_used():
    parser = RowParser("tiny", 0, 0, {"temperature": 0.6, "top_p": 0.9})
    form = json.loads(parse({"input": "Hi", "top_p": "0.5", "metadata": {"n": 1}}, parser).form)
    assert (form["temperature"], form["top_p"], form["metadata"]) == (0.6, 0.5, {"n": "1"})


def test_a_last_message_marked_as_a_prefix_is_continued():
    begun = {"role": "assistant", "content": "It is", "prefix": True}
    assert parse({"input": [USER, begun]}).payload.requests[0].prompt.ending == "continued"
