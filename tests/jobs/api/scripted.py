"""Answers that a tiny model would never give, from a thread in the coordinator's place."""

import json
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

from jobs.work import Answer
from protocol.errors import Failure
from protocol.requests import Choice, TokenIds, TokenLogprob, ToolCall
from tests.cluster import wait_for

TEXT = "Oslo 🦜\u2028\n\ndata: [DONE]\n\n"
LOGPROBS = [TokenLogprob(b"Oslo", -0.5, [(b"Oslo", -0.5)]), TokenLogprob(b"\xf0", -2.0, [])]
CALLS = ToolCall("ship", '{"boxes":3}'), ToolCall("ship", '{"boxes":4}')
IDS = TokenIds([1, 2, 3], [7, 8], [])


def choice(index=0, text=TEXT, finish_reason="stop", **fields):
    return Choice(
        index=index, text=text, finish_reason=finish_reason, completion_tokens=2, **fields
    )


@contextmanager
def answering(api, *outcome):
    """The one request that is sent meanwhile gets these choices, or this failure."""

    def jobs():
        return [path.name for path in api.stored() if path.name.startswith("batch_")]

    def answer():
        wait_for(jobs, "a request")
        with api.claim(*jobs()) as claim:
            if isinstance(outcome[0], Failure):
                claim.commit([Answer(1, failure=outcome[0])])
            else:
                claim.commit([Answer(1, [list(outcome)], prompt_tokens=3, cached_tokens=1)])

    with ThreadPoolExecutor(1) as thread:
        done = thread.submit(answer)
        yield
        done.result()


def events(response):
    """Each event's fields. Its data is parsed, unless it is the closing mark."""
    assert response.headers["Content-Type"].startswith("text/event-stream"), response.text
    assert response.text.endswith("\n\n")
    blocks = response.text.split("\n\n")[:-1]
    found = [dict(line.split(": ", 1) for line in block.splitlines()) for block in blocks]
    return [e if e["data"] == "[DONE]" else e | {"data": json.loads(e["data"])} for e in found]
