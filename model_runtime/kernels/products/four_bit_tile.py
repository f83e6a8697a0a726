"""Unpacks 4-bit weights in registers, and the loop of the dense and the grouped product over them.

`GroupScales` has the layout. A pair is two neighbouring 16-bit floats in an int32, so that each
instruction serves two weights.
"""

import triton
import triton.language as tl

from model_runtime.kernels.gpu import INTERPRETED
from model_runtime.kernels.products.tile_product import load_for_outputs

_BOTH = tl.constexpr(0x10001)  # times 16 bits, it puts them in both halves of a pair
_SIGNS = tl.constexpr(-0x7FFF8000)  # 0x80008000
STEP = tl.constexpr(64)  # inputs of a tile


@triton.jit
def multiply_four_bit_tile(
    x_ptr: tl.tensor,  # [any, K]
    rows: tl.tensor,  # of x
    real: tl.tensor,  # which of them exist
    words_ptr: tl.tensor,  # of matrices with PARTS * N outputs
    scales_ptr: tl.tensor,
    row_scales_ptr: tl.tensor,
    matrix: tl.tensor,
    column: tl.tensor,
    N: tl.constexpr,
    K: tl.constexpr,
    GROUP_SIZE: tl.constexpr,
    PARTS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> tl.tensor:
    """x's rows times COLUMNS outputs of each part: [rows, parts * columns] in float32.

    The weights are the left operand, the only one that Hopper's tensor cores take from registers.
    """
    DTYPE: tl.constexpr = x_ptr.dtype.element_ty
    FLOATS: tl.constexpr = row_scales_ptr is not None
    inner = tl.arange(0, STEP)[None, :]
    x_ptrs = x_ptr + rows.to(tl.int64)[:, None] * K + inner
    sums = tl.zeros((PARTS * COLUMNS, rows.shape[0]), tl.float32)
    for step in range(tl.cdiv(K, STEP)):
        inside = (
            real[:, None] if K // STEP * STEP == K else real[:, None] & (step * STEP + inner < K)
        )
        x = tl.load(x_ptrs + step * STEP, inside, 0.0)
        tile = unpack_tile(
            words_ptr,
            scales_ptr,
            matrix,
            column,
            step,
            N,
            K,
            GROUP_SIZE,
            PARTS,
            COLUMNS,
            FLOATS,
            DTYPE,
        )
        sums = _awaited(tl.dot(tile, x.T, sums, input_precision="ieee"))
    result = sums.T
    if FLOATS:
        result *= load_for_outputs(row_scales_ptr, matrix, column, N, PARTS, COLUMNS)
    return result


@triton.jit
def _awaited(sums: tl.tensor) -> tl.tensor:
    """No instruction, but a use of the sums, so that the product has ended before the loop goes on.

    Otherwise Triton lets it run into the next step on Hopper, whose unpacking overwrites the
    registers that it is still reading. That gives wrong sums now and then.
    """
    if not INTERPRETED:
        sums = tl.inline_asm_elementwise("", "=f,0", [sums], tl.float32, False, 1)
    return sums


@triton.jit
def unpack_tile(
    words_ptr: tl.tensor,
    scales_ptr: tl.tensor,
    matrix: tl.tensor,
    column: tl.tensor,
    step: tl.tensor,
    N: tl.constexpr,
    K: tl.constexpr,
    GROUP_SIZE: tl.constexpr,
    PARTS: tl.constexpr,
    COLUMNS: tl.constexpr,
    FLOATS: tl.constexpr,
    DTYPE: tl.constexpr,
) -> tl.tensor:
    """[parts * columns, STEP] in DTYPE, but for the rows' scales. Beyond the matrix it is finite.

    Triton gives each thread the words that it needs only if nothing but loads and constants enters
    the arithmetic. With a `tl.arange` or a variable in it, the result goes through shared memory.
    """
    OUTPUTS: tl.constexpr = PARTS * COLUMNS
    PAIR: tl.constexpr = tl.float16 if DTYPE.is_fp16() else tl.bfloat16
    words = _load(words_ptr, matrix, step * 2, column, K // 32, N, PARTS, COLUMNS, 2, 4)
    # From here on the dimensions are the output, the 32 inputs, t and p // 2.
    words = words.reshape(OUTPUTS, 2, 4)
    words = tl.join(words, words >> 8)
    if FLOATS:
        SHARED: tl.constexpr = GROUP_SIZE // 16  # outputs in a word
        STEPS: tl.constexpr = (K + STEP - 1) // STEP
        scales = _load(
            scales_ptr,
            matrix,
            step,
            column // SHARED,
            STEPS,
            N // SHARED,
            PARTS,
            COLUMNS // SHARED,
            1,
            1,
        )
        scales = tl.join(scales, scales >> 16)
        if SHARED == 2:
            scales = scales.reshape(OUTPUTS // 16, 8, 2).permute(0, 2, 1)
        scales = tl.join(scales & 255, scales >> 8 & 255).reshape(OUTPUTS, 2, 1, 2 // SHARED)
        pairs = tl.join(_floats(words, 0, scales, PAIR), _floats(words, 4, scales, PAIR))
    else:
        GROUPS: tl.constexpr = 4 if GROUP_SIZE == 16 else 2 if GROUP_SIZE == 32 else 1
        first = step * STEP // GROUP_SIZE
        scales = _load(
            scales_ptr, matrix, first, column, K // GROUP_SIZE, N, PARTS, COLUMNS, GROUPS, 1
        )
        scales = scales.reshape(OUTPUTS, min(GROUPS, 2), 1, (GROUPS + 1) // 2)
        factors = (scales & -16).to(tl.float32, bitcast=True).to(DTYPE)
        pairs = _integers(tl.join(words, words >> 4), (scales & 15)[:, :, :, :, None], PAIR)
        if DTYPE == PAIR:
            both = factors.to(tl.uint16, bitcast=True).to(tl.int32) * _BOTH
            pairs = _fma(pairs, both[:, :, :, :, None], 0, PAIR)
    halves = _split(pairs).permute(0, 1, 3, 4, 2, 5).reshape(OUTPUTS, STEP)
    tile = halves.to(PAIR, bitcast=True).to(DTYPE)
    if DTYPE != PAIR and not FLOATS:
        groups = tile.reshape(OUTPUTS, GROUPS, STEP // GROUPS)
        tile = (groups * factors.reshape(OUTPUTS, GROUPS, 1)).reshape(OUTPUTS, STEP)
    return tile


@triton.jit
def _load(
    ptr: tl.tensor,  # [M, HEIGHT, PARTS * N, WIDTH]
    matrix: tl.tensor,
    first: tl.tensor,
    column: tl.tensor,
    HEIGHT: tl.constexpr,
    N: tl.constexpr,
    PARTS: tl.constexpr,
    COLUMNS: tl.constexpr,
    COUNT: tl.constexpr,
    WIDTH: tl.constexpr,
) -> tl.tensor:
    """COUNT entries from `first` on, for each of a tile's outputs: [outputs, COUNT * WIDTH].

    Beyond the last output it reads that one again, which takes fewer instructions than a mask.
    """
    STRIDE: tl.constexpr = PARTS * N * WIDTH
    lane, inner = tl.arange(0, PARTS * COLUMNS)[:, None], tl.arange(0, COUNT * WIDTH)[None, :]
    output = column + lane % COLUMNS
    if N % COLUMNS != 0:
        output = tl.minimum(output, N - 1)
    at = (lane // COLUMNS * N + output) * WIDTH + inner // WIDTH * STRIDE + inner % WIDTH
    inside = None if HEIGHT % COUNT == 0 else first + inner // WIDTH < HEIGHT
    ptr += tl.cast(matrix, tl.int64) * (HEIGHT * STRIDE) + first * STRIDE
    return tl.load(ptr + at, inside, None if HEIGHT % COUNT == 0 else 0)


@triton.jit
def _integers(words: tl.tensor, zeros: tl.tensor, PAIR: tl.constexpr) -> tl.tensor:
    """The lowest nibble of each half of a word, less its zero, as pairs."""
    # The last bit of 1,024 in float16, or of 128 in bfloat16, is worth 1.
    BASE: tl.constexpr = (0x6400 if PAIR.is_fp16() else 0x4300) * _BOTH
    ONES: tl.constexpr = (0x3C00 if PAIR.is_fp16() else 0x3F80) * _BOTH
    return _fma((words & (15 * _BOTH)) | BASE, ONES, zeros * _BOTH + (_SIGNS + BASE), PAIR)


@triton.jit
def _floats(
    words: tl.tensor, BIT: tl.constexpr, scales: tl.tensor, PAIR: tl.constexpr
) -> tl.tensor:
    """The nibble at BIT of each half of a word, times its scale, as pairs.

    With its exponent at the low end of a wider float's, an E2M1 is only too small by a power of
    two, even if subnormal. The scale is as much too large.
    """
    MANTISSA: tl.constexpr = 10 if PAIR.is_fp16() else 7
    EXCESS: tl.constexpr = 0 if PAIR.is_fp16() else 2 * (127 - 15)  # of the two biases
    signs = (words << (12 - BIT)) & _SIGNS
    magnitudes = (words << (MANTISSA - 1 - BIT)) & ((7 * _BOTH) << (MANTISSA - 1))
    factors = scales * (_BOTH << (MANTISSA - 3)) + ((EXCESS * _BOTH) << MANTISSA)
    return _fma(signs | magnitudes, factors, 0, PAIR)


@triton.jit
def _split(pairs: tl.tensor) -> tl.tensor:
    return tl.join(pairs.to(tl.int16), (pairs >> 16).to(tl.int16))


@triton.jit
def _fma(a: tl.tensor, b: tl.tensor, c: tl.tensor, PAIR: tl.constexpr) -> tl.tensor:
    """a * b + c, of pairs."""
    b, c = tl.zeros_like(a) + b, tl.zeros_like(a) + c
    if INTERPRETED:
        exact = _as_float32(a, PAIR) * _as_float32(b, PAIR) + _as_float32(c, PAIR)
        if PAIR.is_fp16():
            bits = exact.to(PAIR).to(tl.uint16, bitcast=True).to(tl.int32)
        else:
            bits = exact.to(tl.int32, bitcast=True)
            bits = ((bits + 0x7FFF + ((bits >> 16) & 1)) >> 16) & 0xFFFF  # to the nearest even
        low, high = bits.split()
        result = low | high << 16
    else:
        CODE: tl.constexpr = (
            "fma.rn.f16x2 $0, $1, $2, $3;" if PAIR.is_fp16() else "fma.rn.bf16x2 $0, $1, $2, $3;"
        )
        result = tl.inline_asm_elementwise(CODE, "=r,r,r,r", [a, b, c], tl.int32, True, 1)
    return result


@triton.jit
def _as_float32(pairs: tl.tensor, PAIR: tl.constexpr) -> tl.tensor:
    """By its bits, since the interpreter has no bfloat16 of its own."""
    if PAIR.is_fp16():
        wide = _split(pairs).to(PAIR, bitcast=True).to(tl.float32)
    else:
        wide = tl.join(pairs << 16, pairs & -0x10000).to(tl.float32, bitcast=True)
    return wide
