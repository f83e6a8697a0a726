"""Which architectures run on transformers' code.

python -m benchmarks.models.architectures [TYPE ...]

A small random model of each is saved, loaded as a worker loads it, and run in packed chunks and
decode steps. Its logprobs are compared with those of transformers. It exits with status 1 if a
model runs and disagrees. It ends with the table of docs/reference/transformers-code.md.
"""

import argparse
import multiprocessing
import sys
import tempfile
from collections import defaultdict
from collections.abc import Iterator, Sequence
from itertools import pairwise
from pathlib import Path
from typing import Any, Literal, NamedTuple

import numpy as np
import torch
import transformers
from torch import Tensor
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

from benchmarks.models.small_models import CONTEXT, VOCABULARY, small_config, small_model
from model_runtime.models.fallback.architecture import empty_model
from model_runtime.models.fallback.describe import describe
from model_runtime.step.batch import Batch
from model_runtime.step.runner import Runner
from model_runtime.tensor_parallel import TensorParallel
from model_specs.fallback import cannot_run, fallback_spec
from model_specs.families import FAMILIES
from model_specs.sizes.memory import weight_bytes
from protocol.config import Config, Placement
from protocol.errors import UsageError

# Where each sequence stands after each step. The first step is longer than the context, and the
# sequences outgrow a window and a block.
_STEPS = [(0, 0, 0), (60, 37, 2), (61, 38, 30), (62, 50, 31), (63, 51, 32), (64, 52, 33)]
_BLOCK_SIZE, _MOST_BYTES = 16, 100 << 20
_TOLERANCE = 1e-3  # for the largest error of a logprob, over their standard deviation


class Verdict(NamedTuple):
    outcome: Literal["agrees", "DISAGREES", "refused", "not built"]
    cause: str = ""
    error: float = 0.0


def placement_of(tp: int) -> Placement:
    return Placement(group="survey", role="both", devices=("cpu",) * tp)


@torch.no_grad()
def judge(kind: str, tp: TensorParallel, scratch: Path) -> Verdict:
    """Every rank must call it, with the same folder."""
    folder, saved = scratch / kind / str(tp.rank), scratch / kind / "saved"
    settings: dict[str, Any] = {"kv_block_size": _BLOCK_SIZE, "kv_cache_tokens": 4096}
    config = Config(model=str(folder), model_code="transformers", home=str(folder), **settings)
    try:
        small_config(kind).save_pretrained(folder)
        empty_model(small_config(kind), torch.float32)
    except Exception as error:
        return Verdict("not built", " ".join(str(error).split())[:200])
    try:
        spec = fallback_spec(config, folder, describe)  # most refusals need no weights
        if weight_bytes(spec, 1, 4) > _MOST_BYTES:
            return Verdict("not built", "it is still too large")
        model = small_model(small_config(kind))
        model.save_pretrained(saved)  # which only rank 0 does
        tp.least(0)
        (folder / "model.safetensors").symlink_to(saved / "model.safetensors")
        runner = Runner(config, placement_of(tp.size), tp)
    except UsageError as refusal:
        return Verdict("refused", str(refusal).removeprefix(str(cannot_run(config.model, ""))))
    runner.prepare()
    tokens = torch.randint(3, VOCABULARY, (3, 64), generator=torch.Generator().manual_seed(1))
    expected = model(input_ids=tokens, use_cache=False).logits.log_softmax(-1)
    errors = [logits.log_softmax(-1) - expected[at] for at, logits in _run(runner, tokens)]
    worst = float(torch.cat(errors).abs().max() / expected.std())
    return Verdict("agrees" if worst <= _TOLERANCE else "DISAGREES", error=worst)


def _run(runner: Runner, tokens: Tensor) -> Iterator[tuple[tuple[list[int], list[int]], Tensor]]:
    """For each step, its sequences and their last positions, and the logits there."""
    per_page = np.array([paging.blocks_per_page for paging in runner.pagings])[:, None]
    shape = len(tokens), len(per_page), CONTEXT // _BLOCK_SIZE
    tables = (np.arange(np.prod(shape)).reshape(shape) * per_page).astype(np.int32)
    for before, after in pairwise(_STEPS):
        sizes = np.subtract(after, before).tolist()
        rows = sorted(range(len(tokens)), key=sizes.__getitem__)  # decode rows come first
        batch = Batch(
            tokens=[x for row in rows for x in tokens[row, before[row] : after[row]].tolist()],
            lengths=[after[row] for row in rows],
            tables=[tables[row].tobytes() for row in rows],
            chunk_sizes=[sizes[row] for row in rows if sizes[row] > 1],
        )
        yield (rows, [after[row] - 1 for row in rows]), runner.forward(batch).logits


def table(verdicts: dict[str, Verdict]) -> str:
    groups = defaultdict(list)
    for kind, (outcome, cause, _) in verdicts.items():
        # Without what is particular to one model: an exception, or a measured difference.
        cause = cause.partition(" (")[0].partition(" by ")[0]
        groups[f"{outcome}: {cause}" if outcome == "refused" else outcome].append(f"`{kind}`")
    order = sorted(groups, key=lambda x: (x != "agrees", x == "not built", -len(groups[x]), x))
    lines = [f"| {x} | {len(groups[x])} | {', '.join(groups[x])} |" for x in order]
    return "\n".join(["| Outcome | Types | `model_type` |", "|---|---|---|", *lines])


def _survey(rank: int, size: int, scratch: Path, kinds: Sequence[str]) -> None:
    torch.set_num_threads(1)
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    tp, verdicts = TensorParallel(Config(), placement_of(size), rank, f"{scratch}/ranks"), {}
    for kind in kinds:
        verdicts[kind] = outcome, cause, error = judge(kind, tp, scratch)
        if rank == 0:
            print(f"{kind}: {outcome}, {cause or f'with an error of {error:.1e}'}", flush=True)
    agreeing = {kind for kind, verdict in verdicts.items() if verdict.outcome == "agrees"}
    wrong = sum(verdict.outcome == "DISAGREES" for verdict in verdicts.values())
    if rank == 0:
        print(
            f"\n{table(verdicts)}\n\ntransformers {transformers.__version__}, TP {size}: "
            f"{len(agreeing)} of {len(kinds)} agree, {len(agreeing - set(FAMILIES))} of them "
            f"with no family of ours, and {wrong} disagree"
        )
    sys.exit(bool(wrong))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("kinds", nargs="*", metavar="TYPE", help="a model_type; by default, all")
    parser.add_argument("--tp", type=int, default=1, help="ranks, each a process")
    arguments = parser.parse_args()
    if unknown := set(arguments.kinds) - set(MODEL_FOR_CAUSAL_LM_MAPPING_NAMES):
        parser.error(f"transformers has no causal model of type {', '.join(sorted(unknown))}")
    kinds = arguments.kinds or sorted(MODEL_FOR_CAUSAL_LM_MAPPING_NAMES)
    with tempfile.TemporaryDirectory() as name:
        given = arguments.tp, Path(name), kinds
        fork = multiprocessing.get_context("fork")  # spares each rank the imports
        ranks = [fork.Process(target=_survey, args=(n, *given)) for n in range(arguments.tp)]
        for rank in ranks:
            rank.start()
        for rank in ranks:
            rank.join()
    sys.exit(any(rank.exitcode for rank in ranks))


if __name__ == "__main__":
    main()
