"""Paged self-attention. Ranks share the heads.

T is the step's tokens, S its sequences, H and G this rank's query and KV heads, D the head size.
"""

from collections.abc import Callable

from torch import Tensor

from model_runtime.kernels import sparse_kernels
from model_runtime.kernels.operands import Activations, Rounding
from model_runtime.layers.build import Build
from model_runtime.layers.linear import Linear, column_parallel, pick_tokens, row_parallel
from model_runtime.layers.norm import norm_factors
from model_runtime.layers.paged_attention import PagedAttention
from model_runtime.sparse.prefill import SparsePrefill
from model_runtime.step.chunks import Chunk
from model_runtime.step.inputs import Inputs
from model_runtime.weights.declared import Shard, Weight
from model_specs.sharding import rank_heads
from model_specs.sizes.cache_layout import kv_place
from model_specs.spec import AttentionSpec


class Attention(PagedAttention):
    q_norm: Tensor | None
    k_norm: Tensor | None
    sinks: Tensor | None  # [H]

    def __init__(self, build: Build, index: int, cos_sin: Tensor) -> None:
        """Of the layer with this index. `cos_sin` is RoPE's table."""
        spec, tp = build.spec.layer_specs[index].mixer, build.tp
        assert isinstance(spec, AttentionSpec)
        name, size = f"model.layers.{index}.self_attn", spec.head_size
        heads, stores = (
            rank_heads(spec.heads, spec.kv_heads, tp.size, tp.rank),
            spec.kv_layer is None,
        )
        q_norm, k_norm = (Weight([Shard(f"{name}.{x}_norm.weight", (size,))]) for x in "qk")
        sinks = Weight([Shard(f"{name}.sinks", (spec.heads,), -1, heads.query)])
        super().__init__(
            q_norm=q_norm if spec.qk_norm else None,
            k_norm=k_norm if spec.qk_norm and stores else None,
            sinks=sinks if spec.sinks else None,
        )
        self.spec, self.tp, self.kernels, self.heads = spec, tp, build.kernels, heads
        self.group, self.place = kv_place(build.spec, index)
        q, kv = (range(each.start * size, each.stop * size) for each in heads)
        parts = [(f"{name}.q_proj", spec.heads * size, q)]
        self.gate_proj: Linear | None = None
        if spec.output_gate:
            rows = [range(n * size, (n + 1) * size) for n in range(2 * spec.heads)]
            stored = f"{name}.q_proj", 2 * spec.heads * size
            parts, gates = ([(*stored, rows[2 * n + x]) for n in heads.query] for x in (0, 1))
            self.gate_proj = column_parallel(build, gates, spec.qkv_bias)
        if stores:
            sources = "kk" if spec.v_from_k else "kv"
            parts += [(f"{name}.{x}_proj", spec.kv_heads * size, kv) for x in sources]
        self.qkv_proj = column_parallel(build, parts, spec.qkv_bias)
        self.o_proj = row_parallel(build, f"{name}.o_proj", spec.heads * size, q, spec.output_bias)

        self._cos_sin, self._eps = cos_sin, build.spec.norm_eps
        self._norm_offset = build.spec.norm_offset
        self._q_scale = 1.0 if spec.scale is None else spec.scale * size**0.5
        # In the projection of tokens that need no attention. That takes other kernels for K and V.
        self._skips_queries = build.fused and not build.kernels.fixed_order
        self.prefill: Callable[[Chunk], Tensor] | None = None  # a plugin's, for every chunk
        self.sparse: SparsePrefill | None = None
        if build.patterns:
            patterns = build.patterns[index]
            kernels = sparse_kernels(triton=build.kernels.in_triton)
            self.sparse = SparsePrefill([patterns[n] for n in self.heads.query], kernels, tp.device)

    @property
    def rounding(self) -> Rounding | None:
        return self.qkv_proj.rounding

    def loaded(self) -> None:
        if self.q_norm is not None:
            self.q_norm = norm_factors(self.q_norm, self._norm_offset)
        if self.k_norm is not None:
            self.k_norm = norm_factors(self.k_norm, self._norm_offset)

    def forward(self, x: Activations, inputs: Inputs, cache: Tensor, last_only: bool) -> Tensor:
        """With `last_only`, every token's KV is stored but only each sequence's last attends."""
        if last_only and self.prefill is not None:  # the shortcut would go past it
            return self.forward(x, inputs, cache, False)[inputs.last_tokens]
        q = self._project(x, inputs, cache, last_only)
        out = q.new_empty(q.shape)  # [T or S, H, D]
        if inputs.graph_break is not None:
            inputs.graph_break(self.attend, (q,), cache, out)
        else:
            self.attend(q, cache, inputs, out, last_only)
        if self.gate_proj is None:
            return self.tp.sum(self.o_proj(out.flatten(1)))
        gate = self.gate_proj(pick_tokens(x, inputs.last_tokens) if last_only else x)
        return self.tp.sum(self.o_proj(self.kernels.gate_heads(out, gate, self.o_proj.rounding)))

    def _project(self, x: Activations, inputs: Inputs, cache: Tensor, last_only: bool) -> Tensor:
        """Stores every token's K and V, and returns the queries that are needed."""
        size, last = self.spec.head_size, inputs.last_tokens
        norms = (self.q_norm, self.k_norm) if self.spec.qk_norm else None
        own = cache if self.spec.kv_layer is None else None

        def rotate_and_store(qkv: Tensor, positions: Tensor, slots: Tensor) -> Tensor:
            qkv = qkv.view(len(qkv), -1, size)  # [T, H + 2G, D]
            return self.kernels.rope_and_store(
                qkv,
                self._cos_sin if inputs.cos_sin is None else inputs.cos_sin,
                positions,
                slots,
                own,
                norms,
                self._eps,
                self._q_scale,
                self.spec.v_norm,
            )

        positions, slots = inputs.positions, inputs.kv[self.group].slots
        if not (last_only and self._skips_queries):
            q = rotate_and_store(self.qkv_proj(x), positions, slots)
            return q[last] if last_only else q
        rotate_and_store(self.qkv_proj(x, len(self.heads.query) * size), positions, slots)
        return rotate_and_store(self.qkv_proj(pick_tokens(x, last)), positions[last], slots[last])
