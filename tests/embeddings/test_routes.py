"""The `openai` package, and vLLM's routes for scores, on real clusters."""

import io
import json

import httpx
import openai
import pytest
import torch
from openai.types import Batch, CreateEmbeddingResponse

from tests.cluster import wait_for
from tests.pooling_models import TEXTS, assert_close


def client_of(cluster):
    return openai.OpenAI(base_url=f"{cluster.url}/v1", api_key=cluster.key, max_retries=0)


@pytest.mark.parametrize("path", ["/v1/rerank", "/v2/rerank", "/rerank", "/score"])
def test_vllms_other_paths_lead_to_the_same_routes(cluster, path):
    body, key = {"query": "a", "queries": "a", "documents": ["b"]}, f"Bearer {cluster.key}"
    assert httpx.post(cluster.url + path, json=body).status_code == 401
    refused = httpx.post(cluster.url + path, json=body, headers={"Authorization": key}, timeout=180)
    assert "cannot score pairs" in refused.json()["error"]["message"]


def test_a_model_that_generates_says_so(cluster):
    with client_of(cluster) as client, pytest.raises(openai.BadRequestError) as refusal:
        client.embeddings.create(model="any", input="text")
    assert refusal.value.code == "unsupported_task"
    assert "cannot embed text; it can generate text" in refusal.value.message


@pytest.mark.slow
def test_the_openai_package_embeds_at_once_and_in_a_batch(sandbox, embedder):
    cluster = sandbox.up("--model", embedder.folder)
    assert [worker["role"] for worker in cluster.client.workers()] == ["prefill"]
    expected = torch.stack([embedder.mean_vector(text) for text in TEXTS])
    ids = embedder.tokenizer(TEXTS).input_ids
    with client_of(cluster) as client:
        # Unless it is told a format, the package asks for base64 and decodes it.
        for given, options in [(TEXTS, {}), (ids, {}), (TEXTS, {"encoding_format": "float"})]:
            reply = client.embeddings.create(model="any", input=given, **options)
            assert_close([item.embedding for item in reply.data], expected)
            assert [item.index for item in reply.data] == [0, 1, 2, 3]
            assert reply.usage.total_tokens == sum(map(len, ids))
        assert (
            len(client.embeddings.create(model="any", input=ids[0], dimensions=5).data[0].embedding)
            == 5
        )
        with pytest.raises(openai.BadRequestError, match="it can embed text"):
            client.chat.completions.create(model="any", messages=[{"role": "user", "content": "a"}])

        rows = [
            {"custom_id": str(n), "method": "POST", "url": "/v1/embeddings", "body": {"input": x}}
            for n, x in enumerate([TEXTS, "town " * 100, TEXTS[2]])
        ]
        content = io.BytesIO("\n".join(map(json.dumps, rows)).encode())
        file = client.files.create(file=("in.jsonl", content), purpose="batch")
        made = client.batches.create(
            input_file_id=file.id, endpoint="/v1/embeddings", completion_window="24h"
        )
        wait_for(lambda: client.batches.retrieve(made.id).status == "completed", "the batch")
        batch = Batch.model_validate_json(client.batches.with_raw_response.retrieve(made.id).text)
        lines = client.files.content(batch.output_file_id).text.splitlines()
        many, one = (
            CreateEmbeddingResponse.model_validate(
                json.loads(line)["response"]["body"], strict=True
            )
            for line in lines
        )
        assert_close([item.embedding for item in many.data], expected)
        assert_close(one.data[0].embedding, expected[2])
        failed = client.files.content(batch.error_file_id).json()
        assert (failed["custom_id"], failed["error"]["code"]) == ("1", "context_length_exceeded")
    with httpx.Client(
        base_url=cluster.url, headers={"Authorization": f"Bearer {cluster.key}"}
    ) as http:
        assert http.post("/tokenize", json={"prompt": TEXTS[0]}).json()["tokens"] == ids[0]
        assert http.post("/detokenize", json={"tokens": ids[0][1:-1]}).json()["prompt"] == TEXTS[0]


@pytest.mark.slow
def test_rerank_and_score(sandbox, reranker):
    cluster, documents = sandbox.up("--model", reranker.folder), TEXTS[:3]
    expected = torch.cat([reranker.output("which?", text) for text in documents]).sigmoid()
    with httpx.Client(
        base_url=cluster.url, headers={"Authorization": f"Bearer {cluster.key}"}
    ) as http:
        scored = http.post("/v1/score", json={"text_1": "which?", "text_2": documents}).json()
        assert_close([item["score"] for item in scored["data"]], expected)
        body = {"query": "which?", "documents": documents, "top_n": 2}
        results = http.post("/v1/rerank", json=body).json()["results"]
        assert [result["index"] for result in results] == expected.topk(2).indices.tolist()
        assert all(x["document"] == {"text": documents[x["index"]]} for x in results)
        refused = http.post("/v1/embeddings", json={"input": "text"})
        assert refused.status_code == 400 and "it can score pairs" in refused.text
