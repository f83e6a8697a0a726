import json
import random
import subprocess
import sys
from functools import partial

import pytest
from safetensors.numpy import save_file
from transformers import AutoTokenizer, Qwen3_5Tokenizer

from model_specs.checkpoint.files import ModelFiles, Repository, model_folder
from protocol.errors import RowError, UsageError
from protocol.requests import Chat, Text
from tests.tokenization import styles
from tests.tokenization.replies import models
from tests.tokenization.rows import TOOLS, chat
from tokenization.tokenizer import Tokenizer

FRAGMENTS = [
    "x  1",
    " ",
    "  ",
    "\n",
    "\t",
    "\r\n",
    "\0",
    "12345",
    "IT'S",
    "the river",
    "one two",
    "café",
    "cafe\u0301",
    "日本語",
    "कि.",
    styles.MARKED_WORDS,
    "👩‍👩‍👧",
    "\u2028",
    "\xad",
    "<b>The",
    "{{ 7 * 7 }}",
    "<s>",
    "</s>",
    "<|im_end|>",
    "<|eot_id|>",
    "<|endoftext|>",
    "<think>",
    "<extra>",
]
GEMMA_3 = "{{ bos_token }}{% for m in messages %}{{ m.content | trim }}<eos>{% endfor %}"
LAYOUTS = {
    "llama 3": styles.llama_3,
    "llama 3 declared as llama 2": partial(styles.llama_3, tokenizer_class="LlamaTokenizerFast"),
    "llama 3 declared as gpt-2": partial(styles.llama_3, tokenizer_class="GPT2Tokenizer"),
    "a token only in the settings": partial(styles.llama_3, additional_special_tokens=["<extra>"]),
    "llama 2": styles.llama_2,
    "llama 2 legacy": partial(styles.llama_2, legacy=True),
    "llama 2 without a prefix space": partial(styles.llama_2, add_prefix_space=False),
    "llama 2 without a class": partial(styles.llama_2, tokenizer_class=None),
    "mistral": partial(styles.llama_2, family="mistral", legacy=False),
    "mixtral": partial(styles.llama_2, family="mixtral", legacy=False),
    "ministral": partial(styles.llama_2, family="ministral", legacy=False),
    "phi-3": partial(styles.llama_2, family="phi3", legacy=False),
    "a family that transformers does not know": partial(styles.llama_2, family="own"),
    "granite": partial(styles.qwen, family="granite", tokenizer_class="GPT2Tokenizer"),
    "qwen 3 moe without a class": partial(styles.qwen, family="qwen3_moe", tokenizer_class=None),
    "another class": partial(styles.llama_3, tokenizer_class="GPTNeoXTokenizerFast"),
    "split special tokens": partial(styles.llama_3, split_special_tokens=True),
    "only vocab.json and merges.txt": styles.vocab_and_merges,
    "only tokenizer.model": styles.sentencepiece_model,
    "gemma 3": partial(
        models.gemma, family="gemma3", tokenizer_class="GemmaTokenizer", chat_template=GEMMA_3
    ),
    "gemma 4": partial(models.gemma, tokenizer_class="GemmaTokenizer"),
    "gpt-oss": partial(models.harmony, chat_template=styles.LLAMA_2_TEMPLATE),
    "qwen 3": styles.qwen,
    "qwen 3.5 declared as qwen 2": partial(styles.qwen, family="qwen3_5"),
    "qwen 3.5": partial(styles.qwen_3_5, tokenizer_class="Qwen3_5Tokenizer"),
    "qwen 3.5 without a class": partial(
        styles.qwen_3_5, family="qwen3_5_text", tokenizer_class=None
    ),
    "qwen 3 with merges of marks": partial(styles.qwen_3_5, family="qwen3"),
    "qwen 3 vl without a class": partial(styles.qwen, family="qwen3_vl", tokenizer_class=None),
    "smolvlm": partial(styles.qwen, family="smolvlm", tokenizer_class="GPT2Tokenizer"),
    "qwen 3 without a class": partial(styles.qwen, tokenizer_class=None),
    "qwen 3 declared as generic": partial(styles.qwen, tokenizer_class="PreTrainedTokenizerFast"),
    "qwen 2 declared as llama": partial(
        styles.qwen, family="qwen2", tokenizer_class="LlamaTokenizer"
    ),
}


def history(arguments):
    call = {"id": "1", "type": "function", "function": {"name": "weather", "arguments": arguments}}
    return [
        {"role": "developer", "content": "Be brief."},
        {"role": "user", "content": " x  1 <b>é</b> {{ bos_token }} {% if %}"},
        {"role": "assistant", "content": "", "tool_calls": [call]},
        {"role": "tool", "content": "rain"},
    ]


