"""How a real model's best diagonals cluster: python -m benchmarks.sparse_indices

For the last chunk of a text, averaged over all heads: the keys that a tile computes for each
diagonal asked for, and the attention mass kept. Beside our bands stand single diagonals, ranked
with the columns left in, as the MInference paper has them.
"""

import argparse
from array import array
from collections import defaultdict
from pydoc_data.topics import topics

import torch
from torch import Tensor
from torch.nn import functional as F

from benchmarks.sparse_quality import MODEL, SEARCHED
from benchmarks.support.sparse_plugins import COLUMNS, DIAGONALS
from model_runtime.kernels.reference.sparse import PROBES, TILE, causal_weights, probe
from model_runtime.sparse.index import IndexBuilder
from model_runtime.step.batch import Batch
from model_runtime.step.chunks import Chunk
from model_runtime.step.runner import Runner
from model_runtime.tensor_parallel import TensorParallel
from model_specs.checkpoint.files import model_folder
from model_specs.sparse_patterns import Pattern
from protocol.config import Config, Placement
from tokenization.tokenizer import Tokenizer

LENGTH, FIRST = 8192, 7168  # the tile that is judged starts at FIRST
# Each takes the share of LENGTH that the benchmark's pattern takes of so many K tokens.
PATTERNS = {
    k: Pattern("vertical_and_slash", COLUMNS * 8 // k, DIAGONALS * 8 // k, 0) for k in (32, 64, 128)
}


def single_diagonals(probes: Tensor, pattern: Pattern, first: int, tile: int) -> tuple[Tensor, int]:
    """The keys before `first` that a tile sees, as a mask, and how many the diagonals bring."""
    distances = torch.arange(LENGTH - PROBES, LENGTH)[:, None] - torch.arange(LENGTH)
    columns = probes.sum(0)
    diagonals = torch.bincount(distances.clamp(min=0).flatten(), probes.flatten())
    columns[:30] = diagonals[:100] = torch.inf
    chosen = torch.zeros(LENGTH).index_fill(0, diagonals.topk(pattern.b).indices, 1)
    seen = F.max_pool1d(chosen[None, 1:], tile, 1)[0, :first].flip(0) > 0
    lagged, best = int(seen.sum()), columns.topk(pattern.a).indices
    return seen.index_fill(0, best[best < first], True), lagged


def measure(chunk: Chunk, results: dict[tuple[int, str], list[tuple[float, Tensor]]]) -> Tensor:
    q, (k, v) = chunk.q.transpose(0, 1), chunk.kv()
    found = probe(chunk)
    indices = {
        size: IndexBuilder([pattern] * len(q), q.device).build(chunk, lambda _: found)
        for size, pattern in PATTERNS.items()
    }
    for head, queries in enumerate(q):
        keys, tile = k[head * len(k) // len(q)], FIRST // TILE
        probes = causal_weights(queries[-PROBES:], keys)
        truth = causal_weights(queries[FIRST : FIRST + TILE], keys[: FIRST + TILE])
        for size, pattern in PATTERNS.items():
            kept = truth[:, FIRST:].sum() + truth[:, indices[size].keys(head, tile, FIRST)].sum()
            lagged = int(indices[size].counts[head, tile, 0])
            results[size, f"bands, tiles of {TILE}"].append((lagged / pattern.b, kept / TILE))
            for rows in (64, TILE):
                kept = truth.new_zeros(())
                for first in range(FIRST, FIRST + TILE, rows):
                    seen, lagged = single_diagonals(probes, pattern, first, rows)
                    part = truth[first - FIRST :][:rows].sum(0)
                    kept += part[first:].sum() + part[:first][seen].sum()
                results[size, f"single, tiles of {rows}"].append((lagged / pattern.b, kept / TILE))
    out = F.scaled_dot_product_attention(q[None], k[None], v[None], is_causal=True, enable_gqa=True)
    return out[0].transpose(0, 1)


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=MODEL)
    config = Config(model=parser.parse_args().model, kv_cache_tokens=LENGTH)
    placement = Placement(group="benchmark", role="prefill", devices=("cpu",))
    runner = Runner(config, placement, TensorParallel(config, placement, 0, ""))
    results: dict[tuple[int, str], list[tuple[float, Tensor]]] = defaultdict(list)
    for attention in runner.model.attentions():
        attention.prefill = lambda chunk: measure(chunk, results)
    runner.prepare()
    ids = Tokenizer(model_folder(config.model)).encode(topics[SEARCHED])[:LENGTH]
    runner.forward(
        Batch(ids, [LENGTH], [array("i", range(runner.pools[0].blocks)).tobytes()], [LENGTH])
    )
    for (size, name), heads in results.items():
        keys, kept = torch.tensor(heads).mean(0).tolist()
        a, b = PATTERNS[size][1:3]
        print(
            f"{a} columns, {b} diagonals (as at {size}K), {name}: {keys:.2f} keys, {kept:.1%} kept"
        )


if __name__ == "__main__":
    main()
