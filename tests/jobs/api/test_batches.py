import json
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from http.client import HTTPConnection

import openai
import pytest
from prometheus_client.parser import text_string_to_metric_families

from jobs.progress import JobProgress, WorkerStatus
from splitbatch import ClientError
from tests.cluster import completions, wait_for
from tests.jobs.api.harness import KEY, jsonl, refusal
from tests.jobs.samples import prompt_of

WORKER = WorkerStatus(
    id="decode-0",
    role="decode",
    state="ready",
    tp=1,
    pids=(1,),
    kv_blocks_total=9,
    kv_blocks_in_use=4,
    max_len=288,
    generated_tokens=70,
)


def create(api, content, **options):
    file = api.openai.files.create(file=content, purpose="batch")
    return api.openai.batches.create(
        input_file_id=file.id, endpoint="/v1/completions", completion_window="24h", **options
    )


def test_a_batch_goes_through_openais_statuses(api):
    batch = create(api, jsonl(completions(3)), metadata={"night": "1"})
    assert (batch.status, batch.metadata) == ("validating", {"night": "1"})
    assert set(openai.types.Batch.model_fields) <= batch.model_fields_set
    wait_for(lambda: batch.id in api.progress.notices(1).jobs, "word for the coordinator")

    api.answer(batch.id, limit=1)
    api.progress.publish_job(batch.id, JobProgress(decoding=2, tokens_per_second=5.0))
    batch = api.openai.batches.retrieve(batch.id)
    assert (batch.status, batch.output_file_id, batch.completed_at) == ("in_progress", None, None)
    assert batch.request_counts.to_dict() == {"total": 3, "completed": 1, "failed": 0}
    assert (batch.progress["decoding"], batch.progress["tokens_per_second"]) == (2, 5.0)

    api.answer(batch.id)
    batch = api.openai.batches.retrieve(batch.id)
    assert (batch.status, batch.error_file_id, batch.errors) == ("completed", None, None)
    assert batch.created_at <= batch.in_progress_at <= batch.finalizing_at <= batch.completed_at
    assert (batch.usage.total_tokens, batch.progress["decoding"]) == (21, 0)
    assert api.openai.batches.cancel(batch.id) == batch


def test_an_unusable_file_fails_its_batch(api):
    job = create(api, b"id,prompt\n1,hello\n").id
    api.client.wait(job)
    batch = api.openai.batches.retrieve(job)
    assert (batch.status, batch.output_file_id) == ("failed", None)
    assert "CSV" in batch.errors.data[0].message
    api.client.retry(job)
    assert api.client.wait(job)["status"] == "failed"


def test_batches_are_paged_newest_first(api):
    ids = [api.client.submit(completions(1)) for _ in range(5)]
    page = api.openai.batches.list(limit=2)
    assert (len(page.data), page.has_more) == (2, True)
    assert [batch.id for batch in page] == ids[::-1]
    assert not api.openai.batches.list(limit=5).has_more


def test_cancel_retry_and_delete_each_tell_the_coordinator(api):
    def announced():
        return wait_for(lambda: api.progress.notices(1).jobs)

    job = api.client.submit(completions(3))
    assert announced() == [job]
    with pytest.raises(ClientError, match="still in_progress"):
        api.client.retry(job)
    assert (api.client.cancel(job)["status"], announced()) == ("cancelling", [job])
    api.answer(job, limit=0)
    assert (api.client.retry(job)["status"], announced()) == ("in_progress", [job])
    api.client.delete(job)
    assert (api.stored(), announced()) == ([], [job])


def test_retry_leaves_a_fully_answered_job_alone(api):
    job = api.client.submit(completions(2))
    api.answer(job)
    batch = api.client.wait(job)
    assert api.client.retry(job) == api.client.status(job) == batch


def test_a_cluster_does_not_reopen_or_cancel_anothers_job(start_api):
    up, run = start_api(), start_api(owner="run-1")
    job = run.client.submit(completions(1))
    assert up.client.status(job)["owner"] == "run-1"
    for call in (up.client.cancel, up.client.retry):
        with pytest.raises(ClientError, match="splitbatch run"):
            call(job)


def test_a_completion_is_an_unlisted_urgent_job_that_leaves_nothing(api):
    def pending():
        return next(api.store.jobs(urgent=True), None)

    body = json.dumps({"prompt": "two\nlines"}, indent=2)
    with ThreadPoolExecutor() as pool:
        for code, status in (
            (None, 200),
            ("context_length_exceeded", 400),
            ("worker_crashed", 500),
            ("server_error", 500),
        ):
            response = pool.submit(api.http.post, "/v1/completions", content=body)
            job = wait_for(pending)
            assert job.spec.urgent and not api.client.jobs()
            with api.claim(job.id) as claim:
                assert prompt_of(claim.take(1)[0]).text == "two\nlines"
            api.answer(job.id, fail={1} if code else (), code=code)
            assert (response.result().status_code, api.stored()) == (status, [])
            resent = response.result().headers.get("x-should-retry") != "false"
            assert resent == (code != "worker_crashed")

    with closing(HTTPConnection("127.0.0.1", api.port)) as impatient:
        impatient.request("POST", "/v1/completions", body, {"Authorization": f"Bearer {KEY}"})
        wait_for(pending)
    wait_for(lambda: not api.stored(), "the abandoned request to be dropped")


