"""Turns images into the vectors that stand in for their tokens. Only rank 0 does."""

import logging
import threading
from collections import OrderedDict
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, NamedTuple

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from model_specs.spec import ModelSpec
from model_specs.vision import no_images
from model_specs.vision.base import Vision
from model_specs.vision.memory import KEPT_TOKENS, TOWER_BATCH
from protocol.config import Config

if TYPE_CHECKING:
    from model_runtime.vision.towers import Pixels, Tower

log = logging.getLogger(__name__)

# Not cuDNN, which builds a plan for each size of image.
_ATTENTION = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]


class ImagePart(NamedTuple):
    """Those of an image's tokens that are in a step."""

    digest: bytes
    pixels: "Pixels"
    tokens: slice


class ImageEncoder:
    def __init__(
        self,
        config: Config,
        spec: ModelSpec,
        vision: Vision,
        device: torch.device,
        dtype: torch.dtype,
    ) -> None:
        self._config, self._spec, self._vision = config, spec, vision
        self._device, self._dtype = device, dtype
        self._tower: Tower | None = None
        self._problem: str | None = None
        self._loading = threading.Lock()
        self._features: OrderedDict[bytes, Tensor] = OrderedDict()  # the latest last
        self.encoded_images = 0

    def tower(self) -> "Tower":
        """Loaded for the first image, so that a job of text waits for neither it nor transformers.

        Any thread may call it. Raises RowError.
        """
        with self._loading:
            if self._tower is None and self._problem is None:
                self._load()
        if self._tower is None:
            raise no_images(f"the vision tower cannot be loaded: {self._problem}")
        return self._tower

    def features(self, parts: Sequence[ImagePart]) -> Tensor:
        """[tokens, 1 + DeepStack's layers, hidden], part after part."""
        known = self._features
        new = {part.digest: part.pixels for part in parts if part.digest not in known}
        for batch in self._batches(new):
            with sdpa_kernel(_ATTENTION):
                features = self.tower()(list(batch.values()))
            each = features.split([pixels.tokens for pixels in batch.values()])
            known.update(zip(batch, map(torch.clone, each), strict=True))
            self.encoded_images += len(batch)
        for part in parts:
            known.move_to_end(part.digest)
        joined = torch.cat([known[part.digest][part.tokens] for part in parts])
        kept = sum(map(len, known.values()))
        while kept > KEPT_TOKENS and len(known) > 1:  # the last may go on in the next chunk
            kept -= len(known.popitem(last=False)[1])
        return joined

    def _batches(self, images: "dict[bytes, Pixels]") -> "Iterator[dict[bytes, Pixels]]":
        most = TOWER_BATCH // self._vision.tower.patches_per_token
        if self._config.reproducible:  # one at a time, since the tower rounds by its batch
            most = 0
        batch: dict[bytes, Pixels] = {}
        tokens = 0
        for digest, pixels in images.items():
            if batch and tokens + pixels.tokens > most:
                yield batch
                batch, tokens = {}, 0
            batch[digest] = pixels
            tokens += pixels.tokens
        if batch:
            yield batch

    def _load(self) -> None:
        log.info("loading the vision tower")
        try:
            from model_runtime.vision.load import load_tower  # it imports transformers

            if self._device.type == "cuda":
                torch.cuda.set_device(self._device)  # each thread has its own
            self._tower = load_tower(self._config, self._spec, self._device, self._dtype)
        except Exception as error:  # rows of text can go on
            log.info("the vision tower failed to load", exc_info=True)
            self._problem = str(error).strip().partition("\n")[0] or repr(error)
