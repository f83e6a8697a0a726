"""Swaps in our fused kernels for modules whose code is that of a known one.

transformers copies code from model to model, so most norms, MLPs and attentions are Llama's or
Qwen's under another name. Comparing results would not do: a clamp shows only on large values.
"""

import dis
import inspect
from collections import Counter
from collections.abc import Callable, Sequence
from functools import cache
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from transformers.activations import ACT2FN
from transformers.models.llama.modeling_llama import LlamaAttention, LlamaMLP, LlamaRMSNorm
from transformers.models.mistral.modeling_mistral import MistralAttention
from transformers.models.qwen2.modeling_qwen2 import Qwen2Attention
from transformers.models.qwen3.modeling_qwen3 import Qwen3Attention

from model_runtime.models.fallback.architecture import Pretrained
from model_runtime.models.fallback.attention import STEP, AttentionCall
from model_runtime.weights.allocation import allocate
from model_specs.spec import GELU_TANH, SILU, Activation

_ACTIVATIONS = {
    type(ACT2FN["silu"]): SILU,
    type(ACT2FN["swish"]): SILU,
    type(ACT2FN["gelu_pytorch_tanh"]): GELU_TANH,
}


class FusedNorm(nn.Module):
    def __init__(self, norm: Pretrained) -> None:
        super().__init__()
        self.weight, self._eps = norm.weight, norm.variance_epsilon

    def forward(self, hidden_states: Tensor) -> Tensor:
        rows = hidden_states.reshape(-1, len(self.weight))
        normed = STEP.get().kernels.add_rms_norm(rows, None, self.weight, self._eps)[0]
        assert isinstance(normed, Tensor)
        dtype = torch.promote_types(normed.dtype, self.weight.dtype)
        return normed.view(hidden_states.shape).to(dtype)


class JoinedLinear(nn.Module):
    """Linear layers of one input, with their outputs side by side."""

    def __init__(self, linears: Sequence[nn.Linear], device: torch.device) -> None:
        super().__init__()
        self.weight = _joined([linear.weight for linear in linears], device)
        self.bias = None
        if linears[0].bias is not None:
            self.bias = _joined([linear.bias for linear in linears], device)

    def forward(self, x: Tensor) -> Tensor:
        return F.linear(x, self.weight, self.bias)


class FusedMlp(nn.Module):
    def __init__(self, mlp: Pretrained, activation: Activation, device: torch.device) -> None:
        super().__init__()
        self.gate_up_proj = JoinedLinear([mlp.gate_proj, mlp.up_proj], device)
        self.down_proj, self._activation = mlp.down_proj, activation
        self._gated_product: Callable[[Tensor], Tensor | None] | None = None

    def fuse_gate(self) -> None:
        """For Hopper. The kernel is bound to the weight as it is now."""
        from model_runtime.kernels.products.gated_product import gated_product

        if self.gate_up_proj.bias is None and self.gate_up_proj.weight.dtype == torch.bfloat16:
            self._gated_product = gated_product(self.gate_up_proj.weight, None, self._activation)

    def forward(self, x: Tensor) -> Tensor:
        rows = x.reshape(-1, x.shape[-1]).contiguous()
        gated: Any = self._gated_product(rows) if self._gated_product else None
        if gated is None:
            gate_up = self.gate_up_proj(rows)
            gated = STEP.get().kernels.gated_activation(gate_up, None, self._activation)
        out: Tensor = self.down_proj(gated)
        return out.view(*x.shape[:-1], out.shape[-1])


