"""The kernels of `--reproducible` give a token the same bits in any step."""

from functools import partial

import numpy as np
import pytest
import torch

from tests.model_runtime.operands import KERNELS, Maker

# isort: split
from model_runtime.kernels import REFERENCE
from model_runtime.kernels.operands import FP8, Flat, Matrices, Pages, Rounding, Tiles
from model_runtime.kernels.products.gated_product import gated_product
from model_runtime.kernels.reference.delta_rule import read_records
from model_runtime.kernels.reproducible import in_fixed_order
from model_runtime.sampling.scores import score
from model_runtime.step import inputs
from model_runtime.weights.formats import FORMATS
from model_runtime.weights.formats.block_fp8 import quantize_blocks
from model_specs.spec import GELU_TANH, SILU
from tests.model_runtime.four_bit.test_kernels import KINDS, matrices
from tests.model_runtime.kernels.test_delta_kernels import PUBLISHED, SMALL, Layer
from tests.model_runtime.kernels.test_expert_kernels import CLAMPED, counts_for, uneven
from tests.model_runtime.kernels.test_window_kernels import plain_attention

FIXED = in_fixed_order(KERNELS)
SLOW = pytest.mark.slow


@pytest.fixture
def make(make, request):
    if make.device == "cpu":
        request.getfixturevalue("tensor_cores")
        make.dtype, make.tolerance = torch.float16, 3e-3
    return make


