"""Each Triton kernel against its reference: interpreted in float32, or on a GPU in bf16."""

from itertools import accumulate

import numpy as np
import pytest
import torch

from protocol.requests import NO_TOKEN
from tests.matrix import matrix
from tests.model_runtime.operands import KERNELS, Maker

# isort: split
from model_runtime.cache.pool import KvPool
from model_runtime.kernels import REFERENCE
from model_runtime.kernels.attention import decode_attention
from model_runtime.kernels.attention.overlap import overlap
from model_runtime.kernels.operands import FP8, PER_TOKEN, Flat, NormOutput, Pages, Tiles
from model_runtime.kernels.reference import padded_reads
from model_runtime.step import inputs
from model_runtime.step.batch import Batch
from model_specs.spec import GELU_TANH, SILU

# (query heads, KV heads, head size, block size)
SHAPES = [(8, 2, 128, 32), (9, 3, 64, 16), (2, 2, 64, 64)]
ODD = (7, 1, 64, 32)
WIDEST = (2, 1, 256, 32)  # in float32 it has tilings of its own


@pytest.mark.parametrize(("size", "scale"), [(576, 0.22), (4096, 1.0)])
@pytest.mark.parametrize("first_layer", [True, False])
def test_add_rms_norm(make, size, scale, first_layer):
    x, weight = make.randn(5, size), make.randn(size)
    residual = None if first_layer else make.randn(5, size)
    wide = None if first_layer else residual.float().clone()
    expected = REFERENCE.add_rms_norm(x.float(), wide, weight.float(), 1e-5, scale=scale)
    results = KERNELS.add_rms_norm(x, residual, weight, 1e-5, scale=scale)
    for got, wanted in zip(results, expected, strict=True):
        make.check(got, wanted)


@pytest.mark.parametrize(("outputs", "mixed"), [(3, False), (0, True), (0, False)])
def test_add_normed(make, outputs, mixed):
    x, other, residual = (make.randn(5, 2816) * make.randn(5, 1) for _ in range(3))
    weight, *weights = make.randn(4, 2816).float()
    norms = [NormOutput(each, None) for each in weights[:outputs]]
    beside, scalar = ((other, *weights[:2]), make.randn(1)) if mixed else (None, None)
    wide, wide_beside = residual.float().clone(), beside and (other.float(), *weights[:2])
    expected = REFERENCE.add_normed(x.float(), wide, weight, 1e-5, norms, wide_beside, scalar)
    results = KERNELS.add_normed(x, residual, weight, 1e-5, norms, beside, scalar)
    for got, wanted in zip([residual, *results], [wide, *expected], strict=True):
        make.check(got, wanted)


def test_cap_logits(make):
    logits = make.randn(3, 5001) * make.ints([[1], [3], [100]]) / 2
    expected = 30 * logits.float().tanh()
    for kernels in (KERNELS, REFERENCE):
        kernels.cap_logits(got := logits.clone(), 30.0)
        make.check(got, expected)


@pytest.mark.parametrize("size", [45, 4864])
def test_gated_activation(make, size):
    gate_up = make.randn(3, 2 * size) * 3
    make.check(KERNELS.gated_activation(gate_up), REFERENCE.gated_activation(gate_up.float()))


