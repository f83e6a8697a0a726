"""RoPE, fused with the norms of q, k and v and with the write to the KV cache."""

import triton
import triton.language as tl
from torch import Tensor


@triton.jit
def _pairs(D: tl.constexpr, R: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """The place of each pair's low value, [1, D / 2], and how far behind it the high one lies.

    The values that do not turn are paired too, with an angle of zero.
    """
    pair = tl.arange(0, D // 2)[None, :]
    if R == D:
        low, apart = pair, D // 2
    else:
        low = pair + tl.where(pair < R // 2, 0, R // 2)
        apart = tl.where(pair < R // 2, R // 2, (D - R) // 2)
    return low, apart


@triton.jit
def _rotate(
    source: tl.tensor,  # [heads, D / 2] pointers to the low halves, like `target`
    target: tl.tensor,
    mask: tl.tensor,
    cos: tl.tensor,
    sin: tl.tensor,
    norm_ptr: tl.tensor,
    eps: float,
    D: tl.constexpr,
    R: tl.constexpr,
) -> None:
    dim, apart = _pairs(D, R)
    low = tl.load(source, mask, 0.0).to(tl.float32)
    high = tl.load(source + apart, mask, 0.0).to(tl.float32)
    if norm_ptr is not None:
        scale = tl.rsqrt(tl.sum(low * low + high * high, 1) / D + eps)[:, None]
        low *= scale * tl.load(norm_ptr + dim).to(tl.float32)
        high *= scale * tl.load(norm_ptr + apart + dim).to(tl.float32)
    tl.store(target, low * cos - high * sin, mask)
    tl.store(target + apart, high * cos + low * sin, mask)


@triton.jit
def _rope_and_store(
    qkv_ptr: tl.tensor,
    cos_sin_ptr: tl.tensor,
    positions_ptr: tl.tensor,
    slots_ptr: tl.tensor,
    k_ptr: tl.tensor,
    v_ptr: tl.tensor,
    q_norm_ptr: tl.tensor,
    k_norm_ptr: tl.tensor,
    eps: float,
    Q_SCALE: tl.constexpr,
    V_NORM: tl.constexpr,
    H: tl.constexpr,
    G: tl.constexpr,
    D: tl.constexpr,
    R: tl.constexpr,
    PAGE: tl.constexpr,
    BLOCK_STRIDE: tl.constexpr,
    H_PADDED: tl.constexpr,
    G_PADDED: tl.constexpr,
) -> None:
    token = tl.program_id(0).to(tl.int64)
    row = qkv_ptr + token * (H + 2 * G) * D
    dim, _ = _pairs(D, R)
    angles = cos_sin_ptr + tl.load(positions_ptr + token) * R + dim
    if R == D:
        cos, sin = tl.load(angles), tl.load(angles + R // 2)
    else:
        turns = tl.arange(0, D // 2)[None, :] < R // 2
        cos, sin = tl.load(angles, turns, 1.0), tl.load(angles + R // 2, turns, 0.0)

    if H > 0:
        head = tl.arange(0, H_PADDED)[:, None]
        q = row + head * D + dim
        _rotate(q, q, head < H, cos * Q_SCALE, sin * Q_SCALE, q_norm_ptr, eps, D, R)

    if G > 0:
        slot = tl.load(slots_ptr + token).to(tl.int64)
        group = tl.arange(0, G_PADDED)[:, None]
        real = group < tl.where(slot < 0, 0, G)
        cached = ((slot // PAGE * (BLOCK_STRIDE // (PAGE * D)) + group) * PAGE + slot % PAGE) * D
        k = row + (H + group) * D + dim
        _rotate(k, k_ptr + cached + dim, real, cos, sin, k_norm_ptr, eps, D, R)
        whole = tl.arange(0, D)[None, :]
        v = tl.load(row + (H + G + group) * D + whole, real)
        if V_NORM:
            v = v.to(tl.float32)
            v *= tl.rsqrt(tl.sum(v * v, 1) / D + eps)[:, None]
        tl.store(v_ptr + cached + whole, v, real)


def rope_and_store(
    qkv: Tensor,
    cos_sin: Tensor,
    positions: Tensor,
    slots: Tensor,
    cache: Tensor | None,
    norms: tuple[Tensor, Tensor | None] | None,
    eps: float,
    q_scale: float = 1.0,
    v_norm: bool = False,
) -> Tensor:
    groups, page = (0, 0) if cache is None else cache.shape[2:4]
    k, v = (None, None) if cache is None else (cache[0], cache[1])
    heads = qkv.shape[1] - 2 * groups
    _rope_and_store[(len(qkv),)](
        qkv,
        cos_sin,
        positions,
        slots,
        k,
        v,
        *(norms or (None, None)),
        eps=eps,
        Q_SCALE=q_scale,
        V_NORM=v_norm,
        H=heads,
        G=groups,
        D=qkv.shape[2],
        R=cos_sin.shape[1],
        PAGE=page,
        BLOCK_STRIDE=0 if cache is None else cache.stride(1),
        H_PADDED=triton.next_power_of_2(heads),
        G_PADDED=triton.next_power_of_2(groups),
    )
    return qkv[:, :heads]
