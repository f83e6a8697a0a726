"""A plugin that uses all that docs/reference/plugins.md promises, and nothing else.

Each exposed function asserts on its rank. A failure comes back through `apply` with its traceback.
"""

from pathlib import Path

import torch
from safetensors.torch import load_file
from torch.nn import functional as F
from torch.testing import assert_close

SHAPE = {"layers": 2, "hidden_size": 64, "mlp_size": 91, "heads": 4, "kv_heads": 2, "head_size": 16}
HEAD = SHAPE["head_size"]

chunks_seen = []
mlp_inputs = []


def load(model, context):
    assert isinstance(model, torch.nn.Module)
    for function in (shape, setting, attention_weights, mlp_weights, whole_weights, fp8_weights):
        context.expose(function.__name__, function)
    context.expose("chunks", lambda model, context: chunks_seen)
    context.expose("mlp_inputs", lambda model, context: mlp_inputs)
    model.layers[0].self_attn.prefill = attend
    for layer in model.layers:
        layer.mlp = Watched(layer.mlp)


class Watched(torch.nn.Module):
    def __init__(self, original):
        super().__init__()
        self.original = original

    def forward(self, x):
        assert type(x) is torch.Tensor
        mlp_inputs.append(list(x.shape))
        return self.original(x)


def attend(chunk):
    k, v = chunk.kv()
    assert k.dtype == v.dtype == chunk.q.dtype
    assert chunk.cache.ndim == 5
    # [2, block, KV head, token, head size] to [2, KV head, length, head size]
    paged = chunk.cache[:, chunk.table.long()].transpose(1, 2).flatten(2, 3)[:, :, : chunk.length]
    assert_close(paged.to(k.dtype), torch.stack([k, v]))
    chunks_seen.append([chunk.start, chunk.length, list(chunk.q.shape), list(k.shape)])
    keys = torch.arange(chunk.length, device=k.device)
    visible = keys[chunk.start :, None] >= keys
    q = chunk.q.transpose(0, 1)
    return F.scaled_dot_product_attention(q, k, v, visible, enable_gqa=True).transpose(0, 1)


def shape(model, context):
    return {name: getattr(model.spec, name) for name in SHAPE}


def setting(model, context):
    total = torch.tensor([context.tp_rank + 1.0], device=model.tp.device)
    assert model.tp.sum(total) is total
    return {
        "role": context.role,
        "rank": [context.tp_rank, context.tp_size],
        "sum": total,
        "device": str(model.tp.device),
        "prefill_chunk": context.config.prefill_chunk,
        "text": context.tokenizer.decode(context.tokenizer.encode("the river")),
    }


def attention_weights(model, context):
    for layer, stored in _layers(model, context):
        attention = layer.self_attn
        query, kv = attention.heads.query, attention.heads.kv
        assert isinstance(query, range) and isinstance(kv, range)
        assert_close(attention.qkv_proj.weight, _qkv(stored, attention.heads))
        assert_close(attention.o_proj.weight, stored["self_attn.o_proj.weight"][:, _rows(query)])
        _assert_on_rank_0(attention.o_proj.bias, stored["self_attn.o_proj.bias"], context)
    return [list(query), list(kv)]


def mlp_weights(model, context):
    for layer, stored in _layers(model, context):
        mlp = layer.mlp.original
        gate, up = mlp.gate_up_proj.weight.chunk(2)
        rows = torch.cdist(gate, stored["mlp.gate_proj.weight"]).argmin(1)
        assert_close(gate, stored["mlp.gate_proj.weight"][rows])
        assert_close(up, stored["mlp.up_proj.weight"][rows])
        assert_close(mlp.down_proj.weight, stored["mlp.down_proj.weight"][:, rows])
        _assert_on_rank_0(mlp.down_proj.bias, stored["mlp.down_proj.bias"], context)
    return rows


def whole_weights(model, context):
    for layer, stored in _layers(model, context):
        for norm in ("input_layernorm", "post_attention_layernorm"):
            assert_close(getattr(layer, norm).weight, stored[f"{norm}.weight"])
    assert isinstance(model.embed_tokens, torch.nn.Parameter)
    return str(model.embed_tokens.dtype)


def fp8_weights(model, context):
    """For a group of one rank. Returns each weight's relative error, once it is scaled."""
    errors = []
    for layer, stored in _layers(model, context):
        attention, mlp = layer.self_attn, layer.mlp.original
        gate_up = torch.cat([stored["mlp.gate_proj.weight"], stored["mlp.up_proj.weight"]])
        for linear, expected in (
            (attention.qkv_proj, _qkv(stored, attention.heads)),
            (attention.o_proj, stored["self_attn.o_proj.weight"]),
            (mlp.gate_up_proj, gate_up),
            (mlp.down_proj, stored["mlp.down_proj.weight"]),
        ):
            assert linear.weight.dtype == torch.float8_e4m3fn
            scaled = linear.weight.float() * linear.weight_scale
            errors.append((scaled - expected).norm() / expected.norm())
    return errors


def _layers(model, context):
    """Each layer, with the checkpoint's tensors for it."""
    tensors = load_file(Path(context.config.model) / "model.safetensors")
    for index in range(model.spec.layers):
        prefix = f"model.layers.{index}."
        yield model.layers[index], {k.removeprefix(prefix): v for k, v in tensors.items()}


def _rows(heads):
    return slice(heads.start * HEAD, heads.stop * HEAD)


def _qkv(stored, heads):
    parts = {"q": heads.query, "k": heads.kv, "v": heads.kv}
    return torch.cat([stored[f"self_attn.{n}_proj.weight"][_rows(own)] for n, own in parts.items()])


def _assert_on_rank_0(bias, stored, context):
    if context.tp_rank == 0:
        assert_close(bias, stored)
    else:
        assert bias is None
