"""Small tokenizers laid out as each model family publishes its own."""

import json

from sentencepiece import SentencePieceTrainer
from tokenizers import (
    AddedToken,
    Regex,
    Tokenizer,
    decoders,
    models,
    normalizers,
    pre_tokenizers,
    processors,
    trainers,
)
from transformers.models.qwen3_5.tokenization_qwen3_5 import PRETOKENIZE_REGEX

CORPUS = [
    "one two three, the river runs through the valley; it's 12345 metres long.\n\nThe end\n\n",
    '{"name": "weather", "arguments": {"city": "Paris", "days": 12}, "parameters": [true, null]}',
    "x  1   indented\n    code café 日本語 <b>The tag</b>\n\n",
]
MARKED_WORDS = "हिन्दी विकिपीडिया สวัสดีครับ"
LLAMA_3_WORDS = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}"
    r"| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
LLAMA_3_TEMPLATE = """{{ bos_token }}
{%- for tool in tools or [] %}{{ tool | tojson(indent=2) }}{% endfor %}
{% for m in messages %}
    {% if m.role == 'developer' %}{% continue %}{% endif %}
<|start_header_id|>{{ 'ipython' if m.role == 'tool' else m.role }}<|end_header_id|>
    {% if 'tool_calls' in m %}
{"parameters": {{ m.tool_calls[0].function.arguments | tojson }}}
    {% else %}{{ m.content | trim }}{% endif %}<|eot_id|>
{% endfor %}
{% if add_generation_prompt %}<|start_header_id|>assistant<|end_header_id|>{% endif %}
"""
LLAMA_2_TEMPLATE = (
    "{% for m in messages %}{% if m.role == 'user' %}{{ bos_token }}[INST] {{ m.content }} [/INST]"
    "{% else %}{% generation %} {{ m.content }}{{ eos_token }}{% endgeneration %}{% endif %}"
    "{% endfor %}"
)
QWEN_TEMPLATE = """{% if tools %}<tools>{{ tools | tojson }}</tools>{% endif %}
{% for m in messages %}<|im_start|>{{ m.role }}
{{ m.content }}{% for call in m.tool_calls %}<tool_call>
{{ call.function.arguments | tojson }}
</tool_call>{% endfor %}<|im_end|>
{% endfor %}<|im_start|>assistant
{% if enable_thinking is false %}<think>

</think>

{% elif open_thought %}<think>
{% endif %}"""


def byte_level(words=LLAMA_3_WORDS, corpus=CORPUS, size=400):
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence(
        [
            pre_tokenizers.Split(Regex(words), "isolated"),
            pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False),
        ]
    )
    tokenizer.decoder = decoders.ByteLevel()
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(vocab_size=size, initial_alphabet=alphabet, show_progress=False)
    tokenizer.train_from_iterator(corpus, trainer)
    return tokenizer


