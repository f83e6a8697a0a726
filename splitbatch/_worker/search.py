"""The ranks of `sparse-search`: a tensor-parallel group with no pool and no coordinator."""

import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import msgspec
import torch
from torch.multiprocessing.spawn import ProcessException, start_processes

from model_runtime.kernels import REFERENCE
from model_runtime.models.decoder import Model
from model_runtime.tensor_parallel import TensorParallel
from model_runtime.weights.load import load_model
from model_specs.formats.precision import ITEM_SIZES
from model_specs.load import load_spec
from model_specs.sizes.step_sizes import efficient_chunk
from model_specs.sparse_patterns import Pattern
from prefill_workers.pattern_search import Found, choose, search_layers
from prefill_workers.pattern_trial import candidates
from protocol.config import Config, Placement
from protocol.errors import UsageError
from splitbatch._launch.supervisor import LaunchError
from splitbatch._worker.cpu_threads import CpuThreads
from splitbatch._worker.tuning import within_openmp_limits


class _Search(NamedTuple):
    config: Config
    placement: Placement
    ids: list[int]
    candidates: list[Pattern]
    budget: float
    say: Callable[[str], None]
    folder: Path  # where the ranks meet, and leave their result or refusal


def search(
    config: Config, placement: Placement, ids: list[int], budget: float, say: Callable[[str], None]
) -> Found:
    placement = within_openmp_limits(placement)
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        task = _Search(config, placement, ids, candidates(len(ids), budget), budget, say, folder)
        if placement.tp == 1:
            _run_rank(0, task)
        else:
            _run_group(task)
        return msgspec.json.decode((folder / "found").read_bytes(), type=Found)


def _run_group(task: _Search) -> None:
    try:  # torch ends the other ranks when one fails, and all of them when this process dies
        start_processes(_run_rank, (task,), task.placement.tp, daemon=True)  # type: ignore[no-untyped-call]
    except ProcessException as error:
        if refusal := next(task.folder.glob("refusal-*"), None):
            raise UsageError(refusal.read_text()) from error
        cause = str(error).strip().rpartition("\n")[2]
        raise LaunchError(f"rank {error.error_index} of the search failed: {cause}") from error


def _run_rank(rank: int, task: _Search) -> None:
    config, placement = task.config, task.placement
    torch.set_grad_enabled(False)
    if placement.threads:
        torch.set_num_threads(placement.threads)
    threads = CpuThreads()
    spec = load_spec(config, sparse_search=True)
    tp = TensorParallel(config, placement, rank, str(task.folder / "meet"))
    dtype = getattr(torch, spec.dtype if spec.dtype in ITEM_SIZES else "float32")
    try:
        model = load_model(Model, config, spec, tp, REFERENCE, dtype, fused=False)
    except UsageError as error:
        draft = task.folder / f"draft-{rank}"
        draft.write_text(str(error))
        draft.rename(task.folder / f"refusal-{rank}")
        raise
    # The patterns depend on the chunk, so it must not follow the memory or the TP size.
    chunk_size = config.prefill_chunk or efficient_chunk(spec, tp.device.type == "cuda")
    frontiers = []
    threads.adjust()
    for layer in search_layers(model, task.ids, task.candidates, chunk_size):
        threads.adjust()
        frontiers.append(layer)
        if rank == 0:
            task.say(f"searched {len(frontiers)} of {spec.layers} layers")
    if rank == 0:
        found = choose(frontiers, len(task.ids), task.budget)
        (task.folder / "found").write_bytes(msgspec.json.encode(found))
    if placement.tp > 1:
        torch.distributed.destroy_process_group()
