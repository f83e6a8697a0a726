"""The Responses API through the official client, whose types validate strictly."""

import json

import jsonschema
import openai
import pydantic
import pytest
from openai.types.responses import Response, ResponseStreamEvent

from jobs.validation.check import check
from protocol.config import Config
from tests.jobs.api.harness import POOL_TOKENS, jsonl, refusal, strict_openai
from tests.jobs.api.scripted import CALLS, IDS, LOGPROBS, TEXT, answering, choice, events
from tests.jobs.api.test_openai import SCHEMA, download, poll
from tests.jobs.api.test_streams import Ship

ASK = {"model": "any", "input": "name one thing"}
TOOLS = [{"type": "function", "name": name, "parameters": SCHEMA} for name in "fg"]
EVENT = pydantic.TypeAdapter(ResponseStreamEvent)


@pytest.fixture
def client(split):
    with strict_openai(split.url, split.key) as client:
        yield client


@pytest.mark.parametrize(
    ("answer", "status", "items"),
    [
        (choice(logprobs=LOGPROBS, ids=IDS), "completed", "message"),
        (choice(text=""), "completed", "message"),
        (choice(reasoning="Hm.", tool_calls=CALLS), "completed", "reasoning message call call"),
        (choice(text="", tool_calls=CALLS[:1]), "completed", "call"),
        (choice(reasoning="Hm.", finish_reason="length"), "incomplete", "reasoning message*"),
        (choice(text="", reasoning="Hm", finish_reason="length"), "incomplete", "reasoning*"),
        (
            choice(0, "", "length", reasoning="Hm", tool_calls=CALLS[:1]),
            "incomplete",
            "reasoning call",
        ),
    ],
)
def test_the_events_build_up_the_response(idle_api, answer, status, items):
    """A star marks an incomplete item."""
    with answering(idle_api, answer):
        found = events(idle_api.http.post("/v1/responses", json=ASK | {"stream": True}))
    stream = [EVENT.validate_python(event["data"], strict=True) for event in found]
    assert [(e.sequence_number, e.type) for e in stream] == [*enumerate(e["event"] for e in found)]
    first, second, *middle, last = stream
    assert (first.type, second.type) == ("response.created", "response.in_progress")
    begun, response = first.response, last.response
    assert (begun.status, begun.output, begun.usage) == ("in_progress", [], None)
    assert (last.type, response.status) == (f"response.{status}", status)
    assert (response.incomplete_details is None) == (status == "completed")
    names = [
        item.type.removeprefix("function_") + "*" * (item.status == "incomplete")
        for item in response.output
    ]
    assert names == items.split()
    assert response.output_text == answer.text
    for index, item in enumerate(response.output):
        added, *own, done = (event for event in middle if event.output_index == index)
        assert (added.item.status, done.item) == ("in_progress", item)
        assert {event.item_id for event in own} == {item.id}
        whole = item.arguments if item.type == "function_call" else item.content[0].text
        assert "".join(event.delta for event in own if event.type.endswith(".delta")) == whole


def test_the_clients_helpers_parse_answers_and_arguments(idle_api):
    responses = idle_api.openai.responses
    typed = {"text_format": Ship, "tools": [openai.pydantic_function_tool(Ship, name="ship")]}
    answer = choice(text='{"boxes": 9}', reasoning="Hm.", tool_calls=CALLS)
    with answering(idle_api, answer):
        parsed = responses.parse(**ASK, **typed)
    with answering(idle_api, answer), responses.stream(**ASK, **typed) as stream:
        snapshots = [event.snapshot for event in stream if hasattr(event, "snapshot")]
        streamed = stream.get_final_response()
    assert snapshots == [answer.text, *(call.arguments for call in CALLS)]
    for response in (parsed, streamed):
        assert response.output_parsed == Ship(boxes=9)
        assert [call.parsed_arguments.boxes for call in response.output[2:]] == [3, 4]


