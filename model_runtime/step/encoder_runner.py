"""One rank's encoder: takes a batch of whole texts, and gives their vectors or scores."""

import logging

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from model_runtime.cache.pool import KvPool
from model_runtime.layers.pooler import Spans
from model_runtime.models.encoder import Encoder, EncoderInputs
from model_runtime.step.batch import Batch
from model_runtime.step.inputs import upload
from model_runtime.step.runner import settle
from model_runtime.tensor_parallel import TensorParallel
from model_runtime.weights.load import load_model
from model_specs.spec import EncoderSpec
from protocol.config import Config, Placement

log = logging.getLogger(__name__)


class EncoderRunner:
    """Made in two calls, as a `Runner` is. It keeps no KV."""

    def __init__(self, config: Config, placement: Placement, tp: TensorParallel) -> None:
        self.tp = tp
        self.spec, self.dtype, self.sizes, kernels = settle(config, placement, tp)
        self.model = load_model(
            Encoder, config, self.spec, tp, kernels, self.dtype, fused=not config.plugin
        )
        self.pools: list[KvPool] = []

    def prepare(self) -> None:
        """Runs the largest step, so that no job waits for the compiler or the allocator."""
        if self.tp.device.type == "cuda":
            size = self.spec.context
            sizes = [size] * max(self.sizes.prefill_chunk // size, 1)
            self.forward(Batch([0] * sum(sizes), sizes, chunk_sizes=sizes))
            torch.cuda.synchronize()
        log.info("a step has up to %d tokens", self.sizes.prefill_chunk)

    def forward(self, batch: Batch) -> Tensor:
        """Queues the step on the device, and returns without waiting for it."""
        assert self.spec.encoder
        rows = upload(_embedding_rows(batch, self.spec.encoder), self.tp.device)
        spans = Spans.of(batch.chunk_sizes, self.tp.device)
        pooled: Tensor = self.model(EncoderInputs(rows[0], rows[1], rows[2], spans))
        return pooled

    def feed_back(self, drawn: None) -> None:
        """No step depends on the one before."""


def _embedding_rows(batch: Batch, spec: EncoderSpec) -> NDArray[np.int32]:
    """[3, T]: each token's id, position and type."""
    sizes, rows = np.array(batch.chunk_sizes), np.zeros((3, len(batch.tokens)), np.int32)
    tokens, positions, types = rows
    tokens[:] = batch.tokens
    firsts = sizes.cumsum() - sizes
    positions[:] = np.arange(len(tokens)) - firsts.repeat(sizes)
    if batch.second_texts and spec.token_types > 1:
        types[:] = positions >= np.repeat(batch.second_texts, sizes)
    if spec.pad_token is not None:  # RoBERTa counts on from that token's id, and skips the token
        real = tokens != spec.pad_token
        counts = real.cumsum()
        positions[:] = (counts - (counts - real)[firsts].repeat(sizes)) * real + spec.pad_token
    return rows
