"""What rows hold and move, by the cache manager's own books."""

import json
import random

import pytest
import torch

from benchmarks.support.shapes import GEMMA4_26B
from decode_workers.forecast import Forecast
from model_runtime.cache.manager import CacheManager, pages_for
from model_runtime.cache.pool import PoolShapes
from model_runtime.step.batch import Batch
from model_specs.load import load_spec
from model_specs.sizes.cache_layout import Paging, layer_groups
from protocol.config import Config


def prefill(cache, tokens, chunk, following=()):
    """As the scheduler does it. Gives the KV, the tokens computed and the most pages in use."""
    match = cache.match(tokens[:-1], False, len(tokens))
    assert cache.prefill_cost(match, len(tokens), chunk) <= cache.free
    kv, start, peak = cache.start_prefill(match, len(tokens), Batch()), match.tokens, 0
    while start < len(tokens):
        cache.expect(following)
        cache.grow(kv, start, min(start + chunk, len(tokens)))
        end = min(start + chunk, len(tokens), kv.room)
        assert end > start
        done = end if end == len(tokens) else end - end % cache.block_size
        cache.remember(kv, tokens[:done], False, 0)
        cache.slide(kv, end)
        start, peak = end, max(peak, cache.total - cache.free)
        cache.step_queued()
    return kv, len(tokens) - match.tokens, peak


@pytest.fixture(scope="module")
def gemma(tmp_path_factory):
    folder = tmp_path_factory.mktemp("gemma")
    (folder / "config.json").write_text(json.dumps(GEMMA4_26B))
    return layer_groups(load_spec(Config(model=str(folder))))


@pytest.mark.parametrize("tp", [1, 2, 3, 4, 8])
def test_a_long_row_on_gemmas_shape_holds_and_moves_little_more_than_it_needs(gemma, tp):
    full, sliding = (group.token_values(tp) for group in gemma)
    assert tp > 1 or (full, sliding) == (5 * 2 * 2 * 512, 25 * 2 * 8 * 256)
    needed, shapes = 32_000 * full + 1024 * sliding, PoolShapes(gemma, 32, torch.int8, tp, 0)
    source, target = (CacheManager(2000, 32, shapes.pagings) for _ in "ab")
    tokens = list(range(32_000))

    kv, _, peak = prefill(source, tokens, 8192)
    assert needed <= (source.total - source.free) * shapes.page_bytes < 1.15 * needed
    assert peak * shapes.page_bytes < 1.15 * needed + 8192 * sliding

    arrived, wanted = target.start_arrival(target.match_arrival(tokens, False, 33_000), 32_000)
    counts = [len(blocks) for _, blocks in wanted]
    assert counts == list(map(len, source.held_blocks(kv)))
    assert needed <= 32 * (counts[0] * full + counts[1] * sliding) < 1.15 * needed
    for position in range(32_000, 36_000, 32):
        target.grow(arrived, position, position + 1)
    assert (target.total - target.free) * shapes.page_bytes < 1.15 * (needed + 4000 * full)


@pytest.mark.parametrize(("tp", "rank"), [(1, 0), (3, 0), (3, 2), (16, 15)])
def test_blocks_stay_within_their_pages_on_every_rank(gemma, tp, rank):
    shapes = PoolShapes(gemma, 16, torch.int8, tp, rank)
    pools = shapes.allocate(3, torch.device("cpu"))
    full, sliding = (pool.data for pool in pools)
    pages = sliding.chunk(3, 2)[0], full.chunk(3, 2)[1], sliding.chunk(3, 2)[2]
    blocks = [block for page in pages for block in page.unbind(2)]
    for number, block in enumerate(blocks, 1):
        block.fill_(number)
    assert [block.unique().tolist() for block in blocks] == [[n + 1] for n in range(len(blocks))]


@pytest.mark.parametrize("pagings", [[Paging(64)], [Paging(None, 4), Paging(64)]])
def test_the_window_where_the_next_prompt_branches_outlasts_a_long_prefill(pagings):
    stem = list(range(1000))
    first, second = stem + [7] * 2000, stem + [8] * 10
    computed = []
    for following in ([], [second]):
        cache = CacheManager(16 + 47 * (len(pagings) - 1), 16, pagings)
        cache.release(prefill(cache, first, 64, following)[0])
        computed.append(prefill(cache, second, 64)[1])
    assert computed[0] > 900
    assert computed[1] == 10


@pytest.mark.parametrize("blocks", [2, 3, 10, 47])
@pytest.mark.parametrize("counts", [(1, 1), (1, 3), (10, 1), (5, 2)])
def test_a_pool_of_so_many_tokens_runs_a_row_that_is_one_block_shorter(blocks, counts):
    pagings = [Paging(None, counts[0]), Paging(24, counts[1])]
    assert CacheManager(pages_for(blocks, pagings), 16, pagings).longest(9999) >= 16 * (blocks - 1)


@pytest.mark.parametrize("seed", range(30))
def test_the_longest_row_fits_whatever_earlier_rows_have_cached(seed):
    chance = random.Random(seed)
    kinds = [
        Paging(None, chance.randint(1, 6)),
        Paging(chance.randint(1, 90), chance.randint(1, 3)),
    ]
    cache = CacheManager(chance.randint(14, 40), 16, kinds[chance.randint(0, 1) :])
    longest = cache.longest(1500)
    stem = [chance.randrange(9) for _ in range(longest)]
    for length in sorted(chance.randint(1, longest) for _ in range(25)):
        match = cache.match(stem[: length - 1], False, longest)
        assert cache.prefill_cost(match, length, 50) <= cache.free
        kv = cache.start_prefill(match, length, Batch())
        for position in range(match.tokens, longest):
            cache.grow(kv, position, position + 1)
            assert kv.room > position
            if position == length - 1:
                cache.remember(kv, stem[:length], False, 0)
            cache.step_queued()
        cache.release(kv)
        assert cache.free == cache.total


@pytest.mark.parametrize(
    "pagings", [[Paging()], [Paging(), Paging(64)], [Paging(None, 10), Paging(128)]]
)
@pytest.mark.parametrize("length", [20, 120, 128, 160, 310])
def test_the_forecast_books_every_page_that_rows_go_on_to_take(pagings, length):
    """Like rows take their next page together, so fractions of pages would not average out."""
    cache, ticks = CacheManager(400, 16, pagings, sharing=False), 23
    rows = [prefill(cache, [0] * length, 64)[0] for _ in range(5)]
    at_start = cache.total - cache.free
    booked = Forecast(cache, [], []).growth(at_start // 5, ticks)
    taken, forecast = [], None
    for tick in range(1, ticks + 1):
        for kv in rows:
            cache.grow(kv, kv.room, kv.room + 1)
        taken.append(cache.total - cache.free)
        assert taken[-1] - at_start <= 5 * booked[tick] <= taken[-1] - at_start + 5 * len(pagings)
        forecast = forecast or Forecast(cache, [ticks - 1] * 5, [kv.room // 16 for kv in rows])
    assert (cache.total - forecast._free).tolist() == [*taken, 0]
