"""Sparse against dense prefill at Llama-3.1-8B's shape: python -m benchmarks.sparse_prefill

Each figure is a job of one prompt and one output token. Every head takes 1,000 columns and 6,096
diagonals; `benchmarks.support.sparse_plugins` says where they lie. A K is 1,024 tokens.
"""

import json
from collections.abc import Callable
from functools import partial
from pathlib import Path

import torch

from benchmarks.kernels import flat_layout
from benchmarks.support import runs
from benchmarks.support.shapes import LLAMA_8B
from benchmarks.support.sparse_plugins import COLUMNS, DIAGONALS, counting, with_structure
from model_runtime.kernels import sparse_kernels, triton_kernels
from model_runtime.kernels.operands import FP8, Pages
from model_runtime.sparse.index import IndexBuilder, causal_pairs, computed_pairs
from model_runtime.step.chunks import Chunk
from model_specs.sparse_patterns import Pattern, encode_patterns

PATTERN = Pattern("vertical_and_slash", COLUMNS, DIAGONALS, 1.0)
HEADS, KV_HEADS, SIZE, PAGE = 32, 8, 128, 32
VARIANTS = ("dense", "realistic", "scattered")
_MOST_IN_BF16 = 400 * 1024  # tokens of KV that fit beside the weights and a step in 80 GB


def whole_prefill(model: Path, length: int, chunk: int, variants: list[str]) -> None:
    """With `model` stretched to the length, which changes no shape."""
    shape = LLAMA_8B | {"max_position_embeddings": length + 1}
    (model / "config.json").write_text(json.dumps(shape))
    patterns = model / "patterns.json"
    patterns.write_bytes(encode_patterns([[PATTERN] * HEADS] * LLAMA_8B["num_hidden_layers"]))
    kv_dtype = "fp8" if length > _MOST_IN_BF16 else "auto"
    common = ["--prefill-chunk", str(chunk), "--max-sequences", "1", "--kv-dtype", kv_dtype]
    common += ["--colocate", "--kv-cache-tokens", str(length + 1024)]
    rows, dense = runs.fixed_rows(1, length, 1), None
    for variant in variants:
        with counting() as (options, share):
            if variant == "dense":
                options = []
            else:
                options += ["--sparse-patterns", str(patterns), "--sparse-min-tokens", "0"]
            if variant == "realistic":
                options += ["--plugin", "benchmarks.support.sparse_plugins:structured"]
            report = runs.run(model, rows, common + options).report
            seconds = report["job_seconds"]
            line = f"{length // 1024}K {variant}, KV {kv_dtype}: {seconds:.2f} s"
            if variant == "dense":
                dense = seconds
            else:
                line += f", {share():.1%} computed" + (f", {dense / seconds:.2f}x" if dense else "")
            print(f"{line} (start-up {report['startup_seconds']:.0f} s)", flush=True)


def _milliseconds(work: Callable[[], object], repeats: int = 2) -> float:
    work()
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    start.record()
    for _ in range(repeats):
        work()
    end.record()
    end.synchronize()
    return float(start.elapsed_time(end)) / repeats


def one_layer(length: int, tokens: int, fp8: bool) -> None:
    """The last chunk of a prompt, in one layer."""
    blocks, tokens = length // PAGE, min(tokens, length)
    randn = partial(torch.randn, dtype=torch.bfloat16, device="cuda")
    ints = partial(torch.tensor, dtype=torch.int32, device="cuda")
    cache = randn(2, blocks, KV_HEADS, PAGE, SIZE).to(FP8 if fp8 else torch.bfloat16)
    table = torch.randperm(blocks, dtype=torch.int32, device="cuda")
    chunk = Chunk(randn(tokens, HEADS + 2 * KV_HEADS, SIZE)[:, :HEADS], cache, table, length)
    out, causal = chunk.q.new_empty(chunk.q.shape), causal_pairs(chunk) * HEADS
    places = Pages(ints([length]), ints([0]), table), ints([0, tokens])
    attention = partial(triton_kernels().prefill_attention, flat=flat_layout([tokens], [length]))
    dense = _milliseconds(partial(attention, chunk.q, cache, *places, out))
    print(f"{length // 1024}K dense: {dense:.1f} ms, {4 * SIZE * causal / dense / 1e9:.0f} TFLOP/s")
    kernels, builder = sparse_kernels(triton=True), IndexBuilder([PATTERN] * HEADS, out.device)
    for name, probe in ("realistic", with_structure(kernels.probe)), ("scattered", kernels.probe):
        building = _milliseconds(partial(builder.build, chunk, probe))
        index = builder.build(chunk, probe)
        kernel = _milliseconds(partial(kernels.sparse_attention, chunk, index, out))
        pairs, per_diagonal = int(computed_pairs(index, tokens).sum()), index.counts[:, -1, 0]
        print(
            f"  {name}: index {building:.2f} ms, kernel {kernel:.1f} ms at "
            f"{4 * SIZE * pairs / kernel / 1e9:.0f} TFLOP/s, {pairs / causal:.1%} computed, "
            f"{float(per_diagonal.float().mean()) / DIAGONALS:.1f} keys a diagonal, "
            f"{dense / (building + kernel):.2f}x",
            flush=True,
        )


def main() -> None:
    parser = runs.parser(__doc__)
    parser.add_argument("--lengths", type=int, nargs="+", metavar="K")
    parser.add_argument("--variants", nargs="+", choices=VARIANTS, default=VARIANTS)
    parser.add_argument("--prefill-chunk", type=int, default=32768, help="for every variant")
    parser.add_argument("--quick", action="store_true", help="one layer's attention, no model")
    parser.add_argument("--fp8", action="store_true", help="with --quick: FP8 KV")
    arguments = parser.parse_args()
    if not torch.cuda.is_available():
        parser.error("this benchmark needs a CUDA GPU")
    if arguments.quick:
        for length in arguments.lengths or (16, 32, 64, 128, 300):
            one_layer(length * 1024, arguments.prefill_chunk, arguments.fp8)
        return
    with runs.llama_8b(arguments.tokenizer) as model:
        for length in arguments.lengths or (128, 300, 500):
            whole_prefill(model, length * 1024, arguments.prefill_chunk, arguments.variants)


if __name__ == "__main__":
    main()
