"""Logprobs of given tokens, with the likeliest alternatives."""

from typing import NamedTuple

import torch
from torch import Tensor

from protocol.requests import Score


class DeviceScores(NamedTuple):
    """On their way to the host: read them only after the step has finished."""

    chosen: Tensor  # [rows]
    top_ids: Tensor  # [rows, alternatives], like top_logprobs
    top_logprobs: Tensor

    def read(self) -> list[Score]:
        return [
            Score(chosen, list(zip(ids, logprobs, strict=True)))
            for chosen, ids, logprobs in zip(*(part.tolist() for part in self), strict=True)
        ]


def score(logits: Tensor, tokens: Tensor, alternatives: int, fixed_order: bool) -> DeviceScores:
    find = _likeliest_in_fixed_order if fixed_order else _likeliest
    logprobs, top_logprobs, top_ids = find(logits, min(alternatives, logits.shape[1]))
    chosen = logprobs.gather(1, tokens.long().clamp(min=0)[:, None])[:, 0]  # see NO_TOKEN
    return DeviceScores(*(x.to("cpu", non_blocking=True) for x in (chosen, top_ids, top_logprobs)))


def _likeliest(logits: Tensor, count: int) -> tuple[Tensor, Tensor, Tensor]:
    """All logprobs, and the highest of each row with their ids."""
    logprobs = logits.float().log_softmax(-1)
    top = logprobs.topk(count)
    return logprobs, top.values, top.indices


def _likeliest_in_fixed_order(logits: Tensor, count: int) -> tuple[Tensor, Tensor, Tensor]:
    """Torch sums a row by its alignment, and `topk` breaks ties by the size of its task."""
    rows, size = logits.shape
    aligned = logits.new_full((rows, size + -size % 16), -torch.inf, dtype=torch.float32)
    left = aligned[:, :size].copy_(logits)
    logprobs = aligned.log_softmax(-1)
    left.clamp_(min=torch.finfo(torch.float32).min)  # so even a masked token is above a taken one
    ids = logits.new_empty((rows, count), dtype=torch.int64)
    for column in (ids[:, n : n + 1] for n in range(count)):
        left.scatter_(1, column.copy_(left.argmax(1, keepdim=True)), -torch.inf)
    return logprobs, logprobs.gather(1, ids), ids
