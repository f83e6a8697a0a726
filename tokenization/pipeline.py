"""Loads the `tokenizers` pipeline that `AutoTokenizer` would use for a model.

That is not always the one in tokenizer.json. For five classes, transformers keeps only the file's
vocabulary, merges and post-processor, and builds the other steps itself. Those are
rebuilt here, as transformers takes seconds to import. Any other form is left to it.
"""

import json
from pathlib import Path
from typing import Any, NamedTuple

import tokenizers

from model_specs.checkpoint.files import read_json
from model_specs.families import FAMILIES
from protocol.errors import UsageError
from tokenization import auto_tokenizer

Json = dict[str, Any]

_QWEN_WORDS = {
    name: (
        r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?"
        rf"[{letters}]+|\p{{N}}| ?[^\s{letters}\p{{N}}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
    )
    for name, letters in [("Qwen2Tokenizer", r"\p{L}"), ("Qwen3_5Tokenizer", r"\p{L}\p{M}")]
}
_END = "<|endoftext|>"
# The classes that transformers rebuilds, and the tokens that each assumes unless told otherwise.
_REBUILT_CLASSES = {
    "BertTokenizer": {f"{x}_token": f"[{x.upper()}]" for x in ("unk", "sep", "pad", "cls", "mask")},
    "GPT2Tokenizer": {"unk_token": _END, "bos_token": _END, "eos_token": _END},
    "LlamaTokenizer": {"unk_token": "<unk>", "bos_token": "<s>", "eos_token": "</s>"},
    **{name: {"unk_token": _END, "eos_token": _END, "pad_token": _END} for name in _QWEN_WORDS},
}
_GENERIC_CLASSES = ("", "PreTrainedTokenizer", "TokenizersBackend")
# Whatever class they declare.
_GENERIC_FAMILIES = ("granite", "granitemoe", "ministral", "mistral", "mixtral", "smolvlm")
# The class of a tokenizer that declares none, by the start of its model's type.
_ASSUMED_CLASSES = {
    "bert": "BertTokenizer",
    "gemma3": "GemmaTokenizer",
    "qwen3_5": "Qwen3_5Tokenizer",
    "qwen3": "Qwen2Tokenizer",
}
# They declare Qwen2's class, which splits words at their combining marks. Their own does not.
# transformers 5.17 still takes the declared one.
_QWEN_3_5_FAMILIES = ("qwen3_5", "qwen3_5_moe", "qwen3_5_moe_text")
_UNUSUAL_SETTINGS = ("auto_map", "fix_mistral_regex", "split_special_tokens")
_MOST_IDS = 1 << 22
_TOKEN_FLAGS = ("single_word", "lstrip", "rstrip", "normalized", "special")


class Pipeline(NamedTuple):
    backend: tokenizers.Tokenizer
    decoder_steps: list[Json]
    named_tokens: dict[str, str]  # such as "bos_token": "<s>"


def load_pipeline(folder: Path, settings: Json, model_config: Json) -> Pipeline:
    """`settings` is the model's tokenizer_config.json, and `model_config` its config.json."""
    source = read_json(folder / "tokenizer.json")
    if "added_tokens_decoder" not in settings:
        settings = settings | read_json(folder / "special_tokens_map.json")
    try:
        _check_ids(source["model"]["vocab"] if source else read_json(folder / "vocab.json"))
        name = _class_name(source, settings, model_config)
        family = model_config.get("model_type")
        if source and _is_known(name, family, folder, settings):
            pipeline = _build(name, source, settings)
        else:
            backend, named = auto_tokenizer.build(folder, str(family))
            pipeline = Pipeline(backend, _steps(json.loads(backend.to_str())["decoder"]), named)
        pipeline.backend.encode("a b")  # some faults show only in use
    except (KeyboardInterrupt, SystemExit):
        raise
    except (
        BaseException
    ) as error:  # `tokenizers` raises plain Exception, and its panics are not one
        cause = f"it lacks {error}" if isinstance(error, KeyError) else error
        raise UsageError(f"the tokenizer in {folder} cannot be loaded: {cause}") from error
    return pipeline


def _build(name: str, source: Json, settings: Json) -> Pipeline:
    source = source | {"truncation": None, "padding": None}
    if name in _REBUILT_CLASSES:
        source |= _rebuilt_steps(name, source, settings)
    # `tokenizers` can abort on such merges.
    if source["model"].get("continuing_subword_prefix") and "merges" in source["model"]:
        raise ValueError("a continuing_subword_prefix is not supported")
    backend = tokenizers.Tokenizer.from_str(json.dumps(source))
    named_tokens = _add_tokens(backend, _REBUILT_CLASSES.get(name, {}) | settings)
    return Pipeline(backend, _steps(source.get("decoder")), named_tokens)


def _check_ids(vocabulary: object) -> None:
    """Tables have a place for every id up to the largest, so one stray id would take gigabytes."""
    ids = vocabulary.values() if isinstance(vocabulary, dict) else ()
    if (last := max(ids, default=0)) >= _MOST_IDS:
        raise ValueError(f"it has the id {last:,}, past the limit of {_MOST_IDS:,}")


def _is_known(name: str, family: object, folder: Path, settings: Json) -> bool:
    if family not in (None, "bert", *FAMILIES):  # transformers overrules the class of dozens
        return False
    if "added_tokens_decoder" not in settings and (folder / "added_tokens.json").exists():
        return False
    unusual = any(settings.get(key) for key in _UNUSUAL_SETTINGS)
    return not unusual and (name in _REBUILT_CLASSES or name in _GENERIC_CLASSES)


