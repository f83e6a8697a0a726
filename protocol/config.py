"""The one config, built once and passed whole from the launcher down to the model."""

from calendar import timegm
from datetime import date
from typing import Annotated, Literal

import msgspec
from msgspec import Meta

Count = Annotated[int, Meta(ge=1)]
Seconds = Annotated[float, Meta(gt=0)]

# `both` decodes what it prefills. `flexible` hosts both stages too, but works as a member of one
# pool at a time, whichever the coordinator needs.
Role = Literal["prefill", "decode", "both", "flexible"]

ReplyFormatName = Literal[
    "auto",
    "gemma4",
    "harmony",
    "hermes",
    "llama",
    "mistral",
    "mistral-json",
    "plain",
    "pythonic",
    "qwen-xml",
]


def _about(description: str) -> Meta:
    return Meta(description=description)


class Config(msgspec.Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    """Every setting. `None` means that the machine or the model decides.

    Each field is also a flag, a key of the TOML file and a SPLITBATCH_* variable.
    """

    # The model
    model: Annotated[str, _about("A hub name or a folder.")] = ""
    revision: Annotated[str | None, _about("A hub model's branch, tag or commit.")] = None
    adapter: Annotated[
        str | None, _about("A LoRA adapter to merge into the model: a hub name or a folder.")
    ] = None
    pinned: Annotated[
        tuple[str, ...], _about("NAME@COMMIT of a hub model or adapter; set for you at the start.")
    ] = ()
    task: Annotated[
        Literal["auto", "generate", "embed", "score"],
        _about("What the model is run for; auto is what its files say."),
    ] = "auto"
    generation_config: Annotated[
        Literal["ignore", "model"], _about("Whether rows get the model's sampling defaults.")
    ] = "ignore"
    reply_format: Annotated[
        ReplyFormatName,
        _about("How the model writes thinking and tool calls; auto is its template's."),
    ] = "auto"
    model_code: Annotated[
        Literal["auto", "native", "transformers"],
        _about("Whose layers run; auto is ours if we have the model's family."),
    ] = "auto"
    weights: Annotated[
        Literal["checkpoint", "random"],
        _about("Random weights need only the config and tokenizer, and are for benchmarks."),
    ] = "checkpoint"
    device: Annotated[Literal["auto", "cpu", "cuda"], _about("Auto is CUDA if there is a GPU.")] = (
        "auto"
    )
    dtype: Annotated[
        Literal["auto", "float32", "float16", "bfloat16"],
        _about("Auto is the model's own on a GPU, and float32 on the CPU."),
    ] = "auto"
    quantization: Annotated[
        Literal["fp8"] | None, _about("Run the layers' weights and activations in FP8.")
    ] = None
    kv_dtype: Annotated[Literal["auto", "fp8"], _about("Auto is --dtype.")] = "auto"
    max_model_len: Annotated[
        Annotated[int, Meta(ge=2)] | None, _about("The longest prompt plus answer.")
    ] = None
    plugin: Annotated[
        tuple[str, ...], _about("A module:function to call on each rank's model.")
    ] = ()
    sparse_patterns: Annotated[
        str | None, _about("A file of attention patterns, for approximate prefill of long prompts.")
    ] = None
    sparse_min_tokens: Annotated[
        int, Meta(ge=0), _about("Only prompts longer than this use the sparse patterns.")
    ] = 32768
    images: Annotated[
        bool, _about("Keep memory for the vision tower, if the model has one, and take images.")
    ] = True
    reproducible: Annotated[
        bool, _about("Give a row the same answer, to the bit, whatever else is in the job.")
    ] = False
    template_date: Annotated[
        date | None, _about("The date that a chat template prints, instead of the job's own.")
    ] = None

    # The pools
    prefill: Annotated[Count | None, _about("Groups in the prefill pool.")] = None
    decode: Annotated[Count | None, _about("Groups in the decode pool.")] = None
    prefill_tp: Annotated[Count, _about("Ranks in each prefill group.")] = 1
    decode_tp: Annotated[Count, _about("Ranks in each decode group.")] = 1
    colocate: Annotated[bool, _about("Each group decodes what it prefills.")] = False
    tp: Annotated[Count, _about("Ranks in each group that hosts both stages.")] = 1

    # Each worker
    kv_cache_tokens: Annotated[Count | None, _about("Each group's KV pool.")] = None
    kv_block_size: Annotated[Literal[16, 32, 64], _about("Tokens in a KV block.")] = 32
    prefill_chunk: Annotated[Count | None, _about("Prompt tokens in one step.")] = None
    max_sequences: Annotated[Count | None, _about("Sequences in one step.")] = None
    decode_steps: Annotated[
        int, Meta(ge=1, le=64), _about("Decode steps in each scheduling round.")
    ] = 1
    prefill_policy: Annotated[
        Literal["let-prefill-wait", "single-step-with-prefill"],
        _about("What a prefill chunk does to a round of several steps."),
    ] = "single-step-with-prefill"
    prefix_sharing: Annotated[bool, _about("Compute shared prefixes once.")] = True
    kv_transport: Annotated[
        Literal["auto", "zmq", "cuda-ipc", "nixl"], _about("How KV moves between groups.")
    ] = "auto"
    encrypt_kv: Annotated[bool, _about("Encrypt the KV that ZeroMQ moves.")] = False

    # Where the services are
    launcher: Annotated[
        Literal["local", "ray"], _about("What starts the worker groups of `run` and `up`.")
    ] = "local"
    ray_address: Annotated[
        str | None, _about("A Ray cluster's HOST:PORT, or auto, instead of a private one.")
    ] = None
    home: Annotated[str, _about("Holds the jobs, key and logs.")] = "~/.splitbatch"
    host: Annotated[str, _about("Where the HTTP API listens.")] = "127.0.0.1"
    port: Annotated[
        int, Meta(ge=0, le=65535), _about("The API's port; 0, like `run`, picks a free one.")
    ] = 8000
    api_key: Annotated[
        str | None, _about("Other users can see flags: prefer SPLITBATCH_API_KEY.")
    ] = None
    redis_url: Annotated[str | None, _about("A Redis to use instead of a private one.")] = None
    coordinator_url: Annotated[
        str | None,
        _about("The ZeroMQ address that the coordinator binds and workers connect to."),
    ] = None
    advertise_host: Annotated[
        str | None, _about("Where other groups reach this worker's KV cache.")
    ] = None

    # Images
    media_root: Annotated[
        str | None, _about("The folder in which rows may name images by their paths.")
    ] = None
    media_host: Annotated[
        tuple[str, ...], _about("A HOST or HOST:PORT from which rows' images may be fetched.")
    ] = ()

    # Limits
    max_job_bytes: Annotated[Count, _about("The largest input, unpacked.")] = 64 << 30
    startup_timeout: Annotated[Seconds, _about("For a process to get ready.")] = 1800.0
    heartbeat_timeout: Annotated[
        Seconds, _about("A group is dead after this long without a heartbeat.")
    ] = 10.0
    step_timeout: Annotated[
        Seconds, _about("A busy group is dead after this long without a step.")
    ] = 300.0

    def template_time(self, now: float) -> int:
        """The Unix time whose date a chat template prints, in UTC."""
        return timegm(self.template_date.timetuple()) if self.template_date else int(now)


class Placement(msgspec.Struct, frozen=True, kw_only=True):
    """What the launcher gives one group, beside the config that all groups share."""

    group: str
    role: Role
    devices: tuple[str, ...]  # one per rank: "cpu" or "cuda:N"; ranks may share one
    memory_share: float = 1.0  # of its device's memory, for each rank
    threads: int | None = None  # CPU threads for each rank

    @property
    def tp(self) -> int:
        return len(self.devices)
