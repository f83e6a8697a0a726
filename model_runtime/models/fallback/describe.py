"""From transformers' modules to a description. What our attention cannot honour is refused here."""

import sys
from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves

from model_runtime.models.fallback.architecture import (
    Pretrained,
    Unsupported,
    empty_model,
    failure_means,
    read_config,
)
from model_runtime.models.fallback.probe import OWN_MASK, TOKENS, Call, Mask, Trace, trace
from model_runtime.models.fallback.sharding import split_parameters
from model_specs.fallback import AttentionShape, Description
from model_specs.spec import FallbackSpec

_RECURRENT = ("linear_attention", "mamba", "recurrent", "rwkv", "lstm", "rglru")
_OWN_ATTENTION = "it does not compute attention through transformers' attention interface"
# Arguments of the attention interface that we honour, or that do not change its result.
_KNOWN_OPTIONS = {
    *("scaling", "sliding_window", "s_aux", "dropout", "is_causal"),
    *("position_ids", "cache_position", "logits_to_keep"),
}
_MEANINGS = {
    "softcap": "caps its scores",
    "position_bias": "adds a bias to its scores",
    "indices": "picks the keys that it reads",
    "block_indices": "picks the keys that it reads",
}


def describe(folder: Path, max_model_len: int | None) -> Description | str:
    """The model's description, or the reason why it cannot run."""
    try:
        return _describe(read_config(folder), max_model_len)
    except Unsupported as cause:
        return str(cause)


def _describe(config: Any, max_model_len: int | None) -> Description:
    text = config.get_text_config(decoder=True)
    dtype = str(config.dtype or text.dtype or "float32").removeprefix("torch.")
    model = empty_model(config, torch.float32)
    _check_layer_kinds(model, text)
    found = trace(model)
    _check_trace(model, found)
    context = _context(text, max_model_len)
    window_of = cache(lambda mask: _window(mask, context))
    attentions = tuple(_attention(call, window_of, context) for call in found.calls)
    _check_positions(found, text, context)
    # Its own modules keep more than ours: each step of an activation, and float32 copies in a norm.
    width = max(4 * found.widest, found.most_experts * (2 * found.widest + 3 * found.hidden_size))
    return Description(
        attentions=attentions,
        hidden_size=found.hidden_size,
        widest=found.widest,
        vocab_size=found.vocab_size,
        context=context,
        dtype=dtype,
        fallback=FallbackSpec(
            architecture=type(model).__name__,
            body=found.body,
            attention_modules=tuple(call.module for call in found.calls),
            parameters=sum(parameter.numel() for parameter in model.parameters()),
            split_parameters=split_parameters(model),
            activation_width=width,
        ),
    )


def _check_layer_kinds(model: Pretrained, text: Any) -> None:
    """Names the usual causes, of which the probe would see only a failure, or nothing."""
    kinds = getattr(text, "layer_types", None) or getattr(text, "layers_block_type", None) or ()
    parts = [*map(str, kinds), *(type(module).__name__.lower() for module in model.modules())]
    if any(word in part for part in parts for word in _RECURRENT):
        raise Unsupported("it has recurrent layers, whose state is no KV")
    if any("indexer" in part for part in parts):  # which may be idle until a sequence is long
        raise Unsupported(f"its attention {_MEANINGS['indices']}")
    files = {type(module).__module__ for module in model.modules()}
    names = {
        name for x in files if x.startswith("transformers.models.") for name in vars(sys.modules[x])
    }
    if any("alibi" in name for name in names) and getattr(text, "alibi", True):
        raise Unsupported("its attention adds ALiBi's bias to the scores")
    if "ALL_ATTENTION_FUNCTIONS" not in names:
        raise Unsupported(_OWN_ATTENTION)


def _check_trace(model: Pretrained, found: Trace) -> None:
    if not found.calls:
        raise Unsupported(_OWN_ATTENTION)
    if not found.body:
        raise Unsupported("its head cannot be run apart from its layers")
    if found.vocab_size > getattr(model.get_input_embeddings(), "num_embeddings", found.vocab_size):
        raise Unsupported("it can generate tokens for which it has no embedding")


def _context(text: Any, max_model_len: int | None) -> int:
    most = getattr(text, "max_position_embeddings", None)
    if not isinstance(most, int) or most < 2:
        if max_model_len is None:
            raise Unsupported("its config.json gives no context length; set --max-model-len")
        return max_model_len
    if max_model_len and max_model_len > most:
        raise Unsupported(f"--max-model-len {max_model_len} is beyond its {most} tokens")
    return max_model_len or most


def _check_positions(found: Trace, text: Any, context: int) -> None:
    """A step holds many sequences, and cached keys are not rotated again."""
    if found.counts_positions:
        raise Unsupported("it takes a token's position from its place in the step")
    early = torch.arange(TOKENS).clamp(max=context - 1)[None]
    late = torch.cat([early[:, :-1], torch.tensor([[context - 1]])], dim=1)
    for rotary in found.rotaries:
        with failure_means("its rotary embedding fails at the end of the context"):
            pairs = zip(tree_leaves(rotary(early)), tree_leaves(rotary(late)), strict=True)
            changes = [(x - y).movedim(x.shape.index(TOKENS), 0)[:-1] for x, y in pairs]
        if any(change.abs().max() > 1e-6 for change in changes):
            parameters = getattr(text, "rope_parameters", None) or {}
            limit = parameters.get("original_max_position_embeddings")
            remedy = f"; it can run with --max-model-len {limit}" if limit else ""
            raise Unsupported(f"its rotary embedding depends on the sequence's length{remedy}")


def _window(mask: Mask, context: int) -> int | None:
    """Refuses a mask that is not causal, with or without a sliding window."""
    keys, zero = torch.arange(context), torch.tensor(0)

    def seen_by(query: int) -> Tensor:
        with failure_means("its attention mask depends on more than positions"):
            return mask.sees(zero, zero, keys[query], keys).expand(context)

    if seen_by(0)[1:].any():
        raise Unsupported("its attention is not causal: a token sees later ones")
    window = int(seen_by(context - 1).sum())
    for query in (0, 1, context // 3, context // 2 + 1, window, context - 1):
        if query < context and not torch.equal(
            seen_by(query), (keys <= query) & (keys > query - window)
        ):
            raise Unsupported("its attention mask is neither causal nor a sliding window")
    return window if window < context else None


def _attention(call: Call, window_of: Callable[[Mask], int | None], context: int) -> AttentionShape:
    for name, value in call.options.items():
        if name not in _KNOWN_OPTIONS and value is not None and value is not False:
            meaning = _MEANINGS.get(name, "takes an argument that we do not know")
            raise Unsupported(f"its attention {meaning} ({name})")
    if not isinstance(call.mask, Mask):
        raise Unsupported(OWN_MASK)
    window, stated = window_of(call.mask), call.options.get("sliding_window")
    if stated and stated < context and window is None:
        raise Unsupported(f"its attention is given a window of {stated}, but its mask has none")
    if call.heads % call.kv_heads:
        raise Unsupported(f"its {call.heads} heads are no multiple of its {call.kv_heads} KV heads")
    return AttentionShape(
        heads=call.heads,
        kv_heads=call.kv_heads,
        head_size=max(16, 1 << (call.head_size - 1).bit_length()),  # padded for the kernels
        window=window,
    )
