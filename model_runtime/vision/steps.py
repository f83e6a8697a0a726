"""One rank's part in the steps that have images' tokens in them."""

import logging
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from model_runtime.step.batch import Batch
from model_runtime.step.inputs import ImageInputs, upload
from model_runtime.tensor_parallel import TensorParallel
from model_runtime.vision.encoder import ImageEncoder, ImagePart
from model_specs.spec import ModelSpec
from model_specs.vision.base import Vision
from model_specs.vision.memory import ImageBudget
from protocol.config import Config

log = logging.getLogger(__name__)


class ImageSteps:
    """Rank 0 runs the tower, and sends the others the vectors that a step needs."""

    def __init__(
        self,
        config: Config,
        spec: ModelSpec,
        vision: Vision,
        budget: ImageBudget,
        tp: TensorParallel,
        dtype: torch.dtype,
    ) -> None:
        self.vision, self._spec, self._tp, self._dtype = vision, spec, tp, dtype
        self.budget = budget
        if tp.device.type == "cuda":
            log.info("%d MiB are kept for images, as --no-images is not set", budget.reserve >> 20)
        self.encoder = ImageEncoder(config, spec, vision, tp.device, dtype)
        self._axes = None
        if section := vision.mrope_section:
            attention = spec.attentions[0]
            axes = mrope_axes(section, attention.rotary_size or attention.head_size)
            self._axes = axes.to(tp.device)

    def inputs(self, batch: Batch, parts: Sequence[ImagePart], positions: Tensor) -> ImageInputs:
        """Only rank 0 has `parts`, one for each of the batch's runs."""
        device = self._tp.device
        runs = [np.arange(run.first_token, run.first_token + run.size) for run in batch.image_runs]
        rows = upload(np.concatenate(runs), device)
        if self._tp.rank == 0:
            features = self.encoder.features(parts)
        else:
            shape = len(rows), 1 + self.vision.deepstack, self._spec.hidden_size
            features = torch.empty(shape, dtype=self._dtype, device=device)
        self._tp.copy_from_leader(features)
        reach = upload(_reach(batch), device)
        return ImageInputs(rows, features, reach, self._mrope(batch, positions))

    def _mrope(self, batch: Batch, positions: Tensor) -> Tensor | None:
        if self._axes is None:
            return None
        given = np.full((3, len(positions)), -1)
        for first, packed in batch.mrope_chunks.items():
            chunk = np.frombuffer(packed, np.int32).reshape(3, -1)
            given[:, first : first + chunk.shape[1]] = chunk
        by_axis = upload(given, positions.device)
        return torch.where(by_axis < 0, positions, by_axis).T[:, self._axes].contiguous()


def mrope_axes(section: tuple[int, int, int], rotary_size: int) -> Tensor:
    """For each column of RoPE's table: 0 if it turns with time, 1 with the row, 2 with the column.

    The three take turns, and time also gets the waves that are left when the others have theirs.
    """
    waves = torch.arange(rotary_size // 2)
    axes = waves % 3
    return (axes * (waves < 3 * torch.tensor(section)[axes])).repeat(2)


def _reach(batch: Batch) -> np.ndarray:
    chunks = zip(batch.lengths[batch.decodes :], batch.chunk_sizes, strict=True)
    reach = np.concatenate([np.arange(end - size, end, dtype=np.int32) for end, size in chunks])
    for run in batch.image_runs:
        first = run.first_token - batch.decodes
        reach[first : first + run.size] = reach[first + run.size - 1]
    return reach
