"""Draws the next token of every choice in a step, on the device, without waiting for it."""

from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from model_runtime.kernels import Kernels
from model_runtime.sampling.draws import (
    SETTINGS,
    Draw,
    FillMasks,
    Settings,
    noise_keys,
    settings_of,
)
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

    def sample(self, logits: Tensor, rows: list[int], draws: list[Draw], known: Settings) -> Drawn:
        """Draw i reads logits[rows[i]]; the choices of one prompt share a row.

        `known` has the settings of the first draws, whose choices may lack their latest tokens.
        """
        device = logits.device
        source = upload(np.array(rows, np.int32), device)
        if not draws:
            return Drawn(source, source, [])
        settings = np.concatenate([known, settings_of(draws[len(known) :])], dtype=SETTINGS)
        # In place: the choices that share a row are at the same point of one grammar.
        masked = _numbers(settings["masked"] & settings["plain"])
        self._mask(logits, [rows[i] for i in masked], [draws[i] for i in masked])
        edited = _numbers(~settings["plain"])
        if not edited:
            tokens = self._draw(logits, source, settings)
        else:
            tokens = torch.empty_like(source)
            if plain := _numbers(settings["plain"]):
                at = upload(np.array(plain), device)
                tokens[at] = self._draw(logits, source[at], settings[plain])
            for part, at in self._parts(edited, device):
                copies = logits[source[at]].float().contiguous()
                tokens[at] = self._draw_edited(copies, [draws[i] for i in part], settings[part])

        scores = []
        for part, at in self._parts(_numbers(settings["scored"]), device):
            alternatives = max(draws[i].sampling.logprobs or 0 for i in part)
            own = score(logits[source[at]], tokens[at], alternatives, self._kernels.fixed_order)
            scores.append((part, own))
        return Drawn(tokens, source, scores)

    def _parts(self, numbers: list[int], device: torch.device) -> list[tuple[list[int], Tensor]]:
        size = self._most_copied
        parts = [numbers[first : first + size] for first in range(0, len(numbers), size)]
        return [(part, upload(np.array(part), device)) for part in parts]

    def _draw_edited(self, logits: Tensor, draws: list[Draw], settings: Settings) -> Tensor:
        edit_logits(logits, draws)
        masked = _numbers(settings["masked"])
        self._mask(logits, masked, [draws[i] for i in masked])
        every_row = torch.arange(len(draws), dtype=torch.int32, device=logits.device)
        return self._draw(logits, every_row, settings, floors(logits, draws))

    def _mask(self, logits: Tensor, rows: list[int], draws: list[Draw]) -> None:
        if draws:
            shape, device = (len(draws), -(-logits.shape[1] // 32)), logits.device
            masks = torch.empty(shape, dtype=torch.int32, pin_memory=logits.is_cuda)
            self._fill_masks([draw.matcher for draw in draws], masks.numpy())
            at = upload(np.array(rows, np.int32), device)
            self._kernels.mask_logits(logits, at, masks.to(device, non_blocking=True))

    def _draw(
        self, logits: Tensor, rows: Tensor, settings: Settings, floor: Tensor | None = None
    ) -> Tensor:
        floats = np.full((3, len(settings)), -np.inf, np.float32)
        floats[0] = settings["temperature"]
        floats[0, floats[0] < _COLDEST] = 0
        keys = np.zeros((len(settings), 2), np.int32)
        if floats[0].any():
            floats[1] = settings["top_p"]
            keys = noise_keys(settings)
        temperature, top_p, no_floor = upload(floats, logits.device)
        floor = no_floor if floor is None else floor
        return self._kernels.sample(
            logits, rows, temperature, top_p, floor, upload(keys, logits.device)
        )


def _numbers(chosen: NDArray[np.bool_]) -> list[int]:
    numbers: list[int] = chosen.nonzero()[0].tolist()
    return numbers