def test_workers_and_metrics_show_what_the_coordinator_published(api):
    job = api.client.submit([*completions(5), {"prompt": 7}])
    api.answer(job, limit=2)
    api.progress.publish_job(job, JobProgress(queued=1, decoding=2), 600)
    api.progress.publish_workers([WORKER], 600)
    assert api.client.workers()[0]["kv_blocks_in_use"] == 4
    assert api.client.workers()[0]["max_model_len"] == 288
    [model] = api.openai.models.list()
    assert (model.id, model.max_model_len) == (api.config.model, 288)
    assert api.openai.models.retrieve(model.id) == model

    families = text_string_to_metric_families(api.http.get("/metrics").text)
    values = {(s.name, *s.labels.values()): s.value for f in families for s in f.samples}
    expected = {
        ("splitbatch_redis_up",): 1,
        ("splitbatch_jobs", "in_progress"): 1,
        ("splitbatch_jobs", "failed"): 0,
        ("splitbatch_rows", "decoding"): 2,
        ("splitbatch_rows", "completed"): 2,
        ("splitbatch_row_errors", "invalid_value"): 1,
        ("splitbatch_job_tokens", "prompt"): 10,
        ("splitbatch_workers", "decode", "ready"): 1,
        ("splitbatch_kv_blocks_in_use", "decode-0"): 4,
        ("splitbatch_generated_tokens_total", "decode-0"): 70,
    }
    assert {name: values[name] for name in expected} == expected


BATCH = {"input_file_id": "file-1", "endpoint": "/v1/completions"}
CHAT = {"messages": [{"role": "user", "content": "hi"}]}


@pytest.mark.parametrize(
    ("path", "body", "status", "param"),
    [
        ("/v1/batches", {"endpoint": "/v1/completions"}, 400, "input_file_id"),
        ("/v1/batches", BATCH | {"endpoint": "/v1/moderations"}, 400, "endpoint"),
        ("/v1/batches", BATCH | {"metadata": {"a": "x" * 513}}, 400, "metadata"),
        ("/v1/batches", BATCH, 404, None),
        ("/v1/batches", BATCH | {"input_file_id": "../key"}, 404, None),
        ("/v1/batches", [], 400, None),
        ("/v1/batches?limit=0", None, 400, "limit"),
        ("/v1/batches/batch_1", None, 404, None),
        ("/v1/batches/%2E%2E", None, 404, None),
        ("/v1/batches/a%00b", None, 404, None),
        ("/v1/files?order=sideways", None, 400, "order"),
        ("/v1/files/%2E%2E/content", None, 404, None),
        ("/v1/files/file-..-output/content", None, 404, None),
        ("/v1/models/gpt-4o", None, 404, "model"),
        ("/v1/moderations", {}, 404, None),
        ("/tokenize", None, 405, None),
        ("/v1/chat/completions", CHAT | {"stream": "yes"}, 400, "stream"),
        ("/v1/completions", {"stream": True, "stream_options": 1}, 400, "stream_options"),
        ("/v1/chat/completions", CHAT | {"temperature": -1}, 400, "temperature"),
        ("/v1/completions", CHAT, 400, "messages"),
        ("/splitbatch/jobs/batch_1?wait=nan", None, 400, "wait"),
        ("/splitbatch/jobs/batch_1/explain", None, 400, "custom_id"),
        ("/splitbatch/jobs/batch_1/results", None, 404, None),
        ("/splitbatch/apply", {"name": "f", "pool": "all"}, 400, "pool"),
        ("/splitbatch/apply", {"name": "f"}, 503, None),
    ],
)
def test_a_bad_request_gets_openais_error_body(idle_api, path, body, status, param):
    response = idle_api.http.request("GET" if body is None else "POST", path, json=body)
    assert refusal(response, status)["param"] == param


@pytest.mark.parametrize(
    "path", ["/v1/batches", "/v1/completions", "/tokenize", "/detokenize", "/splitbatch/apply"]
)
def test_a_json_body_is_checked_and_bounded(idle_api, path):
    deep = b'{"prompt": ' + b"[" * 40_000 + b"]" * 40_000 + b"}"
    for body in (b"", b'{"a": ', b'{"prompt": "\xff"}', b'{"prompt": "\\ud800"}', deep):
        refusal(idle_api.http.post(path, content=body), 400)
    endless = iter(lambda: b" " * (1 << 20), None)
    assert "limit" in refusal(idle_api.http.post(path, content=endless), 413)["message"]
