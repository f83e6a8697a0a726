"""What an encoder's layers are made of, beside products."""

from itertools import pairwise

from torch import Tensor
from torch.nn import functional as F


def add_layer_norm(x: Tensor, residual: Tensor, weight: Tensor, bias: Tensor, eps: float) -> Tensor:
    """LayerNorm of the sum, which is rounded to the model's dtype first. Each is [T, hidden]."""
    return F.layer_norm(x + residual, weight.shape, weight, bias, eps)


def encoder_attention(qkv: Tensor, starts: Tensor, longest: int) -> Tensor:
    """Each token attends to all the tokens of its own sequence.

    `qkv` is [T, 3, H, D], with the sequences end to end, and the result is [T, H, D]. Sequence s
    has the tokens from starts[s] to starts[s + 1], and none has more than `longest`.
    """
    out = qkv.new_empty(qkv[:, 0].shape)
    for start, end in pairwise(starts.tolist()):
        q, k, v = qkv[start:end].permute(1, 2, 0, 3)[:, None]  # each [1, H, tokens, D]
        out[start:end] = F.scaled_dot_product_attention(q, k, v)[0].transpose(0, 1)
    return out