def _class_name(source: Json, settings: Json, model_config: Json) -> str:
    """The class that `AutoTokenizer` picks; empty where it takes tokenizer.json as it is."""
    family = model_config.get("model_type")
    declared: str = settings.get("tokenizer_class") or model_config.get("tokenizer_class") or ""
    declared = declared.removesuffix("Fast")
    if family == "qwen2":
        return "Qwen2Tokenizer"
    if not declared:
        return next((x for key, x in _ASSUMED_CLASSES.items() if str(family).startswith(key)), "")
    if family in _QWEN_3_5_FAMILIES:
        return "Qwen3_5Tokenizer"
    byte_level = any(step["type"] == "ByteLevel" for step in _steps(source.get("decoder")))
    if family in _GENERIC_FAMILIES or (declared == "LlamaTokenizer" and byte_level):
        return ""
    return declared


def _steps(decoder: Json | None) -> list[Json]:
    if decoder is None:
        return []
    if decoder["type"] == "Sequence":
        return [step for part in decoder["decoders"] for step in _steps(part)]
    return [decoder]


def _rebuilt_steps(name: str, source: Json, settings: Json) -> Json:
    if name == "BertTokenizer":
        return _bert_steps(source["model"]["vocab"], _REBUILT_CLASSES[name] | settings)
    model = {"type": "BPE", "vocab": source["model"]["vocab"], "merges": source["model"]["merges"]}
    prefix_space = settings.get("add_prefix_space")
    if name == "LlamaTokenizer":
        return _llama_steps(model, prefix_space is not False, bool(settings.get("legacy")))
    byte_level = {"type": "ByteLevel", "add_prefix_space": bool(prefix_space), "trim_offsets": True}
    steps = {"model": model, "normalizer": None, "pre_tokenizer": byte_level, "decoder": byte_level}
    if name == "GPT2Tokenizer":
        return steps
    words = {
        "type": "Split",
        "pattern": {"Regex": _QWEN_WORDS[name]},
        "behavior": "Isolated",
        "invert": False,
    }
    splitters = [words, byte_level | {"use_regex": False}]
    return steps | {
        "normalizer": {"type": "NFC"},
        "pre_tokenizer": {"type": "Sequence", "pretokenizers": splitters},
    }


def _bert_steps(vocabulary: dict[str, int], settings: Json) -> Json:
    """This class builds its post-processor too."""
    unknown, first, last = (
        _added_token(settings[f"{x}_token"]).content for x in ("unk", "cls", "sep")
    )
    pieces = {"continuing_subword_prefix": "##", "max_input_chars_per_word": 100}
    return {
        "model": {"type": "WordPiece", "vocab": vocabulary, "unk_token": unknown, **pieces},
        "normalizer": {
            "type": "BertNormalizer",
            "clean_text": True,
            "handle_chinese_chars": settings.get("tokenize_chinese_chars", True),
            "strip_accents": settings.get("strip_accents"),
            "lowercase": settings.get("do_lower_case", True),
        },
        "pre_tokenizer": {"type": "BertPreTokenizer"},
        "post_processor": {
            "type": "BertProcessing",
            "cls": [first, vocabulary[first]],
            "sep": [last, vocabulary[last]],
        },
        "decoder": {"type": "WordPiece", "prefix": "##", "cleanup": True},
    }


def _llama_steps(model: Json, prefix_space: bool, legacy: bool) -> Json:
    decoders: list[Json] = [
        {"type": "Replace", "pattern": {"String": "▁"}, "content": " "},
        {"type": "ByteFallback"},
        {"type": "Fuse"},
    ]
    scheme = "never"
    if prefix_space:
        scheme = "always" if legacy else "first"
        decoders.append({"type": "Strip", "content": " ", "start": 1, "stop": 0})
    return {
        "model": model | {"fuse_unk": True, "byte_fallback": True},
        "normalizer": None,
        "pre_tokenizer": {
            "type": "Metaspace",
            "replacement": "▁",
            "prepend_scheme": scheme,
            "split": False,
        },
        "decoder": {"type": "Sequence", "decoders": decoders},
    }


def _add_tokens(backend: tokenizers.Tokenizer, settings: Json) -> dict[str, str]:
    """Adds the tokens that only the settings know, and returns those that have a name."""
    listed = settings.get("added_tokens_decoder") or {}
    backend.add_tokens([_added_token(listed[key]) for key in sorted(listed, key=int)])

    named = {
        key: token
        for key, token in settings.items()
        if key.endswith("_token") and token and isinstance(token, str | dict)
    }
    extra = settings.get("extra_special_tokens") or settings.get("additional_special_tokens") or []
    if isinstance(extra, dict):
        named, extra = named | extra, []
    known = {token.content for token in backend.get_added_tokens_decoder().values()}
    special = [_added_token(token) for token in [*named.values(), *extra]]
    backend.add_special_tokens([token for token in special if token.content not in known])
    return {key: _added_token(token).content for key, token in named.items()}


def _added_token(token: str | Json) -> tokenizers.AddedToken:
    if isinstance(token, str):
        return tokenizers.AddedToken(token, special=True)
    flags = {flag: token[flag] for flag in _TOKEN_FLAGS if flag in token}
    return tokenizers.AddedToken(token["content"], **flags)
