"""However the stages cut, share, move or preempt the work, the tokens are the same."""

import itertools
import random

import pytest

from protocol import messages as m
from protocol.requests import Constraint
from tests import oracle
from tests.cluster import wait_for
from tests.matrix import matrix
from tests.stages.rig import Node, Rig, random_ids, request
from tokenization.sequences import ChoiceState

MODES = ["colocated", "split", "flexible"]


def each_mode(*quick):
    return matrix(*zip(quick), mode=MODES)


@pytest.fixture(scope="module")
def roomy(tiny_model):
    return Rig(tiny_model, prefix_sharing=False)


def mixed_requests(seed, count):
    chance, stem = random.Random(seed), random_ids(90, seed)
    return [
        request(
            stem[: chance.choice([0, 5, 16, 40, 90])] + random_ids(chance.randint(1, 40), i % 5),
            max_tokens=chance.choice([1, 2, 17, 50]),
            temperature=chance.choice([0, 1]),
            ignore_eos=chance.random() < 0.3,
            stop_token_ids=tuple(range(3, chance.choice([3, 30]))),
            frequency_penalty=chance.choice([0, 1]),
            constraint=chance.choice([None, None, Constraint("regex", "[a-z ]{9,40}", "regex")]),
            seed=i,
        )
        for i in range(count)
    ]


@matrix(("colocated", 0), ("split", 1), ("flexible", 2), mode=MODES, seed=range(3))
def test_a_tight_pool_changes_no_token(tiny_model, roomy, mode, seed):
    sizes = {"kv_cache_tokens": (208, 320, 640)[seed], "prefill_chunk": (37, 512, 100)[seed]}
    rig = Rig(tiny_model, mode, kv_block_size=16, max_sequences=7, **sizes)
    requests = mixed_requests(seed, 16)
    assert rig.run(requests, n=1 + seed) == roomy.run(requests, n=1 + seed)


@each_mode("colocated", "split")
def test_preempted_rows_resume_where_they_were(tiny_model, mode):
    rig = Rig(tiny_model, mode, kv_block_size=16, kv_cache_tokens=256)
    # Rows that end at their second token teach the stage to expect short answers.
    short = request([5], max_tokens=2, ignore_eos=False, logit_bias={2: -100.0})
    rig.run([short] * 150)
    prompts = [random_ids(20, i) for i in range(5)]
    long = {"max_tokens": 100, "ignore_eos": False, "min_tokens": 100, "logprobs": 0}
    for prompt, [choice] in zip(
        prompts, rig.run([request(p, **long) for p in prompts]), strict=True
    ):
        assert choice.tokens == oracle.greedy(tiny_model, prompt, 100, min_new_tokens=100)
        assert max(oracle.logprob_errors(tiny_model, prompt, choice)) < 1e-3
    assert rig.counts["Preempted"] > 0


@each_mode("flexible")
def test_many_choices_of_the_longest_row_run_in_waves(tiny_model, roomy, mode):
    rig = Rig(tiny_model, mode, kv_block_size=16, kv_cache_tokens=64)
    assert rig.decode.engine.max_len == 48
    rows = [
        request(random_ids(length), max_tokens=48 - length, temperature=1) for length in (37, 32)
    ]
    assert rig.run(rows, n=20) == roomy.run(rows, n=20)


def test_choices_share_one_prefill_and_one_transfer(tiny_model):
    rig, row = (
        Rig(tiny_model, "split", prefix_sharing=False),
        request(random_ids(70), temperature=1),
    )
    rig.run([row])
    once = rig.counts["kv_bytes"]
    [choices] = rig.run([row], n=9)
    assert rig.counts["kv_bytes"] == 2 * once > 0
    assert rig.prefill.engine.load().prefill_tokens == 2 * 70
    assert len({tuple(choice.tokens) for choice in choices}) == 9


def test_a_prefix_is_computed_once_and_sent_once(tiny_model, roomy):
    rig, stem = Rig(tiny_model, "split"), random_ids(75)
    rows = [request([*stem, 10 + i, 7, 8]) for i in range(10)]
    assert rig.run(rows) == roomy.run(rows)
    assert rig.prefill.engine.load().prefill_tokens == 75 + 10 * 3
    assert [rig.choices[i, 0].seq_group.cached_tokens for i in range(10)] == [0] + [75] * 9
    assert rig.counts["kv_bytes"] == (2 + 10) * rig.decode.runner.pools[0].data[:, :, 0].nbytes


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("blocks", [7, 8, 10])
def test_a_full_pool_does_not_make_a_prefix_be_computed_again(tiny_model, roomy, mode, blocks):
    """With 7 blocks, these are the longest rows that can run."""
    rig = Rig(tiny_model, mode, kv_block_size=16, kv_cache_tokens=16 * blocks)
    rows = [request([*random_ids(75), 10 + i, *random_ids(16)], max_tokens=4) for i in range(10)]
    assert rig.run(rows) == roomy.run(rows)
    assert rig.prefill.engine.load().prefill_tokens == 75 + 10 * 17


def test_a_row_that_ends_at_its_first_token_never_reaches_decode(tiny_model):
    rig = Rig(tiny_model, "split")
    rig.run([request([5], max_tokens=1), request([5], logit_bias={2: 100.0}, ignore_eos=False)])
    assert rig.counts == {"ChoiceState": 2}


