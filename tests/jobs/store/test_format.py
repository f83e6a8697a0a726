"""What the stored formats leave unsaid. A change to it would alter the jobs already stored."""

from zlib import crc32

import msgspec
import pytest

from jobs.records import Payload
from jobs.store.database import FORMAT_VERSION, checksum
from jobs.work import Answer, Origin
from protocol.requests import Chat, Choice, Request, Sampling, Text, TokenIds, TokenLogprob

# A field at its default is not stored.
DEFAULTS = {
    Text: {"add_special_tokens": True, "images": ()},
    Chat: {
        "tools": None,
        "tool_choice": "auto",
        "tool_name": None,
        "parallel_tool_calls": True,
        "template_kwargs": None,
        "ending": "new",
        "images": (),
    },
    Sampling: {
        "seed": 0,
        "max_tokens": None,
        "min_tokens": 0,
        "temperature": 1.0,
        "top_p": 1.0,
        "top_k": 0,
        "min_p": 0.0,
        "presence_penalty": 0.0,
        "frequency_penalty": 0.0,
        "repetition_penalty": 1.0,
        "logit_bias": None,
        "stop": (),
        "stop_token_ids": (),
        "ignore_eos": False,
        "logprobs": None,
        "echo": False,
        "constraint": None,
        "skip_special_tokens": True,
        "include_stop_str_in_output": False,
        "share": 1.0,
        "truncate_prompt_tokens": None,
        "return_token_ids": False,
        "pooling": None,
    },
    Answer: {
        "choices": msgspec.NODEFAULT,  # a new, empty list
        "failure": None,
        "prompt_tokens": 0,
        "cached_tokens": 0,
        "kv_bytes": 0,
        "attempts": 1,
        "capped": False,
        "truncated": False,
        "origin": None,
    },
    Choice: {
        "stop_reason": None,
        "reasoning": None,
        "tool_calls": (),
        "logprobs": None,
        "reasoning_tokens": 0,
        "unseen": 0,
        "ids": None,
        "pooled": None,
    },
}
# An array does not name its fields.
ORDERS = {
    Payload: "requests n",
    Request: "prompt sampling submitted_at",
    Answer: "row choices failure prompt_tokens cached_tokens kv_bytes attempts capped truncated "
    "origin",
    Origin: "seed submitted_at",
    Choice: "index text finish_reason completion_tokens stop_reason reasoning tool_calls logprobs "
    "reasoning_tokens unseen ids pooled",
    TokenIds: "prompt generated top",
    TokenLogprob: "token logprob top",
}


@pytest.mark.parametrize("struct", DEFAULTS)
def test_defaults_are_those_of_format_version_1(struct):
    fields = msgspec.structs.fields(struct)
    assert FORMAT_VERSION == 2
    assert {field.name: field.default for field in fields if not field.required} == DEFAULTS[struct]


@pytest.mark.parametrize("struct", ORDERS)
def test_arrays_have_the_order_of_format_version_1(struct):
    assert struct.__struct_config__.array_like
    assert " ".join(struct.__struct_fields__) == ORDERS[struct]


def test_a_checksum_is_the_crc_of_the_shortest_messagepack():
    packed = b"\x95\x01\xcd\x01\x2c\xa2\xc3\xa9\xc0\xc4\x01a"
    assert checksum(1, 300, "é", None, b"a") == crc32(packed)
