"""What a model is run for, and how it pools, from its files."""

import json
import shutil

import pytest
import torch
import transformers
from huggingface_hub import constants, hf_hub_download
from safetensors.torch import save_file

from model_specs.checkpoint.fingerprint import fingerprint
from model_specs.load import load_spec
from model_specs.pooling import LabelLogits
from protocol.config import Config
from protocol.errors import UsageError
from splitbatch._launch.placement import plan
from tests.hub import forget_commits
from tests.pooling_models import NORMALIZE, TEXTS, add_modules, pooling, save_encoder
from tokenization.tokenizer import Tokenizer

BERT = {
    "model_type": "bert",
    "architectures": ["BertModel"],
    "hidden_size": 64,
    "num_attention_heads": 4,
}
# The keys that matter of BAAI/bge-reranker-v2-m3's config.json.
BGE_RERANKER = {
    "architectures": ["XLMRobertaForSequenceClassification"],
    "model_type": "xlm-roberta",
    "hidden_size": 1024,
    "num_attention_heads": 16,
    "id2label": {"0": "LABEL_0"},
    "max_position_embeddings": 8194,
    "pad_token_id": 1,
    "type_vocab_size": 1,
}
QWEN = {
    "model_type": "qwen3",
    "architectures": ["Qwen3ForCausalLM"],
    "vocab_size": 100,
    "hidden_size": 64,
    "intermediate_size": 64,
    "num_hidden_layers": 1,
    "num_attention_heads": 4,
    "max_position_embeddings": 32768,
}
MPNET = {"model_type": "mpnet", "architectures": ["MPNetForMaskedLM"]}
DENSE = "Dense", {"in_features": 64, "out_features": 8}


def spec_of(folder, config, *modules, longest=None, **settings):
    folder.mkdir(exist_ok=True)
    (folder / "config.json").write_text(json.dumps(config))
    (folder / "tokenizer.json").write_text(json.dumps({"model": {"vocab": {"no": 3, "yes": 7}}}))
    if modules:
        add_modules(folder, *modules, longest=longest)
    return load_spec(Config(model=str(folder), **settings))


def test_the_files_decide_the_task_unless_a_setting_does(tmp_path):
    assert spec_of(tmp_path / "chat", QWEN).tasks == ("generate",)
    assert spec_of(tmp_path / "chat", QWEN, task="embed").pooling.activation
    embedder = spec_of(tmp_path / "embedder", QWEN, pooling("lasttoken"), NORMALIZE)
    assert (embedder.tasks, embedder.context) == (("embed",), 32768)
    assert spec_of(tmp_path / "embedder", QWEN, task="generate").tasks == ("generate",)
    reranker = spec_of(tmp_path / "Qwen3-Reranker-4B", QWEN)
    assert (reranker.tasks, reranker.pooling.steps) == (("generate", "score"), (LabelLogits(7, 3),))
    assert "as Qwen3-Reranker does" in reranker.notes[0]
    assert spec_of(tmp_path / "Qwen3-Reranker-4B", QWEN, task="score").tasks == ("score",)
    cross = spec_of(tmp_path / "cross", BGE_RERANKER)
    assert (cross.tasks, cross.context, cross.pooling.activation) == (("score",), 8192, True)
    bare = spec_of(tmp_path / "bare", BERT | {"architectures": ["BertForMaskedLM"]})
    assert (bare.pooling.modes, bare.pooling.activation) == (("mean",), False)
    assert "no sentence-transformers files" in bare.notes[0]


def test_older_switches_and_the_longest_input(tmp_path):
    switches = {"pooling_mode_mean_tokens": True, "pooling_mode_cls_token": True}
    spec = spec_of(tmp_path, BERT, ("Pooling", switches), longest=256)
    assert (spec.pooling.modes, spec.pooling.size, spec.context) == (("cls", "mean"), 128, 256)
    assert spec_of(tmp_path, BERT, max_model_len=512).context == 512


@pytest.mark.parametrize(
    ("config", "modules", "settings", "words"),
    [
        (BERT, [], {"task": "generate"}, "cannot generate"),
        (BERT, [], {"task": "score"}, "made to embed"),
        (BERT, [], {"max_model_len": 513}, "beyond the model's 512"),
        (BERT | {"position_embedding_type": "alibi"}, [], {}, "has alibi positions"),
        (BERT | {"hidden_act": "swish"}, [], {}, "has the activation swish"),
        (BERT | {"architectures": ["BertForTokenClassification"]}, [], {}, "one score"),
        (BGE_RERANKER | {"id2label": {"0": "a", "1": "b"}}, [], {}, "one score"),
        (BERT, [pooling("median")], {}, "median"),
        (BERT, [pooling("mean"), ("LSTM", None)], {}, "module 2 is a sentence_transformers"),
        (BERT, [DENSE], {}, "module 1"),
        (BERT, [pooling("mean", "max"), DENSE], {}, "takes 64 values, and would get 128"),
        (BERT, [("Pooling", None)], {}, "lacks 1_Pooling/config.json"),
        (MPNET, [pooling("mean")], {}, "need our own code"),
        (QWEN | {"auto_map": {"AutoModel": "a.B"}}, [pooling("mean")], {}, "--model-code native"),
        (QWEN | {"architectures": ["Qwen3BidirectionalModel"]}, [pooling("mean")], {}, "run here"),
        (QWEN, [("LogitScore", {"true_token_id": 100})], {}, "no logits"),
        (
            QWEN | {"is_causal": False},
            [pooling("mean")],
            {},
            "is_causal.*embed only if it is a BERT",
        ),
    ],
)
def test_a_model_that_would_run_wrongly_is_refused(tmp_path, config, modules, settings, words):
    with pytest.raises(UsageError, match=words):
        spec_of(tmp_path, config, *modules, **settings)


