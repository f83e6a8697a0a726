"""What the stages do for a model so small that the host could hold its GPU back."""

from itertools import pairwise

import pytest

from decode_workers import running
from model_runtime.cache import pool
from model_specs.sizes import step_sizes
from tests import oracle
from tests.matrix import matrix
from tests.stages.rig import Rig, random_ids, request
from tests.stages.test_scheduling import MODES, mixed_requests
from tests.tiny_models import HYBRID, WINDOWED, save_model

SIZES = {"kv_block_size": 16, "kv_cache_tokens": 8192, "prefill_chunk": 512}


@pytest.fixture
def brief(monkeypatch):
    """Makes rigs whose steps count as brief, although they run on the CPU."""

    def rig(model, mode="colocated", **settings):
        with monkeypatch.context() as patch:
            patch.setattr(step_sizes, "_is_small", lambda *_: True)
            return Rig(model, mode, **SIZES | settings)

    return rig


def watch(rig):
    """A list that gets each batch as the runner goes to launch it, and whether it is a graph."""
    runner, launched = rig.decode.runner, []
    load = runner._load

    def spy(batch, images):
        launch = load(batch, images)
        launched.append((batch, getattr(launch.run, "__name__", "") == "replay"))
        return launch

    runner._load = spy
    return launched


@matrix(("seats",), short_of=["seats", "pages"])
def test_prompts_start_together_once_the_batch_has_been_full(tiny_model, brief, short_of):
    full = {"max_sequences": 32} if short_of == "seats" else {"kv_cache_tokens": 64 * 16}
    rows = [request(random_ids(4, i), max_tokens=3 + i * 7 % 26) for i in range(90)]
    rigs = brief(tiny_model, **full), Rig(tiny_model, **SIZES | full)
    gathered, spread = map(watch, rigs)
    assert rigs[0].run(rows) == rigs[1].run(rows)
    prefills = [sum(bool(batch.chunk_sizes) for batch, _ in each) for each in (gathered, spread)]
    assert prefills[0] < 0.6 * prefills[1]
    assert len(gathered) < 1.15 * len(spread)


def test_a_larger_model_waits_for_a_sixty_fourth_of_its_seats(tiny_model):
    rig = Rig(tiny_model, max_sequences=256, prefill_chunk=1024, kv_cache_tokens=32768)
    launched, lengths = watch(rig), [*range(3, 15), *[20] * 256]
    rig.run([request(random_ids(3, i), max_tokens=n) for i, n in enumerate(lengths)])
    assert [len(batch.chunk_sizes) for batch, _ in launched if batch.chunk_sizes] == [256, 4, 4, 4]


def test_a_free_seat_goes_to_an_urgent_row_at_once_and_to_another_before_long(tiny_model, brief):
    rig = brief(tiny_model, max_sequences=16)
    for number, length in enumerate([3, *[120] * 15, 2]):
        rig.submit(number, request(random_ids(4, number), max_tokens=length))
    rig.step_until(lambda: rig.choices)
    rig.submit("urgent", request([5, 6], max_tokens=2), urgent=True)
    ended_at = []
    for count in (2, 3):
        rig.step_until(lambda count=count: len(rig.choices) == count)
        ended_at.append(rig.decode.engine.loop.steps)
    assert list(rig.choices) == [(0, 0), ("urgent", 0), (16, 0)]
    assert ended_at[0] < 10 and 64 < ended_at[1] < 80


@matrix(("llama",), family=["llama", "gemma3", "qwen3_5"])
def test_choices_fork_a_few_at_a_time_in_steps_that_suit_a_graph(
    tmp_path, brief, monkeypatch, family
):
    monkeypatch.setattr(pool, "_COPIED_BYTES", 10_000)  # so that a step's copy has several parts
    model = save_model(tmp_path, **(WINDOWED | HYBRID | {"llama": {}})[family])
    sizes = {"max_sequences": 80, "kv_cache_tokens": 65536}
    rig, rows = brief(model, **sizes), [request(random_ids(21), max_tokens=8, temperature=1)]
    launched = watch(rig)
    assert rig.run(rows, n=80) == Rig(model, **SIZES | sizes).run(rows, n=80)
    counts = [batch.decodes for batch, _ in launched]
    assert max(counts) == 80
    assert max(after - before for before, after in pairwise(counts)) == 16
    assert not any(batch.copies for batch, _ in launched)


def test_no_seat_stands_empty_for_a_prompt_with_many_choices(tiny_model, brief):
    rig = brief(tiny_model, max_sequences=512, kv_cache_tokens=65536)
    launched = watch(rig)
    rig.run([request(random_ids(4, i), max_tokens=41, temperature=1) for i in range(4)], n=256)
    counts = [batch.decodes for batch, _ in launched]
    full = counts.index(512)
    # 16 end in a step, and keep their seats while their last tokens are read.
    assert min(counts[full : full + 35]) > 512 - 2 * 16


@matrix(("colocated", 1), mode=MODES, steps=[1, 4])
def test_no_token_changes(tiny_model, brief, monkeypatch, mode, steps):
    rows = mixed_requests(3, 12)
    expected = Rig(tiny_model, prefix_sharing=False).run(rows, n=3)
    monkeypatch.setattr(running, "_MOST_UNREAD", 5)
    rig = brief(tiny_model, mode, max_sequences=16, kv_cache_tokens=640, decode_steps=steps)
    assert rig.run(rows, n=3) == expected


@pytest.mark.gpu
def test_two_thousand_choices_fork_and_decode_in_graphs(tiny_model):
    rig = Rig(tiny_model, device="cuda:0", dtype="float32", kv_cache_tokens=1 << 19)
    launched, prompt = watch(rig), random_ids(150)
    [choices] = rig.run([request(prompt, max_tokens=80, temperature=1, logprobs=0)], n=2000)
    for choice in choices[::111]:
        assert max(oracle.logprob_errors(tiny_model, prompt, choice)) < 1e-3
    assert max(batch.decodes for batch, _ in launched) == 2000
    assert all(in_graph for batch, in_graph in launched if not batch.chunk_sizes)


@pytest.mark.gpu
def test_a_whole_chunk_of_prompts_runs_beside_decode_rows(tiny_model):
    rig = Rig(tiny_model, device="cuda:0", dtype="float32", kv_cache_tokens=1 << 19)
    launched, prompts = watch(rig), [random_ids(200, i) for i in range(600)]
    answers = rig.run([request(ids, max_tokens=4, logprobs=0) for ids in prompts])
    for ids, [choice] in list(zip(prompts, answers, strict=True))[::37]:
        assert max(oracle.logprob_errors(tiny_model, ids, choice)) < 1e-3
    assert any(batch.decodes and len(batch.tokens) > 32_000 for batch, _ in launched)
