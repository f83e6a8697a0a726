"""A small tokenizer for each reply format, with the family's special tokens, and a short template
that makes the same demands as the published one."""

import json
import re

from tokenizers import decoders, normalizers

from tests.tokenization import styles

HARMONY = """<|start|>system<|message|>Reasoning: {{ reasoning_effort or 'medium' }}
{%- if messages[0].role == 'system' %} {{ messages[0].content }}{% endif %}
{%- for tool in tools or [] %}{{ ' // ' + tool.function.description }}
{%- for p in ((tool.function.parameters or {}).properties or {}).values() if p.default is defined %}
{{- ' default: ' + (p.default if p.enum or p.oneOf else p.default | tojson) }}
{%- endfor %}{% endfor %}<|end|>
{%- for m in messages if m.role != 'system' %}<|start|>{{ m.role }}
{%- if 'tool_calls' in m %}
{%- if m.content and m.thinking %}{{ raise_exception('both content and thinking') }}{% endif %}
{%- if m.content or m.thinking -%}
<|channel|>analysis<|message|>{{ m.content or m.thinking }}<|end|><|start|>assistant
{%- endif %} to=functions.{{ m.tool_calls[0].function.name }}<|channel|>commentary json<|message|>
{{- m.tool_calls[0].function.arguments | tojson }}<|call|>
{%- else %}{{ '<|channel|>final' if m.role == 'assistant' }}<|message|>{{ m.content }}<|end|>
{%- endif %}{% endfor %}{{ '<|start|>assistant' if add_generation_prompt }}"""
GEMMA_4 = """{% macro show(v) %}{% if v is string %}<|"|>{{ v }}<|"|>{% elif v is mapping %}{
{%- for key, item in v | dictsort %}{{ key }}:{{ show(item) }}{{ ',' if not loop.last }}
{%- endfor %}}{% elif v is sequence %}[{% for item in v %}{{ show(item) }}{{ ',' if not loop.last }}
{%- endfor %}]{% else %}{{ v | tojson }}{% endif %}{% endmacro %}
{{- bos_token }}{% for m in messages %}<|turn>{{ 'model' if m.role == 'assistant' else m.role }}
{{ m.content }}{% for call in m.tool_calls -%}
<|tool_call>call:{{ call.function.name }}{{ show(call.function.arguments) }}<tool_call|>
{%- endfor %}{{ '<|tool_response>' if m.tool_calls else '<turn|>\n' }}{% endfor %}
{%- if add_generation_prompt %}<|turn>model
{{ '<|channel>thought\n' if open_thought or enable_thinking is false }}
{{- '<channel|>' if enable_thinking is false }}{% endif %}"""
QWEN_XML = """{% for m in messages %}<|im_start|>{{ m.role }}
{{ m.content }}{% for call in m.tool_calls %}{{ '\n' if not loop.first }}<tool_call>
<function={{ call.function.name }}>
{% for key, v in call.function.arguments.items() %}<parameter={{ key }}>
{{ v | tojson if v is mapping or (v is sequence and v is not string) else v }}
</parameter>
{% endfor %}</function>
</tool_call>{% endfor %}<|im_end|>
{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant
{{ '<think>\n' if open_thought }}{% endif %}"""
_MISTRAL = """{{ bos_token }}{% for m in messages %}
{%- for id in m.tool_calls | map(attribute='id') | list + [m.tool_call_id or 'x' * 9] %}
{%- if id | length != 9 %}{{ raise_exception('an id has 9 characters') }}{% endif %}{% endfor %}
{%- if m.role == 'assistant' %}{{ m.content }}CALLS{{ eos_token }}
{%- else %}[INST]{{ m.tool_call_id }}{{ m.content }}[/INST]{% endif %}{% endfor %}"""
MISTRAL = _MISTRAL.replace(
    "CALLS",
    "{% for call in m.tool_calls %}[TOOL_CALLS]{{ call.function.name }}[CALL_ID]{{ call.id }}"
    "[ARGS]{{ call.function.arguments | tojson }}{% endfor %}",
)
MISTRAL_JSON = _MISTRAL.replace(
    "CALLS",
    "{% if m.tool_calls %}[TOOL_CALLS]"
    "{{ m.tool_calls | map(attribute='function') | list | tojson }}{% endif %}",
)
_LLAMA = """{{ bos_token }}{% for m in messages %}<|start_header_id|>
{{- 'ipython' if m.role == 'tool' else m.role }}<|end_header_id|>{{ m.content }}CALLS<|eot_id|>
{%- endfor %}{{ '<|start_header_id|>assistant<|end_header_id|>' if add_generation_prompt }}"""
LLAMA = _LLAMA.replace(
    "CALLS",
    "{% for call in m.tool_calls %}{{ raise_exception('single tool-calls') if not loop.first }}"
    "{{ {'name': call.function.name, 'parameters': call.function.arguments} | tojson }}"
    "{% endfor %}",
)
PYTHONIC = _LLAMA.replace(
    "CALLS",
    "{% for call in m.tool_calls %}{{ '[' if loop.first }}{{ call.function.name }}("
    "{% for key, v in call.function.arguments.items() %}{{ key }}={{ '%r' % (v,) }}, {% endfor %}"
    "){{ ']' if loop.last else ', ' }}{% endfor %}",
)


