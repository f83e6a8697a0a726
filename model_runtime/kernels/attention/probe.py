"""Where a chunk's last queries attend, by column and by band, without storing their attention.

Three passes over the keys compute the same scores: for each probe's softmax total, for the
columns, and for the bands. Probes and keys are both counted back from the sequence's end, so probe
i sees key r if r >= i, on diagonal r - i.
"""

import math
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from model_runtime.kernels.attention.softmax_loop import is_wide, is_widest, log2_scale
from model_runtime.kernels.reference.sparse import BAND, PROBES, Masses
from model_runtime.step.chunks import Chunk

# Keys per iteration, and pipeline stages.
TILING, _WIDE_TILING, _WIDEST_TILING = (64, 3), (32, 1), (16, 1)
_SPAN = 2048  # keys for one program
_SHIFTS = PROBES // BAND + 1  # the bands that BAND neighbouring keys lie on


@triton.jit(
    do_not_specialize=["tokens", "length", "width"], do_not_specialize_on_alignment=["table_ptr"]
)
def _pass(
    q_ptr: tl.tensor,
    k_ptr: tl.tensor,
    table_ptr: tl.tensor,
    totals_ptr: tl.tensor,  # [H, PROBES] in log2; None in the first pass
    left_out_ptr: tl.tensor,  # [H, length]; None but in the last pass
    out_ptr: tl.tensor,  # by pass: [H, spans, PROBES], [H, length], [H, SHIFTS, width]
    q_stride: int,
    tokens: int,
    length: int,
    width: int,
    scale: float,
    H: tl.constexpr,
    G: tl.constexpr,
    D: tl.constexpr,
    PAGE: tl.constexpr,
    STEP: tl.constexpr,
    SPAN: tl.constexpr,
    PROBES: tl.constexpr,
    BAND: tl.constexpr,
    SHIFTS: tl.constexpr,
) -> None:
    head, span = tl.program_id(0), tl.program_id(1)
    probe, dim = tl.arange(0, PROBES), tl.arange(0, D)[None, :]
    row = (tokens - 1 - probe).to(tl.int64)[:, None]
    q = tl.load(q_ptr + row * q_stride + head * D + dim, (probe < tokens)[:, None], 0.0)
    if k_ptr.dtype.element_ty == tl.float8e4nv:
        q = q.to(tl.float16)
    k_ptr += head // (H // G) * PAGE * D
    if totals_ptr is None:
        top = tl.full((PROBES,), -1e30, tl.float32)
        total = tl.zeros((PROBES,), tl.float32)
    else:  # an infinite total gives no weight to a probe that the chunk is too short for
        totals = tl.load(totals_ptr + head * PROBES + probe, probe < tokens, float("inf"))

    for first in range(span * SPAN, tl.minimum(span * SPAN + SPAN, length), STEP):
        back = first + tl.arange(0, STEP)
        source, real = tl.maximum(length - 1 - back, 0), back < length
        block = tl.load(table_ptr + source // PAGE).to(tl.int64)
        k = tl.load(k_ptr + (block * (G * PAGE * D) + source % PAGE * D)[:, None] + dim).to(q.dtype)
        # Each pass lays the scores out so that it sums along rows, which stay within a warp.
        if totals_ptr is None:
            scores = tl.dot(q, tl.trans(k), input_precision="ieee") * scale
            visible = real[None, :] & (back[None, :] >= probe[:, None])
            scores = tl.where(visible, scores, -float("inf"))
            new_top = tl.maximum(top, tl.max(scores, 1))
            total = total * tl.exp2(top - new_top) + tl.sum(tl.exp2(scores - new_top[:, None]), 1)
            top = new_top
        else:
            scores = tl.dot(k, tl.trans(q), input_precision="ieee") * scale - totals[None, :]
            weights = tl.where(back[:, None] >= probe[None, :], tl.exp2(scores), 0.0)
            if left_out_ptr is None:
                tl.store(out_ptr + head * length + source, tl.sum(weights, 1), real)
            else:
                # Key r and probe i lie on band r // BAND - shift, where shift is i // BAND, or
                # one more if r % BAND < i % BAND. Products with ones sum the probes by shift.
                shift = tl.arange(0, 16)[None, :]
                behind = (back % BAND)[:, None] < (probe % BAND)[None, :]
                same = ((probe // BAND)[:, None] == shift).to(tl.float32)
                further = ((probe // BAND + 1)[:, None] == shift).to(tl.float32)
                sums = tl.dot(tl.where(behind, 0.0, weights), same)
                sums = tl.dot(tl.where(behind, weights, 0.0), further, sums)
                counted = tl.load(left_out_ptr + head * length + source, real, 1) == 0
                sums = tl.where(counted[:, None], sums, 0.0)
                at = (head * SHIFTS + shift) * width + first // BAND
                tl.store(
                    out_ptr + at + tl.arange(0, STEP // BAND)[:, None],
                    tl.sum(tl.reshape(sums, (STEP // BAND, BAND, 16)), 1),
                    shift < SHIFTS,
                )
    if totals_ptr is None:
        at = (head * tl.num_programs(1) + span) * PROBES + probe
        tl.store(out_ptr + at, top + tl.log2(tl.maximum(total, 1e-30)))


def probe(chunk: Chunk) -> Masses:
    q, cache, length = chunk.q, chunk.cache, chunk.length
    tokens, heads, size = q.shape
    groups, page = cache.shape[2:4]
    spans = triton.cdiv(length, _SPAN)
    width = spans * _SPAN // BAND + _SHIFTS
    step, stages = _WIDEST_TILING if is_widest(q) else _WIDE_TILING if is_wide(q) else TILING

    def run(totals: Tensor | None, left_out: Tensor | None, out: Tensor) -> Tensor:
        pointers: tuple[Any, ...] = (q, cache[0], chunk.table, totals, left_out, out)
        _pass[(heads, spans)](
            *pointers,
            q_stride=q.stride(0),
            tokens=tokens,
            length=length,
            width=width,
            scale=log2_scale(size),
            H=heads,
            G=groups,
            D=size,
            PAGE=page,
            STEP=step,
            SPAN=_SPAN,
            PROBES=PROBES,
            BAND=BAND,
            SHIFTS=_SHIFTS,
            num_warps=4,
            num_stages=stages,
        )
        return out

    parts = run(None, None, q.new_empty((heads, spans, PROBES), dtype=torch.float32))
    totals = (parts * math.log(2)).logsumexp(1) / math.log(2)

    def bands(left_out: Tensor) -> Tensor:
        sums = run(totals, left_out.view(torch.int8), totals.new_zeros(heads, _SHIFTS, width))
        shape = (heads, _SHIFTS, triton.cdiv(length, BAND))
        return sums.as_strided(shape, (_SHIFTS * width, width + 1, 1)).sum(1)

    return Masses(run(totals, None, totals.new_empty(heads, length)), bands)
