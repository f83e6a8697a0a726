"""One rank's model and KV pool: takes a batch, gives logits."""

import logging
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from itertools import accumulate
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
import torch
from msgspec import structs
from torch import Tensor

from model_runtime.cache.memory import describe_device, pool_pages, pool_tokens
from model_runtime.cache.pool import KvPool, PoolShapes, StatePool
from model_runtime.kernels import Kernels
from model_runtime.kernels.operands import FEW_TOKENS, FP8
from model_runtime.models.decoder import Model
from model_runtime.sampling.sampler import Drawn
from model_runtime.sampling.scores import DeviceScores, score
from model_runtime.step.batch import Batch, Scoring, Segment
from model_runtime.step.capture import NotCapturable, capture, capture_warily
from model_runtime.step.expert_use import ExpertUse
from model_runtime.step.graphs import DecodeGraphs
from model_runtime.step.inputs import (
    WORTH_FLAT,
    Inputs,
    Launch,
    PackedBatch,
    position_shifts,
    table_sizes,
    upload,
)
from model_runtime.step.invariance import check_invariance
from model_runtime.step.kernel_choice import choose_kernels
from model_runtime.step.piecewise import PiecewiseGraphs
from model_runtime.tensor_parallel import TensorParallel
from model_runtime.vision.encoder import ImagePart
from model_runtime.vision.steps import ImageSteps
from model_runtime.weights.load import load_model
from model_specs.formats.precision import check_format, choose_dtype, widen_without_fp8
from model_specs.load import load_spec
from model_specs.sizes.cache_layout import layer_groups, state_group
from model_specs.sizes.memory import check_fits, cuda_margin
from model_specs.sizes.step_sizes import (
    COPIED_ROWS,
    StepSizes,
    activation_bytes,
    efficient_sequences,
    logit_bytes,
    mlp_width,
    scratch_bytes,
    step_sizes,
)
from model_specs.sparse_patterns import load_patterns
from model_specs.spec import ModelSpec
from model_specs.vision import load_vision, no_images
from model_specs.vision.memory import image_budget
from protocol.config import Config, Placement
from protocol.errors import Failure, RowError

if TYPE_CHECKING:
    from model_runtime.models.fallback.model import FallbackModel

log = logging.getLogger(__name__)


class Forward(NamedTuple):
    logits: Tensor  # [sequences, vocabulary]
    prompt_scores: list[list[DeviceScores]]  # in pieces, for each of the batch's scorings
    pooled: Tensor | None = None  # [sequences, size], from a model that embeds or scores


def settle(
    config: Config, placement: Placement, tp: TensorParallel
) -> tuple[ModelSpec, torch.dtype, StepSizes, Kernels]:
    """What the settings come to on this rank's device. Refuses a model that cannot run there."""
    device = describe_device(placement, tp)
    spec = widen_without_fp8(config, load_spec(config), device)
    check_format(config, spec, device)
    dtype: torch.dtype = getattr(torch, choose_dtype(config, spec, device))
    check_fits(config, spec, tp.size, device)
    sizes = step_sizes(config, spec, tp.size, device)
    return spec, dtype, sizes, choose_kernels(config, spec, tp, dtype)


