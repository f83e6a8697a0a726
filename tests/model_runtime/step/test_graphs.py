"""The bookkeeping around CUDA graphs, with a stand-in for them that runs on the CPU."""

from contextlib import nullcontext
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch.overrides import TorchFunctionMode

from model_runtime.cache.pool import StatePool, single_pool
from model_runtime.kernels.operands import FP8
from model_runtime.step import graphs, piecewise
from model_runtime.step.batch import Batch, Scoring, Segment
from model_runtime.step.capture import capture
from model_runtime.step.inputs import PackedBatch

PAGE = 16


class Graph(TorchFunctionMode):
    """As in a CUDA graph, a replay runs the same operations on the same memory, and no Python."""

    def capture_begin(self, memory, capture_error_mode):
        self._calls = []
        self.__enter__()

    def capture_end(self):
        self.__exit__(None, None, None)

    def __torch_function__(self, function, types, args=(), kwargs=None):
        result = function(*args, **kwargs or {})
        self._calls.append((function, args, kwargs or {}, result))
        return result

    def replay(self):
        for function, args, kwargs, result in self._calls:
            again = function(*args, **kwargs)
            if isinstance(result, torch.Tensor):
                result.copy_(again)


@pytest.fixture(autouse=True)
def without_cuda(monkeypatch):
    stream = SimpleNamespace(synchronize=lambda: None)
    monkeypatch.setattr(torch.cuda, "CUDAGraph", Graph)
    monkeypatch.setattr(torch.cuda, "graph_pool_handle", lambda: None)
    monkeypatch.setattr(torch.cuda, "current_stream", lambda: stream)
    monkeypatch.setattr(torch.Tensor, "pin_memory", lambda tensor: tensor)
    monkeypatch.setattr(graphs, "side_stream", nullcontext)
    monkeypatch.setattr(piecewise, "side_stream", nullcontext)
    monkeypatch.setattr(piecewise, "_unowned", lambda tensor: tensor)


def pools(heads=2, dtype=torch.float32):
    shape = {"layers": 1, "blocks": 1, "block_size": PAGE, "head_size": 16}
    return [single_pool(**shape, heads=range(heads), dtype=dtype, device=torch.device("cpu"))]