def sentencepiece():
    trained = Tokenizer(models.BPE())
    trained.pre_tokenizer = pre_tokenizers.Metaspace()
    trained.train_from_iterator(CORPUS, trainers.BpeTrainer(vocab_size=150, show_progress=False))
    model = json.loads(trained.to_str())["model"]
    special = ["<unk>", "<s>", "</s>"]
    pieces = [*special, *(f"<0x{byte:02X}>" for byte in range(256)), *model["vocab"]]
    vocab = {piece: index for index, piece in enumerate(pieces)}
    merges = [tuple(merge) for merge in model["merges"]]
    tokenizer = Tokenizer(
        models.BPE(vocab, merges, unk_token="<unk>", fuse_unk=True, byte_fallback=True)
    )
    tokenizer.normalizer = normalizers.Sequence(
        [normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")]
    )
    tokenizer.decoder = decoders.Sequence(
        [
            decoders.Replace("▁", " "),
            decoders.ByteFallback(),
            decoders.Fuse(),
            decoders.Strip(" ", left=1),
        ]
    )
    tokenizer.add_special_tokens(special)
    return tokenizer


def add_bos(tokenizer, bos):
    tokenizer.post_processor = processors.TemplateProcessing(
        single=f"{bos} $A", special_tokens=[(bos, tokenizer.token_to_id(bos))]
    )


def save(folder, tokenizer, family, settings):
    """The model's vocabulary is 40 larger than the tokenizer's, and a None leaves a key out."""
    tokenizer.enable_truncation(5)
    pad_id, pad = min(tokenizer.get_added_tokens_decoder().items())
    tokenizer.enable_padding(length=64, pad_id=pad_id, pad_token=pad.content)
    tokenizer.save(str(folder / "tokenizer.json"))
    config = {"model_type": family, "vocab_size": tokenizer.get_vocab_size() + 40}
    (folder / "config.json").write_text(json.dumps(config))
    settings = {key: value for key, value in settings.items() if value is not None}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    return folder


def llama_3(folder, family="llama", **settings):
    tokenizer = byte_level()
    names = ["begin_of_text", "end_of_text", "start_header_id", "end_header_id", "eot_id"]
    tokenizer.add_special_tokens([f"<|{name}|>" for name in [*names, "python_tag"]])
    add_bos(tokenizer, "<|begin_of_text|>")
    eos_ids = [tokenizer.token_to_id(token) for token in ("<|end_of_text|>", "<|eot_id|>")]
    (folder / "generation_config.json").write_text(json.dumps({"eos_token_id": eos_ids}))
    defaults = {
        "tokenizer_class": "PreTrainedTokenizerFast",
        "bos_token": "<|begin_of_text|>",
        "eos_token": "<|eot_id|>",
        "chat_template": LLAMA_3_TEMPLATE,
    }
    return save(folder, tokenizer, family, defaults | settings)


def llama_2(folder, family="llama", **settings):
    tokenizer = sentencepiece()
    add_bos(tokenizer, "<s>")
    defaults = {
        "tokenizer_class": "LlamaTokenizer",
        "add_bos_token": True,
        "bos_token": {"__type": "AddedToken", "content": "<s>", "normalized": False},
        "eos_token": "</s>",
        "chat_template": LLAMA_2_TEMPLATE,
    }
    return save(folder, tokenizer, family, defaults | settings)


def qwen(folder, family="qwen3", tokenizer=None, **settings):
    tokenizer = tokenizer or byte_level()
    tokenizer.add_special_tokens(["<|endoftext|>", "<|im_start|>", "<|im_end|>"])
    markers = ["<tool_call>", "</tool_call>", "<think>", "</think>"]
    tokenizer.add_tokens([AddedToken(marker, normalized=False) for marker in markers])
    defaults = {
        "tokenizer_class": "Qwen2Tokenizer",
        "eos_token": "<|im_end|>",
        "chat_template": QWEN_TEMPLATE,
    }
    return save(folder, tokenizer, family, defaults | settings)


def qwen_3_5(folder, family="qwen3_5", **settings):
    """Its merges join letters to their combining marks, where Qwen2's class splits a word."""
    tokenizer = byte_level(PRETOKENIZE_REGEX, [*CORPUS, MARKED_WORDS], 500)
    return qwen(folder, family, tokenizer, **settings)


def vocab_and_merges(folder):
    tokenizer = Tokenizer.from_file(str(qwen(folder) / "tokenizer.json"))
    tokenizer.model.save(str(folder))
    added = {token.content: index for index, token in tokenizer.get_added_tokens_decoder().items()}
    (folder / "added_tokens.json").write_text(json.dumps(added))
    (folder / "tokenizer.json").unlink()
    return folder


def sentencepiece_model(folder):
    (llama_2(folder) / "tokenizer.json").unlink()
    with (folder / "tokenizer.model").open("wb") as file:
        SentencePieceTrainer.train(
            sentence_iterator=iter(CORPUS),
            model_writer=file,
            model_type="bpe",
            vocab_size=350,
            byte_fallback=True,
            normalization_rule_name="identity",
            minloglevel=2,
        )
    return folder