@each_mode("colocated", "split")
def test_an_abort_at_any_step_frees_every_block_and_spares_the_others(tiny_model, roomy, mode):
    rig = Rig(tiny_model, mode, prefill_chunk=32, max_sequences=2, kv_block_size=16)
    for steps in range(12):
        stem = random_ids(70, steps)
        doomed = rig.submit("doomed", request(stem, temperature=1, max_tokens=30), range(3))
        rig.submit("spared", spared := request([*stem, 9]))
        for _ in range(steps):
            rig.step()
        rig.abort(doomed)
        rig.step_until(lambda: not rig.tasks)
        assert rig.choices["spared", 0].generation == roomy.run([spared])[0][0]
        rig.run([])  # waits for every block


@pytest.mark.slow
def test_a_deep_queue_of_equal_rows_keeps_the_pool_fuller_by_mixing_ages(tiny_model):
    rows = [request(random_ids(8, i), max_tokens=120) for i in range(80)]
    results, steps = [], []
    for backlog in (0, 1000):
        rig = Rig(tiny_model, kv_block_size=16, kv_cache_tokens=1600)
        rig.backlog = backlog
        results.append(rig.run(rows))
        steps.append(rig.decode.engine.loop.steps)
    assert results[0] == results[1]
    assert steps[1] < 0.9 * steps[0]


def hold(node, attempt, row):
    """Prefills a row, and returns the Decode command for it."""
    node.add(m.Prefill(attempt, row, [0], 1 << 30))
    held = [report for _ in range(3) for report in node.step()]
    return m.Decode(attempt, row, held[-1].handoff, node.group.source)


def step_to_answer(node, each_step=lambda reports: None):
    def answered():
        each_step(reports := node.step())
        return [report for report in reports if isinstance(report, ChoiceState)]

    return wait_for(answered, "an answer", timeout=60)[0].generation


def test_a_flexible_group_evicts_what_it_holds_to_take_a_row_that_shares_a_prefix(
    tiny_model, roomy
):
    source, node = (Node.flexible(tiny_model, group, kv_cache_tokens=320) for group in "ab")
    stem = random_ids(96)
    hold(node, 1, request(random_ids(190)))
    hold(node, 2, request([*stem, 5]))
    node.add(hold(source, 3, row := request(stem + random_ids(80))))
    assert step_to_answer(node) == roomy.run([row])[0][0]


def test_prefill_does_not_take_back_the_blocks_that_an_arrival_waits_for(tiny_model, roomy):
    source, node = (
        Node.flexible(tiny_model, g, kv_cache_tokens=320, prefill_chunk=size)
        for g, size in [("a", 512), ("b", 64)]
    )
    attempts = itertools.count(10)

    def prefill_more(reports):
        attempt = next(attempts)
        node.add(m.Prefill(attempt, request(random_ids(64, attempt)), [0], 1 << 30))

    prefill_more(None)
    node.step()
    prefill_more(None)
    node.add(hold(source, 1, row := request(random_ids(280))))
    assert step_to_answer(node, prefill_more) == roomy.run([row])[0][0]


def test_a_row_may_come_again_before_its_cancelled_pull_has_ended(tiny_model, roomy):
    source, node = (Node.flexible(tiny_model, group) for group in "ab")
    node.add(command := hold(source, 1, row := request(random_ids(9))))
    node.engine.loop.step()
    node.engine.abort(lambda _: True)
    node.add(command)
    node.engine.loop.step()
    assert step_to_answer(node) == roomy.run([row])[0][0]
    assert node.blocks_in_use == 0


def test_a_row_goes_on_from_the_cached_block_that_begins_most_like_it(tiny_model, roomy):
    rig, stem = Rig(tiny_model), random_ids(70)
    endings = [[10, 11, 12, 13], [20, 21, 22], [5, 6], [10, 11, 12, 14, 7], [20, 21, 9, 9]]
    rows = [request(stem + ending) for ending in endings]
    assert rig.run(rows) == roomy.run(rows)
    assert [rig.choices[i, 0].seq_group.cached_tokens for i in range(5)] == [0, 70, 70, 73, 72]


SEATS, BLOCKS = {"max_sequences": 10}, {"kv_cache_tokens": 640}


@matrix(
    ("colocated", 24, BLOCKS), ("split", 1, SEATS), mode=MODES, n=[1, 24], scarce=[SEATS, BLOCKS]
)
def test_urgent_rows_start_within_a_few_steps_in_a_full_worker(tiny_model, roomy, mode, n, scarce):
    rig = Rig(tiny_model, mode, kv_block_size=16, **scarce)
    long = [request(random_ids(60, i), max_tokens=60, temperature=1) for i in range(24 // n)]
    short = [request(random_ids(200, i), max_tokens=3) for i in range(5)]
    for number, row in enumerate(long):
        rig.submit(number, row, range(n))
    rig.step_until(lambda: rig.decode.engine.loop.steps > 20)
    for number, row in enumerate(short, len(long)):
        rig.submit(number, row, urgent=True)
    rig.step_until(lambda: all((len(long) + i, 0) in rig.choices for i in range(5)))
    assert len(rig.choices) == 5  # so none of them waited for a long row's end

    rig.step_until(lambda: not rig.tasks)
    answers = [choice.generation for _, choice in sorted(rig.choices.items())]
    expected = [*roomy.run(long, n), *roomy.run(short)]
    assert answers == [generation for choices in expected for generation in choices]
    rig.run([])  # waits for every block