def test_a_response_has_usage_logprobs_and_ids_and_repeats_its_request(idle_api):
    settings = {
        "instructions": "Be brief.",
        "max_output_tokens": 9,
        "metadata": {"a": "b"},
        "parallel_tool_calls": False,
        "reasoning": {"effort": "low"},
        "temperature": 0.5,
        "text": {"format": {"type": "json_schema", "name": "thing", "schema": SCHEMA}},
        "tool_choice": {
            "type": "allowed_tools",
            "mode": "auto",
            "tools": [{"type": "function", "name": "g"}],
        },
        "tools": TOOLS,
        "top_logprobs": 1,
        "truncation": "auto",
    }
    with answering(idle_api, choice(logprobs=LOGPROBS, ids=IDS, reasoning_tokens=1)):
        body = idle_api.http.post("/v1/responses", json=ASK | settings).json()
    response = Response.model_validate(body, strict=True)
    assert (
        response.model_dump(include=settings.keys(), exclude_none=True, by_alias=True) == settings
    )
    [part], usage = response.output[0].content, response.usage
    assert (part.text, response.prompt_token_ids, response.token_ids) == (TEXT, [1, 2, 3], [7, 8])
    assert [(e.bytes, e.logprob, len(e.top_logprobs)) for e in part.logprobs] == [
        (list(e.token), e.logprob, len(e.top)) for e in LOGPROBS
    ]
    assert (usage.input_tokens, usage.output_tokens, usage.total_tokens) == (3, 2, 5)
    assert usage.input_tokens_details.cached_tokens == 1
    assert usage.output_tokens_details.reasoning_tokens == 1


def test_nothing_is_stored_and_the_client_is_told(idle_api):
    with pytest.raises(openai.BadRequestError) as caught:
        idle_api.openai.responses.create(**ASK, previous_response_id="resp_1", stream=True)
    assert caught.value.param == "previous_response_id"
    assert "not stored" in refusal(idle_api.http.get("/v1/responses/resp_1"), 404)["message"]


def test_a_batch_of_responses_runs_beside_chats(client, fussy_model, tmp_path):
    greedy = {"temperature": 0, "max_output_tokens": 6}
    broken = {"type": "json_schema", "name": "a", "schema": {"type": "array", "uniqueItems": True}}
    bodies = {
        "plain": greedy | {"metadata": {"row": "first"}},
        "twin": greedy | {"metadata": {"row": "second"}},
        "schema": {"text": {"format": {"type": "json_schema", "name": "a", "schema": SCHEMA}}},
        "named": {"tools": TOOLS, "tool_choice": {"type": "function", "name": "g"}},
        "cut": greedy | {"input": "the river " * 2000, "truncation": "auto"},
        "long": {"input": "the river " * 2000},
        "broken": {"text": {"format": broken}},
    }
    common = ASK | {"seed": 1, "parallel_tool_calls": False}
    rows = [
        {"custom_id": name, "method": "POST", "url": "/v1/responses", "body": common | body}
        for name, body in bodies.items()
    ]
    messages = [{"role": "user", "content": ASK["input"]}]
    (path := tmp_path / "rows").write_bytes(jsonl([*rows, {"messages": messages} | greedy]))
    file = client.files.create(file=path, purpose="batch")
    job = client.batches.create(
        input_file_id=file.id, endpoint="/v1/responses", completion_window="24h"
    )
    batch = poll(client, job.id, "completed")

    *output, chat = (row["response"]["body"] for row in download(client, batch.output_file_id))
    plain, twin, schema, named, cut = (Response.model_validate(b, strict=True) for b in output)
    assert plain.output_text == twin.output_text == chat["choices"][0]["message"]["content"]
    assert (plain.metadata, twin.metadata) == ({"row": "first"}, {"row": "second"})
    assert twin.usage.input_tokens_details.cached_tokens == twin.usage.input_tokens
    assert (plain.status, schema.status) == ("incomplete", "completed")
    jsonschema.validate(json.loads(schema.output_text), SCHEMA)
    [call] = named.output
    assert call.name == "g"
    jsonschema.validate(json.loads(call.arguments), SCHEMA)
    assert POOL_TOKENS / 2 < cut.usage.input_tokens < POOL_TOKENS

    errors = [row["error"] for row in download(client, batch.error_file_id)]
    assert [error["param"] for error in errors] == ["input", "text.format"]
    assert "response_format" not in errors[1]["message"]
    report = check(Config(model=str(fussy_model), kv_cache_tokens=POOL_TOKENS), path)
    assert [(p.param, p.message) for p in report.problems] == [
        (error["param"], error["message"]) for error in errors
    ]


def test_a_responses_output_goes_back_as_input(client):
    settings = {"model": "any", "tools": TOOLS, "parallel_tool_calls": False}
    settings["extra_body"] = {"seed": 1}
    turns = [{"role": "user", "content": "name one thing"}]
    first = client.responses.create(**settings, input=turns, tool_choice="required")
    [call] = first.output
    turns += [call, {"type": "function_call_output", "call_id": call.call_id, "output": "ok"}]
    second = client.responses.create(
        **settings, input=turns, tool_choice="none", max_output_tokens=2
    )
    assert second.usage.input_tokens > first.usage.input_tokens
    assert [item.type for item in second.output] == ["message"]
