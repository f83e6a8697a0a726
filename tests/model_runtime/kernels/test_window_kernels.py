"""Attention with sliding windows, sinks, wide heads and blocks that lie apart."""

from itertools import accumulate

import numpy as np
import pytest
import torch

from tests.model_runtime.operands import KERNELS

# isort: split
from model_runtime.kernels import REFERENCE
from model_runtime.kernels.operands import FP8, Flat, Tiles
from model_runtime.step import inputs

# (query heads, KV heads, head size, block size, window, sinks)
CASES = [
    (8, 1, 64, 32, 128, True),
    (3, 1, 64, 16, 41, False),
    (2, 2, 32, 64, 7, True),
    (2, 1, 16, 16, 1, False),
    (2, 1, 512, 32, None, True),
]
each_case = pytest.mark.parametrize(("heads", "groups", "size", "page", "window", "sunk"), CASES)


def apart(cache):
    """The same values, with NaN between the blocks, as in a pool that shares its memory."""
    _, blocks, groups, page, size = cache.shape
    memory = torch.full((blocks, 2 * groups + 3, page, size), torch.nan, device=cache.device)
    spread = memory.to(cache.dtype)[:, 1 : 1 + 2 * groups].unflatten(1, (2, groups))
    return spread.movedim(0, 1).copy_(cache)


