"""A small random model of any causal architecture in transformers."""

from itertools import cycle, islice
from typing import Any

import torch
import transformers

VOCABULARY, CONTEXT = 384, 96
# Each size, under the names that configs have for it.
_SIZES = {
    VOCABULARY: "vocab_size vocab_size_per_layer_input",
    CONTEXT: "max_position_embeddings max_seq_len max_target_positions",
    80: """intermediate_size ffn_dim ffn_hidden_size n_inner dff decoder_ffn_dim encoder_ffn_dim
        intermediate_size_mlp dense_intermediate_size prefix_dense_intermediate_size""",
    64: "hidden_size d_model embedding_size word_embed_proj_dim",
    32: """moe_intermediate_size shared_expert_intermediate_size shared_intermediate_size
        moe_shared_expert_intermediate_size expert_ffn_hidden_size q_lora_rank global_head_dim""",
    16: "head_dim kv_channels kv_lora_rank qk_nope_head_dim v_head_dim swa_head_dim",
    12: "sliding_window attention_chunk_size",
    8: "qk_rope_head_dim rotary_dim hidden_size_per_layer_input",
    6: "num_experts num_local_experts n_routed_experts moe_num_experts",
    4: """num_hidden_layers num_layers decoder_layers encoder_layers depth
        num_attention_heads num_heads decoder_attention_heads encoder_attention_heads""",
    2: "num_key_value_heads num_experts_per_tok moe_k moe_topk top_k_experts zero_expert_num",
    1: "n_group topk_group first_k_dense_replace",
}
_BY_NAME = {name: size for size, names in _SIZES.items() for name in names.split()}
# Left at None, these turn something off.
_OPTIONAL = ("sliding_window", "attention_chunk_size", "q_lora_rank")
# What the rules above do not get right.
_WINDOWS = ["sliding_attention", "full_attention"] * 2
_CONVOLUTIONS = {"layer_types": ["conv", "full_attention"] * 2}
_PARTICULARS: dict[str, dict[str, Any]] = {
    "dbrx": {
        "attn_config": {"kv_n_heads": 2, "rope_theta": 1e4, "clip_qkv": 2.0},
        "ffn_config": {"hidden_size": 64, "ffn_hidden_size": 32, "moe_num_experts": 6},
    },
    "dots1": {"n_shared_experts": 1},
    "gemma3n_text": {"layer_types": _WINDOWS, "num_kv_shared_layers": 2},
    "gpt_neo": {"attention_types": [[["global", "local"], 2]]},
    "kolibri1_1": {"index_num_heads": 1},
    "lfm2": _CONVOLUTIONS,
    "lfm2_moe": _CONVOLUTIONS,
    "longcat_flash": {"head_dim": 8},
    "mamba2": {"num_heads": 8},
    "reformer": {"axial_pos_embds_dim": (32, 32)},
    "zamba": {"num_hidden_layers": 14},
    "zamba2": {"layers_block_type": ["mamba", "hybrid"] * 2},
    "zaya": {"num_experts_per_tok": 1},
}


def small_config(kind: str, **changes: Any) -> Any:
    config_class = transformers.CONFIG_MAPPING[kind]
    default = config_class()
    settings = _small_settings(default) | _PARTICULARS.get(kind, {}) | changes
    config = config_class(**settings)
    kinds = list(dict.fromkeys(default.to_dict().get("layer_types") or ()))
    if kinds and not set(kinds) <= set(config.layer_types):  # too few layers for its pattern
        settings["layer_types"] = list(islice(cycle(kinds), len(config.layer_types)))
        config = config_class(**settings)
    return config


def small_model(config: Any) -> Any:
    """Norms and biases are far from their defaults, and attention is sharp."""
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(
        config, dtype=torch.float32, attn_implementation="eager", experts_implementation="eager"
    )
    model.requires_grad_(False).eval()
    for name, parameter in model.named_parameters():
        if name.endswith("bias"):
            parameter.normal_(0, 0.3)
        elif parameter.ndim < 2 or "norm" in name:  # around where it starts, unless that is zero
            factors = torch.empty_like(parameter).uniform_(0.5, 1.5)
            parameter.copy_(parameter * factors if parameter.all() else factors)
        else:
            parameter.normal_(0, 1.5 / parameter.shape[-1] ** 0.5)
    return model


def _small_settings(default: Any) -> dict[str, Any]:
    present = default.to_dict()
    settings: dict[str, Any] = {}
    for name, size in _BY_NAME.items():
        name = default.attribute_map.get(name, name) if name not in present else name
        if name in present and not (present[name] is None and name in _OPTIONAL):
            settings[name] = size
    if "kv_lora_rank" in present:  # latent attention has keys for every head
        settings |= {"num_key_value_heads": 4}
        settings.pop("head_dim", None)
    for name in ("pad_token_id", "bos_token_id", "eos_token_id"):
        if present.get(name) is not None:
            settings[name] = 2
    if "is_decoder" in present:
        settings["is_decoder"] = True
    parts = {name: getattr(default, name, None) for name in default.sub_configs}
    for name, part in parts.items():
        if isinstance(part, transformers.PreTrainedConfig):
            settings[name] = type(part)(**_small_settings(part))
    return settings
