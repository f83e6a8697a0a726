"""What is refused, by the description, the weights or the self-check, and what is fused."""

import re

import pytest
import torch
from safetensors.torch import load_file, save_file
from torch.overrides import TorchFunctionMode
from transformers.models.gpt2.modeling_gpt2 import GPT2MLP

from benchmarks.models.architectures import placement_of
from benchmarks.models.small_models import small_config
from model_runtime.kernels import REFERENCE, Kernels
from model_runtime.models.fallback import fusion
from model_runtime.models.fallback.describe import describe
from model_runtime.step.batch import Batch
from model_runtime.step.runner import Runner
from model_runtime.tensor_parallel import TensorParallel
from model_specs.load import load_spec
from protocol.config import Config
from protocol.errors import UsageError
from tests.model_runtime.fallback.models import change_config, save, settings_for


def runner_for(folder, **settings):
    config, placement = (
        Config(model=str(folder), **settings_for(folder, **settings)),
        placement_of(1),
    )
    return Runner(config, placement, TensorParallel(config, placement, 0, ""))


def load(folder, **settings):
    return runner_for(folder, **settings).model


@pytest.fixture
def gpt2(tmp_path):
    return save(tmp_path, "gpt2")


def described(folder, kind, max_model_len=None, **changes):
    small_config(kind, **changes).save_pretrained(folder)
    return describe(folder, max_model_len)


def test_rope_that_changes_with_the_length_runs_only_below_the_change(tmp_path):
    rope = {"rope_type": "longrope", "short_factor": [1.0] * 8, "long_factor": [4.0] * 8}
    settings = {"rope_parameters": rope, "original_max_position_embeddings": 32}
    for context in (None, 33):
        refusal = described(tmp_path, "phi3", context, **settings)
        assert refusal.endswith("the sequence's length; it can run with --max-model-len 32")
    assert described(tmp_path, "phi3", 32, **settings).context == 32


def test_windows_are_found_however_long_they_are(tmp_path):
    sizes = {"sliding_window": 4096, "max_position_embeddings": 131072}
    found = described(tmp_path, "cohere2", **sizes)
    assert [x.window for x in found.attentions] == [4096, 4096, 4096, None]
    assert not any(x.window for x in described(tmp_path, "cohere2", 4096, **sizes).attentions)


@pytest.mark.parametrize(
    ("kind", "changes", "words"),
    [
        ("bert", {"is_decoder": False}, "not causal"),
        ("falcon", {"alibi": True}, "ALiBi"),
        ("gpt2", {"max_model_len": 97}, "beyond its 96 tokens"),
        ("gpt2", {"n_head": 5}, "cannot build it.*divisible"),
    ],
)
def test_a_setting_can_rule_out_an_architecture_that_runs(tmp_path, kind, changes, words):
    assert re.search(words, described(tmp_path, kind, **changes))


@pytest.mark.parametrize(
    ("settings", "changes", "words"),
    [
        ({"model_code": "native"}, {}, "gpt2.*llama.*--model-code auto"),
        ({"quantization": "fp8"}, {}, "--quantization needs one of our own families"),
        ({"sparse_patterns": "patterns.json"}, {}, "sparse prefill needs"),
        ({}, {"quantization_config": {"quant_method": "awq"}}, "a quantised checkpoint needs"),
        ({}, {"model_type": "mine", "auto_map": {"AutoModel": "a.B"}}, "own code is never run"),
    ],
)
def test_what_needs_other_code_is_refused(tmp_path, settings, changes, words):
    small_config("gpt2").save_pretrained(tmp_path)
    change_config(tmp_path, **changes)
    with pytest.raises(UsageError, match=words):
        load_spec(Config(model=str(tmp_path), **settings))