def plain_attention(q, cache, pages, counts, window, sinks, ahead=None):
    """By the definition. Afterwards, the blocks that no query sees are poisoned.

    `ahead` has, for each sequence, how many later tokens each query sees.
    """
    ahead = iter(ahead or [0] * len(counts))
    results, page, cache32 = [], cache.shape[3], cache.float()
    rows = zip(q.float().split(counts), pages.lengths.tolist(), pages.starts.tolist(), strict=True)
    for queries, length, start in rows:
        table = pages.blocks[start : start - (-length // page)]
        kv = cache32[:, table].transpose(1, 2).flatten(2, 3)[:, :, :length]
        k, v = kv.repeat_interleave(q.shape[1] // kv.shape[1], 1)
        keys = torch.arange(length, device=q.device)
        distance = keys[length - len(queries) :, None] - keys
        visible = (distance >= -next(ahead)) & (distance < (window or length))
        scores = (queries.transpose(0, 1) @ k.mT / q.shape[2] ** 0.5).where(visible, -torch.inf)
        if sinks is not None:
            scores = torch.cat(
                [scores, sinks.float()[:, None, None].expand(-1, len(queries), 1)], 2
            )
        results.append((scores.softmax(-1)[..., :length] @ v).transpose(0, 1))
        passed = table[: int(visible[0].int().argmax()) // page]
        cache32[:, passed] = torch.nan
        passed.fill_(-1)
    return torch.cat(results), apart(cache32.to(cache.dtype))


@each_case
@pytest.mark.parametrize(("splits", "fp8"), [(1, False), (3, False), (2, True)])
def test_decode_attention(make, heads, groups, size, page, window, sunk, splits, fp8):
    make.tolerance = max(make.tolerance, 2e-3 * fp8)
    lengths = [1, 41, 129, 160] + [5000] * (make.device == "cuda")
    cache, pages = make.paged(lengths, groups, size, page)
    q, sinks = make.randn(len(lengths), heads, size), 3 * make.randn(heads) if sunk else None
    cache, counts = cache.to(FP8) if fp8 else cache, [1] * len(lengths)
    expected, cache = plain_attention(q, cache, pages, counts, window, sinks)
    for kernels in (KERNELS, REFERENCE):
        got = torch.full_like(q, torch.nan)
        kernels.decode_attention(
            q, cache, pages, make.splits(pages, splits), got, window=window, sinks=sinks
        )
        make.check(got, expected)


@each_case
def test_prefill_attention(make, heads, groups, size, page, window, sunk):
    chunks = [(0, 1), (0, 70), (155, 45), (190, 2)]  # (cached, new) tokens
    if make.device == "cuda":
        chunks += [(0, 2048), (3001, 700)]
    cache, pages = make.paged([sum(chunk) for chunk in chunks], groups, size, page)
    counts = [new for _, new in chunks]
    q, sinks = make.randn(sum(counts), heads, size), 3 * make.randn(heads) if sunk else None
    expected, cache = plain_attention(q, cache, pages, counts, window, sinks)
    for kernels in (KERNELS, REFERENCE):
        got, starts = torch.full_like(q, torch.nan), make.ints([0, *accumulate(counts)])
        kernels.prefill_attention(q, cache, pages, starts, got, window=window, sinks=sinks)
        make.check(got, expected)


@pytest.mark.parametrize(("size", "window"), [(64, 128), (256, 41), (512, None)])
def test_a_flat_copy_of_blocks_that_lie_apart(make, monkeypatch, size, window):
    monkeypatch.setattr(inputs, "WORTH_FLAT", 0)
    sizes, lengths = [40, 70], [270, 70]
    if make.device == "cuda":
        sizes, lengths = [*sizes, 2048, 700], [*lengths, 2048, 3701]
    cache, pages = make.paged(lengths, 2, size, 32)
    q, sinks = make.randn(sum(sizes), 4, size), 3 * make.randn(4)
    expected, cache = plain_attention(q, cache, pages, sizes, window, sinks)
    flat = Flat(*map(make.ints, inputs.lay_flat(np.array(sizes), np.array(lengths), 1 << 20)))
    got, starts = torch.full_like(q, torch.nan), make.ints([0, *accumulate(sizes)])
    KERNELS.prefill_attention(q, cache, pages, starts, got, flat, window, sinks)
    make.check(got, expected)


@pytest.mark.parametrize(
    ("size", "window", "is_flat"),
    [
        (32, 41, False),
        (64, 41, True),
        pytest.param(256, None, False, marks=pytest.mark.slow),
        pytest.param(256, None, True, marks=pytest.mark.slow),
    ],
)
def test_an_images_tokens_see_all_of_it(make, monkeypatch, size, window, is_flat):
    """One image is longer than a tile and than the window, and one ends its chunk."""
    monkeypatch.setattr(inputs, "WORTH_FLAT", 0)
    sizes, lengths, images = [90, 20], [190, 20], [[(3, 80), (82, 90)], []]
    if make.device == "cuda":
        sizes, lengths, images = [*sizes, 700], [*lengths, 3701], [*images, [(5, 261), (300, 580)]]
    ahead = [torch.zeros(count, 1, dtype=torch.int32, device=make.device) for count in sizes]
    for own, spans in zip(ahead, images, strict=True):
        for start, end in spans:
            own[start:end, 0] = torch.arange(end - start).flip(0)
    places = [x for n, end in zip(sizes, lengths, strict=True) for x in range(end - n, end)]
    reach = make.ints(places) + torch.cat(ahead)[:, 0]
    cache, pages = make.paged(lengths, 1, size, 32)
    q, starts = make.randn(sum(sizes), 3, size), make.ints([0, *accumulate(sizes)])
    expected, cache = plain_attention(q, cache, pages, sizes, window, None, ahead)
    flat = Flat(*map(make.ints, inputs.lay_flat(np.array(sizes), np.array(lengths), 1 << 20)))
    for kernels in (KERNELS, REFERENCE):
        got = torch.full_like(q, torch.nan)
        own = flat if is_flat else None
        kernels.prefill_attention(q, cache, pages, starts, got, own, window, reach=reach)
        make.check(got, expected)


@pytest.mark.parametrize("splits", [1, 2])
def test_rows_in_a_tile_count_their_sink_once_beside_a_row_that_slides(make, splits):
    cache, pages = make.paged([100, 70, 300], 2, 64, 16)
    pages.blocks[7:11] = pages.blocks[:4]
    q, sinks = make.randn(3, 4, 64), 3 * make.randn(4)
    expected, cache = plain_attention(q, cache, pages, [1, 1, 1], 128, sinks)
    got, tiles = torch.full_like(q, torch.nan), Tiles(make.ints([[0, 2]]), make.ints([64, 64, 0]))
    KERNELS.decode_attention(
        q, cache, pages, make.splits(pages, splits), got, tiles, window=128, sinks=sinks
    )
    make.check(got, expected)


@pytest.mark.parametrize("groups", [0, 2])
def test_rope_with_a_norm_of_v_or_with_no_kv_at_all(make, groups):
    qkv, cache = make.randn(3, 4 + 2 * groups, 512), apart(make.randn(2, 3, 2, 16, 512))
    angles = torch.randn(9, 256, device=make.device)
    given = torch.cat([angles.cos(), angles.sin()], 1), make.ints([0, 8, 3]), make.ints([33, -1, 2])
    norms = make.randn(512).float(), make.randn(512).float() if groups else None
    wide_qkv, wide_cache = qkv.float().clone(), cache.float().clone()
    ours, theirs = (cache, wide_cache) if groups else (None, None)
    expected = REFERENCE.rope_and_store(wide_qkv, *given, theirs, norms, 1e-6, 2.0, v_norm=True)
    make.check(KERNELS.rope_and_store(qkv, *given, ours, norms, 1e-6, 2.0, v_norm=True), expected)
    make.check(cache.reshape(-1, 512), wide_cache.reshape(-1, 512))
