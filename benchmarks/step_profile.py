"""Where the time of one full step goes: python -m benchmarks.step_profile

The step has decode rows and new prompts, in FP8 with FP8 KV. It runs in this process and not in a
worker, since only a plugin could profile it there, and a plugin turns the fused kernels off.
"""

import random
from itertools import chain
from pathlib import Path

import numpy as np
import torch

from benchmarks.support import runs
from benchmarks.support.shapes import SHAPES
from model_runtime.step.batch import Batch
from model_runtime.step.runner import Runner
from model_runtime.tensor_parallel import TensorParallel
from protocol.config import Config, Placement

_PROFILED_STEPS = 5


def fp8_runner(model: Path, device: str) -> Runner:
    config = Config(model=str(model), weights="random", quantization="fp8", kv_dtype="fp8")
    placement = Placement(group="profile", role="both", devices=(device,))
    runner = Runner(config, placement, TensorParallel(config, placement, 0, ""))
    runner.prepare()
    return runner


def full_step(runner: Runner, rows: int, context: int, prompt_tokens: int) -> Batch:
    """`rows` that decode after `context` tokens, and then prompts of that length, the last cut.

    It prefills the decode rows, since the KV decides which experts their tokens go to.
    """
    chunks = [min(context, prompt_tokens - at) for at in range(0, prompt_tokens, context)]
    lengths, chance = [context + 1] * rows + chunks, random.Random(0)
    ends = np.cumsum([-(-length // runner.config.kv_block_size) for length in lengths])
    if ends[-1] > runner.pages:
        raise SystemExit(
            f"the step needs {ends[-1]:,} KV blocks, of {runner.pages:,}; lower --rows"
        )
    tables = np.split(np.arange(ends[-1], dtype=np.int32), ends[:-1])
    tokens = [chance.choices(range(runner.spec.vocab_size), k=length) for length in lengths]
    for row, table in zip(tokens[:rows], tables, strict=False):
        prompt_table = table[: -(-context // runner.config.kv_block_size)]
        runner.forward(Batch(row[:-1], [context], [prompt_table.tobytes()], [context]))
    new_tokens = [row[-1] for row in tokens[:rows]] + list(chain(*tokens[rows:]))
    return Batch(new_tokens, lengths, [table.tobytes() for table in tables], chunks)


def milliseconds(runner: Runner, batch: Batch) -> dict[str, float]:
    """Of each kernel in one step; on the CPU, of each of torch's operators."""
    on_gpu = runner.tp.device.type == "cuda"
    runner.forward(batch).logits[:1].cpu()  # which compiles, and waits for the device
    with torch.profiler.profile() as profile:
        for _ in range(_PROFILED_STEPS):
            logits = runner.forward(batch).logits
        logits[:1].cpu()
    microseconds = {
        event.key: event.self_device_time_total if on_gpu else event.self_cpu_time_total
        for event in profile.key_averages()
        if event.device_type.name == runner.tp.device.type.upper()
    }
    return {name: time / 1000 / _PROFILED_STEPS for name, time in microseconds.items()}


@torch.no_grad()
def main() -> None:
    parser = runs.parser(__doc__)
    # Both have one group of layers and no recurrent state, so a table is a plain list of blocks.
    parser.add_argument(
        "--shape", choices=["llama-3.1-8b", "qwen3-30b-a3b"], default="llama-3.1-8b"
    )
    parser.add_argument("--rows", type=int, default=480, help="that decode")
    parser.add_argument("--context", type=int, default=2048, help="a prompt's tokens")
    parser.add_argument("--prompt-tokens", type=int, default=7968, help="in the step")
    arguments = parser.parse_args()
    with runs.shaped(arguments.tokenizer, SHAPES[arguments.shape]) as model:
        runner = fp8_runner(model, "cuda:0" if torch.cuda.is_available() else "cpu")
        batch = full_step(runner, arguments.rows, arguments.context, arguments.prompt_tokens)
        times = milliseconds(runner, batch)
    total = sum(times.values())
    for name, time in sorted(times.items(), key=lambda each: -each[1]):
        print(f"{time:9.3f} ms {time / total:6.1%}  {name[:100]}")
    print(f"{total:9.3f} ms in all; kernels that overlap are each counted whole")


if __name__ == "__main__":
    main()