@pytest.mark.parametrize(
    ("options", "result"),
    [
        ({"tokenizer_args": {"padding_side": "left"}, "model_args": {"dtype": "half"}}, 256),
        ({"processor_kwargs": {"model_max_length": 99}}, 99),
        ({"processing_kwargs": {"text": {"max_length": 77}, "image": {"size": 1}}}, 77),
        ({"tokenizer_args": {"add_eos_token": True}}, "add_eos_token"),
        ({"config_kwargs": {"is_causal": False}}, "is_causal"),
        ({"processing_kwargs": {"text": {"add_special_tokens": False}}}, "add_special_tokens"),
    ],
)
def test_options_for_transformers_are_followed_or_refused(tmp_path, options, result):
    spec_of(tmp_path, BERT, pooling("mean"))
    settings = json.dumps({"max_seq_length": 256} | options)
    (tmp_path / "sentence_bert_config.json").write_text(settings)
    if isinstance(result, int):
        assert spec_of(tmp_path, BERT).context == result
    else:
        with pytest.raises(UsageError, match=f"the option {result}"):
            spec_of(tmp_path, BERT)


def test_the_longest_input_is_read_from_a_file_that_is_named_after_its_family(tmp_path):
    spec_of(tmp_path, BERT, pooling("mean"))
    (tmp_path / "sentence_bert_config.json").unlink(missing_ok=True)
    (tmp_path / "sentence_xlm-roberta_config.json").write_text('{"max_seq_length": 128}')
    assert spec_of(tmp_path, BERT).context == 128
    (tmp_path / "sentence_bert_config.json").write_text('{"max_seq_length": 64}')
    assert spec_of(tmp_path, BERT).context == 64


def test_a_cross_encoder_with_several_labels_is_not_taken_for_an_embedder(tmp_path):
    add_modules(tmp_path, model_type="CrossEncoder")
    with pytest.raises(UsageError, match="several labels"):
        spec_of(tmp_path, BGE_RERANKER | {"id2label": {"0": "a", "1": "b", "2": "c"}})


def test_an_adapters_own_modules_are_not_passed_over(tmp_path):
    base, adapter = tmp_path / "base", tmp_path / "adapter"
    adapter.mkdir()
    (adapter / "adapter_config.json").write_text(json.dumps({"peft_type": "LORA"}))
    save_file({"unread": torch.zeros(1)}, adapter / "adapter_model.safetensors")
    add_modules(adapter, pooling("max"))
    assert spec_of(base, QWEN, pooling("max"), adapter=str(adapter)).pooling.modes == ("max",)
    # A dense layer has weights of its own, even if the base has one of the same shape.
    for own, bases in [([pooling("mean")], []), ([pooling("mean"), DENSE],) * 2]:
        add_modules(adapter, *own)
        with pytest.raises(UsageError, match="modules or prompts of its own"):
            spec_of(base, QWEN, *bases, adapter=str(adapter))


@pytest.mark.parametrize(("modules", "mode"), [([pooling("cls")], "cls"), ([], "mean")])
def test_offline_a_file_that_was_never_fetched_does_not_count_as_absent(
    hub, tmp_path, monkeypatch, modules, mode
):
    spec_of(tmp_path / "m", BERT, *modules)
    hub.push("org/embedder", tmp_path / "m")

    def modes(offline):
        forget_commits()
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", offline)
        return load_spec(Config(model="org/embedder")).pooling.modes

    for name in ("config.json", "tokenizer.json"):  # as transformers fetches them
        hf_hub_download("org/embedder", name)
    with pytest.raises(UsageError, match="`hf download org/embedder`"):
        modes(offline=True)
    assert modes(offline=False) == modes(offline=True) == (mode,)


def test_the_fingerprint_covers_the_modules(tmp_path):
    config, seen = Config(model=str(tmp_path / "m"), weights="random", home=str(tmp_path)), set()
    for modules in [[pooling("mean")], [pooling("cls")], [pooling("cls"), DENSE]]:
        spec_of(tmp_path / "m", BERT, *modules)
        seen.add(fingerprint(config))
    (tmp_path / "m/2_Dense/model.safetensors").write_bytes(b"other weights")
    assert len(seen | {fingerprint(config)}) == 4


def test_every_device_prefills_for_a_model_that_does_not_generate():
    def groups(**settings):
        placements = plan(Config(**settings), [f"cuda:{n}" for n in range(4)], 8, generates=False)
        return [(each.role, each.tp) for each in placements]

    assert groups() == groups(decode=1) == [("prefill", 1)] * 4
    assert groups(tp=2) == [("prefill", 2)] * 2
    assert groups(prefill=1, prefill_tp=2, decode=2) == [("prefill", 2)]


def test_berts_tokenizer_follows_its_settings_as_in_transformers(tmp_path):
    folder = save_encoder(tmp_path / "bert")
    for number, changes in enumerate([{}, {"do_lower_case": False}, {"strip_accents": False}]):
        own = shutil.copytree(folder, tmp_path / str(number)) / "tokenizer_config.json"
        own.write_text(json.dumps(json.loads(own.read_text()) | changes))
        expected = transformers.AutoTokenizer.from_pretrained(own.parent)(TEXTS).input_ids
        assert list(map(Tokenizer(own.parent).encode, TEXTS)) == expected
