"""A decoder that pools its hidden states, beside giving logits or in their place."""

from dataclasses import replace

import torch
from torch import Tensor

from model_runtime.layers.pooler import Spans
from model_runtime.models.decoder import Model
from model_runtime.step.batch import Batch
from model_runtime.step.inputs import Inputs
from model_runtime.step.runner import Forward, Runner
from model_runtime.vision.steps import ImageSteps
from model_specs.vision import no_images
from protocol.errors import Failure


class PoolingRunner(Runner):
    _begun: Tensor | None = None  # hidden states of the last chunk's sequence, from its start

    def _output(self, batch: Batch, inputs: Inputs, hidden: Tensor) -> Forward:
        assert isinstance(self.model, Model) and self.model.pooler and self.spec.pooling
        if self.spec.pooling.reads_every_token:
            pooled = self.model.pooler(*self._whole_sequences(batch, hidden))
        else:
            last = hidden[inputs.last_tokens] if batch.scorings else hidden
            pooled = self.model.pooler(last, None)
        if self.spec.generates:
            return super()._output(batch, inputs, hidden)._replace(pooled=pooled)
        return Forward(hidden[:, :0], [], pooled)

    def _image_steps(self, step_bytes: int, reserve: int) -> ImageSteps | Failure:
        if self.spec.generates:
            return super()._image_steps(step_bytes, reserve)
        return no_images("it is run to embed or score text").failure

    def _inputs(self, batch: Batch) -> Inputs:
        assert self.spec.pooling
        inputs = super()._inputs(batch)
        return replace(inputs, every_token=True) if self.spec.pooling.reads_every_token else inputs

    def _whole_sequences(self, batch: Batch, hidden: Tensor) -> tuple[Tensor, Spans]:
        """Such a model shares no prefixes, so only a step's first chunk can have tokens before it,
        and they were in the last chunk of the step before."""
        hidden = hidden[: len(batch.tokens)]  # a graph pads them
        if batch.lengths[0] > batch.chunk_sizes[0]:
            assert self._begun is not None
            hidden = torch.cat([self._begun, hidden])
        self._begun = hidden[-batch.lengths[-1] :].clone()  # a graph's next replay overwrites them
        return hidden, Spans.of(batch.lengths, hidden.device)
