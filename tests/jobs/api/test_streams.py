"""Streamed chats and completions, as the official client reads them."""

import json

import openai
import pydantic
import pytest
from openai.types import Completion
from openai.types.chat import ChatCompletionChunk

from protocol.errors import Failure
from tests.jobs.api.harness import strict_openai
from tests.jobs.api.scripted import CALLS, IDS, LOGPROBS, TEXT, answering, choice, events

CHAT = {"model": "any", "messages": [{"role": "user", "content": "hi"}]}
USAGE = {"stream_options": {"include_usage": True}}
CHOICES = (
    choice(0, logprobs=LOGPROBS, reasoning="Hm.", ids=IDS),
    choice(1, "", "tool_calls", logprobs=LOGPROBS, tool_calls=CALLS, ids=IDS),
    choice(2, "", "length", logprobs=LOGPROBS[:1], reasoning="Well", ids=IDS),
)


class Ship(pydantic.BaseModel):
    boxes: int


def chunks(api, path, body, kind, *choices):
    with answering(api, *choices):
        response = api.http.post(path, json=body | {"stream": True})
    *found, last = events(response)
    assert last == {"data": "[DONE]"}
    assert response.headers["X-Request-Id"] in found[0]["data"]["id"]
    return [kind.model_validate(event["data"], strict=True) for event in found]


@pytest.mark.parametrize("stream", [False, True])
def test_an_unknown_field_is_named_in_a_header(idle_api, stream):
    body = CHAT | {"stream": stream, "temprature": 0, "川\n": 1}
    with answering(idle_api, choice(0)):
        response = idle_api.http.post("/v1/chat/completions", json=body)
    assert "did you mean temperature" in json.loads(response.headers["X-Splitbatch-Warning"])


def test_the_clients_helper_rebuilds_every_choice(idle_api):
    with (
        answering(idle_api, *CHOICES),
        idle_api.openai.chat.completions.stream(**CHAT, **USAGE, n=3) as stream,
    ):
        done = [event.arguments for event in stream if event.type.endswith("arguments.done")]
    whole = stream.current_completion_snapshot
    assert done == [call.arguments for call in CALLS]
    assert [
        (c.message.content, getattr(c.message, "reasoning_content", None), c.finish_reason)
        for c in whole.choices
    ] == [(TEXT, "Hm.", "stop"), (None, None, "tool_calls"), ("", "Well", "length")]
    assert [len(c.logprobs.content) for c in whole.choices] == [2, 2, 1]
    assert len({call.id for call in whole.choices[1].message.tool_calls}) == 2
    assert (whole.usage.prompt_tokens, whole.usage.completion_tokens) == (3, 6)


def test_the_clients_helper_parses_answers_and_arguments(idle_api):
    typed = {"response_format": Ship, "tools": [openai.pydantic_function_tool(Ship, name="ship")]}
    with (
        answering(idle_api, choice(0, '{"boxes": 9}', "tool_calls", tool_calls=CALLS)),
        idle_api.openai.chat.completions.stream(**CHAT, **typed) as stream,
    ):
        message = stream.get_final_completion().choices[0].message
    assert message.parsed == Ship(boxes=9)
    assert [call.function.parsed_arguments.boxes for call in message.tool_calls] == [3, 4]


@pytest.mark.parametrize("options", [{}, USAGE], ids=["plain", "usage"])
def test_a_chats_chunks_have_openais_type_and_vllms_token_ids(idle_api, options):
    body = CHAT | options | {"n": 3}
    found = chunks(idle_api, "/v1/chat/completions", body, ChatCompletionChunk, *CHOICES)
    if options:
        last = found.pop()
        assert (last.choices, last.usage.total_tokens) == ([], 9)
    assert {(c.usage, "usage" in c.model_fields_set) for c in found} == {(None, bool(options))}
    assert [chunk.model_extra for chunk in found if chunk.model_extra] == [found[0].model_extra]
    assert found[0].prompt_token_ids == IDS.prompt
    for index in range(3):
        own = [c.choices[0] for c in found if c.choices[0].index == index]
        assert own[0].delta.role == "assistant"
        assert [piece for piece in own if piece.finish_reason] == [own[-1]]
        assert [t for piece in own for t in getattr(piece, "token_ids", [])] == IDS.generated


def test_a_completions_chunks_have_openais_type(idle_api):
    choices = choice(0, logprobs=LOGPROBS, ids=IDS), choice(1, "", "length", ids=IDS)
    body = {"prompt": "hi", "n": 2} | USAGE
    first, second, usage = chunks(idle_api, "/v1/completions", body, Completion, *choices)
    [one], [other] = first.choices, second.choices
    assert (one.text, one.logprobs.token_logprobs, one.token_ids) == (TEXT, [-0.5, -2], [7, 8])
    assert (other.index, other.finish_reason, other.prompt_token_ids) == (1, "length", [1, 2, 3])
    assert (first.usage, usage.choices, usage.usage.total_tokens) == (None, [], 7)


def test_a_failure_comes_before_the_stream_with_its_status(idle_api):
    create = idle_api.openai.chat.completions.create
    with pytest.raises(openai.BadRequestError) as caught:
        create(**CHAT, stream=True, temperature=-1)
    assert caught.value.param == "temperature"
    crash = answering(idle_api, Failure("worker_crashed", "it crashed its worker"))
    with crash, pytest.raises(openai.InternalServerError, match="crashed its worker"):
        create(**CHAT, stream=True)


@pytest.mark.filterwarnings("ignore:deprecated")  # the client says so of `completions`
def test_real_workers_stream_what_they_would_have_answered(split):
    settings = {"max_tokens": 6, "seed": 1, "n": 2}
    with strict_openai(split.url, split.key) as client:
        said = ["", ""]
        for chunk in client.chat.completions.create(**CHAT, **settings, stream=True):
            said[chunk.choices[0].index] += chunk.choices[0].delta.content or ""
        whole = client.chat.completions.create(**CHAT, **settings)
        assert said == [each.message.content for each in whole.choices]
        text = {"model": "any", "prompt": ["the river", "the town"]} | settings
        streamed = [chunk.choices[0] for chunk in client.completions.create(**text, stream=True)]
        assert streamed == client.completions.create(**text).choices
