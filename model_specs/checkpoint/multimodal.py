"""The text model within a multimodal checkpoint: its nested config, and its tensors' names."""

import re
from typing import Any

# Some versions of transformers saved Qwen3.5 with `language_model.` three times over.
_PREFIX = re.compile(r"^(model\.)?(language_model\.|text_model\.)+(model\.)?")
# A model that was saved without its head has no prefix to its names.
_BARE = re.compile(r"^(?=(embed_tokens\w*|per_layer_\w+|layers|norm|rotary_emb)\.)")
_VISION = "visual|vision_tower|vision_model|multi_modal_projector|embed_vision|connector"
# Checkpoints and adapters differ in whether a vision module's name has these parts.
_OPTIONAL = re.compile(rf"^model\.(?=({_VISION}|lm_head)\.)|(?<=vision_tower\.)vision_model\.")
# For these, transformers reads the nested config, whatever is repeated outside it.
_NESTED_TYPES = (
    *("gemma3", "gemma4", "gemma4_unified", "idefics3", "smolvlm"),
    *("qwen3_5", "qwen3_5_moe", "qwen3_vl", "qwen3_vl_moe"),
)
# What a multimodal config says for the whole checkpoint.
_OUTER_KEYS = (
    *("model_type", "architectures", "auto_map", "dtype", "torch_dtype", "eos_token_id"),
    *("tie_word_embeddings", "quantization_config", "compression_config"),
)


def text_config(source: dict[str, Any]) -> dict[str, Any]:
    """config.json as that of a text model."""
    text = source.get("text_config")
    is_flat = "num_hidden_layers" in source and source.get("model_type") not in _NESTED_TYPES
    if not isinstance(text, dict) or is_flat:
        return source
    outer = {key: source[key] for key in _OUTER_KEYS if source.get(key) is not None}
    if not str(text.get("model_type", "_text")).endswith("_text"):  # a decoder of another family
        outer["text_type"] = text["model_type"]
    return text | outer


def text_name(stored: str) -> str:
    """What a text model calls a tensor or a module. A vision tower's get their shortest name."""
    return _OPTIONAL.sub("", _PREFIX.sub("model.", stored))


def tensor_name(stored: str) -> str:
    """Like `text_name`, whether the model was saved with its head or without."""
    return _BARE.sub("model.", text_name(stored))


def spellings(name: str) -> list[str]:
    """The names that a text model's module may have in a checkpoint or its configs."""
    if re.match(rf"({_VISION})\.", name):
        nested = name.replace("vision_tower.", "vision_tower.vision_model.")
        return [prefix + each for each in (name, nested) for prefix in ("", "model.")]
    inner = (re.sub(r"^model\.", f"model.{x}_model.", name) for x in ("language", "text"))
    return [name, f"language_model.{name}", *inner]
