"""The images of the prompts that wait for prefill or are in it.

Threads decode and resize them, a few steps ahead. The others wait as the files that they came as.
"""

from collections.abc import Callable, Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from itertools import islice
from typing import TYPE_CHECKING
from weakref import WeakValueDictionary

from model_runtime.cache.manager import CacheManager, Match
from model_runtime.cache.tables import SequenceKv
from model_runtime.step.batch import ImageRun
from model_runtime.step.loop import Step
from model_runtime.vision.encoder import ImagePart
from model_runtime.vision.steps import ImageSteps
from model_specs.spec import ModelSpec
from model_specs.vision import no_images
from protocol.errors import Failure, RowError
from protocol.host import count_cores
from protocol.messages import Failed
from tokenization.images.spans import ImageSpan
from tokenization.sequences import SequenceGroup

if TYPE_CHECKING:
    from model_runtime.vision.towers import Pixels

_THREADS = min(count_cores(), 8)
_STEPS_AHEAD, _PROMPTS_AHEAD = 3, 256
_SPARE_PAGES = 4  # in each group of layers, for blocks that are copied or lie apart


class PromptImages:
    def __init__(
        self,
        steps: ImageSteps | Failure,
        spec: ModelSpec,
        cache: CacheManager,
        chunk_size: int,
        wake: Callable[[], None],
    ) -> None:
        """Any thread may call `wake`, which makes the step loop take a turn."""
        self._steps, self._cache, self._wake = steps, cache, wake
        self._tokens_ahead = _STEPS_AHEAD * chunk_size
        self._indivisible = any(each.sees_whole_images for each in spec.attentions)
        self._threads = ThreadPoolExecutor(_THREADS, "images")
        self.prompts: dict[int, SequenceGroup] = {}  # by attempt, like the next
        self._pixels: dict[int, dict[bytes, Future[Pixels]]] = {}
        self._by_digest: WeakValueDictionary[bytes, Future[Pixels]] = WeakValueDictionary()

    def add(self, seq_group: SequenceGroup) -> Failure | None:
        """Says why, if the prompt cannot run here."""
        if isinstance(self._steps, Failure):
            return self._steps
        assert seq_group.images
        largest = max(span.grid.tokens for span in seq_group.images.spans)
        if largest > (most := self._steps.budget.most_tokens or largest):
            message = (
                f"an image has {largest:,} tokens, but this GPU has memory for images of up to "
                f"{most:,}; make it smaller, or lower the size in the model's image processor"
            )
            return Failure("limit_exceeded", message, "messages")
        if self._indivisible and not self._fits(seq_group, largest):
            message = (
                "an image's tokens must be computed in one step, and the KV pool is too small for "
                "that; raise --kv-cache-tokens"
            )
            return Failure("context_length_exceeded", message, "messages")
        self.prompts[seq_group.attempt] = seq_group
        return None

    def forget(self, attempt: int) -> None:
        self.prompts.pop(attempt).image_files = None
        self._pixels.pop(attempt, None)

    def load_ahead(self, waiting: Iterable[SequenceGroup]) -> None:
        """Questions about one image count once."""
        tokens: dict[bytes, int] = {}
        for seq_group in islice(waiting, _PROMPTS_AHEAD):
            if seq_group.images:
                self._load(seq_group)
                tokens |= {span.image.digest: span.grid.tokens for span in seq_group.images.spans}
                if len(tokens) >= _THREADS and sum(tokens.values()) >= self._tokens_ahead:
                    return

    def failures(self) -> list[Failed]:
        failed = []
        for attempt, pixels in self._pixels.items():
            errors = (each.exception() for each in pixels.values() if each.done())
            if error := next(filter(None, errors), None):
                cause = Failure("server_error", f"an image cannot be resized: {error!r:.200}")
                failed.append(Failed(attempt, getattr(error, "failure", cause)))
        return failed

    def match(self, seq_group: SequenceGroup, tokens: list[int], sparse: bool) -> Match | None:
        """The cache's match for these first tokens. None while an image after it is not ready.

        A match ends before an indivisible image's opening token, or after the image. So a prompt's
        first chunk always has some text, however little room the step has.
        """
        assert seq_group.images
        match = self._cache.match(tokens, sparse, seq_group.final_length)
        for span in reversed(seq_group.images.spans if self._indivisible else ()):
            if span.start <= match.tokens < span.end:
                match = self._cache.match(tokens[: span.start - 1], sparse, seq_group.final_length)
        pixels = self._load(seq_group)
        needed = (pixels[x.image.digest] for x in seq_group.images.spans if x.end > match.tokens)
        return match if all(each.done() and not each.exception() for each in needed) else None

    def grow(self, seq_group: SequenceGroup, kv: SequenceKv, start: int, end: int) -> int:
        """Gets the blocks for a chunk up to `end`, and says where it can really end.

        A chunk that begins with an indivisible image takes all of it, whatever the step's size.
        """
        assert seq_group.images
        if self._indivisible and (span := seq_group.images.around(end)):
            end = span.start if span.start > start else span.end
        self._cache.grow(kv, start, end)
        end = min(end, kv.room)
        return span.start if self._indivisible and (span := seq_group.images.around(end)) else end

    def add_chunk(self, step: Step, seq_group: SequenceGroup, start: int, end: int) -> None:
        """The batch's last chunk is this one, and still has the keys of its images for tokens."""
        assert seq_group.images and isinstance(self._steps, ImageSteps)
        batch, images, vision = step.batch, seq_group.images, self._steps.vision
        offset = len(batch.tokens) - end
        inside = [span for span in images.spans if span.start < end and start < span.end]
        for span in inside:
            first, last = max(span.start, start), min(span.end, end)
            batch.tokens[offset + first : offset + last] = [vision.filler] * (last - first)
            batch.image_runs.append(ImageRun(offset + first, last - first))
            within = slice(span.first + first - span.start, span.first + last - span.start)
            pixels = self._pixels[seq_group.attempt][span.image.digest].result()
            step.images.append(ImagePart(span.image.digest, pixels, within))
        if vision.mrope_section:
            positions = images.mrope_positions(start, end)
            if inside:
                batch.mrope_chunks[offset + start] = positions.tobytes()
            else:
                batch.shifts[len(batch.lengths) - 1] = int(positions[0, 0]) - start

    def _fits(self, seq_group: SequenceGroup, largest: int) -> bool:
        """The longest sequence that the pool promises counts on windows that slide by a token."""
        cache = self._cache
        count, ahead = cache.blocks_for(seq_group.final_length), cache.blocks_for(largest)
        if all(count <= group.span for group in cache.groups):
            return True
        peaks = (group.pages_for(min(count, group.span + ahead)) for group in cache.groups)
        return sum(peak + _SPARE_PAGES for peak in peaks) <= cache.total

    def _load(self, seq_group: SequenceGroup) -> "dict[bytes, Future[Pixels]]":
        assert seq_group.images
        if (pixels := self._pixels.get(seq_group.attempt)) is None:
            pixels = self._pixels[seq_group.attempt] = {}
            for span in seq_group.images.spans:
                digest = span.image.digest
                if (future := self._by_digest.get(digest)) is None:
                    data = (seq_group.image_files or {}).get(digest, b"")
                    future = self._threads.submit(self._prepare, data, span)
                    future.add_done_callback(lambda _: self._wake())
                pixels[digest] = self._by_digest[digest] = future
        return pixels

    def _prepare(self, data: bytes, span: ImageSpan) -> "Pixels":
        from tokenization.images.files import decode  # most workers need no Pillow

        assert isinstance(self._steps, ImageSteps)
        name = f"the image of {span.image.width} x {span.image.height} pixels"
        decoded = decode(data, name)
        if decoded.size != (span.image.width, span.image.height):
            raise RowError("invalid_image", f"{name} decodes to another size", "messages")
        pixels = self._steps.encoder.tower().prepare(decoded)
        if pixels.tokens != span.grid.tokens:
            raise no_images(
                f"the model's image processor has settings that are not supported: it gives "
                f"{pixels.tokens} tokens for {name}, and not {span.grid.tokens}"
            )
        return pixels
