"""`run` and `check` with models that embed or score, in real processes."""

import csv
import json
import sys
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch

from jobs.store import JobStore
from splitbatch._tables import stored
from tests.cluster import read_rows
from tests.pooling_models import (
    NORMALIZE,
    TEXTS,
    Oracle,
    add_modules,
    assert_close,
    pooling,
    save_decoder,
)

EMBED = "--template", "{{ text }}", "--embed"
TOO_LONG = "town " * 100


def write_table(sandbox, texts):
    table = pa.table({"id": range(len(texts)), "text": texts})
    pq.write_table(table, sandbox.folder / "in.parquet")


def vectors(path):
    return pq.read_table(path)["embedding"].to_pylist()


def test_a_table_is_embedded_with_no_decode_worker_and_its_vectors_are_reused(sandbox, embedder):
    texts = [*TEXTS, TOO_LONG, None, TEXTS[0]]
    write_table(sandbox, texts)
    command = "run", "in.parquet", "-o", "out.parquet", "--model", embedder.folder, *EMBED
    first = sandbox.run(*command, "--prefill", 1, "--decode", 1, "--report", "r.json", status=3)
    assert json.loads((sandbox.folder / "r.json").read_text())["finish_reasons"] == {"stop": 5}
    assert "prefill-0 on cpu" in first.stderr and "decode" not in first.stderr
    assert "0 empty" in first.stderr and "rows/s" in first.stderr
    table = pq.read_table(sandbox.folder / "out.parquet")
    assert table.column_names == ["id", "text", "embedding", "prompt_tokens", "error"]
    assert table["embedding"].type == pa.list_(pa.float32(), 64)
    found = table["embedding"].to_pylist()
    assert_close(found[:4], torch.stack([embedder.mean_vector(text) for text in TEXTS]))
    assert found[4:] == [None, None, found[0]]
    codes = [error and error.partition(":")[0] for error in table["error"].to_pylist()]
    assert codes[3:] == [None, "context_length_exceeded", "invalid_value", None]

    [job] = sandbox.home.glob("jobs/batch_*")
    rows = JobStore(sandbox.home).results(job.name)  # as `results` and shards are written
    assert stored.answered(job / "table", rows).read_all().to_pylist() == table.to_pylist()

    write_table(sandbox, TEXTS[::-1])
    again = sandbox.run(*command)
    assert "kept 4 answers, with 0 rows to run" in again.stderr and "loading" not in again.stderr
    assert vectors(sandbox.folder / "out.parquet") == found[3::-1]


@pytest.mark.slow
def test_check_a_pilot_explain_and_other_formats(sandbox, embedder, tiny_model):
    write_table(sandbox, [*TEXTS, TOO_LONG])
    model = "--model", embedder.folder
    report = sandbox.run("check", "in.parquet", *model, *EMBED, "--json", status=3).json()
    tokens = sum(map(len, embedder.tokenizer(TEXTS).input_ids))
    assert (report["prompt_tokens"], report["over_context"]) == (tokens, 1)
    assert (report["max_model_len"], report["shared_prefix_share"]) == (80, 0)
    settings = "--set", "truncate_prompt_tokens=-1", "--set", "dimensions=8"
    report = sandbox.run("check", "in.parquet", *model, *EMBED, *settings, "--json").json()
    assert (report["prompt_tokens"], report["truncated_rows"]) == (tokens + 80, 1)

    run = "run", "in.parquet", "-o", "out.csv"
    assert "it can embed text" in sandbox.run(*run, *model, *EMBED[:2], status=2).stderr
    assert "it can generate" in sandbox.run(*run, "--model", tiny_model, *EMBED, status=2).stderr
    pilot = sandbox.run(*run, *model, *EMBED, *settings, "--limit", 2)
    assert "embedding: 8 numbers" in pilot.stderr and "at this pace" in pilot.stderr
    whole = sandbox.run(*run, *model, *EMBED, *settings)
    assert "kept 2 answers" in whole.stderr and "cut the prompt of 1 row" in whole.stderr
    with (sandbox.folder / "out.csv").open(encoding="utf-8-sig") as file:
        found = [json.loads(record["embedding"]) for record in csv.DictReader(file)]
    start = embedder.output(TOO_LONG, truncation=True, max_length=80).mean(0)[:8]
    assert_close(found[-1], start / start.norm())

    job = whole.stderr.partition("job batch_")[2].partition(":")[0]
    story = sandbox.run("explain", f"batch_{job}", "row-5").stdout
    assert "prompt, 80 tokens" in story and "its vector has 8 numbers" in story
    sandbox.run("results", f"batch_{job}", "-o", "out.jsonl")
    assert [row["embedding"] for row in read_rows(sandbox.folder / "out.jsonl")] == found