def batch_of(lengths, chunk_sizes=(), shared=0, **rest):
    """Sequence s has the blocks from 1000 (s + 1) on, but all have the first `shared`."""
    tables = []
    for row, length in enumerate(lengths):
        blocks = np.arange(-(-length // PAGE), dtype=np.int32)
        blocks[shared:] += 1000 * (row + 1)
        tables.append(blocks.tobytes())
    count = len(lengths) - len(chunk_sizes) + sum(chunk_sizes)
    return Batch(list(range(7, 7 + count)), list(lengths), tables, list(chunk_sizes), **rest)


def slot(row, position):
    return 1000 * (row + 1) * PAGE + position


class Decoder:
    """Its hidden states are what it read: token, position, slot, length, first block and prefix."""

    def __init__(self, most_rows, heads=2, dtype=FP8):
        self._whole = {}
        self.graphs = graphs.DecodeGraphs(self._forward, pools(heads, dtype), most_rows, capture)

    def _forward(self, inputs):
        lengths, starts, blocks = inputs.kv[0].pages
        common = inputs.kv[0].tiles.common if inputs.kv[0].tiles else torch.zeros_like(lengths)
        read = [
            inputs.tokens,
            inputs.positions,
            inputs.kv[0].slots,
            lengths,
            blocks[starts],
            common,
        ]
        self._whole[id(inputs)] = torch.stack(read, 1)
        return self._whole[id(inputs)]

    def with_padding(self, launch):
        launch.run()
        return self._whole[id(launch.inputs)]


@pytest.mark.parametrize(
    ("most_rows", "sizes"),
    [
        (1, {1: 1, 2: None}),
        (32, {1: 1, 3: 4, 16: 16, 17: 32, 32: 32, 33: None}),
        (40, {40: 48, 49: None}),
        (1024, {193: 256, 385: 512, 1024: 1024, 1025: None}),
        (2048, {1025: 1152, 2048: 2048, 2049: None}),
    ],
)
def test_a_decode_step_takes_the_smallest_graph_that_holds_it(most_rows, sizes):
    decoder = Decoder(most_rows)
    launches = {rows: decoder.graphs.load(batch_of([5] * rows)) for rows in sizes}
    assert {rows: each and len(each.inputs.tokens) for rows, each in launches.items()} == sizes


def test_a_replay_reads_its_own_batch_and_padding_that_touches_no_kv():
    decoder = Decoder(16)
    # Each finds in the buffer what a batch of another size, or with more rows, has left there.
    for lengths in ([90] * 13, [33, 1, 16, 17, 500, 2, 3, 4], [40, 16, 17, 1, 300], [7], [20] * 9):
        launch = decoder.graphs.load(batch_of(lengths))
        assert launch.run().tolist() == [
            [7 + row, length - 1, slot(row, length - 1), length, 1000 * (row + 1), 0]
            for row, length in enumerate(lengths)
        ]
        padding = decoder.with_padding(launch)[len(lengths) :, :4]
        assert padding.tolist() == [[0, 0, -1, 0]] * len(padding)


def test_a_replay_reads_rows_that_advanced_on_the_device():
    decoder = Decoder(4)
    launch = decoder.graphs.load(batch_of([5, 20, 32]))
    launch.inputs.advance(torch.tensor([16, 32, 32], dtype=torch.int32), PAGE)
    assert decoder.with_padding(launch)[:, :4].tolist() == [
        [-1, 5, slot(0, 5), 6],
        [-2, 20, slot(1, 20), 21],
        [-3, 31, slot(2, 31), 32],  # at its limit
        [0, 0, -1, 0],
    ]


def test_each_group_of_layers_reads_its_own_tables_and_tiles():
    full, windowed = pools()[0], replace(pools()[0], window=40 * PAGE)
    seen = []

    def forward(inputs):
        read = [
            (x.slots, x.pages.blocks[x.pages.starts], x.tiles and x.tiles.common) for x in inputs.kv
        ]
        seen.append(torch.stack([x for group in read for x in group if x is not None], 1))
        return seen[-1]

    def batch(blocks):
        first = batch_of([blocks * PAGE - 3] * 16, shared=blocks - 1)
        tables = [x + (np.frombuffer(x, np.int32) + 500).tobytes() for x in first.tables]
        return Batch(first.tokens, first.lengths, tables)

    decode = graphs.DecodeGraphs(forward, [full, windowed], 16, capture)
    for blocks, common in [(40, 39 * PAGE), (41, 0)]:  # the second could outgrow the window
        launch, last = decode.load(batch(blocks)), slot(1, blocks * PAGE - 4)
        assert launch.run()[1].tolist() == [
            last,
            0,
            (blocks - 1) * PAGE,
            last + 500 * PAGE,
            500,
            common,
        ]
        launch.inputs.advance(torch.full((16,), blocks * PAGE, dtype=torch.int32), PAGE)
        assert launch.run()[1, [0, 3]].tolist() == [last + 1, last + 1 + 500 * PAGE]


def test_only_a_step_that_spares_enough_reads_takes_the_graph_with_tiles():
    decoder = Decoder(32)

    def tiles(rows, shared):
        launch = decoder.graphs.load(batch_of([shared * PAGE + 9] * rows, shared=shared))
        found = launch.inputs.kv[0].tiles
        assert launch.run()[0, 5] == (shared * PAGE if found else 0)
        return found and [tile for tile in found.rows.tolist() if tile[1]]

    assert tiles(30, shared=64) == [[0, 16], [16, 14]]
    assert tiles(17, shared=64) == [[0, 16]]  # and none is left from the step before
    assert tiles(9, shared=64) == [[0, 9]]  # spares 8 times 1,024 tokens
    assert tiles(9, shared=63) is None
    assert tiles(8, shared=200) is None  # small graphs have no such twin


def counts_in(launch):
    """Each sequence's number of parts as the graph reads them, in the order in which they start."""
    parts, merges = launch.inputs.kv[0].splits
    listed = [entry for entry in parts.tolist() if entry[2]]
    assert all(first <= at < first + count for at, (_, first, count) in enumerate(listed))
    counts = {sequence: count for sequence, _, count in listed}
    assert sum(counts.values()) == len(listed)
    assert sorted(counts) == list(range(len(launch.inputs.last_tokens)))
    merged = [] if merges is None else [entry for entry in merges.tolist() if entry[2]]
    assert merged == [x for at, x in enumerate(listed) if x[1] == at and x[2] > 1]
    return counts


@pytest.mark.parametrize(
    ("lengths", "counts"),
    [
        ([100_000], [64]),
        ([1000, 128], [8, 1]),
        ([4096] * 16, [8] * 16),
        ([4096] * 128, [1] * 128),
        ([9000] + [1000] * 127, [9] + [1] * 127),
        ([4000] + [1000] * 319, [1] * 320),
    ],
)
def test_a_graph_splits_the_contexts_that_would_hold_the_others_up(lengths, counts):
    found = counts_in(Decoder(320, heads=8).graphs.load(batch_of(lengths)))
    assert [found[row] for row in range(len(lengths))] == counts


def test_the_longest_parts_start_first_and_equal_ones_keep_their_order():
    launch = Decoder(8, heads=8).graphs.load(batch_of([50, 120, 50, 200, 7]))
    assert list(counts_in(launch)) == [1, 3, 0, 2, 4, 5, 6, 7]


@pytest.mark.parametrize("dtype", [FP8, torch.bfloat16])
@pytest.mark.parametrize("heads", [1, 3, 8, 40])
def test_a_graph_has_room_for_the_parts_of_any_batch(heads, dtype):
    load, chance = Decoder(512, heads, dtype).graphs.load, np.random.default_rng(0)
    for _ in range(100):
        rows, spread = int(2 ** chance.uniform(0, 9)), chance.choice([0.001, 0.3, 1.5])
        lengths = (2 ** chance.uniform(5, 12) * chance.lognormal(0, spread, rows)).clip(1, 8192)
        assert len(counts_in(load(batch_of(lengths.astype(int).tolist())))) >= rows


def test_a_shared_prefix_is_split_only_where_no_tile_reads_it():
    load = Decoder(16, heads=8).graphs.load
    counts = [counts_in(load(batch_of([4096 + 9] * rows, shared=256)))[0] for rows in (8, 16)]
    assert counts == [16, 1]


@pytest.mark.parametrize("heads", [1, 8, 16])
def test_every_rank_leaves_a_large_lopsided_step_without_a_graph(heads):
    load = Decoder(320, heads, torch.bfloat16).graphs.load
    assert load(batch_of([8192] + [10] * 299))
    assert not load(batch_of([8193] + [10] * 299))
    assert load(batch_of([11960] + [2960] * 299))  # four times the mean
    assert not load(batch_of([11961] + [2960] * 299))
    assert counts_in(load(batch_of([100_000] + [10] * 127)))[0] == min(512 // heads, 64)


def test_steps_that_a_decode_graph_cannot_run_get_none():
    load = Decoder(16).graphs.load
    assert not load(batch_of([5, 9], chunk_sizes=[9]))
    assert not load(batch_of([5, 9], copies={0: {3: 40}}))
    assert load(batch_of([1_000_000] * 16))
    assert not load(batch_of([1 << 20] * 16))  # its block ids alone fill the buffer


def test_every_rank_has_room_for_as_many_block_ids(monkeypatch):
    monkeypatch.setattr(graphs, "_BLOCK_IDS", 3000)
    for heads in (2, 3):
        load = Decoder(320, heads, torch.bfloat16).graphs.load
        assert load(batch_of([10 * PAGE] * 299 + [9 * PAGE]))
        assert not load(batch_of([10 * PAGE] * 300))


def test_a_long_chunk_does_not_keep_the_decode_rows_whole():
    packed = PackedBatch(batch_of([2048] * 4 + [120_000], [64]), pools(heads=8))
    counts = counts_in(SimpleNamespace(inputs=packed.inputs(torch.from_numpy(packed.array))))
    assert counts == dict.fromkeys(range(4), 16) | {4: 60}


class Layers:
    """Two layers. Each one's attention adds the step's number of sequences to a token's state."""

    def __init__(self, most_tokens):
        self.slots, self.attended = {}, []
        self.graphs = piecewise.PiecewiseGraphs(self._forward, pools(), most_tokens)

    def _forward(self, inputs):
        self.slots[len(inputs.kv[0].slots)] = inputs.kv[0].slots.clone()
        x = torch.stack([inputs.tokens, inputs.positions], 1)
        for cache in ("first", "second"):
            out = x.new_empty(x.shape)
            inputs.graph_break(self._attend, [x], cache, out)
            x = 10 * out
        return x

    def _attend(self, q, cache, inputs, out):
        self.attended.append((cache, len(q), inputs))
        out.copy_(q + len(inputs.kv[0].pages.lengths))

    def load(self, batch):
        packed = PackedBatch(batch, pools())
        return self.graphs.load(packed.inputs(torch.from_numpy(packed.array)))


@pytest.mark.parametrize(("tokens", "size"), [(1, 128), (128, 128), (129, 256), (384, 384)])
def test_a_mixed_step_is_padded_to_the_next_size_with_tokens_that_store_no_kv(tokens, size):
    layers = Layers(300)
    layers.load(batch_of([384], [384])).run()
    layers.load(batch_of([tokens + 3], [tokens])).run()
    slots = [slot(0, 3 + token) for token in range(tokens)]
    assert layers.slots[size].tolist() == slots + [-1] * (size - tokens)


def test_piecewise_capture_stores_no_kv_and_covers_no_larger_step():
    layers = Layers(200)
    assert {size: set(slots.tolist()) for size, slots in layers.slots.items()} == {
        128: {-1},
        256: {-1},
    }
    assert not layers.attended
    assert not layers.load(batch_of([257], [257]))


@pytest.mark.parametrize("scored", [False, True])
def test_attention_runs_between_the_pieces_on_the_step_without_its_padding(scored):
    layers = Layers(128)
    scorings = [Scoring(1, [0], 0)] if scored else []
    launch = layers.load(batch_of([50, 2, 13], [2, 3], scorings=scorings))
    tokens = enumerate([49, 0, 1, 10, 11, 12], 7)
    states = [[10 * (10 * (value + 3) + 3) for value in token] for token in tokens]
    assert launch.run().tolist() == (states if scored else [states[0], states[2], states[5]])
    assert [(cache, rows) for cache, rows, _ in layers.attended] == [("first", 6), ("second", 6)]
    assert all(inputs is launch.inputs for *_, inputs in layers.attended)


def test_the_pieces_read_rows_that_advanced_after_the_load():
    layers = Layers(128)
    launch = layers.load(batch_of([5, 20]))
    launch.run()
    launch.inputs.advance(torch.tensor([16, 32], dtype=torch.int32), PAGE)
    assert launch.run().tolist() == [[120, 720], [20, 2220]]
    assert layers.slots[128][:3].tolist() == [slot(0, 5), slot(1, 20), -1]


def with_state(batch):
    """Sequence s has the slots 10 s and 10 s + 1, in two recurrent layers."""
    for row in range(len(batch.tables)):
        batch.tables[row] += np.array([10 * row, 10 * row + 1], np.int32).tobytes()
    return batch


def hybrid_pools():
    return [*pools(), StatePool(torch.empty(1, 1, 1, 2, 1, 128), range(2), layers=2)]


def test_padding_rows_have_no_slot_even_where_an_earlier_batch_had_one():
    seen = {}

    def forward(inputs):
        seen[len(inputs.tokens)] = torch.stack([*inputs.state.slots, inputs.kv[0].slots])
        return inputs.tokens

    decoder = graphs.DecodeGraphs(forward, hybrid_pools(), 8, capture)
    assert (seen[8] == -1).all()
    for lengths in ([20] * 8, [5, 40, 17, 3, 33], [5, 40, 17]):
        launch = decoder.load(with_state(batch_of(lengths)))
        for ahead in range(2):
            launch.run()
            rows = [[10 * s, 10 * s + 1, slot(s, n - 1 + ahead)] for s, n in enumerate(lengths)]
            size = len(launch.inputs.tokens)
            assert seen[size].T.tolist() == rows + [[-1] * 3] * (size - len(rows))
            launch.inputs.advance(torch.full((len(lengths),), 99, dtype=torch.int32), PAGE)


def test_the_pieces_of_a_hybrid_model_see_each_steps_own_slots_and_segments():
    seen = []

    def forward(inputs):
        out = torch.zeros(len(inputs.tokens))
        inputs.graph_break(lambda _, step, out: seen.append(step.state), (), None, out)
        return out

    pieces, batch = piecewise.PiecewiseGraphs(forward, hybrid_pools(), 128), batch_of([9, 70], [70])
    own = with_state(batch).tables[1][-8:]
    batch.segments = [Segment(1, 3, 67, bytes(8), own), Segment(0, 0, 3, b"", bytes(8))]
    packed = PackedBatch(batch, hybrid_pools())
    pieces.load(packed.inputs(torch.from_numpy(packed.array))).run()
    [(slots, waves)] = seen
    assert slots.tolist() == [[0], [1]]
    assert [[part.tolist() for part in wave] for wave in waves] == [
        [[0], [3], [[0, 0]], [[-1], [-1]], [[0], [0]]],
        [[3], [67], [[0, 0], [0, 64]], [[0], [0]], [[10], [11]]],
    ]
