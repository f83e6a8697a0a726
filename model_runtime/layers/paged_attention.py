"""Attention of a step's queries to the paged KV cache, whoever has projected and stored them."""

from collections.abc import Callable
from functools import partial
from itertools import groupby

from torch import Tensor

from model_runtime.kernels import Kernels
from model_runtime.sparse.prefill import SparsePrefill
from model_runtime.step.chunks import Chunk
from model_runtime.step.inputs import Inputs, KvInputs
from model_runtime.weights.declared import Weighted
from model_specs.spec import AttentionSpec


class PagedAttention(Weighted):
    """A subclass sets these."""

    spec: AttentionSpec
    kernels: Kernels
    group: int  # of layers, in the KV cache
    sinks: Tensor | None  # one for each of this rank's query heads
    prefill: Callable[[Chunk], Tensor] | None  # a plugin's, for every chunk
    sparse: SparsePrefill | None

    def attend(
        self, q: Tensor, cache: Tensor, inputs: Inputs, out: Tensor, last_only: bool = False
    ) -> None:
        """All of the layer that depends on more of a step than its number of tokens."""
        kv = inputs.kv[self.group]
        if kv.copies.numel() and self.spec.kv_layer is None:
            to_block, to_token, from_block, from_token = kv.copies
            cache[:, to_block, :, to_token] = cache[:, from_block, :, from_token]

        single = slice(len(q) if last_only else inputs.decodes)
        chunks = slice(single.stop, None)
        prefill = None
        if single.stop < len(q):
            prefill = partial(self._attend_chunks, q[chunks], cache, inputs, kv, out[chunks])
        if single.stop > 0:
            self.kernels.decode_attention(
                q[single],
                cache,
                kv.pages.part(single),
                kv.splits,
                out[single],
                kv.tiles,
                meanwhile=prefill if inputs.overlaps else None,
                window=self.spec.window,
                sinks=self.sinks,
            )
        if prefill and not inputs.overlaps:
            prefill()

    def _attend_chunks(
        self, q: Tensor, cache: Tensor, inputs: Inputs, kv: KvInputs, out: Tensor
    ) -> None:
        if self.prefill is not None or kv.chunks.sparse:
            self._attend_apart(q, cache, inputs, kv, out)
        else:
            pages, starts = kv.pages.part(slice(inputs.decodes, None)), inputs.query_starts
            reach = inputs.images.reach if inputs.images and self.spec.sees_whole_images else None
            self.kernels.prefill_attention(
                q, cache, pages, starts, out, kv.flat, self.spec.window, self.sinks, reach
            )

    def _attend_apart(
        self, q: Tensor, cache: Tensor, inputs: Inputs, kv: KvInputs, out: Tensor
    ) -> None:
        """Chunk by chunk, except that neighbouring chunks for the usual kernel share a launch."""
        chunks, window = list(kv.chunks.each(q, cache, kv.pages.blocks)), self.spec.window

        def is_special(number: int) -> bool:
            if self.prefill is None:
                return number in kv.chunks.sparse
            # A plugin may read all of a sequence's KV, which is gone once the window slides.
            return window is None or chunks[number][1].length <= window

        for special, run in groupby(range(len(chunks)), is_special):
            numbers = list(run)
            first, end = numbers[0], numbers[-1] + 1
            if special:
                for rows, chunk in chunks[first:end]:
                    self._attend_specially(chunk, out[rows])
            else:
                rows = slice(chunks[first][0].start, chunks[end - 1][0].stop)
                pages = kv.pages.part(slice(inputs.decodes + first, inputs.decodes + end))
                starts = inputs.query_starts[first : end + 1] - rows.start
                self.kernels.prefill_attention(
                    q[rows], cache, pages, starts, out[rows], None, window, self.sinks
                )

    def _attend_specially(self, chunk: Chunk, out: Tensor) -> None:
        if self.prefill is None:
            assert self.sparse is not None
            self.sparse.attend(chunk, out)
        elif (attended := self.prefill(chunk)).shape == chunk.q.shape:
            out[:] = attended
        else:
            raise ValueError(
                f"a plugin's prefill attention gave the shape {tuple(attended.shape)} "
                f"for queries of the shape {tuple(chunk.q.shape)}"
            )
