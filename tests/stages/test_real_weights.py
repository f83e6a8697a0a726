"""Published models in float32, through real clusters: greedy text equals transformers'."""

import pytest
import torch
import transformers

from tests import oracle
from tests.cluster import flags, read_rows
from tests.tiny_models import SMOL

pytestmark = pytest.mark.weights

NOTES = "The mill had 12 wheels,  3 of them idle. The river froze in January and thawed in March. "
QUESTIONS = [
    "Tell me a story about a lighthouse keeper.",
    "Explain how rain forms, step by step.",
    "Write a poem about the sea 🌊 and 東京.",
    "What is the capital of Italy?",
    NOTES * 4 + "When did the river thaw?",
]
MAX_TOKENS = 64
ROWS = [
    {"messages": [{"role": "user", "content": text}], "max_tokens": MAX_TOKENS, "temperature": 0}
    for text in QUESTIONS
]


def answers_of_transformers(model, rows):
    """As one batch, since a step's time goes into reading the weights."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(model, padding_side="left")
    prompts = tokenizer.apply_chat_template(
        [row["messages"] for row in rows],
        add_generation_prompt=True,
        padding=True,
        return_tensors="pt",
    )
    [most], mask = {row["max_tokens"] for row in rows}, prompts["attention_mask"]
    output = oracle.reference(model, torch.float32).generate(
        **prompts, max_new_tokens=most, do_sample=False
    )
    answers, end = [], tokenizer.eos_token_id
    for length, tokens in zip(
        mask.sum(1).tolist(), output[:, mask.shape[1] :].tolist(), strict=True
    ):
        count = tokens.index(end) + 1 if end in tokens else most
        answers.append((tokenizer.decode(tokens[:count], skip_special_tokens=True), length, count))
    return answers


@pytest.fixture(scope="module")
def expected():
    answers = answers_of_transformers(SMOL, ROWS)
    assert {count < MAX_TOKENS for _, _, count in answers} == {True, False}
    assert max(length for _, length, _ in answers) > 2 * 48
    return answers


def answers_in(rows):
    bodies = [row["response"]["body"] for row in rows]
    return [
        (
            body["choices"][0]["message"]["content"],
            body["usage"]["prompt_tokens"],
            body["usage"]["completion_tokens"],
        )
        for body in bodies
    ]


def test_in_chunks_through_separate_pools(sandbox):
    rows = [row | {"max_tokens": 16} for row in ROWS[2:]]
    options = flags(model=SMOL, prefill=1, decode=1, prefill_chunk=48, kv_cache_tokens=1024)
    sandbox.run("run", sandbox.write_rows("in.jsonl", rows), "-o", "out.jsonl", *options)
    answers = answers_of_transformers(SMOL, rows)
    assert {count < 16 for _, _, count in answers} == {True, False}
    assert answers_in(read_rows(sandbox.folder / "out.jsonl")) == answers


@pytest.mark.slow
@pytest.mark.parametrize("pools", ["--colocate", "--prefill 1 --decode 1"])
def test_with_chunks_and_a_pool_that_forces_preemption(sandbox, expected, pools):
    tight = "--prefill-chunk 48 --kv-cache-tokens 256 --kv-block-size 16"
    client = sandbox.up("--model", SMOL, *pools.split(), *tight.split()).client
    # Short answers teach decode to expect more of them, so it admits more than will fit.
    client.wait(client.submit([{"prompt": [504], "max_tokens": 2, "n": 128, "seed": 1}]))
    job = client.submit(ROWS)
    client.wait(job)
    rows = list(client.results(job))
    assert answers_in(rows) == expected
    assert max(client.explain(job, row["custom_id"])["attempts"] for row in rows) > 1


@pytest.mark.slow
@pytest.mark.parametrize(("prefill_tp", "decode_tp"), [(1, 2), (2, 3), (3, 1)])
def test_across_tensor_parallel_sizes(sandbox, expected, prefill_tp, decode_tp):
    options = flags(model=SMOL, prefill=1, decode=1, prefill_tp=prefill_tp, decode_tp=decode_tp)
    sandbox.run("run", sandbox.write_rows("in.jsonl", ROWS), "-o", "out.jsonl", *options)
    assert answers_in(read_rows(sandbox.folder / "out.jsonl")) == expected


@pytest.mark.slow
@pytest.mark.timeout(900)
def test_a_mixture_of_experts_through_separate_pools(sandbox):
    model, rows = (
        "ibm-granite/granite-3.1-1b-a400m-instruct",
        [x | {"max_tokens": 24} for x in ROWS[2:]],
    )
    options = flags(model=model, prefill=1, decode=1)
    sandbox.run("run", sandbox.write_rows("in.jsonl", rows), "-o", "out.jsonl", *options)
    assert answers_in(read_rows(sandbox.folder / "out.jsonl")) == answers_of_transformers(
        model, rows
    )
    oracle.reference.cache_clear()  # it holds 5 GB
