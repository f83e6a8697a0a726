"""Operands for kernels."""

from itertools import accumulate

import numpy as np
import pytest
import torch

pytest.importorskip("triton")

from model_runtime.kernels import triton_kernels
from model_runtime.kernels.operands import Pages, Splits
from model_runtime.step.context_splits import list_parts

KERNELS = triton_kernels()


class Maker:
    def __init__(self, device, dtype, tolerance):
        self.device, self.dtype, self.tolerance = device, dtype, tolerance
        torch.manual_seed(0)

    def randn(self, *shape):
        return torch.randn(*shape, device=self.device).to(self.dtype)

    def ints(self, values):
        return torch.tensor(values, dtype=torch.int32, device=self.device)

    def paged(self, lengths, groups, size, page):
        """A cache whose sequences lie in scattered blocks."""
        counts = [-(-length // page) for length in lengths]
        blocks = torch.randperm(sum(counts) + 3).tolist()
        starts = [0, *accumulate(counts)][:-1]
        cache = self.randn(2, len(blocks), groups, page, size)
        return cache, Pages(self.ints(lengths), self.ints(starts), self.ints(blocks))

    def splits(self, pages, count=1):
        """So many parts for each context, but one for the second, and with a graph's padding."""
        lengths = pages.lengths.cpu().numpy()
        lists = list_parts(lengths, np.where(np.arange(len(lengths)) == 1, 1, count))
        parts, merges = (self.ints([*each.tolist(), [0, 0, 0]]) for each in lists)
        return Splits(parts, merges if count > 1 else None)

    def check(self, got, expected):
        """Row by row, so that one wrong token cannot hide among right ones. Gives their errors."""
        got, expected = got.float().flatten(1), expected.float().flatten(1)
        error = (got - expected).norm(dim=1) / expected.norm(dim=1)
        assert error.max() < self.tolerance, error.max()
        return error