class Sequence:
    """Outputs are in float32, so that rounding hides no difference."""

    def __init__(self, make, kernels, heads, size, page, fp8, window):
        self.make, self.kernels, self.page = make, kernels, page
        self.length = 1200 if make.device == "cuda" else 150
        cache, self.pages = make.paged([self.length], 1, size, page)
        self.cache, self.q = cache.to(FP8) if fp8 else cache, make.randn(self.length, heads, size)
        self.options = {"window": window, "sinks": make.randn(heads) if window else None}

    def seen_from(self, start, end):
        """The right answer, and a cache in which all that these queries must not read is NaN."""
        cache, table = self.cache.float(), self.pages.blocks.clone()
        unwritten = torch.arange(end, self.length, device=table.device)
        cache[:, table[unwritten // self.page], :, unwritten % self.page] = torch.nan
        pages = Pages(self.make.ints([end]), self.pages.starts, table)
        q, cache = self.q[start:end], cache.to(self.cache.dtype)
        return *plain_attention(q, cache, pages, [len(q)], **self.options), pages

    def prefill(self, start, end, flat=False):
        (expected, cache, pages), ints = self.seen_from(start, end), self.make.ints
        sizes = np.array([end - start]), np.array([end])
        layout = Flat(*map(ints, inputs.lay_flat(*sizes, 1 << 20))) if flat else None
        out, starts = torch.empty_like(expected), ints([0, end - start])
        self.kernels.prefill_attention(
            self.q[start:end], cache, pages, starts, out, layout, **self.options
        )
        self.make.check(out, expected)
        return out

    def decode(self, position, common=0, meanwhile=None):
        (expected, cache, pages), ints = self.seen_from(position, position + 1), self.make.ints
        rows = 3 if common else 1
        tiles = Tiles(ints([[0, rows]]), ints([common] * rows)) if common else None
        pages = Pages(ints([position + 1] * rows), ints([0] * rows), pages.blocks)
        q, out = self.q[[position] * rows], expected.new_empty(rows, *expected.shape[1:])
        splits = self.make.splits(pages, 2)
        self.kernels.decode_attention(
            q, cache, pages, splits, out, tiles, meanwhile, **self.options
        )
        return out[-1]

    def disagreements(self):
        whole, window = self.prefill(0, self.length), self.options["window"]
        start, last = self.length - 43, self.length - 1
        found = {"chunk": (self.prefill(start, last), whole[start:last])}
        if self.make.device == "cpu" or torch.cuda.get_device_capability() == (9, 0):
            found["flat"] = self.prefill(start, last, flat=True), whole[start:last]
        for position in (0, 63, 64, start, last):
            found[position] = self.decode(position), whole[position]
        if self.make.device == "cuda":
            found["overlapped"] = self.decode(last, meanwhile=lambda: None), whole[last]
        if not window:
            found["shared"] = self.decode(last, common=96 // self.page * self.page), whole[last]
        return [name for name, pair in found.items() if not torch.equal(*pair)]


@pytest.mark.parametrize(
    ("heads", "size", "page", "fp8", "window"),
    [
        (2, 64, 32, True, None),
        (2, 32, 16, False, 41),
        pytest.param(4, 128, 32, False, None, marks=SLOW),
        pytest.param(4, 128, 32, True, None, marks=SLOW),
        pytest.param(8, 128, 64, True, 100, marks=SLOW),
        pytest.param(3, 64, 16, True, 7, marks=SLOW),
        pytest.param(8, 64, 32, False, 128, marks=SLOW),
        pytest.param(2, 256, 32, True, 41, marks=SLOW),
        pytest.param(2, 256, 16, False, None, marks=SLOW),
        pytest.param(8, 512, 32, True, None, marks=SLOW),
        pytest.param(1, 16, 32, True, None, marks=SLOW),
    ],
)
def test_the_attention_kernels_agree(make, monkeypatch, heads, size, page, fp8, window):
    monkeypatch.setattr(inputs, "WORTH_FLAT", 0)
    assert Sequence(make, FIXED, heads, size, page, fp8, window).disagreements() == []


@SLOW
def test_the_usual_attention_kernels_do_not(make, monkeypatch):
    monkeypatch.setattr(inputs, "WORTH_FLAT", 0)
    sequence = Sequence(make, KERNELS, 2, 64, 32, True, None)
    assert {sequence.length - 1, "shared"} <= set(sequence.disagreements())


@pytest.mark.parametrize(("outputs", "size", "biased"), [(300, 100, True), (1, 64, False)])
def test_linear(make, outputs, size, biased):
    if make.device == "cuda":
        outputs, size = outputs * 20 + 1, size * 30
    counts = [1, 70, 600, 5000] if make.device == "cuda" else [1, 70]
    x, weight = make.randn(counts[-1], size), make.randn(outputs, size)
    bias = make.randn(outputs) if biased else None
    whole = FIXED.linear(x, weight, bias)
    expected = REFERENCE.linear(x.float(), weight.float(), bias.float() if biased else None)
    make.check(whole.view(1, -1), expected.view(1, -1))
    for count in counts:
        assert torch.equal(FIXED.linear(x[-count:].clone(), weight, bias), whole[-count:])


def check_steps(make, kernel, size, counts):
    """The last tokens of the largest step get the same bits in each smaller one."""
    x = make.randn(counts[-1], size)
    whole = kernel(x)
    assert whole.isfinite().all() and whole.any()
    for count in counts[:-1]:
        assert torch.equal(kernel(x[-count:].clone()), whole[-count:]), count


def in_format(make, number_format, count, outputs, inputs):
    """Matrices' values and scales. None for `count` gives a single one."""
    if number_format in KINDS:
        return matrices(make, number_format, count, outputs, inputs)[:2]
    weight = uneven(make, *[count] if count else [], outputs, inputs)
    if number_format == "plain":
        return weight.to(make.dtype), None
    return (quantize_blocks if number_format == "block" else REFERENCE.quantize)(weight)[:2]


@SLOW
@pytest.mark.parametrize("number_format", ["fp8", "block", "int 128", "int in order", "nvfp4"])
def test_quantised_products_in_tiles_of_every_height(make, number_format):
    on_gpu = make.device == "cuda"
    if number_format == "fp8" and not on_gpu:
        pytest.skip("it is cuBLAS's")
    outputs, size = (4096, 1280) if on_gpu else (64, 128)
    weight, bias = in_format(make, number_format, None, outputs, size), make.randn(outputs)
    own = FORMATS[{"fp8": "fp8", "block": "block-fp8"}.get(number_format, "4-bit")]
    counts = [1, 33, 200, 520, 3000] if on_gpu else [1, 33, 520]
    check_steps(make, lambda x: own.multiply(FIXED, x, *weight, bias), size, counts)


@SLOW
@pytest.mark.filterwarnings("ignore::RuntimeWarning")  # of the tokens that pad the routing
@pytest.mark.parametrize("number_format", ["plain", "fp8", "block", "int in order", "mxfp4"])
def test_experts_in_tiles_of_every_height(make, number_format):
    count, hidden, size = (8, 1024, 768) if make.device == "cuda" else (3, 128, 128)
    both = [
        Matrices(
            *in_format(make, number_format, count, outputs, inputs), make.randn(count, outputs)
        )
        for outputs, inputs in ((2 * size, hidden), (hidden, size))
    ]

    def experts(x):
        routing = FIXED.route(x[:, :count].contiguous(), 2, True, counts_for(make, count))
        if both[0].in_fp8:
            x = FIXED.quantize(x, Rounding(per_block=number_format == "block"))
        return FIXED.experts(x, routing, *both, CLAMPED)

    # For each expert: few tokens, a low tile, half of a tall one, and several.
    check_steps(make, experts, hidden, [1, *(n * count // 2 for n in (8, 40, 50, 150))])


@pytest.mark.gpu
@pytest.mark.parametrize("number_format", ["plain", "fp8"])
def test_the_fused_gate_in_every_tile(number_format):
    if torch.cuda.get_device_capability() != (9, 0):
        pytest.skip("only Hopper takes it")
    make = Maker("cuda", torch.bfloat16, 0)
    gate = gated_product(*in_format(make, number_format, None, 4096, 1024), fixed_order=True)
    prepare = FIXED.quantize if number_format == "fp8" else torch.clone
    check_steps(make, lambda x: gate(prepare(x)), 1024, [1, 128, 256, 512, 1024, 5000])


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_on_the_cpu_a_token_may_end_inside_a_vector(dtype):
    make, kernels = Maker("cpu", dtype, 0), in_fixed_order(REFERENCE)
    weight, gate_up = make.randn(30), Matrices(make.randn(1, 60, 30))

    def expert(x):
        routing = kernels.route(x[:, :1], 1, True, counts_for(make, 1))
        return kernels.experts(x, routing, gate_up, Matrices(gate_up.values[:, :30]), CLAMPED)

    for kernel in (
        *(partial(kernels.gated_activation, activation=x) for x in (SILU, GELU_TANH, CLAMPED)),
        lambda x: kernels.gate_heads(x[:, None], x),
        lambda x: kernels.gate_heads(x[:, None], x, None, weight, 1e-6),
        lambda x: kernels.add_rms_norm(x, x.flip(1), weight, 1e-6, None, 0.22)[0],
        expert,
    ):
        check_steps(make, kernel, 30, [*range(1, 32), 64])


@pytest.mark.parametrize("kernels", [FIXED, in_fixed_order(REFERENCE)], ids=["triton", "reference"])
def test_a_recurrent_state_does_not_depend_on_how_its_tokens_came(make, kernels):
    if make.device == "cuda" and not kernels.in_triton:
        pytest.skip("a GPU never runs it")
    make.tolerance *= 2
    layer = Layer(make, PUBLISHED if make.device == "cuda" else SMALL)
    given, outputs = layer.tokens(9), [layer.tokens(9)[2] for _ in range(2)]

    def tokens(rows, out):
        layer.tokens = lambda _: (given[0][rows], given[1][rows], outputs[out][rows])

    tokens(slice(9), 0)  # `prefill` leaves out its last
    layer.prefill(kernels, (8, -1, 0))
    for rows, source, target in [(slice(2), -1, 2), (slice(1, 4), 2, 1), (slice(3, 7), 1, 1)]:
        tokens(rows, 1)
        layer.prefill(kernels, (len(given[0][rows]) - 1, source, target))
    for row in (6, 7):
        tokens(slice(row, row + 1), 1)
        layer.decode(kernels, [1])
    assert torch.equal(outputs[0][:8], outputs[1][:8])
    whole, in_parts = (read_records(layer.records[n], layer.spec, make.dtype) for n in (0, 1))
    assert all(map(torch.equal, whole, in_parts))


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_alternatives_that_tie_come_in_the_order_of_their_ids(device):
    logits = torch.randint(3, (5, 2051), generator=torch.Generator().manual_seed(0)).to(device)
    logits = logits.to(torch.bfloat16)
    logits[4, 2:] = -torch.inf
    tokens, expected = torch.arange(5, device=device), logits.float().log_softmax(-1)

    def read(rows, count):
        scores = score(logits[rows].clone(), tokens[rows], count, fixed_order=True)
        logits.cpu()  # waits for the device
        return scores.read()

    together = read(slice(5), 4)
    for row, found in enumerate(together):
        values, ids = (x[:4].tolist() for x in expected[row].sort(descending=True, stable=True))
        assert [token for token, _ in found.top] == ids
        assert [value for _, value in found.top] == pytest.approx(values)
        assert read(slice(row, row + 1), 4) == [found]