@pytest.mark.parametrize(("heads", "groups", "size", "page"), [*SHAPES, (0, 2, 128, 32)])
@pytest.mark.parametrize("normed", [False, True])
def test_rope_and_store(make, heads, groups, size, page, normed):
    qkv, cache = make.randn(5, heads + 2 * groups, size), make.randn(2, 4, groups, page, size)
    angles = torch.randn(100, size // 2, device=make.device) * 9
    cos_sin = torch.cat([angles.cos(), angles.sin()], dim=1)
    where = make.ints([0, 99, 7, 8, 3]), make.ints([3 * page + 1, 0, -1, page - 1, page])
    norms = (make.randn(size), make.randn(size)) if normed else None
    q_scale = 0.3 if size == 64 else 1.0
    wide_qkv, wide_cache = qkv.float().clone(), cache.float().clone()
    expected = REFERENCE.rope_and_store(wide_qkv, cos_sin, *where, wide_cache, norms, 1e-6, q_scale)
    q = KERNELS.rope_and_store(qkv, cos_sin, *where, cache, norms, 1e-6, q_scale)
    if heads:
        make.check(q, expected)
    make.check(cache.view(-1, size), wide_cache.view(-1, size))


@matrix(
    *(
        (shape, splits, False)
        for shape, splits in zip([*SHAPES, WIDEST], [1, 3, 37, 3], strict=True)
    ),
    *((shape, splits, True) for shape, splits in zip([*SHAPES, WIDEST], [3, 1, 3, 1], strict=True)),
    shape=[*SHAPES, WIDEST],
    splits=[1, 3, 37],
    fp8=[False, True],
)
def test_decode_attention(make, shape, splits, fp8):
    heads, groups, size, page = shape
    make.tolerance = max(make.tolerance, 2e-3 * fp8)  # it multiplies in float16
    lengths = [1, page, 65, 333] + [5000] * (make.device == "cuda")
    cache, pages = make.paged([*lengths, 0], groups, size, page)
    cache = cache.to(FP8) if fp8 else cache
    q = make.randn(len(lengths) + 1, heads + 2 * groups, size)[:, :heads]
    got, expected = q.new_full(q.shape, torch.nan), torch.empty(q.shape, device=make.device)
    KERNELS.decode_attention(q, cache, pages, make.splits(pages, splits), got)
    REFERENCE.decode_attention(q.float(), cache.float(), pages, None, expected)
    make.check(got[:-1], expected[:-1])
    assert not got[-1].any()  # padding


def test_decode_attention_leaves_out_listed_sequences_that_have_no_query(make):
    cache, pages = make.paged([70, 40, 300, 200], 2, 64, 32)
    q, out = make.randn(4, 4, 64), make.randn(4, 4, 64)
    expected, rows = out.float().clone(), pages.part(slice(2))
    KERNELS.decode_attention(q[:2], cache, rows, make.splits(pages, 2), out[:2])
    REFERENCE.decode_attention(q[:2].float(), cache.float(), rows, None, expected[:2])
    make.check(out, expected)


@pytest.mark.parametrize(("heads", "groups", "size", "page"), [*SHAPES, WIDEST])
def test_prefill_attention(make, heads, groups, size, page):
    chunks = [(0, 1), (0, 70), (100, 33), (64, 64), (190, 2)]  # (cached, new) tokens
    if make.device == "cuda":
        chunks += [(0, 2048), (3001, 700)] + [(5, 3)] * 300
    cache, pages = make.paged([sum(chunk) for chunk in chunks], groups, size, page)
    starts = make.ints([0, *accumulate(new for _, new in chunks)])
    q = make.randn(int(starts[-1]), heads + 2 * groups, size)[:, :heads]
    got, expected = q.new_full(q.shape, torch.nan), torch.empty(q.shape, device=make.device)
    KERNELS.prefill_attention(q, cache, pages, starts, got)
    REFERENCE.prefill_attention(q.float(), cache.float(), pages, starts, expected)
    make.check(got, expected)


@matrix((SHAPES[0], True), (SHAPES[2], False), shape=SHAPES, fp8=[False, True])
def test_prefill_attention_over_a_flat_copy(make, monkeypatch, shape, fp8):
    heads, groups, size, page = shape
    monkeypatch.setattr(inputs, "WORTH_FLAT", 0)
    sizes, lengths = [40, 1, 135, 64], [300, 1, 148, 64]
    if make.device == "cuda":
        sizes, lengths = [*sizes, 2048, 700], [*lengths, 2048, 3701]
    cache, pages = make.paged(lengths, groups, size, page)
    cache, starts = cache.to(FP8) if fp8 else cache, make.ints([0, *accumulate(sizes)])
    flat = Flat(*map(make.ints, inputs.lay_flat(np.array(sizes), np.array(lengths), 1 << 20)))
    q = make.randn(sum(sizes), heads + 2 * groups, size)[:, :heads]
    got, expected = q.new_full(q.shape, torch.nan), torch.empty(q.shape, device=make.device)
    KERNELS.prefill_attention(q, cache, pages, starts, got, flat)
    REFERENCE.prefill_attention(q.float(), cache, pages, starts, expected, flat)
    make.check(got, expected)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_the_decode_reference_keeps_large_scores_exact(dtype):
    make = Maker("cpu", dtype, 5e-3)
    (cache, pages), bias = make.paged([250], 2, 64, 32), 3 * make.randn(64)
    cache[0] += bias
    q, expected = make.randn(1, 8, 64) + bias, torch.empty(1, 8, 64)
    REFERENCE.prefill_attention(q.float(), cache.float(), pages, make.ints([0, 1]), expected)
    REFERENCE.decode_attention(q, cache, pages, make.splits(pages), got := torch.empty_like(q))
    make.check(got, expected)


@pytest.mark.parametrize("kept", [0, 10_000])
def test_the_decode_reference_follows_tables_that_change_in_place(monkeypatch, kept):
    monkeypatch.setattr(padded_reads, "_MOST_KEPT", kept)
    monkeypatch.setattr(padded_reads, "_GATHERED_BYTES", 1 << 17)  # two short rows at a time
    make = Maker("cpu", torch.float32, 1e-5)
    cache, pages = make.paged([5, 300, 70, 33, 129], 2, 64, 32)
    q, (got, expected) = make.randn(5, 6, 64), torch.empty(2, 5, 6, 64)
    for change in (
        lambda: None,
        lambda: pages.lengths.add_(1),
        lambda: pages.blocks.sub_(1).abs_(),
    ):
        change()
        REFERENCE.prefill_attention(q, cache, pages, make.ints(range(6)), expected)
        REFERENCE.decode_attention(q, cache, pages, make.splits(pages), got)
        make.check(got, expected)


@pytest.mark.parametrize("splits", [1, 3])
@pytest.mark.parametrize("fp8", [False, True])
def test_decode_attention_beside_other_work(make, monkeypatch, splits, fp8):
    def in_turn(launch, density, meanwhile, device):  # the interpreter has no streams
        counter = make.ints([0])
        launch(density, counter), meanwhile(), launch(density, counter)

    make.tolerance, lengths = max(make.tolerance, 2e-3 * fp8), [1, 70, 200]
    if make.device == "cuda":
        lengths = lengths * 300 + [30_000]
    else:
        monkeypatch.setattr(decode_attention, "overlap", in_turn)
    cache, pages = make.paged(lengths, 2, 128, 32)
    cache, q = cache.to(FP8) if fp8 else cache, make.randn(len(lengths), 8, 128)
    got, expected = torch.full_like(q, torch.nan), torch.empty(q.shape, device=make.device)
    calls = []
    KERNELS.decode_attention(
        q, cache, pages, make.splits(pages, splits), got, None, lambda: calls.append("kernel")
    )
    REFERENCE.decode_attention(
        q.float(), cache.float(), pages, None, expected, None, lambda: calls.append("reference")
    )
    make.check(got, expected)
    assert calls == ["kernel", "reference"]


@pytest.mark.gpu
def test_overlapped_work_follows_what_came_before_and_precedes_what_comes_after():
    source, seen = torch.zeros(2, 1, device="cuda")
    main = torch.cuda.current_stream()

    def launch(programs, counter):
        if torch.cuda.current_stream() != main:
            early = source.clone()
            torch.cuda._sleep(3 * 10**8)
            seen.copy_(early)

    for value in (1, 2):  # the first time, loading kernels and allocating may wait for the device
        torch.cuda._sleep(10**8)
        source.fill_(value)
        overlap(launch, 1, lambda: None, source.device)
        assert seen.item() == value


def test_only_large_dense_steps_with_much_to_decode_overlap():
    def overlaps(rows=64, chunks=(4096,), room=1 << 20, sparse=(), graph_tokens=0):
        lengths = [1024] * rows + list(chunks)
        tables = [np.arange(128, dtype=np.int32) + 128 * row for row in range(len(lengths))]
        batch = Batch([0] * (rows + sum(chunks)), lengths, [t.tobytes() for t in tables])
        batch.chunk_sizes = list(chunks)
        batch.sparse_chunks = list(sparse)
        pool = KvPool(torch.empty(1, 2, 1, 8, 32, 128), range(8))
        packed = inputs.PackedBatch(batch, [pool], flat_room=room, graph_tokens=graph_tokens)
        return packed.inputs(torch.from_numpy(packed.array)).overlaps

    assert overlaps()
    assert not overlaps(chunks=[2048])
    assert overlaps(chunks=[2048], graph_tokens=4096)
    assert not overlaps(chunks=[2048], graph_tokens=1024)
    assert not overlaps(chunks=[128] * 32)
    assert not any([overlaps(rows=0), overlaps(rows=63), overlaps(room=0), overlaps(sparse=[0])])


def test_kv_is_copied_flat_only_where_it_pays_and_fits():
    def starts(sizes, lengths, room=4096):
        return inputs.lay_flat(np.array(sizes), np.array(lengths), room)[0].tolist()

    assert starts([1000, 1000], [1000, 1500]) == [0, 1024]
    assert starts([1000, 1000], [1000, 1500], room=2500) == []
    assert starts([128] * 8, [128] * 8) == starts([20, 20], [1500, 1500]) == []


@pytest.mark.parametrize("fp8", [False, True])
def test_what_an_earlier_sequence_left_in_a_block_is_ignored(make, fp8):
    make.tolerance = max(make.tolerance, 2e-3 * fp8)
    cache, pages = make.paged([70], 2, 128, 32)
    q, starts = make.randn(70, 8, 128), make.ints([0, 70])
    dtype, expected = FP8 if fp8 else cache.dtype, torch.empty_like(q, dtype=torch.float32)
    REFERENCE.prefill_attention(q.float(), cache.to(dtype), pages, starts, expected)
    cache[:, pages.blocks[2], :, 6:] = torch.nan
    cache, got = cache.to(dtype), torch.empty_like(q)
    for flat in (None, Flat(make.ints([0]), make.ints([0, 0]))):
        KERNELS.prefill_attention(q, cache, pages, starts, got, flat)
        make.check(got, expected)
    for kernels in (KERNELS, REFERENCE):
        kernels.decode_attention(q[-1:], cache, pages, make.splits(pages), got[:1])
        make.check(got[:1], expected[-1:])


@pytest.mark.gpu
def test_a_layer_of_the_pool_may_pass_two_billion_elements():
    make = Maker("cuda", torch.bfloat16, 1e-2)
    last = 2**31 // (2 * 32 * 128) + 5
    cache = torch.zeros(2, last + 1, 2, 32, 128, dtype=make.dtype, device="cuda")
    small = torch.zeros(2, 1, 2, 32, 128, device="cuda")
    qkv, cos_sin, positions = (
        make.randn(9, 12, 128),
        make.randn(9, 128).float(),
        make.ints(range(9)),
    )
    results = []
    for kernels, pool, block in ((REFERENCE, small, 0), (KERNELS, cache, last)):
        x, slots = qkv.to(pool.dtype), positions + block * 32
        q = kernels.rope_and_store(x, cos_sin, positions, slots, pool, None, 0.0)
        pages = Pages(make.ints([9]), make.ints([0]), make.ints([block]))
        out = q.new_empty(10, 8, 128)
        kernels.prefill_attention(q, pool, pages, make.ints([0, 9]), out[:9])
        kernels.decode_attention(q[8:], pool, pages, make.splits(pages), out[9:])
        results.append(out)
    make.check(results[1], results[0])


def test_sample(make):
    size, repeats = (128_256, 40) if make.device == "cuda" else (5001, 2)
    logits = make.randn(3, size + 7)[:, :size] * 3
    logits[1, ::2] = -torch.inf
    inf = torch.inf
    settings = [(0, 1, -inf), (1, 1, -inf), (0.6, 0.9, -inf), (2, 0.05, -inf), (1.5, 0.5, 7.0)]
    settings = torch.tensor([*settings, (1, 0, -inf)] * 3 * repeats, device=make.device)
    rows = make.ints([row for row in range(3) for _ in range(6 * repeats)])
    keys = torch.randint(-(2**31), 2**31, (len(rows), 2), dtype=torch.int32, device=make.device)
    arguments = (logits, rows, *settings.T.contiguous(), keys)
    got, expected = KERNELS.sample(*arguments), REFERENCE.sample(*arguments)
    assert got.tolist() == expected.tolist()
    assert len(set(got.tolist())) > 12


def test_logits_with_nan_or_infinity_draw_no_token(make):
    logits, inf = make.randn(5, 5001), torch.inf
    logits[0, 4500], logits[1, 7], logits[2], logits[3] = torch.nan, inf, torch.nan, -inf
    logits[4, :-1] = -inf  # as a grammar leaves it
    settings = [(0, 1, -inf), (1, 1, -inf), (0.6, 0.5, -9.0)]
    settings = torch.tensor(settings * 5, device=make.device).T.contiguous()
    rows = make.ints([row for row in range(5) for _ in range(3)])
    for kernels in (KERNELS, REFERENCE):
        tokens = kernels.sample(logits, rows, *settings, make.ints([[1, 2]] * 15))
        assert tokens.tolist() == [NO_TOKEN] * 12 + [5000] * 3


def test_mask_logits(make):
    logits = make.randn(4, 5008)[:, :5001]
    masks = torch.randint(-(2**31), 2**31, (2, 157), dtype=torch.int32, device=make.device)
    expected = logits.clone()
    REFERENCE.mask_logits(expected, make.ints([3, 1]), masks)
    KERNELS.mask_logits(logits, make.ints([3, 1]), masks)
    assert torch.equal(logits, expected)
    assert logits.isinf().any(dim=1).tolist() == [False, True, False, True]


@matrix(
    (SHAPES[0], 1, False),
    (ODD, 2, True),
    shape=[*SHAPES[:2], ODD],
    splits=[1, 2],
    fp8=[False, True],
)
def test_decode_attention_over_shared_prefixes(make, shape, splits, fp8):
    heads, groups, size, page = shape
    make.tolerance = max(make.tolerance, 2e-3 * fp8)
    common = [0] + [3 * page] * 16 + [0] + [5 * page] * 2
    lengths = [tokens + 1 + 9 * row for row, tokens in enumerate(common)]
    cache, pages = make.paged(lengths, groups, size, page)
    cache = cache.to(FP8) if fp8 else cache
    # With padding, so that one program has two tiles to do.
    tiles = Tiles(make.ints([[1, 16], [0, 0], [0, 0], [18, 2], [0, 0]]), make.ints(common))
    starts = pages.starts.tolist()
    for first, count in tiles.rows.tolist():
        shared = pages.blocks[starts[first] :][: common[first] // page].clone()
        for start in starts[first : first + count]:
            pages.blocks[start : start + len(shared)] = shared
    q = make.randn(len(lengths), heads + 2 * groups, size)[:, :heads]
    got, expected = q.new_full(q.shape, torch.nan), torch.empty(q.shape, device=make.device)
    KERNELS.decode_attention(q, cache, pages, make.splits(pages, splits), got, tiles)
    REFERENCE.decode_attention(q.float(), cache.float(), pages, None, expected, tiles)
    make.check(got, expected)


@pytest.mark.gpu  # the interpreter does not round to FP8 as the hardware does
def test_kernels_that_write_fp8():
    make = Maker("cuda", torch.bfloat16, 0.04)  # FP8 keeps four bits
    x, weight = make.randn(5, 4864) * make.randn(5, 1), make.randn(4864)
    for got, expected in [
        (KERNELS.quantize(x), x),
        (KERNELS.gated_activation(x, PER_TOKEN), REFERENCE.gated_activation(x.float())),
        (
            KERNELS.add_rms_norm(x, None, weight, 1e-5, PER_TOKEN)[0],
            REFERENCE.add_rms_norm(x, None, weight, 1e-5)[0],
        ),
        (
            KERNELS.add_normed(x, x.clone(), weight, 1e-5, [NormOutput(weight, PER_TOKEN)])[0],
            REFERENCE.add_normed(x, x.clone(), weight, 1e-5, [NormOutput(weight, None)])[0],
        ),
    ]:
        make.check(got.values.float() * got.scales, expected)
        assert torch.allclose(got.scales, REFERENCE.quantize(expected).scales, rtol=0.02)

    qkv, positions = make.randn(5, 12, 128), make.ints(range(5))
    qkv[0, -1, 0] = 1000  # beyond FP8's range
    caches = torch.zeros(2, 2, 1, 2, 32, 128, dtype=FP8, device="cuda")
    cos_sin = make.randn(5, 128).float()
    for kernels, cache in zip((REFERENCE, KERNELS), caches, strict=True):
        kernels.rope_and_store(qkv.clone(), cos_sin, positions, positions, cache, None, 0.0)
    make.check(caches[1].flatten(0, 2), caches[0].flatten(0, 2))


@pytest.mark.gpu  # the interpreter cannot run inline assembly
@pytest.mark.parametrize("activation", [SILU, GELU_TANH])
@pytest.mark.parametrize("fp8", [False, True])
@pytest.mark.parametrize(("tokens", "size", "hidden"), [(2047, 14336, 4096), (3, 200, 576)])
def test_gated_product(tokens, size, hidden, fp8, activation):
    from model_runtime.kernels.products.gated_product import GatedProduct

    if torch.cuda.get_device_capability() != (9, 0):
        pytest.skip("needs a Hopper GPU")
    make = Maker("cuda", torch.bfloat16, 1e-2)
    x = make.randn(tokens, hidden) * (1 + make.randn(tokens, 1).abs())
    weight = make.randn(2 * size, hidden) * make.randn(2 * size, 1) * 0.02
    if fp8:
        x, weight = REFERENCE.quantize(x), REFERENCE.quantize(weight)
        got = GatedProduct(weight.values, weight.scales, activation)(x)
        x, weight = (each.values.float() * each.scales for each in (x, weight))
    else:
        got = GatedProduct(weight, None, activation)(x)
    make.check(got, REFERENCE.gated_activation(x.float() @ weight.float().T, None, activation))


def test_attention_over_fp8_kv(make):
    make.tolerance = max(make.tolerance, 2e-3)  # it multiplies in float16
    cache, pages = make.paged([70, 333], 2, 128, 32)
    cache, starts = cache.to(FP8), make.ints([0, 70, 100])
    q = make.randn(102, 8, 128)
    results = []
    for kernels, x in ((KERNELS, q), (REFERENCE, q.float())):
        results.append(out := torch.empty_like(x))
        kernels.prefill_attention(x[:100], cache, pages, starts, out[:100])
        kernels.decode_attention(x[100:], cache, pages, make.splits(pages), out[100:])
    make.check(*results)
