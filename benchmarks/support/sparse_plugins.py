"""Plugins for the sparse prefill benchmarks, and the made-up attention that they supply.

Random weights attend to nothing in particular, so their best diagonals lie anywhere: that is the
scattered case. `structured` runs the real probe and then replaces its band masses, so that a
quarter of the diagonals form a local window and the rest come in runs at random distances. The run
length is set so that a tile computes no fewer keys for each diagonal than it does on a real model,
as `python -m benchmarks.sparse_indices` measures it.
"""

import json
import os
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

import torch

from model_runtime.kernels.reference.sparse import BAND, Masses
from model_runtime.models.decoder import Model
from model_runtime.step.chunks import Chunk
from model_runtime.step.inputs import Inputs

COLUMNS, DIAGONALS = 1000, 6096  # the largest pattern in MInference's published files
WINDOW, RUN = DIAGONALS // 4, 40  # diagonals
_COUNTS_FILE = "SPARSE_BENCHMARK_COUNTS"

Probe = Callable[[Chunk], Masses]


def with_structure(probe: Probe) -> Probe:
    def structured_probe(chunk: Chunk) -> Masses:
        real = probe(chunk)

        def bands(left_out: torch.Tensor) -> torch.Tensor:
            heads, count = real.bands(left_out).shape
            draws = torch.rand(heads, -(-count * BAND // RUN), 1, device=left_out.device)
            masses = draws.expand(-1, -1, RUN // BAND).flatten(1)[:, :count].contiguous()
            masses[:, : WINDOW // BAND] = 2.0
            return masses

        return Masses(real.columns, bands)

    return structured_probe


def structured(model: Model, context: object) -> None:
    torch.manual_seed(0)
    for sparse in filter(None, (attention.sparse for attention in model.attentions())):
        sparse.kernels = sparse.kernels._replace(probe=with_structure(sparse.kernels.probe))


def count(model: Model, context: object) -> None:
    layers = [attention.sparse for attention in model.attentions() if attention.sparse]
    sparse_end, tails = -1, 0

    def record(module: Model, arguments: tuple[torch.Tensor, Inputs], output: object) -> None:
        nonlocal sparse_end, tails
        sizes, lengths, _, sparse = arguments[1].kv[0].chunks
        for number, (size, length) in enumerate(zip(sizes, lengths, strict=True)):
            if number in sparse:
                sparse_end = length
            elif length - size == sparse_end:  # the same prompt's dense tail
                tails += size * (2 * length - size + 1) // 2 * model.spec.heads * len(layers)
        if sizes:
            counts = int(sum(x.computed for x in layers)), sum(x.causal for x in layers)
            Path(os.environ[_COUNTS_FILE]).write_text(json.dumps([n + tails for n in counts]))

    model.register_forward_hook(record)


@contextmanager
def counting() -> Iterator[tuple[list[str], Callable[[], float]]]:
    """Options for a run on one rank, and after it, the share of their causal attention that its
    sparse prompts computed."""
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder) / "counts.json"
        os.environ[_COUNTS_FILE] = str(path)

        def share() -> float:
            computed, causal = json.loads(path.read_text())
            return float(computed / causal)

        yield ["--plugin", f"{__name__}:count"], share
