"""Small random models, saved by transformers as real checkpoints with a real tokenizer."""

import copy
import json
import shutil

import torch
import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"

CHAT_TEMPLATE = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
CORPUS = [
    "the river runs through the valley and the town stands on its northern bank",
    "name one thing that you would bring to a desert island, and say why you chose it",
    'user assistant system {"name": "value", "count": 12, "items": [true, false, null]}',
]

SIZES = {
    "vocab_size": 371,
    "hidden_size": 64,
    "intermediate_size": 90,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 16,
    "max_position_embeddings": 1024,
    "bos_token_id": 1,
    "eos_token_id": 2,
}
GRANITE = {
    "attention_multiplier": 0.1,
    "embedding_multiplier": 3.0,
    "residual_multiplier": 0.6,
    "logits_scaling": 0.7,
}
QWEN3_MOE = {
    "family": "Qwen3Moe",
    "num_experts": 6,
    "num_experts_per_tok": 3,
    "moe_intermediate_size": 40,
}
WINDOW = 24
SLIDING, FULL = "sliding_attention", "full_attention"
GEMMA = {"sliding_window": WINDOW, "final_logit_softcapping": 5.0, "pad_token_id": None}
GEMMA4 = GEMMA | {
    "family": "Gemma4",
    "global_head_dim": 32,
    "num_hidden_layers": 4,
    "layer_types": [SLIDING, SLIDING, SLIDING, FULL],
    "hidden_size_per_layer_input": 0,
    "attention_k_eq_v": True,
    "num_global_key_value_heads": 1,
}
# Those with a sliding window. Their groups of layers have blocks of different sizes.
WINDOWED = {
    "gemma3": GEMMA
    | {
        "family": "Gemma3",
        "num_hidden_layers": 3,
        "layer_types": [SLIDING, FULL, SLIDING],
        "query_pre_attn_scalar": 24,
        "rope_scaling": {"rope_type": "linear", "factor": 8.0},
    },
    "gemma4": GEMMA4,
    "gemma4 mixture": GEMMA4
    | {"enable_moe_block": True, "num_experts": 6, "top_k_experts": 2, "moe_intermediate_size": 40},
    "gemma4 small": GEMMA4
    | {
        "num_hidden_layers": 5,
        "layer_types": [SLIDING, FULL, SLIDING, SLIDING, FULL],
        "num_kv_shared_layers": 2,
        "use_double_wide_mlp": True,
        "hidden_size_per_layer_input": 8,
        "vocab_size_per_layer_input": 380,
        "attention_k_eq_v": False,
    },
    "gemma4 unified": GEMMA4 | {"family": "Gemma4Unified"},
    "gpt_oss": {
        "family": "GptOss",
        "sliding_window": WINDOW,
        "intermediate_size": 96,
        "num_local_experts": 5,
        "num_experts_per_tok": 2,
        "swiglu_limit": 2.0,
        "max_position_embeddings": 1024,
        "rope_parameters": {
            "rope_type": "yarn",
            "rope_theta": 150000.0,
            "factor": 4.0,
            "truncate": False,
            "original_max_position_embeddings": 256,
        },
    },
    "mistral, sliding": {"family": "Mistral", "sliding_window": WINDOW},
    "qwen2, sliding": {
        "family": "Qwen2",
        "use_sliding_window": True,
        "sliding_window": WINDOW,
        "num_hidden_layers": 4,
        "max_window_layers": 3,
    },
}
LINEAR = "linear_attention"
QWEN3_5 = {
    "family": "Qwen3_5",
    "num_hidden_layers": 3,
    "layer_types": [LINEAR, FULL, LINEAR],
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 6,
    "linear_key_head_dim": 16,
    "linear_value_head_dim": 32,
    "head_dim": 32,
    "rope_parameters": {"rope_type": "default", "rope_theta": 5e4, "partial_rotary_factor": 0.5},
}
QWEN3_5_MOE = QWEN3_MOE | QWEN3_5 | {"shared_expert_intermediate_size": 50}
# Those with recurrent layers.
HYBRID = {
    "qwen3_5": QWEN3_5 | {"attention_bias": True},
    "qwen3_5_moe": QWEN3_5_MOE | {"family": "Qwen3_5Moe", "layer_types": [LINEAR, LINEAR, FULL]},
    "qwen3_next": QWEN3_5_MOE
    | {
        "family": "Qwen3Next",
        "linear_conv_kernel_dim": 3,
        "norm_topk_prob": False,
        "mlp_only_layers": [1],
    },
}
# A small model of each family, as settings of `save_model`.
FAMILIES = {
    **WINDOWED,
    **HYBRID,
    "granite": {"family": "Granite", "attention_bias": True, "mlp_bias": True, **GRANITE},
    "granitemoe": {
        "family": "GraniteMoe",
        "intermediate_size": 88,
        "tie_word_embeddings": True,
        **GRANITE,
    },
    "llama": {"attention_bias": True, "mlp_bias": True},
    "mistral": {"family": "Mistral", "sliding_window": 256, "head_dim": 32},
    "mixtral": {"family": "Mixtral", "intermediate_size": 88, "num_local_experts": 5},
    "qwen2": {"family": "Qwen2", "num_key_value_heads": 1},
    "qwen3": {"family": "Qwen3", "head_dim": 32, "attention_bias": True},
    "qwen3_moe": QWEN3_MOE
    | {"norm_topk_prob": True, "num_hidden_layers": 3, "mlp_only_layers": [1]},
}


