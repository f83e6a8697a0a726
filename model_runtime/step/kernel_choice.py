"""Which set of kernels runs a model on a rank's device."""

import logging

import torch

from model_runtime.kernels import REFERENCE, Kernels, triton_kernels
from model_runtime.kernels.reproducible import in_fixed_order
from model_runtime.kernels.self_test import kernel_problem
from model_runtime.tensor_parallel import TensorParallel
from model_specs.reproducible import not_reproducible
from model_specs.spec import ModelSpec
from protocol.config import Config

log = logging.getLogger(__name__)

_STATE_SIZES = {16, 32, 64, 128}


def choose_kernels(
    config: Config, spec: ModelSpec, tp: TensorParallel, dtype: torch.dtype
) -> Kernels:
    kernels = _fastest(spec, tp, dtype)
    if not config.reproducible:
        return kernels
    if tp.device.type == "cuda" and not kernels.in_triton:
        raise not_reproducible("this model has no Triton kernels on this GPU")
    return in_fixed_order(kernels)


def _fastest(spec: ModelSpec, tp: TensorParallel, dtype: torch.dtype) -> Kernels:
    if tp.device.type != "cuda":
        return REFERENCE
    if odd := spec.head_sizes - {16, 32, 64, 128, 256, 512}:
        log.warning("no Triton kernels for head size %d: this is slow", min(odd))
    elif odd := {n for x in spec.recurrences for n in (x.key_size, x.value_size)} - _STATE_SIZES:
        log.warning("no Triton kernels for recurrent heads of size %d: this is slow", min(odd))
    elif 512 in spec.head_sizes and dtype.itemsize > 2:
        log.warning("no Triton kernels for head size 512 in %s: this is slow", dtype)
    elif spec.has_experts and spec.hidden_size % 16:
        log.warning(
            "no Triton kernels for experts of hidden size %d: this is slow", spec.hidden_size
        )
    elif _triton_works(spec, tp, dtype):
        return triton_kernels()
    return REFERENCE


def _triton_works(spec: ModelSpec, tp: TensorParallel, dtype: torch.dtype) -> bool:
    """Triton supports Ampere and later. On an older GPU, such as a T4, its kernels are tried."""
    problem = None
    if torch.cuda.get_device_capability(tp.device) < (8, 0):
        problem = kernel_problem(triton_kernels(), tp.device, dtype, max(spec.head_sizes))
    if problem:
        log.warning("taking the slow reference kernels on this GPU, since %s", problem)
    return bool(tp.least(int(problem is None)))  # the ranks must capture graphs alike