class Runner:
    """Made in two calls, so that plugins can change the model in between."""

    model: "Model | FallbackModel"
    pools: list[KvPool]  # for each group of layers, and then the state's
    pages: int  # of the memory that they share
    images: ImageSteps | Failure  # or else what becomes of a row with an image
    _launch: Launch
    _expert_use: ExpertUse

    def __init__(self, config: Config, placement: Placement, tp: TensorParallel) -> None:
        self.config, self.placement, self.tp = config, placement, tp
        spec, self.dtype, self.sizes, self.kernels = settle(config, placement, tp)
        self.spec = spec
        self._groups = layer_groups(spec)
        kv_dtype = FP8 if config.kv_dtype == "fp8" else self.dtype
        state = state_group(spec, self.dtype.itemsize)
        self._shapes = PoolShapes(
            self._groups, config.kv_block_size, kv_dtype, tp.size, tp.rank, state
        )
        self.pagings, self.state_paging = self._shapes.pagings, self._shapes.state_paging
        patterns = load_patterns(config, spec)
        if spec.fallback:
            from model_runtime.models.fallback.load import load_fallback  # it imports transformers

            self.model = load_fallback(config, spec, tp, self.kernels, self.dtype)
        else:
            self.model = load_model(
                Model,
                config,
                spec,
                tp,
                self.kernels,
                self.dtype,
                fused=not config.plugin,
                patterns=patterns if placement.role != "decode" else None,
            )
        self._sparse = [x.sparse for x in self.model.attentions() if x.sparse]
        rows = self.sizes.max_sequences + self.sizes.max_prompts
        self._drawn = torch.zeros(rows, dtype=torch.int32, device=tp.device)  # by sequence
        self._batch = Batch()  # the last that was not an advance
        self._limits: Tensor | None = None  # how far its sequences may advance
        self._shifts: Tensor | None = None  # their positions from their places, once they have
        self._graphs: DecodeGraphs | None = None
        self._pieces: PiecewiseGraphs | None = None
        self._flat_room = 0

    def prepare(self) -> None:
        """Allocates the pool and captures graphs. Every rank must call it."""
        config, spec, tp = self.config, self.spec, self.tp
        self._expert_use = ExpertUse(self.model)
        if self.kernels.on_hopper and min(spec.head_sizes) >= 64 and self.dtype.itemsize == 2:
            # During attention, the memory for the MLP's activations is free.
            widest = max(mlp_width(spec, layer, tp.size) for layer in spec.layer_specs)
            values = max(x.token_values(tp.size, tp.rank) // len(x.layers) for x in self._groups)
            self._flat_room = self._most_tokens * widest // values
        steps = self._step_bytes()
        reserve = steps + activation_bytes(spec, self._graph_tokens, tp.size, self.dtype.itemsize)
        # The decode graphs keep scratch memory of their own.
        reserve += scratch_bytes(spec, self.sizes.max_sequences, tp.size, self.dtype.itemsize)
        self.images = self._image_steps(steps, reserve)
        if isinstance(self.images, ImageSteps):
            reserve += self.images.budget.reserve
        self.pages = tp.least(pool_pages(config, self.placement, tp.device, self._shapes, reserve))
        self.pools = self._shapes.allocate(self.pages, tp.device)
        self._caches = [x.records if isinstance(x, StatePool) else x.data for x in self.pools]
        if self.kernels.in_triton:
            if tp.capturable:
                self._capture_graphs()
            self._compile_kernels()
        if config.reproducible:
            check_invariance(self)
        if tp.device.type == "cuda":
            # Torch keeps this and cuts each step's tensors from it. Otherwise a growing batch asks
            # the driver for memory in step after step, and waits for the device each time.
            torch.cuda.empty_cache()
            torch.empty(steps * 4 // 5, dtype=torch.uint8, device=tp.device)
            log.info("%d MiB of the GPU are left free", torch.cuda.mem_get_info()[0] >> 20)
        log.info(
            "the pool holds %d tokens of KV%s; a step has up to %d prompt tokens and %d sequences",
            pool_tokens(self.pages, config.kv_block_size, self._shapes),
            f" or {self.pages // self.state_paging.pages} states" if self.state_paging else "",
            self.sizes.prefill_chunk,
            self.sizes.max_sequences,
        )

    def forward(self, batch: Batch, images: Sequence[ImagePart] = ()) -> Forward:
        """Queues the step on the device, and returns without waiting for it.

        Only rank 0 has `images`.
        """
        if batch.advance:
            self._advance()
        else:
            self._batch, self._limits = batch, None
            if batch.slot_copies:
                self._copy_state(batch.slot_copies)
            if batch.copies and self.sizes.brief and not batch.chunk_sizes:
                batch = self._copy_ahead(batch)
            self._launch = self._load(batch, images)
        inputs, hidden = self._launch.inputs, self._launch.run()
        self._expert_use.step_queued(len(self._batch.tokens))
        return self._output(batch, inputs, hidden)

    def _output(self, batch: Batch, inputs: Inputs, hidden: Tensor) -> Forward:
        scores = list(map(partial(self._score, hidden), batch.scorings))
        return Forward(self.model.logits(hidden[inputs.last_tokens] if scores else hidden), scores)

    def feed_back(self, drawn: Drawn | None) -> None:
        """Keeps the sequences' new tokens for the next step. Only rank 0 has `drawn`."""
        if self.placement.role != "prefill":
            if drawn is not None:
                self._drawn[drawn.rows] = drawn.tokens
            self.tp.copy_from_leader(self._drawn[: len(self._batch.lengths)])

    @property
    def _most_tokens(self) -> int:
        return self.sizes.max_sequences if self.placement.role == "decode" else self.sizes.tokens

    @property
    def _graph_tokens(self) -> int:
        """The largest step with piecewise graphs. A plugin's code must run in every prefill."""
        if self.config.plugin or not self.spec.has_experts:
            return 0
        return min(efficient_sequences(self.spec), self._most_tokens)

    def _step_bytes(self) -> int:
        spec, size, item_size = self.spec, self.tp.size, self.dtype.itemsize
        layers = activation_bytes(spec, self._most_tokens, size, item_size)
        if self._sparse:
            longest = min(spec.context, self.config.kv_cache_tokens or spec.context)
            chunk = self.sizes.prefill_chunk
            layers += max(each.builder.peak_bytes(chunk, longest) for each in self._sparse)
        sizes = (
            self.sizes._replace(max_prompts=0) if self.placement.role == "decode" else self.sizes
        )
        return max(layers, logit_bytes(spec, sizes, size, item_size))

    def _image_steps(self, step_bytes: int, reserve: int) -> ImageSteps | Failure:
        room = None
        if self.tp.device.type == "cuda":
            room = describe_device(self.placement, self.tp).memory
            room -= reserve + cuda_margin(self.tp.size)
        try:
            if self.placement.role == "decode":
                raise no_images("this group only decodes")
            vision = load_vision(self.config)
            if any(x.prefill and x.spec.sees_whole_images for x in self.model.attentions()):
                raise no_images("a plugin's prefill attention cannot look ahead within an image")
            chunk, size = self.sizes.prefill_chunk, self.dtype.itemsize
            budget = image_budget(vision, self.spec, chunk, size, step_bytes, room)
        except RowError as error:
            return error.failure
        return ImageSteps(self.config, self.spec, vision, budget, self.tp, self.dtype)

    def _capture_graphs(self) -> None:
        if self._graph_tokens:
            self._pieces = PiecewiseGraphs(self._hidden, self.pools, self._graph_tokens)
        if self.placement.role == "prefill":
            return
        is_ours = not (self.config.plugin or self.spec.fallback)
        how = capture if is_ours else partial(capture_warily, self.tp)
        try:
            self._graphs = DecodeGraphs(self._hidden, self.pools, self.sizes.graph_rows, how)
        except NotCapturable as error:
            torch.cuda.synchronize()
            if str(error):
                code = "a plugin" if self.config.plugin else "transformers' code"
                log.warning(
                    "decoding without CUDA graphs, as %s cannot be captured: %s", code, error
                )

    def _load(self, batch: Batch, images: Sequence[ImagePart]) -> Launch:
        """The quickest way to run the batch: one graph, a graph for each layer, or none."""
        if self._graphs and (launch := self._graphs.load(batch)):
            return launch
        inputs = self._inputs(batch)
        if batch.image_runs:
            assert isinstance(self.images, ImageSteps)
            inputs = replace(inputs, images=self.images.inputs(batch, images, inputs.positions))
        elif self._pieces and (launch := self._pieces.load(inputs)):
            return launch
        return Launch(inputs, partial(self._hidden, inputs))

    def _inputs(self, batch: Batch) -> Inputs:
        packed = PackedBatch(
            batch,
            self.pools,
            flat_room=self._flat_room,
            graph_tokens=self._pieces.most_tokens if self._pieces else 0,
        )
        return packed.inputs(upload(packed.array, self.tp.device))

    def _advance(self) -> None:
        size = self.config.kv_block_size
        if self._limits is None:
            room = table_sizes(self._batch, self.pools).astype(np.int32) * size
            self._limits = upload(room.clip(max=self.spec.context), self.tp.device)
            self._shifts = None
            if self._batch.shifts:
                self._shifts = upload(position_shifts(self._batch, len(room)), self.tp.device)
        self._launch.inputs.advance(self._limits, size)
        if self._shifts is not None:
            self._launch.inputs.positions[: len(self._shifts)] += self._shifts

    def _copy_ahead(self, batch: Batch) -> Batch:
        """Only a chunk could write the sources. Without its copies, the batch suits a graph."""
        for group, copies in batch.copies.items():
            slots = upload(np.array([list(copies), list(copies.values())]), self.tp.device)
            self.pools[group].copy_tokens(*slots)
        return structs.replace(batch, copies={})

    def _copy_state(self, copies: dict[int, int]) -> None:
        pool = self.pools[-1]
        assert isinstance(pool, StatePool)
        pool.copy(*upload(np.array([list(copies), list(copies.values())]), self.tp.device))

    def _compile_kernels(self) -> None:
        """Runs each kernel's variants on block 0, so that no job waits for the compiler."""
        no_slots = np.full(len(self.spec.recurrences), -1, np.int32).tobytes()

        def run(batch: Batch, overlaps: bool = False) -> Tensor:
            chunks = zip(accumulate([0, *batch.chunk_sizes]), batch.chunk_sizes, strict=False)
            batch.segments = [Segment(0, first, size, b"", no_slots) for first, size in chunks]
            return self._hidden(replace(self._inputs(batch), overlaps=overlaps))

        def table(length: int) -> bytes:
            return bytes(4 * len(self._groups) * -(-length // self.config.kv_block_size)) + no_slots

        overlaps = self.placement.role in ("both", "flexible") and self.tp.least(self._flat_room)
        # No merge, one, and more than `_FEW_MERGES`; then with a tile. Each ends in a chunk.
        for lengths in ([2, 2], [1024, 2], [200, 2] * 17, [300, 300, 2], [300, 1024, 2]):
            lengths = [min(length, self.spec.context) for length in lengths]
            tables = list(map(table, lengths))
            batch = Batch([0] * (len(lengths) + 1), lengths, tables, [2])
            hidden = run(batch)
            if overlaps:
                run(batch, overlaps=True)
        if (size := 2 * WORTH_FLAT) <= self.spec.context:  # even with no flat copy: ranks go alike
            run(Batch([0] * size, [size], [table(size)], [size]))
        if self._sparse:  # scored, so that the last layer takes part
            run(Batch([0, 0], [2], [table(2)], [2], {}, [Scoring(0, [0], 0)], sparse_chunks=[0]))
        if self.spec.has_experts or self.spec.weight_format != "plain":
            # Their products' tiles grow with the step, in dense FP8 only while it has few tokens.
            most = self._most_tokens
            if self.spec.weight_format == "fp8" and not self.spec.has_experts:
                most = min(most, FEW_TOKENS)
            for halvings in range(most.bit_length() - 1):
                pairs = most >> (halvings + 1)
                run(Batch([0, 0] * pairs, [2] * pairs, [table(2)] * pairs, [2] * pairs))
        if not self.spec.generates:
            return
        zeros = torch.zeros(2, 2, dtype=torch.int32, device=self.tp.device)
        ones = torch.ones(2, device=self.tp.device)
        masks = zeros.new_full((2, -(-self.spec.vocab_size // 32)), -1)
        logits = self.model.logits(hidden)
        for values in (logits, logits.float().contiguous()):
            self.kernels.sample(values, zeros[0], ones, ones, -ones, zeros)
            self.kernels.mask_logits(values, zeros[0], masks)

    def _hidden(self, inputs: Inputs) -> Tensor:
        given = inputs.tokens
        # A sequence that drew NO_TOKEN is in one more step before the host knows, as token 0.
        drawn = self._drawn[(-1 - given).clamp(min=0)].clamp(min=0)
        tokens = torch.where(given < 0, drawn, given)
        hidden: Tensor = self.model(tokens, inputs, self._caches)
        return hidden

    def _score(self, hidden: Tensor, scoring: Scoring) -> list[DeviceScores]:
        targets = upload(torch.tensor(scoring.targets).numpy(), self.tp.device)
        rows = hidden[scoring.first_token : scoring.first_token + len(targets)]
        parts = [slice(at, at + COPIED_ROWS) for at in range(0, len(rows), COPIED_ROWS)]
        count, fixed_order = scoring.alternatives, self.kernels.fixed_order
        return [score(self.model.logits(rows[p]), targets[p], count, fixed_order) for p in parts]
