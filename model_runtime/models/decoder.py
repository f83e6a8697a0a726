"""The decoder that a spec describes, as one tensor-parallel rank sees it.

Hidden states are whole on every rank: attention and the MLP each end by summing the ranks' parts.
"""

from dataclasses import replace
from functools import cache

import torch
from torch import Tensor, nn

from model_runtime.layers.attention import Attention
from model_runtime.layers.build import Build
from model_runtime.layers.delta_net import DeltaNet
from model_runtime.layers.embedding import VocabularyShare
from model_runtime.layers.experts import Experts
from model_runtime.layers.layer_embeddings import LayerEmbeddings
from model_runtime.layers.mlp import Mlp
from model_runtime.layers.norm import Norm
from model_runtime.layers.packed import PackedWeight, can_pack
from model_runtime.layers.pooler import Pooler
from model_runtime.layers.rope import rope_table
from model_runtime.layers.sandwich import SandwichLayer
from model_runtime.step.inputs import Inputs
from model_runtime.weights.declared import EMBEDDINGS, HEAD, Weighted
from model_specs.rope import Rope
from model_specs.sizes.cache_layout import kv_place
from model_specs.spec import AttentionSpec, DenseSpec


class Model(Weighted):
    embed_tokens: Tensor
    lm_head: Tensor | None

    def __init__(self, build: Build) -> None:
        spec, tp = build.spec, build.tp
        share = VocabularyShare(build)
        shape = spec.vocab_size, spec.hidden_size
        embeddings, head = (share.weight(name, shape) for name in (EMBEDDINGS, HEAD))
        has_head = spec.generates and not spec.tied_embeddings
        super().__init__(embed_tokens=embeddings, lm_head=head if has_head else None)
        self.spec, self.tp, self.vocabulary, self._share = spec, tp, share.words, share
        self._kernels = build.kernels
        self._repacks, self._embedding_factor = build.repacks, spec.multipliers.embedding
        self._tables: list[Tensor] = []  # a model with M-RoPE has only one

        @cache  # layers with the same RoPE share a table
        def cos_sin(rope: Rope, head_size: int) -> Tensor:
            # The hosts of two like GPUs may have processors that round powers differently.
            device = tp.device if build.kernels.fixed_order else "cpu"
            self._tables.append(rope_table(rope, head_size, spec.context, device).to(tp.device))
            return self._tables[-1]

        def layer(index: int) -> nn.Module:
            mixer = spec.layer_specs[index].mixer
            if not isinstance(mixer, AttentionSpec):
                return Layer(build, index, DeltaNet(build, index))
            table = cos_sin(mixer.rope, mixer.rotary_size or mixer.head_size)
            if spec.layer_specs[index].sandwich:
                return SandwichLayer(build, index, table)
            return Layer(build, index, Attention(build, index, table))

        self.layers = nn.ModuleList(map(layer, range(spec.layers)))
        self._places = [kv_place(spec, index) for index in range(spec.layers)]
        # Of a prompt's tokens before the last, nothing reads more than the KV and the state. So
        # they leave in the last layer that stores any, unless a plugin may want to see them.
        storing = [
            index
            for index, x in enumerate(spec.layer_specs)
            if not isinstance(x.mixer, AttentionSpec) or x.mixer.kv_layer is None
        ]
        self._last_wide = storing[-1] if build.fused else spec.layers - 1
        own = spec.layer_embeddings
        self.layer_embeddings = LayerEmbeddings(build, own) if own else None
        self.norm = Norm(build, "model.norm")
        self.pooler = Pooler(build) if spec.pooling else None
        self._packed_head: PackedWeight | None = None

    def loaded(self) -> None:
        if self.spec.multipliers.embedding_in_dtype:
            self._embedding_factor = self.embed_tokens.new_tensor(self._embedding_factor).item()
        if self._repacks and self.spec.generates and can_pack(self._head):
            self._packed_head, self.lm_head = PackedWeight(self._head), None

    def forward(self, tokens: Tensor, inputs: Inputs, pools: list[Tensor]) -> Tensor:
        """Hidden states of each sequence's last token, [S, hidden], or else of every token."""
        x, residual = self.embed(tokens), None
        deepstack: list[Tensor] = []
        if (images := inputs.images) is not None:
            x[images.rows], *deepstack = images.features.unbind(1)
            if images.mrope is not None:
                inputs = self._with_mrope(inputs, images.mrope)
        if self.layer_embeddings is not None:
            inputs = replace(inputs, layer_embeddings=self.layer_embeddings(tokens, x))
        narrows = len(tokens) > inputs.decodes and not inputs.every_token
        for index, (layer, (group, place)) in enumerate(
            zip(self.layers, self._places, strict=True)
        ):
            last_only = narrows and index == self._last_wide
            x, residual = layer(x, residual, inputs, pools[group][place], last_only)
            if last_only and index + 1 < len(self.layers):
                inputs = inputs.of_last_tokens()
            elif images and index < len(deepstack) and not last_only:  # a last token is text
                x.index_add_(0, images.rows, deepstack[index])
        hidden: Tensor = self.norm(x, residual)[0]
        return hidden

    def embed(self, tokens: Tensor) -> Tensor:
        x = self._share.look_up(self.embed_tokens, tokens)
        return _times(x, self._embedding_factor)

    def logits(self, hidden: Tensor) -> Tensor:
        cap, packed = self.spec.multipliers.logit_cap, self._packed_head
        hidden = _times(hidden, self.spec.multipliers.logits / (cap or 1))
        logits = packed(hidden) if packed else self._kernels.linear(hidden, self._head)
        if cap:
            self._kernels.cap_logits(logits, cap)
        return self.tp.join_columns(logits)[:, : self.spec.vocab_size]

    def attentions(self) -> list[Attention]:
        return [module for module in self.layers.modules() if isinstance(module, Attention)]

    def _with_mrope(self, inputs: Inputs, positions: Tensor) -> Inputs:
        """RoPE gets a table of the step's own, with a row for each token."""
        table = self._tables[0].gather(0, positions)
        rows = torch.arange(len(table), dtype=torch.int32, device=table.device)
        return replace(inputs, positions=rows, cos_sin=table)

    @property
    def _head(self) -> Tensor:
        return self.embed_tokens if self.lm_head is None else self.lm_head


class Layer(nn.Module):
    def __init__(self, build: Build, index: int, mixer: Attention | DeltaNet) -> None:
        super().__init__()
        spec, name = build.spec.layer_specs[index], f"model.layers.{index}"
        mlp: Mlp | Experts
        if isinstance(spec.mlp, DenseSpec):
            mlp = Mlp(build, spec.mlp, name)
        else:
            mlp = Experts(build, spec.mlp, name)
        self.input_layernorm = Norm(build, f"{name}.input_layernorm", mixer.rounding)
        self._mixer_name = "self_attn" if isinstance(mixer, Attention) else "linear_attn"
        self.add_module(self._mixer_name, mixer)  # which a plugin may replace
        self.post_attention_layernorm = Norm(
            build, f"{name}.post_attention_layernorm", mlp.rounding
        )
        self.mlp = mlp

    def forward(
        self, x: Tensor, residual: Tensor | None, inputs: Inputs, cache: Tensor, last_only: bool
    ) -> tuple[Tensor, Tensor]:
        x, total = self.input_layernorm(x, residual)
        x = getattr(self, self._mixer_name)(x, inputs, cache, last_only)
        x, total = self.post_attention_layernorm(
            x, total[inputs.last_tokens] if last_only else total
        )
        return self.mlp(x), total


def _times(x: Tensor, factor: float) -> Tensor:
    return x if factor == 1 else x * factor
