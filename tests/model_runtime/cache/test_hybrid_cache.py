"""Slots and snapshots at published shapes, through the real schedulers and with no model."""

import json
import random
from array import array
from collections import deque
from itertools import groupby, pairwise, takewhile
from operator import attrgetter, eq
from types import SimpleNamespace

import pytest
import torch

from benchmarks.support.shapes import QWEN3_5_9B, QWEN3_5_35B
from decode_workers.forecast import Forecast
from decode_workers.incoming import IncomingKv
from decode_workers.pacer import Pacer
from decode_workers.scheduler import DecodeScheduler
from model_runtime.cache.hybrid import HybridCacheManager, pages_with_state
from model_runtime.cache.pool import PoolShapes
from model_runtime.kernels.operands import FP8
from model_runtime.step.loop import Output, Step
from model_specs.formats.precision import Device
from model_specs.load import load_spec
from model_specs.sizes.cache_layout import Paging, StatePaging, layer_groups, state_group
from model_specs.sizes.step_sizes import step_sizes
from prefill_workers.held import HeldKv
from prefill_workers.scheduler import PrefillScheduler
from protocol.config import Config
from protocol.messages import Preempted
from protocol.requests import Generation
from tests.stages.rig import random_ids, request
from tokenization.sequences import ChoiceState, SequenceGroup
from tokenization.tokenizer import Tokenizer

SHAPES = {"9b": QWEN3_5_9B, "35b": QWEN3_5_35B}


@pytest.fixture(scope="module")
def specs(tmp_path_factory):
    def spec(shape):
        folder = tmp_path_factory.mktemp("shape")
        (folder / "config.json").write_text(json.dumps(shape))
        return load_spec(Config(model=str(folder), quantization="fp8"))

    return {name: spec(shape) for name, shape in SHAPES.items()}


def shapes_of(spec, dtype=FP8, tp=1, rank=0, block_size=32):
    return PoolShapes(layer_groups(spec), block_size, dtype, tp, rank, state_group(spec, 2))


def manager(spec, states, block_size=32):
    shapes = shapes_of(spec, block_size=block_size)
    state = shapes.state_paging
    return HybridCacheManager(states * state.pages, block_size, shapes.pagings, state)


