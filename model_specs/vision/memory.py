"""The memory that is kept from the KV pool for images, which may never come."""

from typing import NamedTuple

from model_specs.spec import ModelSpec
from model_specs.vision import no_images
from model_specs.vision.base import Vision

TOWER_BATCH = 16_384  # patches in one call of the tower, unless a single image has more
KEPT_TOKENS = 8192  # whose vectors are kept, of the latest images
# Of the room for KV: what large images may take, and what any image may.
_USUAL_SHARE, _MOST_SHARE = 1 / 8, 1 / 2


class ImageBudget(NamedTuple):
    reserve: int  # bytes
    most_tokens: int | None = None  # of one image, if that is less than the model allows


def image_budget(
    vision: Vision, spec: ModelSpec, chunk: int, item_size: int, step_bytes: int, room: int | None
) -> ImageBudget:
    """`room` is what the KV pool could have on a GPU. Raises RowError if no image fits in it.

    The tower runs before the decoder's layers, so its activations use their `step_bytes` too.
    """
    tower = vision.tower

    def reserve(tokens: int) -> int:
        patches = max(TOWER_BATCH, tokens * tower.patches_per_token)
        # Qwen's and Gemma's RoPE holds several copies of q and k in float32.
        width = max(2 * tower.mlp_size + 6 * tower.hidden_size, 20 * tower.hidden_size)
        vectors = (KEPT_TOKENS + 2 * (chunk + tokens)) * (1 + vision.deepstack) * spec.hidden_size
        lasting = (tower.parameters * 21 // 20 + vectors) * item_size
        return lasting + max(patches * width * item_size - step_bytes, 0)

    tokens = largest = min(tower.most_tokens, spec.context)
    if room is None:
        return ImageBudget(reserve(tokens))
    while reserve(tokens) > room * _USUAL_SHARE and tokens * tower.patches_per_token > TOWER_BATCH:
        tokens = max(tokens // 2, TOWER_BATCH // tower.patches_per_token)
    if reserve(tokens) > room * _MOST_SHARE:
        raise no_images(
            f"the vision tower needs {reserve(tokens) >> 20:,} MiB, which is over half of what the "
            "weights leave of the GPU; use a larger TP size, or --quantization fp8"
        )
    return ImageBudget(reserve(tokens), tokens if tokens < largest else None)