@pytest.mark.slow
def test_steps_of_many_sizes_do_not_grow_a_workers_memory(sandbox, embedder):
    script = f"""
import psutil
from model_runtime.step.batch import Batch
from tests.stages.pooling_rig import PoolingRig
runner, peaks = PoolingRig({str(embedder.folder)!r}).group.leader.runner, []
for tokens in range(1000, 1500):
    sizes = [50] * (tokens // 50) + [tokens % 50 + 1]
    runner.forward(Batch([5] * sum(sizes), sizes, chunk_sizes=sizes))
    peaks.append(psutil.Process().memory_info().rss)
print(peaks[-1] - peaks[50])
"""
    root = {"PYTHONPATH": Path(__file__).parents[2]}
    assert int(sandbox.run("-c", script, command=[sys.executable], env=root).stdout) < 30e6


@pytest.mark.slow
def test_shards_merge_though_one_has_no_vector(sandbox, embedder):
    write_table(sandbox, [None, None, *TEXTS[:2]])
    for index, status in enumerate((3, 0)):
        part = "-o", f"part-{index}.parquet", "--shard", f"{index}/2"
        sandbox.run("run", "in.parquet", *part, "--model", embedder.folder, *EMBED, status=status)
    sandbox.run("merge", "part-0.parquet", "part-1.parquet", "-o", "out.parquet")
    found = vectors(sandbox.folder / "out.parquet")
    assert found[:2] == [None, None]
    assert_close(found[2:], torch.stack([embedder.mean_vector(text) for text in TEXTS[:2]]))


@pytest.mark.slow
@pytest.mark.parametrize("is_encoder", [True, False])
def test_tensor_parallel_groups_embed_batch_rows(sandbox, embedder, tmp_path, is_encoder):
    if not is_encoder:
        folder = save_decoder(tmp_path / "qwen")
        embedder = Oracle(add_modules(folder, pooling("mean"), NORMALIZE))
    sandbox.write_rows("in.jsonl", [{"input": text} for text in TEXTS])
    options = "--model", embedder.folder, "--embed", "--tp", 3, "--prefill-chunk", 32
    sandbox.run("run", "in.jsonl", "-o", "out.jsonl", *options)
    rows = read_rows(sandbox.folder / "out.jsonl")
    found = [row["response"]["body"]["data"][0]["embedding"] for row in rows]
    assert_close(found, torch.stack([embedder.mean_vector(text) for text in TEXTS]))


@pytest.mark.slow
def test_a_reranker_that_generates_serves_both_through_separate_pools(sandbox, tmp_path):
    folder = save_decoder(tmp_path / "qwen", "Qwen3ForCausalLM")
    oracle = Oracle(folder, "AutoModelForCausalLM")
    yes, no = oracle.tokenizer.convert_tokens_to_ids(["yes", "no"])
    labels = "LogitScore", {"true_token_id": yes, "false_token_id": no}
    add_modules(folder, labels, model_type="CrossEncoder", activation_fn="torch.nn.Identity")
    rerank = {"query": "which?", "documents": TEXTS, "return_token_ids": True}
    prompt = {"prompt": [5, 6, 7], "max_tokens": 5, "temperature": 0, "return_token_ids": True}
    sandbox.write_rows("in.jsonl", [rerank, prompt, {"url": "/v1/embeddings", "input": "a"}])
    pools = "--prefill", 1, "--decode", 1
    sandbox.run("run", "in.jsonl", "-o", "out.jsonl", "--model", folder, *pools, status=3)
    ranked, text, refused = read_rows(sandbox.folder / "out.jsonl")
    for result in ranked["response"]["body"]["results"]:
        logits = oracle.model(torch.tensor([result["prompt_token_ids"]])).logits[0, -1]
        assert_close(result["relevance_score"], (logits[yes] - logits[no]).item(), 1e-4)
    expected = oracle.model.generate(torch.tensor([[5, 6, 7]]), max_new_tokens=5, do_sample=False)
    assert text["response"]["body"]["choices"][0]["token_ids"] == expected[0, 3:].tolist()
    assert (
        "generate text" in refused["error"]["message"]
        and "/v1/rerank" in refused["error"]["message"]
    )