def _byte_level(folder, family, special, template, **settings):
    tokenizer = styles.byte_level()
    tokenizer.add_special_tokens(special.split())
    generic = {"tokenizer_class": "PreTrainedTokenizerFast", "chat_template": template}
    return styles.save(folder, tokenizer, family, generic | settings)


def harmony(folder, **settings):
    """Its settings do not say that <|call|> ends a reply."""
    names = "startoftext endoftext return constrain channel start end message call"
    special = re.sub(r"\w+", r"<|\g<0>|>", names)
    return _byte_level(folder, "gpt_oss", special, HARMONY, eos_token="<|return|>", **settings)


def gemma(folder, family="gemma4", quote='<|"|>', **settings):
    """As a multimodal checkpoint. Its tokenizer puts no space before a text."""
    tokenizer = styles.sentencepiece()
    tokenizer.normalizer = normalizers.Replace(" ", "▁")
    tokenizer.decoder = decoders.Sequence(
        [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()]
    )
    pairs = [f"<|{name}> <{name}|>" for name in ("turn", "channel", "tool_call", "tool_response")]
    tokenizer.add_special_tokens(f"<pad> <eos> <bos> <mask> {quote} {' '.join(pairs)}".split())
    styles.add_bos(tokenizer, "<bos>")
    defaults = {"bos_token": "<bos>", "eos_token": "<eos>", "chat_template": GEMMA_4}
    styles.save(folder, tokenizer, family, defaults | settings)
    text_config = {"vocab_size": tokenizer.get_vocab_size()}
    (folder / "config.json").write_text(
        json.dumps({"model_type": family, "text_config": text_config})
    )
    return folder


def mistral(folder, template=MISTRAL):
    special = "<s> </s> [INST] [/INST] [TOOL_CALLS] [ARGS] [CALL_ID] [THINK] [/THINK]"
    return _byte_level(folder, "mistral", special, template, bos_token="<s>", eos_token="</s>")


STYLES = {
    "harmony": harmony,
    "gemma4": gemma,
    "qwen-xml": lambda folder: styles.qwen(folder, chat_template=QWEN_XML),
    "mistral": mistral,
    "mistral-json": lambda folder: mistral(folder, MISTRAL_JSON),
    "pythonic": lambda folder: styles.llama_3(folder, chat_template=PYTHONIC),
    "llama": lambda folder: styles.llama_3(folder, chat_template=LLAMA),
}


def tool(name, required=None, /, **properties):
    required = list(properties) if required is None else required
    parameters = {"type": "object", "properties": properties, "required": required}
    return {"type": "function", "function": {"name": name, "parameters": parameters}}


def calls_of(choice):
    return [(call.name, json.loads(call.arguments)) for call in choice.tool_calls]
