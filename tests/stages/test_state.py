"""Recurrent state through the stages: chunks, snapshots, forks, transfers and preemption."""

import random
from statistics import mean

import pytest
import torch

from model_runtime.cache.pool import memory_of
from tests import oracle
from tests.matrix import matrix
from tests.stages.rig import Rig, random_ids, request
from tests.stages.test_scheduling import MODES, mixed_requests
from tests.tiny_models import HYBRID, save_model

LONG = {"max_tokens": 60, "min_tokens": 60, "ignore_eos": False}


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    folders = {}

    def model(family="qwen3_5"):
        if family not in folders:
            folders[family] = save_model(tmp_path_factory.mktemp("model"), **HYBRID[family])
        return folders[family]

    return model


@pytest.fixture(scope="module")
def roomy(models):
    return Rig(models(), prefix_sharing=False, kv_cache_tokens=16384)


def poisoned(model, *arguments, **settings):
    """Pages pass between KV and state uncleared, so nothing may read what it has not written."""
    rig = Rig(model, *arguments, **{"kv_block_size": 16, "kv_cache_tokens": 16384} | settings)
    for node in rig.nodes:
        memory_of(node.runner.pools).fill_(255)  # NaN in every format
    return rig


def worst_error(model, rows, answers):
    return max(
        max(oracle.logprob_errors(model, row.prompt.ids, choice))
        for row, choices in zip(rows, answers, strict=True)
        for choice in choices
    )


def computed(rig):
    return rig.prefill.engine.load().prefill_tokens


@matrix(("qwen3_5", "split"), ("qwen3_5_moe", "colocated"), family=HYBRID, mode=MODES)
def test_preempted_rows_match_transformers(models, family, mode):
    rig = poisoned(models(family), mode, kv_cache_tokens=96, prefill_chunk=23)
    rig.decode.engine._decode._lengths._typical = 1  # as if it had seen only short answers
    prompts = [random_ids(length) for length in (35, 9, 1, 17, 2)]
    rows = [request(ids, logprobs=0, temperature=1, **LONG) for ids in prompts]
    answers = rig.run(rows)
    assert {len(choice.tokens) for [choice] in answers} == {60}
    assert worst_error(models(family), rows, answers) < 1e-3
    assert rig.counts["Preempted"] > 0


@matrix(("qwen3_next", 7), ("qwen3_5", 70), family=HYBRID, chunk=[1, 2, 7, 64, 70, 512])
def test_chunks_and_branches_that_end_anywhere_match_transformers(models, family, chunk):
    rig, stem = poisoned(models(family), prefill_chunk=chunk), random_ids(150)
    prompts = [[*stem[:end], 2, 5] for end in (150, 140, 70, 65, 64, 14, 140, 1)] + [stem[:70]]
    rows = [request(ids, max_tokens=3, logprobs=0) for ids in prompts]
    assert worst_error(models(family), rows, rig.run(rows)) < 1e-3
    assert computed(rig) < 200


@matrix(("flexible", 1), ("colocated", 2), mode=MODES, seed=range(4))
def test_a_tight_pool_choices_and_rounds_change_no_token(models, roomy, mode, seed):
    settings = [
        {"kv_cache_tokens": 208, "prefill_chunk": 37},
        {"kv_cache_tokens": 256, "prefill_chunk": 100, "decode_steps": 4},
        {"kv_cache_tokens": 640, "decode_steps": 20, "prefill_policy": "let-prefill-wait"},
        {"kv_cache_tokens": 2000, "decode_steps": 9, "prefill_policy": "let-prefill-wait"},
    ]
    rig = poisoned(models(), mode, max_sequences=7, **settings[seed])
    requests, n = mixed_requests(seed, 10), 1 + seed % 3
    assert rig.run(requests, n) == roomy.run(requests, n)


@pytest.mark.parametrize("mode", MODES)
def test_many_choices_of_the_longest_row_run_in_the_smallest_pool(models, roomy, mode):
    rig = poisoned(models(), mode, kv_cache_tokens=32)
    longest = rig.decode.engine.max_len
    assert longest >= 16
    rows = [request([*random_ids(longest - 5), i], max_tokens=4, temperature=1) for i in (5, 6)]
    assert rig.run(rows, n=4) == roomy.run(rows, n=4)


def test_choices_share_one_prefill_and_one_transfer(models):
    rig, row = poisoned(models(), "split"), request(random_ids(70), temperature=1, logprobs=0)
    [choices] = rig.run([row], n=9)
    kv, state = (pool.data[:, :, 0].nbytes for pool in rig.decode.runner.pools)
    assert (computed(rig), rig.counts["kv_bytes"]) == (70, 5 * kv + 2 * state)
    assert len({tuple(choice.tokens) for choice in choices}) == 9
    assert worst_error(models(), [row], [choices]) < 1e-3


@matrix(("split", 16, 16384), ("colocated", 64, 128), mode=MODES, block=[16, 64], pool=[128, 16384])
def test_a_prefix_is_computed_once_wherever_it_ends(models, roomy, mode, block, pool):
    rig = poisoned(models(), mode, kv_block_size=block, kv_cache_tokens=pool)
    rows = [request([*random_ids(45), 10 + i, 7, 8], max_tokens=4) for i in range(8)]
    assert rig.run(rows) == roomy.run(rows)
    assert [rig.choices[i, 0].seq_group.cached_tokens for i in range(8)] == [0] + [45] * 7
    assert computed(rig) == 45 + 8 * 3


