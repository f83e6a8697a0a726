"""Loads the whole model, cuts it down to this rank's share, and checks what is left."""

import logging

import torch

from model_runtime.kernels import REFERENCE, Kernels
from model_runtime.models.fallback import attention, self_check
from model_runtime.models.fallback.architecture import (
    Pretrained,
    Unsupported,
    choose,
    failure_means,
    tensors_of,
)
from model_runtime.models.fallback.fusion import FusedMlp, fuse
from model_runtime.models.fallback.model import FallbackModel
from model_runtime.models.fallback.sharding import has_common_experts, shard
from model_runtime.models.fallback.weights import whole_model
from model_runtime.tensor_parallel import TensorParallel
from model_runtime.weights.allocation import allocate
from model_specs.fallback import cannot_run
from model_specs.spec import ModelSpec
from protocol.config import Config

log = logging.getLogger(__name__)


def load_fallback(
    config: Config, spec: ModelSpec, tp: TensorParallel, kernels: Kernels, dtype: torch.dtype
) -> FallbackModel:
    """Every rank must call it. With a plugin, no module is swapped for a fused one."""
    try:
        pretrained = whole_model(config, spec, dtype, tp.device)
        expected = self_check.expected_logits(pretrained, spec, tp.device)
        model = _adapt(pretrained, spec, tp, fused=not config.plugin)
        self_check.check(model, expected)
    except Unsupported as cause:
        raise cannot_run(config.model, str(cause)) from cause
    model.use_kernels(kernels)
    if tp.device.type == "cuda" and _can_group_experts(pretrained):
        choose(pretrained, attention=attention.NAME, experts="grouped_mm")
    if kernels.on_hopper:
        for module in pretrained.modules():
            if isinstance(module, FusedMlp):
                module.fuse_gate()
    return model


def _adapt(
    pretrained: Pretrained, spec: ModelSpec, tp: TensorParallel, fused: bool
) -> FallbackModel:
    assert spec.fallback
    choose(pretrained, attention=attention.NAME, experts="eager")
    model = FallbackModel(pretrained, spec, tp, REFERENCE)
    if tp.size > 1:
        with failure_means(f"its plan cannot split it among {tp.size} ranks"):
            shard(pretrained, spec, tp)
    calls = dict(zip(spec.fallback.attention_modules, model.attentions(), strict=True))
    if fused and (swapped := fuse(pretrained, calls, tp.device)):
        kinds = ", ".join(f"{count} {name}" for name, count in swapped.items())
        log.info("our fused kernels stand in for %s", kinds)
    for tensor in tensors_of(pretrained):
        if not tensor.is_cuda:  # on the CPU too, where it may be a view of a mapped file
            tensor.data = allocate(tensor.shape, tensor.new_empty(0, device=tp.device)).copy_(
                tensor
            )
    _remove_waits(pretrained)
    return model


def _remove_waits(pretrained: Pretrained) -> None:
    """Two common reads of a step's values on the host, which would rule out CUDA graphs."""
    for module in pretrained.modules():
        if getattr(module, "rope_type", None) == "dynamic":  # it changes only beyond the context
            module.rope_type = "default"
        if hasattr(module, "warn_if_padding_and_no_attention_mask"):
            module.warn_if_padding_and_no_attention_mask = lambda *_, **__: None


def _can_group_experts(pretrained: Pretrained) -> bool:
    """Torch's grouped product does not wait for the routing, but wants aligned rows in bf16."""
    experts = filter(has_common_experts, pretrained.modules())
    matrices = [x for module in experts for x in module.parameters() if x.ndim == 3]
    return all(
        x.dtype == torch.bfloat16 and x.shape[1] % 8 == x.shape[2] % 8 == 0 for x in matrices
    )
