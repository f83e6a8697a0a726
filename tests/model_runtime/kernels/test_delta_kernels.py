"""The gated delta rule's kernels and their references, against the rule taken token by token."""

from itertools import accumulate

import pytest
import torch
from torch.nn import functional as F

from model_runtime.kernels import REFERENCE
from model_runtime.kernels.operands import PER_BLOCK, PER_TOKEN, DeltaWeights, Segments
from model_runtime.kernels.reference.delta_rule import read_records
from model_runtime.kernels.reference.pointwise import dequantize
from model_specs.delta_record import PENDING, TILE
from model_specs.spec import DeltaNetSpec
from tests.model_runtime.operands import KERNELS

SMALL = DeltaNetSpec(heads=2, key_heads=1, key_size=32, value_size=16, conv_size=4)
ODD = DeltaNetSpec(heads=6, key_heads=2, key_size=16, value_size=128, conv_size=3)
PUBLISHED = DeltaNetSpec(heads=32, key_heads=16, key_size=128, value_size=128, conv_size=4)


class Layer:
    """Random weights, a pool of arbitrary bits, and each slot's tokens so far."""

    def __init__(self, make, spec, slots=6):
        self.make, self.spec, self.history = make, spec, {-1: []}
        self.channels = 2 * spec.key_heads * spec.key_size + spec.heads * spec.value_size
        rates = torch.logspace(-1, 1, spec.heads, device=make.device)
        biases = torch.linspace(-6, -1, spec.heads, device=make.device)
        self.weights = DeltaWeights(spec, make.randn(spec.conv_size, self.channels), rates, biases)
        size = spec.record_size(make.dtype.itemsize)
        self.pool = torch.full((slots, spec.heads + 1, size), -1, device=make.device).int()
        self.records = self.pool.view(torch.float32)[:, :-1]  # NaN in any dtype

    def tokens(self, count):
        qkv = self.make.randn(count, self.channels + 16)[:, :-16]
        out = qkv.new_full((count, self.spec.heads, self.spec.value_size), torch.nan)
        return qkv, self.make.randn(count, 2 * self.spec.heads), out

    def prefill(self, kernels, *segments, change=None):
        """Each is a size, a source and a target. A token that no segment has follows each."""
        sizes, sources, targets = zip(*segments, strict=True)
        *firsts, total = accumulate((size + 1 for size in sizes), initial=0)
        tiles = [(n, at) for n, size in enumerate(sizes) for at in range(0, size, TILE)]
        (qkv, gates, out), ints = self.tokens(total), self.make.ints
        if change:
            change(qkv, gates)
        where = Segments(ints(firsts), ints(sizes), ints(tiles)), ints(sources), ints(targets)
        kernels.delta_prefill(qkv, gates, self.weights, self.records, *where, out)
        for first, (size, source, target) in zip(firsts, segments, strict=True):
            rows = slice(first, first + size)
            self._check(qkv[rows], gates[rows], out[rows], source, target)
            assert out[rows.stop].isnan().all()

    def decode(self, kernels, slots):
        qkv, gates, out = self.tokens(len(slots))
        kernels.delta_decode(qkv, gates, self.weights, self.records, self.make.ints(slots), out)
        for row, slot in enumerate(slots):
            if slot < 0:
                assert not out[row].any()
            else:
                self._check(qkv[row, None], gates[row, None], out[row, None], slot, slot)

    def _check(self, qkv, gates, out, source, target):
        inputs, state = self.history[source] or (qkv[:0], 0)
        inputs = torch.cat([inputs, qkv])
        expected, state = token_by_token(inputs, gates, self.weights, state)
        self.make.check(out, expected)
        if target >= 0:
            self.history[target] = inputs, state
            self.make.check(read_records(self.records[target], self.spec, qkv.dtype)[0], state)
        assert (self.pool[:, -1] == -1).all() and (self.pool[-1] == -1).all()  # nobody's


