"""Gated DeltaNet, a mixer with a recurrent state in place of KV. Ranks share the heads.

T is the step's tokens, H this rank's heads, and V the size of a value.
"""

import torch
from torch import Tensor, nn

from model_runtime.kernels.operands import Activations, DeltaWeights, Quantized, Rounding, Segments
from model_runtime.layers.build import Build
from model_runtime.layers.linear import column_parallel, row_parallel
from model_runtime.step.inputs import Inputs
from model_runtime.weights.declared import Shard, Weight, Weighted
from model_specs.sizes.cache_layout import kv_place
from model_specs.spec import DeltaNetSpec

_Rows = tuple[str, int, range]  # a stored matrix, its number of rows, and some of them


class DeltaNet(Weighted):
    # [2H, hidden]: b, which says how much a token writes, and then a, for how much the state fades.
    # An error in them lasts, and they are small, so they stay in the model's dtype.
    gates: Tensor
    conv: Tensor
    log_rates: Tensor  # [H], like the biases
    biases: Tensor
    norm: Tensor  # [V], with no offset
    _weights: DeltaWeights

    def __init__(self, build: Build, index: int) -> None:
        spec, tp, hidden = build.spec.layer_specs[index].mixer, build.tp, build.spec.hidden_size
        assert isinstance(spec, DeltaNetSpec)
        name = f"model.layers.{index}.linear_attn"
        heads, key_heads = spec.rank_heads(tp.size, tp.rank), spec.rank_key_heads(tp.size, tp.rank)
        stored_rows = _interleaved_rows if spec.interleaved else _separate_rows
        qkvz, gates = stored_rows(spec, name, heads, key_heads)

        def for_each_head(tensor: str) -> Weight:
            return Weight([Shard(f"{name}.{tensor}", (spec.heads,), -1, heads)], in_float32=True)

        super().__init__(
            gates=Weight([Shard(f"{x}.weight", (n, hidden), -2, rows) for x, n, rows in gates]),
            conv=Weight([Shard(f"{name}.conv1d.weight", (_channels(spec), 1, spec.conv_size))]),
            log_rates=for_each_head("A_log"),
            biases=for_each_head("dt_bias"),
            norm=Weight([Shard(f"{name}.norm.weight", (spec.value_size,))]),
        )
        self.spec, self.tp, self.kernels, self.heads = spec, tp, build.kernels, heads
        self.group, self.place = kv_place(build.spec, index)
        self.in_proj = column_parallel(build, qkvz, bias=False)
        values, own = spec.heads * spec.value_size, _scaled(heads, spec.value_size)
        self.out_proj = row_parallel(build, f"{name}.out_proj", values, own, bias=False)
        self._channels, self._eps = _rank_channels(spec, heads, key_heads), build.spec.norm_eps

    @property
    def rounding(self) -> Rounding | None:
        wanted = self.in_proj.rounding
        return wanted._replace(keeps_exact=True) if wanted else None

    def loaded(self) -> None:
        own = torch.cat([self.conv[part.start : part.stop, 0] for part in self._channels])
        self.conv = nn.Parameter(own.T.contiguous(), False)
        self._weights = DeltaWeights(self.spec, self.conv, self.log_rates.exp(), self.biases)

    def forward(self, x: Activations, inputs: Inputs, cache: Tensor, last_only: bool) -> Tensor:
        """With `last_only`, every token changes the state but only each sequence's last goes on."""
        exact = x.exact if isinstance(x, Quantized) else x
        assert exact is not None
        qkv, z = self.in_proj(x).tensor_split([self.conv.shape[1]], dim=1)
        gates = self.kernels.linear(exact, self.gates)
        out = z.new_empty(len(z), len(self.heads), self.spec.value_size)
        if inputs.graph_break is not None:
            inputs.graph_break(self.attend, (qkv, gates), cache, out)
        else:
            self.attend(qkv, gates, cache, inputs, out)
        if last_only:
            out, z = out[inputs.last_tokens], z[inputs.last_tokens]
        gated = self.kernels.gate_heads(out, z, self.out_proj.rounding, self.norm, self._eps)
        return self.tp.sum(self.out_proj(gated))

    def attend(
        self, qkv: Tensor, gates: Tensor, cache: Tensor, inputs: Inputs, out: Tensor
    ) -> None:
        """All of the layer that depends on more of a step than its number of tokens."""
        assert inputs.state is not None
        rows, chunks = slice(inputs.decodes), slice(inputs.decodes, None)
        if inputs.decodes:
            slots = inputs.state.slots[self.place]
            self.kernels.delta_decode(
                qkv[rows], gates[rows], self._weights, cache, slots, out[rows]
            )
        for wave in inputs.state.waves:
            self.kernels.delta_prefill(
                qkv[chunks],
                gates[chunks],
                self._weights,
                cache,
                Segments(wave.firsts, wave.sizes, wave.tiles),
                wave.sources[self.place],
                wave.targets[self.place],
                out[chunks],
            )


def _scaled(heads: range, size: int, offset: int = 0) -> range:
    return range(offset + heads.start * size, offset + heads.stop * size)


def _channels(spec: DeltaNetSpec) -> int:
    return 2 * spec.key_heads * spec.key_size + spec.heads * spec.value_size


def _rank_channels(spec: DeltaNetSpec, heads: range, key_heads: range) -> list[range]:
    """Among the convolution's channels, which are all heads' q, then k, then v."""
    keys = spec.key_heads * spec.key_size
    q, k = (_scaled(key_heads, spec.key_size, offset) for offset in (0, keys))
    return [q, k, _scaled(heads, spec.value_size, 2 * keys)]


def _separate_rows(
    spec: DeltaNetSpec, name: str, heads: range, key_heads: range
) -> tuple[list[_Rows], list[_Rows]]:
    """Where a rank's q, k, v and z are stored, and where its b and a are."""
    channels = _rank_channels(spec, heads, key_heads)
    qkv = [(f"{name}.in_proj_qkv", _channels(spec), part) for part in channels]
    z = f"{name}.in_proj_z", spec.heads * spec.value_size, _scaled(heads, spec.value_size)
    return [*qkv, z], [(f"{name}.in_proj_{x}", spec.heads, heads) for x in "ba"]


def _interleaved_rows(
    spec: DeltaNetSpec, name: str, heads: range, key_heads: range
) -> tuple[list[_Rows], list[_Rows]]:
    """Likewise, where a key head's q and k are followed by its heads' v and z, and b by a."""
    group = spec.heads // spec.key_heads
    within = range(heads.start % group, (heads.stop - 1) % group + 1)  # the same in each key head

    def rows(matrix: str, stride: int, parts: list[range]) -> list[_Rows]:
        stored = f"{name}.{matrix}", spec.key_heads * stride
        return [(*stored, _scaled(x, 1, n * stride)) for x in parts for n in key_heads]

    keys, values = spec.key_size, group * spec.value_size
    v, z = (_scaled(within, spec.value_size, 2 * keys + offset) for offset in (0, values))
    return (
        rows("in_proj_qkvz", 2 * (keys + values), [range(keys), range(keys, 2 * keys), v, z]),
        rows("in_proj_ba", 2 * group, [within, _scaled(within, 1, group)]),
    )
