"""How layers share one rank's KV memory.

Layers with the same heads and window form a group, and a block holds some tokens' KV in all the
layers of one group. Memory is handed out in pages of one size, and a page holds one or more blocks
of any one group. So the groups' shares of the memory follow the job.
"""

from collections import defaultdict
from typing import NamedTuple

from model_specs.sharding import rank_heads
from model_specs.spec import AttentionSpec, ModelSpec


class LayerGroup(NamedTuple):
    layers: tuple[int, ...]  # those that store KV
    heads: int
    kv_heads: int
    head_size: int
    window: int | None

    def rank_kv_heads(self, tp: int, rank: int) -> range:
        return rank_heads(self.heads, self.kv_heads, tp, rank).kv

    def token_values(self, tp: int = 1, rank: int = 0) -> int:
        """Of one token's keys and values in all the layers."""
        return len(self.layers) * 2 * len(self.rank_kv_heads(tp, rank)) * self.head_size


class Paging(NamedTuple):
    """All that scheduling needs to know of a group. It is the same on every rank."""

    window: int | None = None
    blocks_per_page: int = 1


def layer_groups(spec: ModelSpec) -> list[LayerGroup]:
    """Those with no window come first."""
    layers = defaultdict(list)
    for index, layer in enumerate(spec.layer_specs):
        if isinstance(x := layer.mixer, AttentionSpec) and x.kv_layer is None:
            layers[x.heads, x.kv_heads, x.head_size, x.window].append(index)
    groups = [LayerGroup(tuple(members), *kind) for kind, members in layers.items()]
    return sorted(groups, key=lambda group: group.window is not None)


def kv_place(spec: ModelSpec, layer: int) -> tuple[int, int]:
    """The group with the KV that a layer attends to, and the place among that group's layers."""
    mixer = spec.layer_specs[layer].mixer
    if not isinstance(mixer, AttentionSpec):  # the recurrent layers come after all groups
        earlier = (not isinstance(x.mixer, AttentionSpec) for x in spec.layer_specs[:layer])
        return len(layer_groups(spec)), sum(earlier)
    source = layer if mixer.kv_layer is None else mixer.kv_layer
    groups = enumerate(layer_groups(spec))
    return next((n, group.layers.index(source)) for n, group in groups if source in group.layers)


def pagings(groups: list[LayerGroup], tp: int) -> list[Paging]:
    """The smallest page that each group's blocks nearly fill on rank 0, the largest rank."""
    sizes = [group.token_values(tp) for group in groups]
    pages = (count * max(sizes) for count in range(1, 11))
    page = next(page for page in pages if all(page % size <= page / 10 for size in sizes))
    return [Paging(group.window, page // size) for group, size in zip(groups, sizes, strict=True)]
