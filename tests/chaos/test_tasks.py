"""Responses, images and reranking: each row is answered once and in order, whatever is killed."""

import json
import os
import signal
import time

import pytest
import torch

from jobs.store import JobStore
from protocol.requests import Generation, Score
from splitbatch import Client
from tests.chaos.rig import Gates, install_plugin
from tests.cluster import flags, read_rows
from tests.pooling_models import Oracle, assert_close, save_encoder
from tests.vision_models import (
    data_url,
    image_logprob_error,
    image_request,
    image_row,
    picture,
    save_vision_model,
)

pytestmark = pytest.mark.slow


def run_through_kills(sandbox, rows, options, after_intake=lambda: None):
    """Kills the workers, the coordinator, and then the whole run, and gives the rows' bodies.

    Prefill takes a few steps a second and none during a kill, so the job cannot end meanwhile.
    """
    ids = [f"r{number}" for number in range(len(rows))]
    sandbox.write_rows("in.jsonl", [x | {"custom_id": n} for n, x in zip(ids, rows, strict=True)])
    install_plugin(sandbox)
    command = "run", "in.jsonl", "-o", "out.jsonl", "--plugin", "chaos:gate", *options
    gates, store = Gates(sandbox.folder), JobStore(sandbox.home)
    gates.close("prefill")
    run = sandbox.start(*command)
    run.wait_to_say(f"{len(rows)} rows")
    announced = json.loads(next(sandbox.home.glob("clusters/*.json")).read_text())
    with Client(announced["url"], announced["key"]) as client:
        job = client.jobs()[0]["id"]

        def advance():
            before = store.job(job).totals.done

            def has_advanced():
                gates.allow("prefill", 2)
                time.sleep(0.5)
                return store.job(job).totals.done > before

            run.wait_until(has_advanced, "more rows")

        advance()
        after_intake()
        for worker in client.workers():
            os.kill(worker["pids"][0], signal.SIGKILL)
        advance()
        run.service("coordinator").kill()
        advance()
    run.kill_all()
    assert 3 <= store.job(job).totals.done < len(rows)

    gates.open_all()
    assert "resuming with" in sandbox.run(*command).stderr
    output = read_rows(sandbox.folder / "out.jsonl")
    assert [row["custom_id"] for row in output] == ids
    return [row["response"]["body"] for row in output]


def test_responses_and_chats_with_images(sandbox, tmp_path):
    """The files that rows name are deleted early, so later answers come from the job's copies."""
    model, root = save_vision_model(tmp_path / "model", "qwen3_vl"), tmp_path / "media"
    root.mkdir()
    pages = [picture(40 + number, 50) for number in range(60)]
    sampled = {"temperature": 1, "ignore_eos": True, "return_token_ids": True}
    sampled["logit_bias"] = dict.fromkeys(range(360, 371), -100)

    def response(number, *parts):
        content = [*parts, {"type": "input_text", "text": f"page {number}"}]
        return sampled | {
            "url": "/v1/responses",
            "input": [{"role": "user", "content": content}],
            "max_output_tokens": 12,
            "include": ["message.output_text.logprobs"],
            "metadata": {"number": number},
        }

    rows = []
    for number, page in enumerate(pages):
        (root / f"{number}.png").write_bytes(page)
        source = f"{number}.png" if number % 2 else data_url(page)
        rows += [
            response(number, {"type": "input_image", "image_url": source}),
            image_row([source], "say", max_tokens=12, logprobs=True, **sampled),
            response(number),
        ]

    def delete_files():
        for path in root.iterdir():
            path.unlink()

    options = flags(prefill=1, decode=1, prefill_chunk=24, kv_cache_tokens=2048)
    options += flags(model=model, media_root=root)
    bodies = iter(run_through_kills(sandbox, rows, options, delete_files))

    def error(parts, tokens, logprobs):
        generation = Generation(tokens, [Score(each["logprob"], []) for each in logprobs])
        assert len(tokens) == 12
        return image_logprob_error(model, "qwen3_vl", image_request(*parts), generation)

    for number, page in enumerate(pages):
        with_image, [choice], without = next(bodies), next(bodies)["choices"], next(bodies)
        assert error([page, "say"], choice["token_ids"], choice["logprobs"]["content"]) < 1e-4
        for body, images in [(with_image, [page]), (without, [])]:
            assert (body["object"], body["metadata"]) == ("response", {"number": str(number)})
            logprobs = body["output"][0]["content"][0]["logprobs"]
            assert error([*images, f"page {number}"], body["token_ids"], logprobs) < 1e-4


def test_reranking(sandbox, tmp_path):
    """A row's documents take several steps, so a kill finds some of them scored."""
    model = save_encoder(tmp_path / "model", "BertForSequenceClassification", num_labels=1)
    documents = [f"{number} the river runs" for number in range(5)]
    rows = [{"query": f"which {number}", "documents": documents} for number in range(150)]
    bodies = run_through_kills(sandbox, rows, flags(model=model, prefill_chunk=32))
    oracle = Oracle(model, "AutoModelForSequenceClassification")
    for row, body in zip(rows, bodies, strict=True):
        expected = torch.cat([oracle.output([row["query"]], [x]) for x in documents]).sigmoid()
        order = [result["index"] for result in body["results"]]
        assert sorted(order) == [0, 1, 2, 3, 4]
        assert_close([result["relevance_score"] for result in body["results"]], expected[order])
        assert [x["document"]["text"] for x in body["results"]] == [documents[n] for n in order]