def assert_same_as_transformers(folder):
    ours, theirs = Tokenizer(folder), AutoTokenizer.from_pretrained(folder)
    rng = random.Random(0)
    mixed = ["".join(rng.choices(FRAGMENTS, k=5)) for _ in range(200)]
    for text in ["", *FRAGMENTS, *mixed]:
        for special in (True, False):
            ids = theirs.encode(text, add_special_tokens=special)
            assert ours.encode(text, special) == ids, text
            assert ours.decode(ids) == theirs.decode(ids), text
    assert theirs.eos_token_id in ours.eos_ids

    arguments = {"z": "<Zürich>", "a": 1}
    sent = history(json.dumps(arguments))
    sent[2] |= {"content": None}
    sent[3] |= {"tool_calls": None}
    for tools, kwargs in [(None, {}), (TOOLS, {"enable_thinking": False})]:
        expected = theirs.apply_chat_template(
            history(arguments), tools=tools, add_generation_prompt=True, **kwargs
        )
        prompt = Chat(sent, tools, template_kwargs=kwargs)
        assert ours.encode_prompt(prompt, 0) == expected["input_ids"]
    for begun in ("The river", "The river is ", ""):
        messages = [{"role": "user", "content": "one"}, {"role": "assistant", "content": begun}]
        for ending in ("closed", "continued"):
            expected = theirs.apply_chat_template(
                messages, continue_final_message=ending == "continued"
            )
            assert ours.encode_prompt(Chat(messages, ending=ending), 0) == expected["input_ids"]


@pytest.mark.parametrize("layout", LAYOUTS)
def test_ids_and_text_equal_auto_tokenizers(layout, tmp_path):
    assert_same_as_transformers(LAYOUTS[layout](tmp_path))


@pytest.mark.weights
def test_a_published_tokenizer_equals_auto_tokenizer():
    assert_same_as_transformers(model_folder("HuggingFaceTB/SmolLM2-135M-Instruct"))


@pytest.mark.parametrize("family", ["qwen3_5", "qwen3_5_moe", "qwen3_5_moe_text"])
def test_qwen_3_5_keeps_marks_in_their_words_without_transformers(tmp_path, monkeypatch, family):
    """As published, it declares Qwen2's class, which transformers 5.17 would use."""
    folder = styles.qwen_3_5(tmp_path, family)
    monkeypatch.delattr("tokenization.auto_tokenizer.build")
    expected = Qwen3_5Tokenizer.from_pretrained(folder).encode(styles.MARKED_WORDS)
    assert len(expected) == 3
    assert Tokenizer(folder).encode(styles.MARKED_WORDS) == expected


def test_imports_neither_torch_nor_transformers():
    code = (
        "import sys, tokenization.answers, tokenization.grammars, tokenization.prompts;"
        "sys.exit('torch' in sys.modules or 'transformers' in sys.modules)"
    )
    subprocess.run([sys.executable, "-c", code], check=True)


@pytest.mark.parametrize("prompt", [chat(), Text("one"), Text("<|begin_of_text|>one")])
def test_exactly_one_bos(llama_3, prompt):
    (bos,) = llama_3.encode("")
    ids = llama_3.encode_prompt(prompt, 0)
    assert (ids[0], ids.count(bos)) == (bos, 1)


def test_a_text_may_go_without_bos(llama_3):
    assert (
        llama_3.encode_prompt(Text("one", add_special_tokens=False), 0)
        == (llama_3.encode("one")[1:])
    )


def test_a_message_that_the_template_drops_cannot_be_continued(tmp_path):
    tokenizer = Tokenizer(styles.qwen(tmp_path, chat_template="nothing"))
    with pytest.raises(RowError, match="does not print the final message"):
        tokenizer.render(chat(ending="continued"), 0)


def test_eos_ids_come_from_all_three_files(tmp_path):
    styles.llama_2(tmp_path)
    (tmp_path / "config.json").write_text('{"eos_token_id": 7, "vocab_size": 500}')
    (tmp_path / "generation_config.json").write_text('{"eos_token_id": [8, 9, 500]}')
    assert Tokenizer(tmp_path).eos_ids == {2, 7, 8, 9}


def test_a_multimodal_models_text_config_counts_too(tmp_path):
    styles.llama_2(tmp_path)
    (tmp_path / "config.json").write_text(
        '{"text_config": {"eos_token_id": 700, "vocab_size": 701}}'
    )
    assert Tokenizer(tmp_path).eos_ids == {2, 700}


