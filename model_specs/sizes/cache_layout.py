"""How layers share one rank's KV memory.

Layers with the same heads and window form a group, and a block holds some tokens' KV in all the
layers of one group. Memory is handed out in pages of one size, and a page holds one or more blocks
of any one group. So the groups' shares of the memory follow the job.

Recurrent layers draw on the same pages. A slot holds one sequence's state in one of them.
"""

from collections import defaultdict
from typing import NamedTuple

from model_specs.sharding import rank_heads
from model_specs.spec import AttentionSpec, ModelSpec, RecurrentSpec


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


class StateGroup(NamedTuple):
    """A model's recurrent layers, which are all alike."""

    layers: int
    mixer: RecurrentSpec
    head_bytes: int

    def slot_bytes(self, tp: int = 1, rank: int = 0) -> int:
        return len(self.mixer.rank_heads(tp, rank)) * self.head_bytes


class Paging(NamedTuple):
    """All that scheduling needs to know of a group. It is the same on every rank."""

    window: int | None = None
    blocks_per_page: int = 1


class StatePaging(NamedTuple):
    """Likewise of the recurrent layers."""

    layers: int
    slots_per_page: int = 1

    @property
    def pages(self) -> int:
        """Of one sequence's state."""
        return -(-self.layers // self.slots_per_page)


def state_group(spec: ModelSpec, item_size: int) -> StateGroup | None:
    """`item_size` is that of the model's dtype."""
    if not (mixers := spec.recurrences):
        return None
    return StateGroup(len(mixers), mixers[0], 4 * mixers[0].record_size(item_size))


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


def counts_per_page(sizes: list[int]) -> list[int]:
    """How many of each size go into the smallest page that each of them nearly fills."""
    pages = (count * max(sizes) for count in range(1, 11))
    page = next(page for page in pages if all(page % size <= page / 10 for size in sizes))
    return [page // size for size in sizes]
