"""Index building and attention against masked dense attention, in each kind of kernel."""

import pytest
import torch

pytest.importorskip("triton")

from model_runtime.kernels import sparse_kernels
from model_runtime.kernels.attention import probe, sparse_attention
from model_runtime.kernels.operands import FP8
from model_runtime.sparse.index import IndexBuilder, causal_pairs, computed_pairs
from model_runtime.sparse.prefill import SparsePrefill
from model_runtime.step.chunks import Chunk
from tests.model_runtime.sparse import reference
from tests.model_runtime.sparse.reference import a_shape, block_sparse, vertical_slash

REFERENCE, TRITON = sparse_kernels(triton=False), sparse_kernels(triton=True)
MIXED = [a_shape(5, 70), vertical_slash(45, 125), block_sparse(4), vertical_slash(0, 0)]
GENEROUS = [a_shape(1, 9999), a_shape(9999, 0), vertical_slash(40, 9999), block_sparse(999)]


def make_chunk(cached, new, device="cpu", kv_dtype=None, heads=4, groups=2, size=32, page=16):
    """With scattered blocks, and queries that are a slice of a wider tensor, as the model's are."""
    torch.manual_seed(cached + new)
    dtype = torch.float32 if device == "cpu" else torch.bfloat16
    blocks = -(-(cached + new) // page)
    cache = torch.randn(2, blocks + 3, groups, page, size, device=device).to(kv_dtype or dtype)
    table = torch.randperm(blocks + 3, device=device).int()[1 : blocks + 1]
    q = (2 * torch.randn(new, heads + 2 * groups, size, device=device)).to(dtype)[:, :heads]
    return Chunk(q, cache, table, cached + new)


def on_gpu(cached, new, kv_dtype=None):
    """With the heads of the benchmark, so that it finds the kernels compiled."""
    return make_chunk(cached, new, "cuda", kv_dtype, heads=32, groups=8, size=128, page=32)


def widened(chunk):
    return chunk._replace(q=chunk.q.float())


def each_head(chunk):
    (k, v), heads = chunk.kv(), chunk.q.shape[1]
    return [(chunk.q[:, h], k[h * len(k) // heads], v[h * len(k) // heads]) for h in range(heads)]


def masked_dense(chunk, masks):
    pairs = zip(each_head(chunk), masks, strict=True)
    return torch.stack([reference.weights(q, k, mask) @ v for (q, k, v), mask in pairs], dim=1)


def attend(kernels, chunk, index):
    out = chunk.q.new_full(chunk.q.shape, torch.nan)
    kernels.sparse_attention(chunk, index, out)
    return out


def worst_error(got, expected):
    """Of any one vector, so that one wrong head of one token cannot hide."""
    return float(((got.float() - expected).norm(dim=-1) / expected.norm(dim=-1)).max())


@pytest.fixture(params=["references", "interpreted"])
def kernels(request, monkeypatch):
    # The interpreter's time goes by iterations, so it takes longer steps than a GPU would.
    monkeypatch.setattr(sparse_attention, "_WIDE_TILING", (128, 8, 1, None))
    monkeypatch.setattr(probe, "_WIDE_TILING", (256, 1))
    if request.param == "interpreted" and torch.cuda.is_available():
        pytest.skip("one process cannot both interpret and compile kernels")
    return REFERENCE if request.param == "references" else TRITON


@pytest.mark.parametrize(
    ("cached", "new", "shape"),
    [
        (0, 130, {}),
        (803, 140, {}),
        (640, 9, {}),
        pytest.param(640, 137, {"size": 256}, marks=pytest.mark.slow),  # in half tiles
    ],
)
def test_each_pattern_equals_masked_dense_attention(kernels, cached, new, shape):
    chunk = make_chunk(cached, new, **shape)
    masks = [reference.mask(p, q, k) for p, (q, k, _) in zip(MIXED, each_head(chunk), strict=True)]
    index = IndexBuilder(MIXED, chunk.q.device).build(chunk, kernels.probe)
    assert worst_error(attend(kernels, chunk, index), masked_dense(chunk, masks)) < 1e-5
    computed = computed_pairs(index, new).tolist()
    assert computed == [int(mask.sum()) for mask in masks]
    assert not cached or max(computed) < 0.8 * causal_pairs(chunk)


@pytest.mark.parametrize("kv_dtype", [None, FP8])
def test_a_budget_that_covers_everything_gives_dense_attention(kernels, kv_dtype):
    chunk = make_chunk(77, 131, kv_dtype=kv_dtype)
    causal = [reference.distances(q, k) >= 0 for q, k, _ in each_head(chunk)]
    index = IndexBuilder(GENEROUS, chunk.q.device).build(chunk, kernels.probe)
    error = worst_error(attend(kernels, chunk, index), masked_dense(chunk, causal))
    assert error < (1e-2 if kv_dtype else 1e-5)  # with FP8, the kernel multiplies in float16
    assert computed_pairs(index, 131).tolist() == [causal_pairs(chunk)] * 4


def test_a_planted_column_and_a_planted_diagonal_are_found(kernels):
    chunk = make_chunk(2100, 128, heads=2, groups=1, size=64)  # past one program's span
    keys = chunk.kv()[0][0]
    chunk.q[:, 0] = 3 * keys[333]
    chunk.q[:, 1] = 3 * keys[2100 - 1500 : 2228 - 1500]
    index = IndexBuilder([vertical_slash(31, 112)] * 2, chunk.q.device).build(chunk, kernels.probe)
    column, diagonal = (set(index.keys(head, 0, 2100).tolist()) for head in range(2))
    assert 333 in column
    assert diagonal >= set(range(600, 728))
    assert max(len(column), len(diagonal)) < 300


@pytest.mark.gpu
@pytest.mark.parametrize("kv_dtype", [None, FP8])
def test_the_kernels_equal_their_references_on_a_gpu(kv_dtype):
    patterns = (MIXED + GENEROUS) * 3 + [vertical_slash(1000, 400)] * 8
    for cached, new in [(0, 1), (0, 300), (5003, 270), (4096, 9)]:
        chunk = on_gpu(cached, new, kv_dtype)
        got, expected = TRITON.probe(chunk), REFERENCE.probe(widened(chunk))
        assert worst_error(got.columns, expected.columns) < 1e-2
        left_out = torch.rand_like(got.columns) < 0.3
        left_out[:, 0] = False
        assert worst_error(got.bands(left_out), expected.bands(left_out)) < 1e-2
        index = IndexBuilder(patterns, chunk.q.device).build(chunk, TRITON.probe)
        assert (
            worst_error(attend(TRITON, chunk, index), attend(REFERENCE, widened(chunk), index))
            < 2e-2
        )


@pytest.mark.gpu
@pytest.mark.filterwarnings("ignore:Synchronization debug mode")
def test_the_host_never_waits_and_memory_stays_in_its_bound():
    chunk = on_gpu(100_000, 8192)
    layer = SparsePrefill([*MIXED, *[vertical_slash(1000, 6096)] * 28], TRITON, chunk.q.device)
    out = chunk.q.new_empty(chunk.q.shape)
    layer.attend(chunk, out)
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    torch.cuda.set_sync_debug_mode("error")
    try:
        layer.attend(chunk, out)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    peak = torch.cuda.max_memory_allocated() - before
    assert peak <= layer.builder.peak_bytes(8192, chunk.length)
    assert out.isfinite().all()


@pytest.mark.gpu
def test_blocks_may_lie_past_two_billion_elements():
    near, skipped = on_gpu(700, 200), 2**31 // (8 * 32 * 128)
    cache = near.cache.new_empty(2, skipped + near.cache.shape[1], *near.cache.shape[2:])
    cache[:, skipped:] = near.cache
    outs = []
    for chunk in (near, near._replace(cache=cache, table=near.table + skipped)):
        outs.append(chunk.q.new_empty(chunk.q.shape))
        SparsePrefill(MIXED * 8, TRITON, chunk.q.device).attend(chunk, outs[-1])
    assert torch.equal(*outs)