def test_ids_that_the_tokenizer_lacks_decode_to_nothing(qwen):
    beyond = len(qwen.vocabulary.pieces)
    assert qwen.decode([beyond, *qwen.encode("one"), -1, 1 << 40]) == "one"


def test_named_templates_and_the_template_file(tmp_path):
    named = [{"name": "default", "template": "plain"}, {"name": "tool_use", "template": "armed"}]
    tokenizer = Tokenizer(styles.qwen(tmp_path, chat_template=named))
    assert [tokenizer.render(chat(tools=tools), 0) for tools in (None, TOOLS)] == ["plain", "armed"]
    (tmp_path / "chat_template.jinja").write_text("from the file")
    assert Tokenizer(tmp_path).render(chat(), 0) == "from the file"


def test_an_adapters_own_files_win_over_those_of_its_base(tmp_path):
    base, adapter = (Repository(name, tmp_path / name) for name in ("base", "adapter"))
    base.folder.mkdir()
    adapter.folder.mkdir()
    (styles.qwen(base.folder) / "chat_template.jinja").write_text("the base's")
    save_file({}, adapter.folder / "adapter_model.safetensors")
    files = ModelFiles(base, adapter)
    assert Tokenizer(files).render(chat(), 0) == "the base's"
    styles.qwen(adapter.folder, chat_template="<extra>", additional_special_tokens=["<extra>"])
    assert Tokenizer(files).encode_prompt(chat(), 0) == [
        len(Tokenizer(base.folder).vocabulary.pieces)
    ]


def test_a_template_prints_the_date_of_submission(tmp_path):
    tokenizer = Tokenizer(styles.qwen(tmp_path, chat_template="{{ strftime_now('%d %b %Y') }}"))
    assert tokenizer.render(chat(), 1_000_000_000) == "09 Sep 2001"


def test_a_users_text_is_never_a_template(qwen):
    assert "{{ 7 * 7 }}" in qwen.render(chat("{{ 7 * 7 }}"), 0)
    with pytest.raises(RowError, match="cannot set `chat_template`"):
        qwen.render(chat(template_kwargs={"chat_template": "{{ 7 * 7 }}"}), 0)


@pytest.mark.parametrize(
    ("template", "cause"),
    [
        (None, "no chat template"),
        ("{{ raise_exception('roles must alternate') }}", "roles must alternate"),
        ("{% if %}", "Expected an expression"),
        ("{{ messages[0].content + 1 }}", "concatenate"),
        ("{{ messages.__class__.__mro__ }}", "unsafe"),
        ("{{ messages.append(1) }}", "unsafe"),
    ],
)
def test_a_template_error_fails_only_chats(tmp_path, template, cause):
    tokenizer = Tokenizer(styles.qwen(tmp_path, chat_template=template))
    with pytest.raises(RowError, match=cause) as caught:
        tokenizer.encode_prompt(chat(), 0)
    assert caught.value.failure.param == "messages"
    assert tokenizer.encode_prompt(Text("one"), 0)


@pytest.mark.parametrize(
    ("prompt", "cause"),
    [
        (Text("a\ud83d"), "`prompt` holds the lone surrogate U\\+D83D"),
        (chat("\udc00"), "`messages` holds the lone surrogate"),
        (Chat(history('{"a": "\\ud800"}')), "lone surrogate"),
        (Chat([{"role": "user", "content": "a", "tool_calls": [1]}]), "needs a `function`"),
    ],
)
def test_bad_text_is_a_row_error(qwen, prompt, cause):
    with pytest.raises(RowError, match=cause):
        qwen.encode_prompt(prompt, 0)


@pytest.mark.parametrize("arguments", ["{not json", "[" * 100_000], ids=["malformed", "deep"])
def test_an_earlier_calls_arguments_stay_text_if_they_are_not_json(qwen, arguments):
    assert f'<tool_call>\n"{arguments}"\n</tool_call>' in qwen.render(Chat(history(arguments)), 0)


def test_an_unusable_tokenizer_is_a_usage_error(tmp_path):
    with pytest.raises(UsageError, match=r"no tokenizer\.json"):
        Tokenizer(tmp_path)
    (tmp_path / "tokenizer.json").write_text("version https://git-lfs.github.com/spec/v1")
    with pytest.raises(UsageError, match="git lfs pull"):
        Tokenizer(tmp_path)
    (tmp_path / "tokenizer.json").write_text('{"model": 3}')
    with pytest.raises(UsageError, match="cannot be loaded"):
        Tokenizer(tmp_path)
