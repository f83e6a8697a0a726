"""Multi-step decode: rounds change when work is scheduled, and no token."""

import json
from statistics import mean

import pytest
import transformers

from tests import oracle
from tests.cluster import flags, read_rows, texts
from tests.stages.rig import Rig, random_ids, request
from tests.stages.test_scheduling import mixed_requests
from tests.tiny_models import save_model

POLICIES = ["let-prefill-wait", "single-step-with-prefill"]


@pytest.fixture(scope="module")
def single(tiny_model):
    return Rig(tiny_model, prefix_sharing=False)


def watch(rig):
    """A list that gets a letter for each batch: Prefill, Mixed, Decode, or Advance."""
    letters, forward = [], rig.decode.runner.forward

    def spy(batch, images):
        kind = "PM"[batch.decodes > 0] if batch.chunk_sizes else "DA"[batch.advance]
        letters.append(kind)
        return forward(batch, images)

    rig.decode.runner.forward = spy
    return letters


@pytest.mark.parametrize("policy", POLICIES)
@pytest.mark.parametrize(("steps", "pool", "n"), [(2, 208, 1), (7, 320, 2), (40, 640, 1)])
def test_the_output_depends_on_neither_steps_nor_policy(tiny_model, single, policy, steps, pool, n):
    sizes = {"kv_cache_tokens": pool, "prefill_chunk": 37, "kv_block_size": 16, "max_sequences": 7}
    rig = Rig(tiny_model, decode_steps=steps, prefill_policy=policy, **sizes)
    letters, requests = watch(rig), mixed_requests(steps, 16)
    assert rig.run(requests, n) == single.run(requests, n)
    assert "A" in letters


def test_a_decode_group_runs_rounds_while_kv_arrives(tiny_model, single):
    rig = Rig(tiny_model, "split", decode_steps=8, kv_block_size=16, kv_cache_tokens=320)
    letters, requests = watch(rig), mixed_requests(0, 16)
    assert rig.run(requests, 2) == single.run(requests, 2)
    assert letters.count("A") > letters.count("D")


@pytest.mark.parametrize(
    ("policy", "expected"),
    [
        # The first prompt decodes from its round's second step on, and so does the other.
        ("let-prefill-wait", "PDAA MDAA MDAA DAAA"),
        ("single-step-with-prefill", "P P M DAAA DAAA DAAA D"),
    ],
)
def test_each_policy_orders_the_steps_as_documented(tiny_model, policy, expected):
    rig = Rig(tiny_model, decode_steps=4, prefill_policy=policy, prefill_chunk=16)
    letters = watch(rig)
    rows = [request(random_ids(16), max_tokens=40), request(random_ids(32), max_tokens=40)]
    rig.submit(0, rows[0])
    rig.submit(1, rows[1])
    rig.step_until(lambda: len(letters) == 16)
    assert "".join(letters) == expected.replace(" ", "")


@pytest.mark.parametrize(
    ("policy", "steps", "chunk"),
    [(POLICIES[0], 2, 1024), (POLICIES[0], 8, 2048), (POLICIES[1], 8, 512)],
)
def test_the_default_chunk_grows_where_prefill_waits(tiny_model, policy, steps, chunk):
    rig = Rig(tiny_model, decode_steps=steps, prefill_policy=policy)
    assert rig.prefill.runner.sizes.prefill_chunk == chunk


@pytest.mark.parametrize("policy", [POLICIES[0], pytest.param(POLICIES[1], marks=pytest.mark.slow)])
def test_rounds_chunks_and_cached_prefixes_work_together_at_tp_2(sandbox, tiny_model, policy):
    prompts = [random_ids(70, i % 2) + random_ids(3 + 5 * i) for i in range(8)]
    banned = dict.fromkeys([0, 1, 2, *range(360, 371)], -100)
    settings = {"temperature": 0, "logit_bias": banned}
    rows = [{"prompt": ids, "max_tokens": 9 + 3 * i, **settings} for i, ids in enumerate(prompts)]
    options = flags(
        model=tiny_model,
        tp=2,
        decode_steps=5,
        prefill_policy=policy,
        prefill_chunk=24,
        kv_cache_tokens=400,
        kv_block_size=16,
    )
    sandbox.run("run", sandbox.write_rows("in", rows), "-o", "out", "--report", "report", *options)
    tokenizer = transformers.AutoTokenizer.from_pretrained(tiny_model)
    wanted = [
        oracle.greedy(tiny_model, row["prompt"], row["max_tokens"], suppress_tokens=list(banned))
        for row in rows
    ]
    assert texts(read_rows(sandbox.folder / "out")) == tokenizer.batch_decode(wanted)
    assert json.loads((sandbox.folder / "report").read_text())["cached_tokens"] >= 6 * 64


