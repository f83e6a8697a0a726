"""Draws the next token of every choice in a step, on the device, without waiting for it."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from model_runtime.kernels import Kernels
from model_runtime.sampling.draws import Draw, FillMasks, noise_keys
from model_runtime.sampling.logit_edits import edit_logits, floors
from model_runtime.sampling.scores import DeviceScores, score
from model_runtime.step.inputs import upload

_COLDEST = 1e-5  # a lower temperature is greedy: dividing by it could overflow


class Drawn(NamedTuple):
    tokens: Tensor  # [draws], on the device, like rows
    rows: Tensor
    scores: list[tuple[list[int], DeviceScores]]  # with the numbers of the draws that they are for


class Sampler:
    def __init__(self, kernels: Kernels, fill_masks: FillMasks, most_copied: int) -> None:
        """At most `most_copied` rows of logits are copied to float32 at a time."""
        self._kernels, self._fill_masks, self._most_copied = kernels, fill_masks, most_copied

    def sample(self, logits: Tensor, rows: list[int], draws: list[Draw]) -> Drawn:
        """Draw i reads logits[rows[i]]; the choices of one prompt share a row."""
        device = logits.device
        source = upload(np.array(rows, np.int32), device)
        if not draws:
            return Drawn(source, source, [])
        # In place: the choices that share a row are at the same point of one grammar.
        masked = [i for i, draw in enumerate(draws) if draw.matcher is not None and draw.plain]
        self._mask(logits, [rows[i] for i in masked], [draws[i] for i in masked])
        edited = [i for i, draw in enumerate(draws) if not draw.plain]
        if not edited:
            tokens = self._draw(logits, source, draws)
        else:
            tokens = torch.empty_like(source)
            if plain := [i for i, draw in enumerate(draws) if draw.plain]:
                at = upload(np.array(plain), device)
                tokens[at] = self._draw(logits, source[at], [draws[i] for i in plain])
            for part, at in self._parts(edited, device):
                copies = logits[source[at]].float().contiguous()
                tokens[at] = self._draw_edited(copies, [draws[i] for i in part])

        scores = []
        scored = [i for i, draw in enumerate(draws) if draw.sampling.logprobs is not None]
        for part, at in self._parts(scored, device):
            alternatives = max(draws[i].sampling.logprobs or 0 for i in part)
            own = score(logits[source[at]], tokens[at], alternatives, self._kernels.fixed_order)
            scores.append((part, own))
        return Drawn(tokens, source, scores)

    def _parts(self, numbers: list[int], device: torch.device) -> list[tuple[list[int], Tensor]]:
        size = self._most_copied
        parts = [numbers[first : first + size] for first in range(0, len(numbers), size)]
        return [(part, upload(np.array(part), device)) for part in parts]

    def _draw_edited(self, logits: Tensor, draws: list[Draw]) -> Tensor:
        edit_logits(logits, draws)
        masked = [i for i, draw in enumerate(draws) if draw.matcher is not None]
        self._mask(logits, masked, [draws[i] for i in masked])
        every_row = torch.arange(len(draws), dtype=torch.int32, device=logits.device)
        return self._draw(logits, every_row, draws, floors(logits, draws))

    def _mask(self, logits: Tensor, rows: list[int], draws: list[Draw]) -> None:
        if draws:
            shape, device = (len(draws), -(-logits.shape[1] // 32)), logits.device
            masks = torch.empty(shape, dtype=torch.int32, pin_memory=logits.is_cuda)
            self._fill_masks([draw.matcher for draw in draws], masks.numpy())
            at = upload(np.array(rows, np.int32), device)
            self._kernels.mask_logits(logits, at, masks.to(device, non_blocking=True))

    def _draw(
        self, logits: Tensor, rows: Tensor, draws: list[Draw], floor: Tensor | None = None
    ) -> Tensor:
        settings = np.full((3, len(draws)), -np.inf, np.float32)
        settings[0] = [draw.sampling.temperature for draw in draws]
        settings[0, settings[0] < _COLDEST] = 0
        keys = np.zeros((len(draws), 2), np.int32)
        if settings[0].any():
            settings[1] = [draw.sampling.top_p for draw in draws]
            keys = noise_keys(draws)
        temperature, top_p, no_floor = upload(settings, logits.device)
        floor = no_floor if floor is None else floor
        return self._kernels.sample(
            logits, rows, temperature, top_p, floor, upload(keys, logits.device)
        )
