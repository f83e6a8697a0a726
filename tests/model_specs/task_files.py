"""Sound files of models that embed, score or read images, for the fuzzer to damage."""

_PACKAGE = "sentence_transformers.models."
ENCODER = {
    "vocab_size": 99,
    "hidden_size": 64,
    "intermediate_size": 80,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "hidden_act": "gelu",
    "max_position_embeddings": 514,
    "type_vocab_size": 2,
    "layer_norm_eps": 1e-5,
    "pad_token_id": 1,
    "position_embedding_type": "absolute",
    "dtype": "float32",
}
DECODER = ENCODER | {"model_type": "qwen3", "hidden_act": "silu", "num_key_value_heads": 2}
SCORER = {"id2label": {"0": "a"}, "sentence_transformers": {"activation_fn": "torch.nn.Identity"}}
POOLING_CONFIGS = [
    ENCODER | {"model_type": "bert", "architectures": ["BertModel"]},
    ENCODER | {"model_type": "xlm-roberta", "architectures": ["XLMRobertaForMaskedLM"]},
    ENCODER | SCORER | {"model_type": "bert", "architectures": ["BertForSequenceClassification"]},
    DECODER | {"architectures": ["Qwen3ForCausalLM"]},
    DECODER | SCORER | {"architectures": ["Qwen3ForSequenceClassification"]},
]
_MODULES = {
    "Pooling": {"pooling_mode": ["cls", "mean"], "include_prompt": True},
    "Dense": {"in_features": 128, "out_features": 8, "activation_function": "torch.nn.Tanh"},
    "Normalize": {},
    "LogitScore": {"true_token_id": 7, "false_token_id": 3},
}
MODULE_LISTS = [["Pooling", "Dense", "Normalize"], ["Pooling"], ["LogitScore"], []]


def sentence_files(modules):
    paths = {"Transformer": "", **{name: name for name in modules}}
    return {
        "modules.json": [{"path": path, "type": _PACKAGE + x} for x, path in paths.items()],
        **{f"{name}/config.json": _MODULES[name] for name in modules},
        "config_sentence_transformers.json": {
            "model_type": "SentenceTransformer" if "Pooling" in modules else "CrossEncoder",
            "prompts": {"query": "query: ", "document": None},
            "default_prompt_name": "query",
            "truncate_dim": 4,
            "activation_fn": "torch.nn.Sigmoid",
        },
        "sentence_bert_config.json": {
            "max_seq_length": 128,
            "do_lower_case": True,
            "modality_config": {"text": {}},
            "processing_kwargs": {"text": {"max_length": 64}, "chat_template": {}},
            "tokenizer_args": {"model_max_length": 96},
        },
    }


_TOWER = {"hidden_size": 32, "intermediate_size": 40, "num_hidden_layers": 1, "depth": 1}
_SQUARES = _TOWER | {"image_size": 16, "patch_size": 4}
# For each type, the keys of its config.json and of its image processor.
VISION_FILES = {
    "gemma3": ({"vision_config": _SQUARES, "mm_tokens_per_image": 4}, {"size": {"height": 16}}),
    "gemma4": (
        {"vision_config": _TOWER | {"position_embedding_size": 160}},
        {"patch_size": 4, "pooling_kernel_size": 2, "max_soft_tokens": 70},
    ),
    "idefics3": (
        {"vision_config": _SQUARES, "scale_factor": 2},
        {"size": {"longest_edge": 32}, "max_image_size": {"longest_edge": 16}, "do_resize": True},
    ),
    "qwen3_vl": (
        {"vision_config": _TOWER | {"deepstack_visual_indexes": [0]}, "image_token_id": 90},
        {"patch_size": 4, "merge_size": 2, "size": {"shortest_edge": 256, "longest_edge": 4096}},
    ),
}