def save_tokenizer(folder):
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        vocab_size=360,
        special_tokens=["<|endoftext|>", "<|im_start|>", "<|im_end|>"],
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    tokenizer.train_from_iterator(CORPUS, trainer)
    transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizer, eos_token="<|im_end|>", chat_template=CHAT_TEMPLATE
    ).save_pretrained(folder)


def with_config(model, folder, **changes):
    """A copy of the model, with other values in its config.json."""
    shutil.copytree(model, folder, dirs_exist_ok=True)
    settings = json.loads((folder / "config.json").read_text()) | changes
    (folder / "config.json").write_text(json.dumps(settings))
    return folder


def randomise(model, seed=0, gemma4=False):
    generator = torch.Generator().manual_seed(seed)
    scalars = [(name, x) for name, x in model.named_buffers() if name.endswith("layer_scalar")]
    for name, parameter in [*model.named_parameters(), *scalars]:
        if "norm" in name or name.endswith(("scale", "layer_scalar")):
            parameter.data.uniform_(0.5, 1.5, generator=generator)
            if model.config.model_type.startswith(("qwen3_5", "qwen3_next")):
                parameter.data -= int("linear_attn" not in name)  # the others scale by 1 + weight
        elif name.endswith("dt_bias"):  # heads remember for a few tokens, or for hundreds
            parameter.data.uniform_(-6, -1, generator=generator)
        else:
            std = 0.3 if name.endswith("bias") else 1.5 / parameter.shape[-1] ** 0.5
            parameter.data.normal_(0, std, generator=generator)
        if gemma4 and "q_norm" in name:
            parameter.data /= 4  # its attention has no scale of its own


def save_model(folder, family="Llama", seed=0, shard_size="1GB", as_published=True, **settings):
    """Writes a checkpoint whose vocabulary is a little larger than its tokenizer's.

    Norms and biases are far from their defaults, so leaving one out changes the logits, and the
    weights are large enough that attention is sharp and greedy choices are not near ties.
    Without `as_published`, experts are stored fused, as transformers holds them in memory.
    """
    kind = f"{family}TextConfig" if family.startswith(("Gemma", "Qwen3_5")) else f"{family}Config"
    config = getattr(transformers, kind)(**copy.deepcopy(SIZES | settings))
    model = getattr(transformers, f"{family}ForCausalLM")(config)
    randomise(model, seed, gemma4=family.startswith("Gemma4"))
    model.save_pretrained(folder, max_shard_size=shard_size, save_original_format=as_published)
    save_tokenizer(folder)
    return folder
