"""The driver and its GPUs, asked without torch and without opening a context."""

import runpy
from collections.abc import Iterator, Sequence
from importlib.util import find_spec
from itertools import combinations
from pathlib import Path

from model_specs.sizes.memory import CUDA_CONTEXT
from protocol.config import Config
from splitbatch._doctor.findings import Finding, gigabytes
from splitbatch._launch import devices

_FIRST_DRIVER = {12: 525, 13: 580}  # by CUDA's major version
_TRITON_CAPABILITY = (8, 0)


def torch_build() -> tuple[str, str | None]:
    """torch's version and that of its CUDA. Importing torch itself would take seconds."""
    spec = find_spec("torch")
    assert spec and spec.origin
    names = runpy.run_path(str(Path(spec.origin).with_name("version.py")))
    return names["__version__"], names["cuda"]


def check_presence(config: Config) -> Iterator[Finding]:
    """For a machine on which no GPU can be used."""
    if problem := devices.driver_problem():
        remedy = (
            "see whether `nvidia-smi` works. Reboot after a driver update, start the fabric "
            "manager on an NVSwitch machine, and give a container `--gpus all`"
        )
        yield Finding("driver", "fault", problem, remedy)
    elif devices.count_gpus():
        detail = f"there is a GPU, but torch {torch_build()[0]} is built for the CPU only"
        yield Finding("driver", "fault", detail, "install a build of torch for CUDA")
    elif config.device == "cuda":
        remedy = "install NVIDIA's driver, and check CUDA_VISIBLE_DEVICES"
        yield Finding("driver", "fault", "no GPU is visible", remedy)
    else:
        yield Finding("driver", "ok", "no GPU is visible, so jobs run on the CPU")


def check_driver() -> Iterator[Finding]:
    """A driver runs every CUDA of its own major version, even a later minor one."""
    offered, (torch, cuda) = devices.driver_version(), torch_build()
    if offered is None or cuda is None:
        return
    needed = int(cuda.partition(".")[0])
    detail = (
        f"the NVIDIA driver supports CUDA {offered[0]}.{offered[1]}, "
        f"and torch {torch} is built for CUDA {cuda}"
    )
    if offered[0] >= needed:
        yield Finding("driver", "ok", detail)
    else:
        driver = f"{_FIRST_DRIVER[needed]} or later" if needed in _FIRST_DRIVER else "a later one"
        remedy = f"update the driver to {driver}, or install torch's build for CUDA {offered[0]}"
        yield Finding("driver", "fault", detail, remedy)


def check_gpus(names: Sequence[str]) -> Iterator[Finding]:
    for name in names:
        gpu = devices.describe(name, memory_share=1)
        if gpu is None or gpu.capability is None:
            continue
        memory, (major, minor) = gigabytes(gpu.memory + CUDA_CONTEXT), gpu.capability
        detail = f"{name} has {memory} and compute capability {major}.{minor}"
        if gpu.capability >= _TRITON_CAPABILITY:
            yield Finding("GPU", "ok", detail)
        else:
            remedy = "expect jobs to be slow, or use an Ampere GPU or a later one"
            yield Finding("GPU", "warning", f"{detail}, which Triton does not support", remedy)


def check_peer_access(names: Sequence[str]) -> Iterator[Finding]:
    """What the driver claims. The self-test shows whether it is true."""
    pairs = list(combinations(names, 2))
    if apart := [pair for pair in pairs if not devices.are_peers(*pair)]:
        detail = (
            f"{len(apart)} of {len(pairs)} pairs of GPUs cannot read each other's memory, such as "
            f"{' and '.join(apart[0])}, so their traffic goes through the host"
        )
        yield Finding("peer access", "warning", detail, "prefer --colocate and a small --tp")
    elif pairs:
        yield Finding("peer access", "ok", f"the driver allows it among all {len(names)} GPUs")
