"""Embedding models at their published sizes, saved with random weights."""

import json
from pathlib import Path
from typing import Any, NamedTuple

from benchmarks.support.shapes import TOKENIZER


class Shape(NamedTuple):
    config: dict[str, Any]
    pooling: str
    longest: int
    dtype: str
    tokenizer: str


_WORD_PIECES = "sentence-transformers/all-MiniLM-L6-v2"  # BERT's own, which BGE has too
SHAPES = {
    # transformers' defaults for BERT are BERT-base's sizes.
    "bge-base": Shape({"model_type": "bert"}, "cls", 512, "float16", _WORD_PIECES),
    "qwen3-embedding-0.6b": Shape(
        {
            "model_type": "qwen3",
            "vocab_size": 151669,
            "hidden_size": 1024,
            "intermediate_size": 3072,
            "num_hidden_layers": 28,
            "num_attention_heads": 16,
            "num_key_value_heads": 8,
            "head_dim": 128,
            "max_position_embeddings": 32768,
            "rope_parameters": {"rope_type": "default", "rope_theta": 1e6},
            "tie_word_embeddings": True,
            "use_cache": False,  # or the peer would keep every layer's KV
        },
        "lasttoken",
        32768,
        "bfloat16",
        TOKENIZER,
    ),
    # It gives vectors of 1,024 numbers for next to no arithmetic, to time everything else.
    "hollow": Shape(
        {
            "model_type": "bert",
            "hidden_size": 16,
            "intermediate_size": 16,
            "num_hidden_layers": 1,
            "num_attention_heads": 1,
        },
        "cls",
        512,
        "float32",
        _WORD_PIECES,
    ),
}


def save_embedder(folder: Path, name: str, tokenizer: str | None = None) -> Path:
    """With the files that sentence-transformers reads."""
    import torch
    import transformers
    from safetensors.torch import save_file

    shape = SHAPES[name]
    config = transformers.AutoConfig.for_model(**shape.config)
    torch.manual_seed(0)
    with torch.device("cuda" if torch.cuda.is_available() else "cpu"):
        model = transformers.AutoModel.from_config(config, dtype=getattr(torch, shape.dtype))
    model.save_pretrained(folder)
    del model
    torch.cuda.empty_cache()
    transformers.AutoTokenizer.from_pretrained(tokenizer or shape.tokenizer).save_pretrained(folder)
    size = config.hidden_size
    pooling = {"word_embedding_dimension": size, "pooling_mode": shape.pooling}
    modules: dict[str, dict[str, Any]] = {"Transformer": {}, "Pooling": pooling}
    if name == "hollow":
        modules["Dense"] = {"in_features": size, "out_features": 1024, "bias": False}
        (folder / "Dense").mkdir()
        save_file(
            {"linear.weight": torch.randn(1024, size) / 4}, folder / "Dense/model.safetensors"
        )
    modules["Normalize"], listed = {}, []
    for index, (kind, settings) in enumerate(modules.items()):
        path, module = kind if index else "", f"sentence_transformers.models.{kind}"
        listed.append({"idx": index, "name": str(index), "path": path, "type": module})
        (folder / path).mkdir(exist_ok=True)
        if settings:
            (folder / path / "config.json").write_text(json.dumps(settings))
    (folder / "modules.json").write_text(json.dumps(listed))
    (folder / "sentence_bert_config.json").write_text(json.dumps({"max_seq_length": shape.longest}))
    return folder