def test_a_prefix_whose_rows_come_one_by_one_is_computed_twice(models, roomy):
    rig = poisoned(models())
    for row in [request([*random_ids(45), 10 + i, 7, 8], max_tokens=2) for i in range(4)]:
        assert rig.run([row]) == roomy.run([row])
    assert computed(rig) == 2 * 45 + 4 * 3
    rig.prefill.engine.cache.forget_all(-1)
    rig.run([row])
    assert rig.choices[0, 0].seq_group.cached_tokens == 0


@pytest.mark.parametrize("policy", ["single-step-with-prefill", "let-prefill-wait"])
def test_rows_that_run_on_after_their_end_spoil_no_other_state(models, roomy, policy):
    """Most rows stop early in a round, and the pool is so small that their pages go on at once."""
    settings = {"decode_steps": 16, "prefill_policy": policy, "kv_cache_tokens": 500}
    rig, stem = poisoned(models(), **settings), random_ids(37)
    stops = {"stop_token_ids": tuple(range(3, 90)), "max_tokens": 20, "temperature": 1}
    rows = [request([*stem, 10 + i], seed=i, **stops) for i in range(20)]
    answers = rig.run(rows)
    assert answers == roomy.run(rows)
    assert len({len(choice.tokens) for [choice] in answers}) > 4
    assert computed(rig) == 37 + 20


def test_a_prompt_is_scored_from_its_first_token_beside_a_snapshot(models):
    rig, ids = poisoned(models(), prefill_chunk=19), random_ids(50)
    rows = [request([*ids[:30], 5]), request([*ids[:30], 6]), request(ids, echo=True, logprobs=0)]
    rig.run(rows)
    ours = [score.logprob for score in rig.choices[2, 0].seq_group.prompt_scores]
    expected = oracle.logprobs(models(), ids)[range(49), ids[1:]]
    assert torch.allclose(torch.tensor(ours), expected, atol=1e-3)


@matrix(("split",), mode=MODES)
def test_an_abort_at_any_step_frees_every_slot_and_spares_the_others(models, roomy, mode):
    rig = poisoned(models(), mode, prefill_chunk=20, max_sequences=2)
    for steps in range(9):
        stem = random_ids(40, steps)  # a snapshot at a chunk's end, which the next chunk reads
        doomed = rig.submit("doomed", request([*stem, 7, 8], temperature=1), range(3))
        queued = rig.submit("queued", request([*stem[:25], 7, 8]))
        rig.submit("spared", spared := request([*stem, 9], max_tokens=3))
        for _ in range(steps):
            rig.step()
        for attempt in {doomed, queued} & rig.tasks.keys():
            rig.abort(attempt)
        rig.step_until(lambda: not rig.tasks)
        assert rig.choices["spared", 0].generation == roomy.run([spared])[0][0]
        rig.run([])  # waits for every page


@pytest.mark.gpu
@pytest.mark.parametrize("family", HYBRID)
@pytest.mark.parametrize(("mode", "fp8"), [("colocated", False), ("split", True)])
def test_on_a_gpu_with_snapshots_choices_rounds_and_preemption(tmp_path, family, mode, fp8):
    """In bf16 against transformers in bf16, and in FP8 against the CPU's emulation of it.

    The number of rows keeps changing, so most graphs replay with padding.
    """
    sizes = {"head_dim": 256, "linear_key_head_dim": 128, "linear_value_head_dim": 128}
    model = save_model(tmp_path, **HYBRID[family] | sizes)
    settings = {"max_sequences": 32, "prefill_chunk": 150, "decode_steps": 4, "dtype": "bfloat16"}
    settings |= {"quantization": "fp8", "kv_dtype": "fp8"} if fp8 else {}
    chance, stem = random.Random(0), random_ids(200)
    prompts = [stem[: chance.choice([0, 21, 64, 200])] + random_ids(1 + 7 * i) for i in range(12)]
    lengths = [{"max_tokens": n, "min_tokens": n, "ignore_eos": False} for n in (60, 25, 41)]
    rows = [
        request(ids, logprobs=0, temperature=1, **lengths[i % 3]) for i, ids in enumerate(prompts)
    ]

    def errors(answers):
        pairs = [(ids, x) for ids, choices in zip(prompts, answers, strict=True) for x in choices]
        return [error for pair in pairs for error in oracle.logprob_errors(model, *pair)]

    rig = poisoned(model, mode, "cuda:0", kv_transport="zmq", **settings)
    for number, row in enumerate(rows):
        rig.submit(number, row, range(2))
    decode = rig.decode.engine._decode
    for tokens in (100, 300, 500):  # a page holds so much KV here that no row would outgrow it
        rig.step_until(lambda n=tokens: decode.generated_tokens > n and decode._running)
        decode._preempt_youngest()
    rig.step_until(lambda: not rig.tasks and not any(node.blocks_in_use for node in rig.nodes))
    ours = [[rig.choices[number, n].generation for n in range(2)] for number in range(len(rows))]
    if fp8:
        theirs = poisoned(model, **settings).run(rows)
    else:
        theirs = [
            [oracle.scored(model, ids, choice.tokens, torch.bfloat16) for choice in choices]
            for ids, choices in zip(prompts, ours, strict=True)
        ]
    assert mean(errors(ours)) < 1.25 * mean(errors(theirs)) + 1e-4
    assert rig.counts["Preempted"] >= 3
    assert any(choice.seq_group.cached_tokens for choice in rig.choices.values())