class Worker:
    """Colocated. In place of a state, a page holds a hash of the tokens that went into it."""

    def __init__(self, cache, tokenizer, chunk=8192, sparsity=1):
        self.cache, self._tokenizer, self._reports = cache, tokenizer, []
        report, pacer = self._reports.append, Pacer(cache.total, sparsity)
        incoming, held = IncomingKv(cache, None, report), HeldKv(cache, None)
        self.decode = DecodeScheduler(
            cache, incoming, pacer, report, 1024, lambda: self.prefill.evict()
        )
        images = SimpleNamespace(prompts={})  # no row has any
        self.prefill = PrefillScheduler(cache, held, images, self.decode, report, chunk, 1024, True)
        self._pages = {}
        self.most_rows = self.most_waves = 0

    def run(self, prompts, max_tokens=8):
        queue, answered, pending = deque(enumerate(prompts)), 0, ([], None)
        while answered < len(prompts):
            while queue and len(self.prefill._waiting) < self.prefill.window:
                attempt, ids = queue.popleft()
                row, backlog = request(ids, max_tokens=max_tokens), len(prompts) - answered
                text = self._tokenizer, ids, max_tokens, None, {0: Generation([], [])}
                self.prefill.add(SequenceGroup(attempt, row, False, backlog, *text), True)
            step = Step(True, 1, False)
            takes = [take for stage in (self.decode, self.prefill) if (take := stage.offer(step))]
            assert takes or pending[0] or self.decode._ready, "stuck"
            self._execute(step.batch)
            self.cache.step_queued()
            for take in pending[0]:
                take(pending[1])
            pending = takes, Output([5] * len(step.draws), {}, [])
            answered += sum(isinstance(each, ChoiceState) for each in self._reports)
            queue += [
                (x.attempt, prompts[x.attempt]) for x in self._reports if type(x) is Preempted
            ]
            self._reports.clear()
        self.cache.step_queued()
        assert self.cache.free == self.cache.total
        least = sum(map(len, prompts))
        least -= sum(sum(takewhile(bool, map(eq, a, b))) for a, b in pairwise(sorted(prompts)))
        return self.prefill.computed_tokens / least

    def _execute(self, batch):
        """Checks that every segment starts from the state of just the tokens before it."""
        prompts = {each.kv.packed: each.tokens for each in self.prefill._started.values()}
        rows = list(zip(batch.tables, batch.lengths, strict=True))
        layers, per_page = self.cache._state
        for number, (table, length) in enumerate(rows):
            *blocks, first_slot = array("i", table)[: 1 - layers or None]
            block = blocks[(length - 1) // self.cache.block_size]
            self._pages[block // self.cache.groups[0].per_page] = "KV"
            if number < batch.decodes:
                self._pages[first_slot // per_page] = "decoded"
        places = [
            (prompts[table], position)
            for (table, length), size in zip(rows[batch.decodes :], batch.chunk_sizes, strict=True)
            for position in range(length - size, length)
        ]
        assert sum(segment.size for segment in batch.segments) == len(places)
        by_wave = attrgetter("wave")
        for wave, segments in groupby(sorted(batch.segments, key=by_wave), by_wave):
            written = {}
            for segment in segments:
                tokens, start = places[segment.first_token]
                found = {self._pages[slot // per_page] for slot in array("i", segment.source)}
                assert found == ({hash(tuple(tokens[:start]))} if start else set())
                state = hash(tuple(tokens[: start + segment.size]))
                written |= {slot // per_page: state for slot in array("i", segment.target)}
            self._pages |= written
            self.most_waves = max(self.most_waves, wave + 1)
        self.most_rows = max(self.most_rows, batch.decodes)


@pytest.fixture(scope="module")
def tokenizer(tiny_model):
    return Tokenizer(tiny_model)


def classification(instructions, questions):
    """In the plan's order. Like real questions, these often begin with the same few words."""
    chance, words = random.Random(0), range(3, 360)
    openings = [chance.choices(words[:12], k=chance.randint(1, 5)) for _ in range(60)]
    asked = [
        opening + chance.choices(words, k=chance.randint(6, 20))
        for opening in chance.choices(openings, [1 / n for n in range(1, 61)], k=questions)
    ]
    return [[1, 2, *random_ids(301, n), *each] for n in range(instructions) for each in asked]


@pytest.mark.parametrize(
    ("shape", "block_size", "states"),
    [("9b", 32, 1200), pytest.param("35b", 64, 300, marks=pytest.mark.slow)],
)
def test_classification_prefills_little_more_than_its_trie(
    specs, tokenizer, shape, block_size, states
):
    spec = specs[shape]
    worker = Worker(manager(spec, states, block_size), tokenizer, sparsity=spec.sparsity)
    assert worker.run(classification(2, 900)) < 1.15
    assert worker.most_waves > 2
    assert worker.most_rows > states / 2


def test_conversations_that_extend_each_other_are_computed_once(specs, tokenizer):
    turns = [random_ids(2000)[:length] for length in range(100, 2001, 100)]
    for prompts in (turns, turns[::-1]):
        assert Worker(manager(specs["9b"], 100), tokenizer).run(prompts) < 1.02


@pytest.mark.parametrize("seed", [*range(8), 19, 29, 73])
def test_every_state_is_right_and_every_row_ends_in_any_pool(tokenizer, seed):
    chance = random.Random(seed)
    pagings = [Paging(None, chance.randint(1, 9)), Paging(chance.randint(9, 60))][: 1 + seed % 2]
    state = StatePaging(chance.randint(1, 7), chance.randint(1, 3))
    pages = pages_with_state(8, pagings, state) * chance.choice([1, 1, 2, 9])
    cache = HybridCacheManager(pages, 16, pagings, state)
    assert cache.longest(9999) >= 7 * 16
    prompts = [[3]]
    for _ in range(60):
        stem = chance.choice(prompts)[: chance.randint(0, 80)]
        prompts.append(stem + chance.choices([3, 4], k=chance.randint(1, 24)))
    Worker(cache, tokenizer, chunk=chance.choice([5, 33, 500])).run(prompts)


@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.parametrize("length", [256, 2000, 2176, 32768])
def test_a_row_takes_little_more_memory_than_it_needs(specs, shape, length):
    spec = specs[shape]
    cache, shapes, state = manager(spec, 100), shapes_of(spec), state_group(spec, 2)
    cache.start_arrival(cache.match_arrival([], False, length), length)
    needed = state.layers * state.slot_bytes() + length * layer_groups(spec)[0].token_values()
    assert needed <= (cache.total - cache.free) * shapes.page_bytes < 1.05 * needed


@pytest.mark.parametrize(("tp", "rank"), [(1, 0), (3, 0), (3, 2), (16, 15)])
def test_slots_and_blocks_stay_within_their_pages_on_every_rank(specs, tp, rank):
    pools = shapes_of(specs["9b"], torch.int8, tp, rank).allocate(3, torch.device("cpu"))
    kv, state = (pool.data.chunk(3, 2) for pool in pools)
    blocks = [block for page in (state[0], kv[1], state[2]) for block in page.unbind(2)]
    for number, block in enumerate(blocks, 1):
        block.fill_(number)
    assert [(int(x.min()), int(x.max())) for x in blocks] == [
        (n + 1, n + 1) for n in range(len(blocks))
    ]


def test_the_forecast_counts_on_the_slots_of_rows_that_will_end(specs):
    cache = manager(specs["9b"], 10)
    for _ in range(5):
        cache.start_arrival(cache.match_arrival([], False, 99), 64)
    assert Forecast(cache, [2] * 5, [2] * 5)._free.tolist() == [cache.free] * 3 + [cache.total]


def test_a_step_has_no_more_seats_than_there_is_memory_for_states(specs):
    device = Device("H100", 84 * 10**9, (9, 0))
    seats = {name: step_sizes(Config(), x, 1, device).max_sequences for name, x in specs.items()}
    assert seats == {"9b": 1024, "35b": 704}
