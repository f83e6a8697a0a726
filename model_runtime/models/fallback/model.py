"""One rank's share of a transformers model, with the methods that the runner calls."""

from typing import Any

import torch
from torch import Tensor, nn

from model_runtime.kernels import Kernels
from model_runtime.models.fallback.architecture import Pretrained
from model_runtime.models.fallback.attention import STEP, AttentionCall, Step
from model_runtime.step.inputs import Inputs
from model_runtime.tensor_parallel import TensorParallel
from model_specs.spec import ModelSpec


class FallbackModel(nn.Module):
    def __init__(
        self, pretrained: Pretrained, spec: ModelSpec, tp: TensorParallel, kernels: Kernels
    ) -> None:
        super().__init__()
        assert spec.fallback
        self.pretrained, self.spec, self.tp, self._kernels = pretrained, spec, tp, kernels
        self._calls = [AttentionCall(spec, index, tp, kernels) for index in range(spec.layers)]
        self._body_name = spec.fallback.body
        self._body_output: Any = None  # the class of what the body returns

    def use_kernels(self, kernels: Kernels) -> None:
        self._kernels = kernels
        for call in self._calls:
            call.kernels = kernels

    def attentions(self) -> list[AttentionCall]:
        return self._calls

    def forward(self, tokens: Tensor, inputs: Inputs, pools: list[Tensor]) -> Tensor:
        """Hidden states of each sequence's last token, [S, hidden], or else of every token."""
        rows = torch.arange(len(tokens), dtype=torch.int32, device=tokens.device)
        step = Step(inputs, pools, self._kernels, iter(self._calls), torch.zeros_like(rows), rows)
        before = STEP.set(step)
        try:
            output = self._body(
                input_ids=tokens.long()[None],
                position_ids=inputs.positions.long()[None],
                use_cache=False,
            )
        finally:
            STEP.reset(before)
        if next(step.calls, None):
            raise RuntimeError("the model called attention less often than when it was described")
        self._body_output = type(output)
        hidden: Tensor = output.last_hidden_state[0]
        narrows = len(tokens) > inputs.decodes and not inputs.every_token
        return hidden[inputs.last_tokens] if narrows else hidden

    def logits(self, hidden: Tensor) -> Tensor:
        """Whatever the model does after its body, be it a transform, a scale or a cap, is in its
        `forward`. So that is called, with a body that only hands over the hidden states."""
        body, output = self._body, self._body_output(last_hidden_state=hidden[None])
        tokens = hidden.new_zeros((1, len(hidden)), dtype=torch.int64)
        body.forward = lambda *_, **__: output
        try:
            logits: Tensor = self.pretrained(input_ids=tokens, use_cache=False).logits[0]
        finally:
            del body.forward
        return logits.contiguous()

    @property
    def _body(self) -> Pretrained:
        return self.pretrained.get_submodule(self._body_name)
