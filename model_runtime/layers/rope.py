"""The rotation of each position, under each kind of RoPE scaling."""

import math

import torch
from torch import Tensor

from model_specs.rope import LinearScaling, Llama3Scaling, Rope, YarnScaling


def rope_table(
    rope: Rope, head_size: int, context: int, device: torch.device | str = "cpu"
) -> Tensor:
    """[position, head size] in float32: the cosines, then the sines."""
    exponents = torch.arange(0, head_size, 2, device=device).float() / head_size
    frequencies, amplitude = 1.0 / rope.theta**exponents, 1.0
    if scaling := rope.scaling:
        # Linear scaling slows every wave. The others slow those that turn few times in the
        # original context, keep the fast ones, and blend in between.
        match scaling:
            case LinearScaling():
                kept = torch.zeros_like(frequencies)
            case Llama3Scaling(low_freq_factor=low, high_freq_factor=high):
                turns = scaling.original_max_position_embeddings * frequencies / (2 * math.pi)
                kept = ((turns - low) / (high - low)).clamp(0, 1)
            case YarnScaling():
                waves = torch.arange(head_size // 2, device=device)
                kept, amplitude = _kept_by_yarn(rope, waves, scaling), scaling.amplitude
        frequencies = frequencies * kept + frequencies / scaling.factor * (1 - kept)
    frequencies[int(rope.turning * head_size // 2) :] = 0
    angles = torch.outer(torch.arange(context, device=device).float(), frequencies)
    return torch.cat([angles.cos(), angles.sin()], dim=1).mul_(amplitude)


def _kept_by_yarn(rope: Rope, waves: Tensor, scaling: YarnScaling) -> Tensor:
    """YaRN blends by a wave's number, where Llama 3 blends by its turns."""
    head_size = 2 * len(waves)

    def wave_with(turns: float) -> float:
        period = scaling.original_max_position_embeddings / turns
        return head_size / 2 * math.log(period / (2 * math.pi), rope.theta)

    fast, slow = wave_with(scaling.beta_fast), wave_with(scaling.beta_slow)
    if scaling.truncate:
        fast, slow = math.floor(fast), math.ceil(slow)
    fast, slow = max(fast, 0), min(slow, head_size - 1)
    return 1 - ((waves - fast) / (slow - fast or 1e-3)).clamp(0, 1)