def test_a_row_that_ends_at_the_context_stays_inside_it(tiny_model):
    rig = Rig(tiny_model, decode_steps=16, max_model_len=40, kv_block_size=16)
    prompts = [random_ids(37), random_ids(30), random_ids(4)]
    rows = [request(ids, max_tokens=40 - len(ids), logprobs=0) for ids in prompts]
    for ids, [choice] in zip(prompts, rig.run(rows), strict=True):
        assert len(choice.tokens) == 40 - len(ids)
        assert max(oracle.logprob_errors(tiny_model, ids, choice)) < 1e-3


def test_an_abort_within_a_round_frees_every_block_and_spares_the_others(tiny_model, single):
    rig = Rig(tiny_model, decode_steps=5, prefill_policy=POLICIES[0], kv_block_size=16)
    for steps in range(8):
        doomed = rig.submit("doomed", request(random_ids(30, steps), max_tokens=30))
        rig.submit("spared", spared := request(random_ids(14, steps)))
        for _ in range(steps):
            rig.step()
        rig.abort(doomed)
        rig.submit("later", later := request(random_ids(40, steps)))
        rig.step_until(lambda: not rig.tasks)
        got = [[rig.choices[name, 0].generation] for name in ("spared", "later")]
        assert got == single.run([spared, later])
        rig.run([])  # waits for every block


@pytest.mark.gpu
@pytest.mark.parametrize("policy", POLICIES)
def test_inputs_advance_under_cuda_graphs(tiny_model, policy):
    settings = {"dtype": "float32", "kv_cache_tokens": 4096, "max_sequences": 32}
    rig = Rig(tiny_model, device="cuda:0", decode_steps=6, prefill_policy=policy, **settings)
    letters, prompts = watch(rig), [random_ids(length) for length in range(20, 130, 10)]
    rows = [request(ids, max_tokens=len(ids) // 2, logprobs=0) for ids in prompts]
    for ids, [choice] in zip(prompts, rig.run(rows), strict=True):
        assert max(oracle.logprob_errors(tiny_model, ids, choice)) < 1e-3
    assert letters.count("A") > letters.count("D")


@pytest.mark.gpu
@pytest.mark.parametrize("steps", [1, 6])
def test_graphs_read_shared_prefixes_once(tiny_model, steps):
    settings = {"dtype": "float32", "kv_cache_tokens": 8192, "max_sequences": 48}
    rig = Rig(tiny_model, device="cuda:0", decode_steps=steps, **settings)
    graphs, tiled = rig.decode.runner._graphs, []
    load = graphs.load

    def watched_load(batch):
        launch = load(batch)
        tiled.append(launch is not None and launch.inputs.kv[0].tiles is not None)
        return launch

    graphs.load = watched_load
    prompts = [random_ids(600 + i // 20, i // 20) + random_ids(3 + i) for i in range(40)]
    rows = [request(ids, max_tokens=10 + i, logprobs=0) for i, ids in enumerate(prompts)]
    for ids, [choice] in zip(prompts, rig.run(rows), strict=True):
        assert max(oracle.logprob_errors(tiny_model, ids, choice)) < 1e-3
    assert any(tiled)
    assert not tiled[-1]


@pytest.mark.gpu
def test_a_graph_that_splits_uneven_rows_is_as_near_to_transformers_as_no_graph(tmp_path):
    model = save_model(tmp_path, max_position_embeddings=2048)
    settings = {"dtype": "bfloat16", "kv_dtype": "fp8", "kv_cache_tokens": 16384}
    prompts = [random_ids(1500 if i < 4 else 5 + i % 40, i) for i in range(110)]
    rows = [request(ids, max_tokens=40, logprobs=0, temperature=100) for ids in prompts]

    def error(rig):
        pairs = zip(prompts[:12], rig.run(rows), strict=False)
        return mean(x for ids, [own] in pairs for x in oracle.logprob_errors(model, ids, own))

    rig = Rig(model, device="cuda:0", max_sequences=128, prefix_sharing=False, **settings)
    graphs, split = rig.decode.runner._graphs, []
    load = graphs.load

    def watched_load(batch):
        launch = load(batch)
        split.append(launch is not None and bool(launch.inputs.kv[0].splits.merges.any()))
        return launch

    graphs.load = watched_load
    in_graphs = error(rig)
    assert any(split)
    graphs.load = lambda batch: None
    assert in_graphs < 1.5 * error(rig)