class FusedAttention(nn.Module):
    """One product, and one kernel for the norms, RoPE and the write to the cache."""

    def __init__(self, attention: Pretrained, normed: bool, device: torch.device) -> None:
        super().__init__()
        self.qkv_proj = JoinedLinear([attention.q_proj, attention.k_proj, attention.v_proj], device)
        self.o_proj, self._scale, self._size = (
            attention.o_proj,
            attention.scaling,
            attention.head_dim,
        )
        self.q_norm = attention.q_norm.weight if normed else None
        self.k_norm = attention.k_norm.weight if normed else None
        self._eps = attention.q_norm.variance_epsilon if normed else 0.0

    def forward(
        self, hidden_states: Tensor, position_embeddings: Sequence[Tensor], *_: Any, **__: Any
    ) -> tuple[Tensor, None]:
        step, (cos, sin) = STEP.get(), position_embeddings
        if cos not in step.rope_tables:  # [1, T, D] each, with two equal halves
            halves = [x[0, :, : self._size // 2] for x in (cos, sin)]
            step.rope_tables[cos] = torch.cat(halves, dim=1).float().contiguous()
        qkv = self.qkv_proj(hidden_states[0]).unflatten(1, (-1, self._size))
        norms = None if self.q_norm is None or self.k_norm is None else (self.q_norm, self.k_norm)
        out = next(step.calls).store_and_attend(
            step, qkv, self._scale, step.rope_tables[cos], step.rows, norms, self._eps
        )
        return self.o_proj(out.flatten(1))[None], None


def fuse(model: Pretrained, calls: dict[str, AttentionCall], device: torch.device) -> Counter[str]:
    """`calls` are by the names of their modules. Returns how many of each kind were swapped."""
    swapped: Counter[str] = Counter()

    def visit(parent: nn.Module, prefix: str) -> None:
        for name, module in parent.named_children():
            call = calls.get(prefix + name)
            fused = _attention(module, call, device) if call else _mlp(module, device)
            if fused is None and _is_rms_norm(module):
                fused = FusedNorm(module)
            if fused is None:
                visit(module, f"{prefix}{name}.")
            else:
                setattr(parent, name, fused)
                swapped[type(module).__name__] += 1

    visit(model, "")
    return swapped


def _is_rms_norm(module: Pretrained) -> bool:
    return same_code(type(module).forward, LlamaRMSNorm.forward) and module.weight.ndim == 1


def _mlp(module: Pretrained, device: torch.device) -> FusedMlp | None:
    if not same_code(type(module).forward, LlamaMLP.forward):
        return None
    activation = _ACTIVATIONS.get(type(module.act_fn))
    if activation is None or not _can_join(module.gate_proj, module.up_proj):
        return None
    return FusedMlp(module, activation, device)


def _attention(module: Pretrained, call: AttentionCall, device: torch.device) -> nn.Module | None:
    forward, size = type(module).forward, call.spec.head_size
    plain = (LlamaAttention, MistralAttention, Qwen2Attention)
    normed = same_code(forward, Qwen3Attention.forward)
    if not normed and not any(same_code(forward, known.forward) for known in plain):
        return None
    if normed:
        norms = module.q_norm, module.k_norm
        if not all(map(_is_rms_norm, norms)) or len({x.variance_epsilon for x in norms}) > 1:
            return None
    if not _can_join(module.q_proj, module.k_proj, module.v_proj) or module.head_dim != size:
        return None
    widths = [module.q_proj.out_features, module.k_proj.out_features]
    if widths != [len(heads) * size for heads in call.heads]:  # its plan does not split the heads
        return None
    return FusedAttention(module, normed, device)


def _can_join(*linears: nn.Module) -> bool:
    if any(type(linear) is not nn.Linear for linear in linears):
        return False
    return len({(linear.bias is None, linear.weight.dtype) for linear in linears}) == 1


def _joined(parts: Sequence[Tensor], device: torch.device) -> nn.Parameter:
    sizes = [len(part) for part in parts]
    joined = allocate((sum(sizes), *parts[0].shape[1:]), parts[0].new_empty(0, device=device))
    for target, part in zip(torch.split(joined, sizes), parts, strict=True):
        target.copy_(part)
    return nn.Parameter(joined, requires_grad=False)


@cache
def same_code(one: Any, other: Any) -> bool:
    """Whether two functions have the same arguments and instructions, as do all that they name."""
    one, other = inspect.unwrap(one), inspect.unwrap(other)
    if one is other:
        return True
    if not (inspect.isfunction(one) and inspect.isfunction(other)):
        return False
    if _outline(one) != _outline(other) or one.__closure__ or other.__closure__:
        return False
    names = {name for operation, name in _outline(one)[-1] if operation == "LOAD_GLOBAL"}
    pairs = ((one.__globals__.get(name), other.__globals__.get(name)) for name in names)
    return all(a is b or (callable(a) and same_code(a, b)) for a, b in pairs)


def _outline(function: Any) -> tuple[Any, ...]:
    code = function.__code__
    instructions = [(each.opname, each.argval) for each in dis.get_instructions(code)]
    return code.co_varnames, function.__defaults__, instructions
