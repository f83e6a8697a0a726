"""transformers' code under the schedulers, and through the command."""

import json
from statistics import mean

import pytest
import torch
import transformers

from model_runtime.kernels import triton_kernels
from tests import oracle
from tests.cluster import flags, read_rows
from tests.model_runtime.fallback.models import save, settings_for
from tests.splitbatch.cli.in_process import Commands
from tests.stages.rig import Rig, random_ids, request
from tests.stages.test_tensor_parallel import worst_error_of_each_pair
from tests.tiny_models import save_model

LONG = {"max_position_embeddings": 512}


def errors_of(model, prompts, choices):
    pairs = zip(prompts, choices, strict=True)
    return [error for pair in pairs for error in oracle.logprob_errors(model, *pair)]


def test_through_separate_pools_with_shared_prefixes_rounds_and_preemption(tmp_path):
    model = save(tmp_path, "cohere2")
    tight = {"kv_cache_tokens": 128, "kv_block_size": 16, "prefill_chunk": 24, "decode_steps": 3}
    rig = Rig(model, "split", **settings_for(model, **tight))
    rig.decode.engine._decode._lengths._typical = 1
    prompts = [[*random_ids(30)[:length], length] for length in (27, 20, 3, 9, 2, 5)]
    long = {"max_tokens": 64, "min_tokens": 64, "ignore_eos": False}
    choices = [x for [x] in rig.run([request(ids, logprobs=0, **long) for ids in prompts])]
    assert max(errors_of(model, prompts, choices)) < 1e-4
    assert rig.counts["Preempted"] and rig.counts["kv_bytes"]


def test_random_weights_are_those_of_our_own_code(tmp_path):
    model, row = save_model(tmp_path), request(random_ids(30), logprobs=0, max_tokens=4)
    [[ours]] = Rig(model, weights="random", kv_cache_tokens=256).run([row])
    [[theirs]] = Rig(model, **settings_for(model, weights="random")).run([row])
    assert theirs.tokens == ours.tokens
    assert [x.logprob for x in theirs.scores] == pytest.approx([x.logprob for x in ours.scores])


def test_check_asks_a_child_process_once(tmp_path, monkeypatch):
    model, command = save(tmp_path / "model", "gpt2"), Commands(tmp_path / "home")
    status, said = command("check", "--model", model)
    assert status == 0 and "model code: transformers' GPT2LMHeadModel" in said
    assert "note: we have no code for the model_type gpt2" in said
    monkeypatch.delattr("model_specs.fallback._in_child")
    needs = json.loads(command("check", "--model", model, "--json")[1])["model"]
    reference = oracle.reference(model, torch.float32)
    assert (needs["code"], needs["weight_bytes"]) == (
        "transformers",
        4 * reference.num_parameters(),
    )


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["qwen3", "deepseek_v3", "granite_swa"])
def test_triton_kernels_take_what_the_modules_give(tmp_path, kind):
    if torch.cuda.is_available():
        pytest.skip("one process cannot both interpret and compile kernels")
    model, prompts = save(tmp_path, kind), [random_ids(5), random_ids(19)]
    rig = Rig(model, **settings_for(model))
    rig.decode.runner.model.use_kernels(triton_kernels())
    choices = [x for [x] in rig.run([request(ids, logprobs=0, max_tokens=2) for ids in prompts])]
    assert max(errors_of(model, prompts, choices)) < 1e-4


@pytest.mark.slow
def test_between_pools_of_unequal_tp(sandbox, tmp_path):
    model = save(tmp_path / "model", "starcoder2", vocab_size=371, **LONG)
    assert worst_error_of_each_pair(sandbox, model, [3], [2])[3, 2] < 1e-4


@pytest.mark.slow
@pytest.mark.parametrize(("kind", "words"), [("bloom", "ALiBi"), ("roberta", "logits differ")])
def test_a_refusal_ends_the_command_with_status_2(sandbox, tmp_path, kind, words):
    """One comes before any worker starts, and the other from a worker."""
    rows = sandbox.write_rows("in.jsonl", [{"prompt": "the river"}])
    options = flags(model=save(tmp_path / "model", kind), prefill=1, decode=1)
    assert words in sandbox.run("run", rows, "-o", "out.jsonl", *options, status=2).stderr


@pytest.mark.slow
@pytest.mark.weights
def test_distilgpt2_gives_the_text_of_transformers_through_separate_pools(sandbox):
    model = "distilbert/distilgpt2"
    texts = ["The lighthouse keeper", "Rain forms when", "The mill had 12 wheels. " * 12 + "It"]
    rows = [{"prompt": text, "max_tokens": 32, "temperature": 0} for text in texts]
    options = flags(model=model, prefill=1, decode=1, prefill_chunk=48)
    sandbox.run("run", sandbox.write_rows("in.jsonl", rows), "-o", "out.jsonl", *options)
    tokenizer = transformers.AutoTokenizer.from_pretrained(model)
    answers = [oracle.greedy(model, tokenizer.encode(text), 32) for text in texts]
    bodies = [row["response"]["body"] for row in read_rows(sandbox.folder / "out.jsonl")]
    expected = tokenizer.batch_decode(answers, skip_special_tokens=True)
    assert [body["choices"][0]["text"] for body in bodies] == expected


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("kind", ["llama", "qwen3", "gpt2", "granite_swa", "deepseek_v3"])
def test_on_a_gpu_with_graphs(tmp_path, kind, dtype):
    model = save(tmp_path, kind, **LONG)
    settings = settings_for(model, dtype=dtype, kv_cache_tokens=8192, max_sequences=16)
    rig = Rig(model, device="cuda:0", decode_steps=3, **settings)
    prompts = [random_ids(20) + random_ids(1 + 25 * n, n) for n in range(12)]
    rows = [request(ids, logprobs=0, temperature=1, max_tokens=40) for ids in prompts]
    ours = [choice for [choice] in rig.run(rows)]
    errors = errors_of(model, prompts, ours)
    if dtype == "float32":
        assert max(errors) < 1e-3
    else:
        pairs = zip(prompts, ours, strict=True)
        theirs = [oracle.scored(model, ids, x.tokens, torch.bfloat16) for ids, x in pairs]
        assert mean(errors) < 1.5 * mean(errors_of(model, prompts, theirs))
    # Experts wait for their routing, unless they are in bf16 on Hopper.
    can_group = dtype == "bfloat16" and torch.cuda.get_device_capability() == (9, 0)
    assert rig.decode.runner._graphs is not None or (kind == "deepseek_v3" and not can_group)
