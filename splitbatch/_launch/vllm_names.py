"""What becomes of vLLM's engine arguments here."""

# Those that mean just what a setting of ours does. They are accepted as flags.
SYNONYMS = {
    "tp": ("--tensor-parallel-size", "-tp"),
    "max_sequences": ("--max-num-seqs",),
    "kv_dtype": ("--kv-cache-dtype",),
    "kv_block_size": ("--block-size",),
    "decode_steps": ("--num-scheduler-steps",),
    "media_root": ("--allowed-local-media-path",),
    "prefix_sharing": ("--enable-prefix-caching/--no-enable-prefix-caching",),
}

_ADVICE = {
    "--max-num-batched-tokens": "use --prefill-chunk, which counts only a step's prompt tokens",
    "--enable-chunked-prefill": "prefill is always chunked, and --prefill-chunk sets the size",
    "--gpu-memory-utilization": "the KV pool takes the free memory, and --kv-cache-tokens caps it",
    "--kv-cache-memory-bytes": "use --kv-cache-tokens",
    "--num-gpu-blocks-override": "use --kv-cache-tokens",
    "--data-parallel-size": "all visible GPUs get groups; CUDA_VISIBLE_DEVICES picks them",
    "--pipeline-parallel-size": "there is no pipeline parallelism; use --tp",
    "--distributed-executor-backend": "use --launcher",
    "--kv-transfer-config": "use --prefill, --decode and --kv-transport",
    "--load-format": "the format is found from the files; for dummy, use --weights random",
    "--download-dir": "set HF_HUB_CACHE",
    "--hf-token": "set HF_TOKEN",
    "--enable-auto-tool-choice": "leave it out, since tool calls are always read",
    "--tool-call-parser": "the format is found from the chat template, or set by --reply-format",
    "--reasoning-parser": "the format is found from the chat template, or set by --reply-format",
    "--allowed-media-domains": "use --media-host, once for each host",
    "--language-model-only": "use --no-images",
    "--tokenizer": "the tokenizer is read from --model",
    "--served-model-name": "leave it out, since a row may name any model",
    "--seed": "give each row a `seed`",
    "--trust-remote-code": "leave it out, since code in a model's folder is never run",
    "--enforce-eager": "leave it out, since CUDA graphs are used only where they work",
    "--swap-space": "leave it out, since a preempted row is computed again",
    "--cpu-offload-gb": "weights stay on the GPU; use --tp or --quantization fp8",
} | {
    flag: f"use --{name.replace('_', '-')}"
    for name, flags in SYNONYMS.items()
    for flag in "/".join(flags).split("/")
}


def advice(name: str) -> str | None:
    """For a flag, a variable or a key of the config file, if vLLM has such an argument."""
    flag = "--" + name.lstrip("-").replace("_", "-").lower()
    found = _ADVICE.get(flag) or _ADVICE.get(flag.replace("--no-", "--", 1))
    return found and f"{name} is vLLM's: {found}"