def token_by_token(inputs, gates, weights, state):
    """The outputs of the last len(gates) tokens, and the state after them, in float64."""
    spec, count = weights.spec, len(gates)
    padded = F.pad(inputs.double(), (0, 0, spec.conv_size - 1, 0)).unfold(0, spec.conv_size, 1)
    mixed = F.silu((padded[-count:] * weights.conv.T).sum(-1))
    keys = spec.key_heads * spec.key_size
    q, k = (x.unflatten(1, (spec.key_heads, -1)) for x in mixed[:, : 2 * keys].chunk(2, dim=1))
    q, k = (x / (x.square().sum(-1, keepdim=True) + 1e-6).sqrt() for x in (q, k))
    q, k = (x.repeat_interleave(spec.heads // spec.key_heads, 1)[..., None] for x in (q, k))
    v = mixed[:, 2 * keys :].view(count, spec.heads, 1, -1)
    b, a = gates.double().chunk(2, dim=1)
    beta, decay = b.sigmoid(), (-weights.rates * F.softplus(a + weights.biases)).exp()
    outputs = []
    for n in range(count):
        state = state * decay[n, :, None, None]
        known = (k[n] * state).sum(1, keepdim=True)
        state = state + k[n] * beta[n, :, None, None] * (v[n] - known)
        outputs.append((q[n] * state).sum(1) * spec.key_size**-0.5)
    return torch.stack(outputs), state


@pytest.fixture(params=[SMALL, pytest.param(ODD, marks=pytest.mark.slow)], ids=["small", "odd"])
def layer(request, make):
    on_gpu = make.device == "cuda"
    make.tolerance *= 2 if on_gpu else 3
    return Layer(make, PUBLISHED if on_gpu and request.param is SMALL else request.param)


@pytest.fixture(params=[KERNELS, REFERENCE], ids=["triton", "reference"])
def kernels(request):
    return request.param


def test_segments_end_anywhere_and_go_on_from_any_slot(layer, kernels):
    long = 1000 if layer.make.device == "cuda" else 2 * TILE + 1
    layer.prefill(kernels, (long, -1, 3), (1, -1, 0), (TILE, -1, 1))
    layer.prefill(kernels, (1, 0, 0), (2, 3, 2), (7, 3, -1), (TILE + 2, 1, 1))
    layer.prefill(kernels, (3, 0, 0), (3, 2, 4))


def test_a_copy_of_a_record_is_complete_at_every_step_of_decode(layer, kernels):
    layer.prefill(kernels, (5, -1, 2))
    for _ in range(PENDING + 2):
        layer.pool[0], layer.history[0] = layer.pool[2], layer.history[2]
        layer.decode(kernels, [2, -1])
        layer.decode(REFERENCE, [0])
    layer.prefill(kernels, (3, 2, 1))  # with updates pending
    layer.prefill(kernels, (3, 2, 2))
    layer.decode(kernels, [1, 2])


@pytest.mark.slow
def test_decode_writes_the_state_once_in_eight_steps(layer):
    layer.prefill(REFERENCE, (5, -1, 0))
    state, written = layer.records[0, :, : layer.spec.key_size * layer.spec.value_size], []
    for step in range(2 * PENDING + 1):
        before = state.clone()
        layer.decode(KERNELS, [0])
        written += [step] * (not torch.equal(state, before))
    assert written == [8, 16]


@pytest.mark.slow
@pytest.mark.parametrize("a", [-20, 60])
def test_a_repeated_token_that_overwrites_all_is_stable_however_fast_the_state_fades(layer, a):
    def repeat(qkv, gates):
        qkv[:], gates[:, : layer.spec.heads], gates[:, layer.spec.heads :] = qkv[0].clone(), 9, a

    layer.prefill(KERNELS, (TILE + 9, -1, 0), change=repeat)


@pytest.mark.parametrize("rounding", [None, PER_TOKEN, PER_BLOCK])
@pytest.mark.parametrize("normed", [False, True])
def test_gate_heads(make, rounding, normed):
    x, gate = make.randn(3, 6, 64), make.randn(3, 400)[:, 16:]
    norm = make.randn(64) if normed else None
    got = KERNELS.gate_heads(x, gate, rounding, norm, 0.1)
    expected = REFERENCE.gate_heads(x.float(), gate.float(), None, norm, 0.1)
    if rounding:
        make.check(got.scales, REFERENCE.quantize(expected, rounding).scales)
        make.tolerance = 0.04 if make.device == "cuda" else 0.15  # the interpreter rounds worse
        got = dequantize(got.values, got.scales)
    make.check(got, expected)


@pytest.mark.parametrize(("size", "turning"), [(256, 64), (32, 12)])
def test_rope_on_a_part_of_each_head(make, size, turning):
    qkv, cache = make.randn(3, 7, size), make.randn(2, 1, 2, 16, size)
    angles = torch.randn(9, turning // 2, device=make.device) * 9
    given = torch.cat([angles.cos(), angles.sin()], 1), make.ints([0, 8, 3]), make.ints([5, -1, 0])
    norms, wide_cache = (make.randn(size), make.randn(size)), cache.float().clone()
    expected = REFERENCE.rope_and_store(qkv.float().clone(), *given, wide_cache, norms, 1e-6)
    make.check(KERNELS.rope_and_store(qkv, *given, cache, norms, 1e-6), expected)
    make.check(cache.view(-1, size), wide_cache.view(-1, size))