def test_weights_must_be_those_that_the_config_describes(gpt2):
    path, name = gpt2 / "model.safetensors", "transformer.h.1.mlp.c_fc.bias"
    tensors = {key: x.clone() for key, x in load_file(path).items()}
    for changes, words in [
        (
            {"transformer.h.0.extra.weight": torch.ones(2)},
            r"hold transformer.h.0.extra.weight, for",
        ),
        ({name: None}, f"lack {name}"),
        ({name: torch.ones(3)}, r"c_fc.bias .* has the shape \(3,\), but .* \(80,\)"),
        ({name: torch.ones(80).to(torch.float8_e4m3fn)}, "stored as torch.float8"),
    ]:
        save_file({key: x for key, x in (tensors | changes).items() if x is not None}, path)
        with pytest.raises(UsageError, match=words):
            load(gpt2)
    path.unlink()  # as older versions saved it: pickled, with no prefix, and with their masks
    old = {key.removeprefix("transformer."): x for key, x in tensors.items()}
    torch.save(old | {"h.0.attn.masked_bias": torch.tensor(-1e4)}, gpt2 / "pytorch_model.bin")
    assert torch.equal(load(gpt2).pretrained.get_parameter(name), tensors[name])


def test_code_in_the_folder_is_never_run(gpt2):
    (gpt2 / "custom_generate").mkdir()
    for name in ("own.py", "custom_generate/generate.py"):
        (gpt2 / name).write_text(f"open({str(gpt2 / 'ran')!r}, 'w')")
    classes = {"AutoConfig": "own.Config", "AutoModelForCausalLM": "own.Model"}
    change_config(gpt2, auto_map=classes, attn_implementation="someone/kernel")
    model = load(gpt2)
    assert type(model.pretrained).__module__.startswith("transformers.models.")
    assert "never run" in model.spec.notes[0]
    assert not (gpt2 / "ran").exists()


def test_the_self_check_finds_a_faint_leak_between_tokens_in_bfloat16(gpt2, monkeypatch):
    assert load(gpt2, dtype="bfloat16").pretrained.lm_head.weight.dtype == torch.bfloat16
    forward = GPT2MLP.forward
    monkeypatch.setattr(GPT2MLP, "forward", lambda self, x: forward(self, x + x.cumsum(1) / 100))
    with pytest.raises(UsageError, match=r"its logits differ by .* mix tokens outside attention"):
        load(gpt2, dtype="bfloat16")


@pytest.mark.parametrize(
    ("kind", "settings", "expected"),
    [
        ("llama", {}, {"FusedAttention", "FusedMlp", "FusedNorm"}),
        ("llama", {"plugin": ("any:thing",)}, set()),
        ("olmo", {}, {"FusedMlp"}),  # its attention may clamp, and its norm is another
        ("ernie4_5", {}, {"FusedMlp", "FusedNorm"}),  # Llama's attention, but for the rotation
    ],
)
def test_only_modules_with_known_code_are_fused(tmp_path, kind, settings, expected):
    classes = {type(module) for module in load(save(tmp_path, kind), **settings).modules()}
    fused = {x.__name__ for x in classes if x.__module__ == fusion.__name__}
    assert fused - {"JoinedLinear"} == expected


class HostReads(TorchFunctionMode):
    """The calls that would wait for a GPU."""

    NAMES = "item tolist nonzero cpu tensor __bool__ __int__ __float__ __index__ __contains__"

    def __init__(self):
        super().__init__()
        self.seen = []

    def __torch_function__(self, function, types, args=(), kwargs=None):
        self.seen += [name for name in self.NAMES.split() if name == function.__name__]
        return function(*args, **kwargs or {})


@pytest.mark.parametrize(
    ("kind", "changes"),
    [
        ("llama", {"rope_parameters": {"rope_type": "dynamic", "factor": 2.0}}),
        ("gpt2", {"pad_token_id": 5}),
        ("granite_swa", {}),
    ],
)
def test_a_decode_step_reads_nothing_on_the_host(tmp_path, kind, changes):
    def unwatched(kernel):
        def call(*args, **kwargs):
            with torch._C.DisableTorchFunction():
                return kernel(*args, **kwargs)

        return call

    runner = runner_for(save(tmp_path, kind, **changes))
    runner.prepare()
    runner.model.use_kernels(Kernels(*map(unwatched, REFERENCE)))
    inputs = runner._inputs(Batch([7, 8], [1, 1], [bytes(4 * len(runner.pools))] * 2))
    with HostReads() as reads:
        logits = runner.model.logits(runner._hidden(inputs))
        logits.sum().item()
    assert reads.seen == ["item"]
