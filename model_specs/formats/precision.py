"""The dtype and the number format that a model has on one kind of device."""

from typing import NamedTuple

from msgspec.structs import replace

from model_specs.spec import ModelSpec
from protocol.config import Config
from protocol.errors import UsageError

ITEM_SIZES = {"float16": 2, "half": 2, "bfloat16": 2, "float32": 4, "float": 4, "float64": 8}


class Device(NamedTuple):
    name: str
    memory: int  # bytes that one rank may fill with tensors; on the CPU, that all its ranks may
    capability: tuple[int, int] | None  # None for the CPU

    @property
    def has_fp8(self) -> bool:
        return self.capability is not None and self.capability >= (8, 9)


def choose_dtype(config: Config, spec: ModelSpec, device: Device) -> str:
    """The name, in torch, of what `--dtype` comes to."""
    if config.dtype != "auto":
        return config.dtype
    if device.capability is None:
        return "float32"
    if spec.dtype not in ITEM_SIZES:
        raise UsageError(f"config.json gives the dtype {spec.dtype}; choose another with --dtype")
    # A fine-tuned or quantised copy is often saved in float16, even if it cannot compute in it.
    overflows = spec.dtype in ("float16", "half") and not (spec.fits_float16 or spec.fallback)
    dtype = "bfloat16" if overflows else spec.dtype
    if dtype == "bfloat16" and device.capability < (8, 0):
        return "float16" if spec.fits_float16 else "float32"
    return dtype


def widen_without_fp8(config: Config, spec: ModelSpec, device: Device) -> ModelSpec:
    """The CPU emulates per-channel FP8 whenever the checkpoint has it: stored jobs depend on it."""
    on_cpu = device.capability is None
    if not spec.fp8 or config.quantization or device.has_fp8:
        return spec
    if on_cpu and spec.weight_format == "fp8":
        return spec
    where = "the CPU" if on_cpu else "a GPU below compute capability 8.9"
    note = (
        f"the checkpoint is in FP8, which {where} cannot multiply in, so it is widened to --dtype"
    )
    return replace(spec, weight_format="plain", notes=(*spec.notes, note))


def check_format(config: Config, spec: ModelSpec, device: Device) -> None:
    """Refuses a format that a GPU cannot run. `spec` has been through `widen_without_fp8`."""
    if device.capability is None:
        return
    major, minor = device.capability
    if spec.weight_format == "4-bit" and major < 8:
        raise UsageError(
            f"4-bit weights need compute capability 8.0 or later, but {device.name} has "
            f"{major}.{minor}"
        )
    if (spec.fp8 or config.kv_dtype == "fp8") and not device.has_fp8:
        raise UsageError(
            f"FP8 needs compute capability 8.9 or later, but {device.name} has {major}.{minor}"
        )
    if spec.fp8 and choose_dtype(config, spec, device) != "bfloat16":
        raise UsageError("FP8 on a GPU needs --dtype bfloat16")
    if spec.fp8 and spec.hidden_size % 16:
        raise UsageError(f"FP8 needs multiples of 16, but the hidden size is {spec.hidden_size}")
