"""The last guard: a rank's model must give the logits of the model's own eager forward.

Both run in float32, whatever the weights' dtype, so that rounding hides no difference.
"""

import re
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from itertools import pairwise
from typing import TYPE_CHECKING

import numpy as np
import torch
from torch import Tensor, nn

from model_runtime.cache.pool import PoolShapes
from model_runtime.models.fallback.architecture import (
    Pretrained,
    Unsupported,
    failure_means,
    tensors_of,
)
from model_runtime.step.batch import Batch, Scoring
from model_runtime.step.inputs import PackedBatch, upload
from model_specs.sizes.cache_layout import layer_groups
from model_specs.spec import ModelSpec

if TYPE_CHECKING:
    from model_runtime.models.fallback.model import FallbackModel

_BLOCK_SIZE, _LENGTH = 16, 10
# Where each sequence stands after each step. Those that gain one token decode.
_STEPS = ([0, 0, 0, 0], [3, 5, 7, 8], [4, 6, 9, 10])
_TOLERANCE = 2e-3  # of the spread of a token's logits; rounding comes to about 1e-5


def expected_logits(model: Pretrained, spec: ModelSpec, device: torch.device) -> Tensor:
    """[sequence, position, vocabulary]. The model may be larger than the device."""
    with failure_means("its own forward pass fails"), _in_float32(model, spec, device):
        logits: Tensor = model(input_ids=_tokens(spec).to(device), use_cache=False).logits
    return logits


def check(model: "FallbackModel", expected: Tensor) -> None:
    """Runs the same sequences packed together, in chunks and token by token."""
    spec, tp, tokens = model.spec, model.tp, _tokens(model.spec)
    if not expected.isfinite().all():
        return  # damaged weights, for which each row will fail with that cause
    how = "in packed steps" + f" on {tp.size} ranks" * (tp.size > 1)
    errors = torch.zeros(len(tokens))
    with failure_means(f"it fails {how}"), _in_float32(model.pretrained, spec, tp.device):
        for places, logits in _run(model, tokens):
            wanted = expected[places]
            error = (logits - wanted).std(dim=1) / wanted.std(dim=1).clamp(min=1e-6)
            errors.scatter_reduce_(0, places[0], error.nan_to_num(torch.inf).cpu(), "amax")
    # Rounding can tip a router's choice of experts, so one sequence may differ.
    worst = float(errors.sort().values[-2])
    if not tp.least(int(worst <= _TOLERANCE)):
        causes = "count positions in its own way, or mix tokens outside attention"
        if tp.size > 1:
            causes += ", or its plan may not suit this TP size"
        raise Unsupported(
            f"{how}, its logits differ by {worst:.1%} from those of its own forward pass; "
            f"it may {causes}"
        )


def _tokens(spec: ModelSpec) -> Tensor:
    shape = len(_STEPS[0]), min(_LENGTH, spec.context)
    return torch.randint(spec.vocab_size, shape, generator=torch.Generator().manual_seed(0))


def _run(model: "FallbackModel", tokens: Tensor) -> Iterator[tuple[tuple[Tensor, ...], Tensor]]:
    """For each step, its tokens' sequences and positions, and their logits."""
    tp = model.tp
    shapes = PoolShapes(layer_groups(model.spec), _BLOCK_SIZE, torch.float32, tp.size, tp.rank)
    pools = shapes.allocate(len(tokens) * len(shapes.pagings), tp.device)
    per_page = np.array([paging.blocks_per_page for paging in shapes.pagings])
    tables = np.arange(len(tokens) * len(pools)).reshape(len(tokens), -1) * per_page
    for before, after in pairwise(_STEPS):
        spans = [range(tokens.shape[1])[x:y] for x, y in zip(before, after, strict=True)]
        rows = sorted((n for n, span in enumerate(spans) if span), key=lambda n: len(spans[n]))
        if not rows:
            return
        places = torch.tensor([(row, at) for row in rows for at in spans[row]]).unbind(1)
        batch = Batch(
            tokens=tokens[places].tolist(),
            lengths=[spans[row].stop for row in rows],
            tables=[tables[row].astype(np.int32).tobytes() for row in rows],
            chunk_sizes=[len(spans[row]) for row in rows if len(spans[row]) > 1],
            scorings=[Scoring(0, [], 0)],  # so that every token's hidden state comes back
        )
        packed = PackedBatch(batch, pools)
        inputs = packed.inputs(upload(packed.array, tp.device))
        yield places, model.logits(model(inputs.tokens, inputs, [pool.data for pool in pools]))


@contextmanager
def _in_float32(model: Pretrained, spec: ModelSpec, device: torch.device) -> Iterator[None]:
    """A layer's weights are widened on the device only while it runs."""

    def widen(tensors: Iterable[Tensor], undo: ExitStack) -> None:
        for tensor in tensors:
            undo.callback(setattr, tensor, "data", tensor.data)
            dtype = torch.float32 if tensor.is_floating_point() else tensor.dtype
            tensor.data = tensor.data.to(device).to(dtype)

    layers = _layers(model, spec)
    in_layers = {tensor for layer in layers for tensor in tensors_of(layer)}
    with torch.no_grad(), ExitStack() as whole, ExitStack() as one_layer:
        widen((tensor for tensor in tensors_of(model) if tensor not in in_layers), whole)
        for layer in layers:
            whole.enter_context(
                layer.register_forward_pre_hook(lambda x, _: widen(tensors_of(x), one_layer))
            )
            whole.enter_context(layer.register_forward_hook(lambda *_: one_layer.close()))
        yield


def _layers(model: Pretrained, spec: ModelSpec) -> set[nn.Module]:
    """The outermost items of lists that have attention in them."""
    assert spec.fallback
    found = (re.match(r".*?\.\d+(?=\.)", name) for name in spec.fallback.attention_modules)
    return {model.get_submodule(match[0]) for match in found if match}
