"""transformers with the same random weights: the check of a benchmark's answers, and its peer."""

import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import torch
import transformers
from torch import Tensor, nn
from torch.nn import functional as F
from torch.overrides import TorchFunctionMode

from model_runtime.kernels.operands import Rounding
from model_runtime.kernels.reference.pointwise import dequantize, quantize
from model_runtime.weights.formats.block_fp8 import quantize_blocks
from model_runtime.weights.random_weights import RandomWeights
from model_specs.spec import ModelSpec


class Sample(NamedTuple):
    prompt: list[int]
    answer: list[int]
    logprobs: list[float]  # ours, of the answer


class Peer:
    def __init__(self, folder: Path, spec: ModelSpec, device: str) -> None:
        """`device` must be of the workers' kind: a seed draws other weights on a GPU."""
        self._spec, self._device = spec, torch.device(device)
        self._weights = RandomWeights(spec, self._device)
        self._config = transformers.AutoConfig.from_pretrained(folder)
        self._config.quantization_config = None

    def rate(self, prompts: list[list[int]], output_tokens: int) -> float:
        """Output tokens/s of `generate` on one batch."""
        model, ids = self._empty_model(), torch.tensor(prompts, device=self._device)
        self._fill(model, "", torch.bfloat16)
        lengths = {"min_new_tokens": output_tokens, "max_new_tokens": output_tokens}
        began = time.perf_counter()
        model.generate(ids, attention_mask=torch.ones_like(ids), pad_token_id=0, **lengths)
        torch.cuda.synchronize()
        return len(prompts) * output_tokens / (time.perf_counter() - began)

    def errors(self, jobs: list[list[Sample]]) -> list[tuple[float, float]]:
        """For each job, the mean distance from transformers in float32 of our logprobs, and of
        transformers' own in bf16, or with its layers' operands rounded to FP8."""
        samples = [sample for job in jobs for sample in job]
        ours = torch.tensor([x for sample in samples for x in sample.logprobs])
        exact = self._logprobs(samples, torch.float32, fp8=False)
        narrow = self._logprobs(samples, torch.bfloat16, self._spec.fp8)
        sizes = [sum(len(sample.answer) for sample in job) for job in jobs]
        errors = torch.split((torch.stack([ours, narrow]) - exact).abs(), sizes, dim=1)
        return [(float(mine.mean()), float(theirs.mean())) for mine, theirs in errors]

    @torch.no_grad()
    def _logprobs(self, samples: list[Sample], dtype: torch.dtype, fp8: bool) -> Tensor:
        """In one batch, with a layer's weights drawn when its turn comes: all would not fit."""
        model = self._empty_model(experts_implementation="eager")
        for name in ("model.embed_tokens", "model.norm", "lm_head"):
            self._fill(model.get_submodule(name), name, dtype)
        for index, layer in enumerate(model.model.layers):
            name = f"model.layers.{index}"
            layer.register_forward_pre_hook(lambda x, _, name=name: self._fill(x, name, dtype))
            layer.register_forward_hook(_empty)
        rows = [torch.tensor(sample.prompt + sample.answer) for sample in samples]
        ids = nn.utils.rnn.pad_sequence(rows, batch_first=True).to(self._device)
        with _RoundedProducts(self._spec, enabled=fp8):
            hidden = model.model(ids, use_cache=False).last_hidden_state
        logprobs = []
        for states, tokens, (prompt, answer, _) in zip(hidden, ids, samples, strict=True):
            first, end = len(prompt), len(prompt) + len(answer)
            logits = model.lm_head(states[first - 1 : end - 1]).float()
            if cap := getattr(self._config, "final_logit_softcapping", None):
                logits = cap * (logits / cap).tanh()
            logprobs.append(logits.log_softmax(-1).gather(1, tokens[first:end, None])[:, 0].cpu())
        return torch.cat(logprobs)

    def _empty_model(self, **options: Any) -> Any:
        with torch.device("meta"):
            model = transformers.AutoModelForCausalLM.from_config(self._config, **options)
        model.model.rotary_emb = type(model.model.rotary_emb)(self._config).to(self._device)
        if hasattr(embeddings := model.model.embed_tokens, "embed_scale"):  # Gemma's
            embeddings.embed_scale = torch.tensor(
                embeddings.scalar_embed_scale, device=self._device
            )
        return model.eval()

    def _fill(self, module: nn.Module, prefix: str, dtype: torch.dtype) -> None:
        state = {}
        for key, parameter in module.state_dict().items():
            name = f"{prefix}.{key}".lstrip(".")
            if name == "lm_head.weight" and self._spec.tied_embeddings:
                name = "model.embed_tokens.weight"
            state[key] = self._weights.parameter(name, tuple(parameter.shape)).to(dtype)
        module.load_state_dict(state, assign=True)


def _empty(layer: nn.Module, *_: object) -> None:
    layer.to("meta")


class _RoundedProducts(TorchFunctionMode):
    """Rounds both operands of every linear layer, but for routers and gates, to the spec's FP8."""

    def __init__(self, spec: ModelSpec, enabled: bool) -> None:
        super().__init__()
        self._enabled, self._per_block = enabled, spec.weight_format == "block-fp8"
        # They are told by their rows: a router's, a shared expert's gate's, and DeltaNet's gates'.
        routers = {getattr(layer.mlp, "experts", None) for layer in spec.layer_specs}
        self._exact_rows = {*routers, 1, *(x.heads * (1 + x.interleaved) for x in spec.recurrences)}

    def __torch_function__(
        self, function: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if self._enabled and function is F.linear and len(args[1]) not in self._exact_rows:
            x, weight, *rest = args
            rounded_x = quantize(x.flatten(0, -2), Rounding(self._per_block))[:2]
            rounded_weight = quantize_blocks(weight) if self._per_block else quantize(weight)[:2]
            x, weight = dequantize(*rounded_x).view_as(x).to(x), dequantize(*rounded_weight).to(x)
            args = x, weight, *rest
        return function(*args, **kwargs or {})
