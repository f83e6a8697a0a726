"""Feeds damaged configs, or damaged tokenizer files, to their readers.

python -m tests.model_specs.fuzz config --seconds 600
python -m tests.model_specs.fuzz pooling --seconds 600
python -m tests.model_specs.fuzz vision --seconds 600
python -m tests.model_specs.fuzz tokenizer --seconds 600
"""

import argparse
import copy
import json
import math
import random
import shutil
import tempfile
import time
from collections import Counter
from contextlib import suppress
from pathlib import Path

import msgspec

from model_specs.checkpoint.files import ModelFiles, Repository
from model_specs.checkpoint.fingerprint import fingerprint
from model_specs.checkpoint.generation import sampling_warnings
from model_specs.checkpoint.lora import read_lora
from model_specs.families import FAMILIES
from model_specs.load import load_spec
from model_specs.spec import DeltaNetSpec
from model_specs.vision import load_vision
from model_specs.vision.memory import image_budget
from protocol.config import Config
from protocol.errors import RowError, UsageError
from protocol.requests import Chat, Constraint, Image, Request, Sampling, Text
from tests.model_specs import task_files
from tests.tokenization import styles
from tokenization.grammars import Grammars
from tokenization.tokenizer import Tokenizer

VALUES = [
    *(None, True, False, 0, 1, -1, 3, 4096, 2**31 - 1, 2**32 - 1, 10**30, 10**400),
    *(0.5, -0.5, 1e308, 1e-320, math.inf, -math.inf, math.nan),
    *("", "a", "7", "nan", "re:(", "*[", "\ud800", "\0", "{% if", "<s>", "yarn", "Sequence"),
    *([], [[]], [None], [1, 2], ["a"], [{}], {}, {"": {}}, {"type": "Sequence"}, {"content": 1}),
]
ROPES = [
    {"rope_type": "linear", "factor": 2.0},
    {"type": "yarn", "factor": 4.0, "original_max_position_embeddings": 64, "mscale": 1.0}
    | {"mscale_all_dim": 1.0, "beta_fast": 32, "attention_factor": None, "rope_theta": 1e4},
    {"rope_type": "llama3", "factor": 8.0, "original_max_position_embeddings": 64}
    | {"low_freq_factor": 1.0, "high_freq_factor": 4.0},
]
BLOCKS = {"type": "float", "num_bits": 8, "strategy": "block", "block_structure": [128, 128]}
SCHEMES = [
    None,
    {"quant_method": "fp8", "weight_block_size": [128, 128], "ignored_layers": ["lm_head"]},
    {"quant_method": "modelopt", "quant_algo": "FP8", "exclude_modules": ["*.gate"]},
    {
        "quant_method": "compressed-tensors",
        "config_groups": {"a": {"targets": ["Linear"], "weights": BLOCKS, "input_activations": {}}},
        "ignore": ["re:.*gate$"],
        "sparsity_config": {"format": "dense"},
    },
]
SIZES = {"vocab_size": 99, "hidden_size": 64, "intermediate_size": 80, "num_hidden_layers": 2}
LORA = {"peft_type": "LORA", "r": 4, "lora_alpha": 8, "use_rslora": True, "task_type": None}
LORA |= {"rank_pattern": {"q": 2}, "alpha_pattern": {"q": 2}, "init_lora_weights": True}
LORA |= {"base_model_name_or_path": "."}
SAMPLING = {"do_sample": True, "temperature": 0.6, "top_k": 20, "max_new_tokens": 9, "num_beams": 1}


def mutate(value, rng):
    """Replaces, removes or renames one part, at any depth."""
    if not (isinstance(value, dict | list) and value) or rng.random() < 0.03:
        return copy.deepcopy(rng.choice(VALUES))
    key, chance = (
        rng.choice(list(value) if isinstance(value, dict) else range(len(value))),
        rng.random(),
    )
    if chance < 0.12:
        del value[key]
    elif chance < 0.18 and isinstance(value, dict):
        value[str(rng.choice(VALUES))] = value.pop(key)
    else:
        value[key] = copy.deepcopy(rng.choice(VALUES)) if chance < 0.3 else mutate(value[key], rng)
    return value


def write_damaged(folder, files, rng):
    """`files` has the text of each. The first is damaged the most often."""
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir()
    victim = rng.choice([*files, *[next(iter(files))] * 3])
    for name, data in files.items():
        if name == victim and name.endswith(".json") and rng.random() < 0.9:
            content = json.loads(data)
            for _ in range(rng.choice([1, 1, 2, 4])):
                content = mutate(content, rng)
            data = json.dumps(content).encode()
        elif name == victim:
            at = rng.randrange(len(data))
            data = data[:at] + rng.choice([b"", b"[" * 10**5, rng.randbytes(1) + data[at + 1 :]])
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_bytes(data)


def as_json(files):
    return {name: json.dumps(content).encode() for name, content in files.items()}


def check_config(seed, folder):
    rng = random.Random(seed)
    kind = rng.choice(list(FAMILIES))
    fields = msgspec.structs.fields(FAMILIES[kind])
    source = {field.name: field.default for field in fields} | SIZES
    source |= {"model_type": kind, "architectures": ["LlamaForCausalLM"], "num_attention_heads": 8}
    source[rng.choice(["rope_scaling", "rope_parameters"])] = rng.choice(ROPES)
    source |= {"quantization_config": rng.choice(SCHEMES), "use_sliding_window": rng.random() < 0.5}
    files = {"config.json": source, "generation_config.json": SAMPLING, "lora.json": LORA}
    write_damaged(folder, as_json(files), rng)
    config = Config(model=str(folder), generation_config=rng.choice(["ignore", "model"]))
    spec = load_spec(config)
    assert spec.context > 0 and spec.sparsity >= 1
    numbers, mixers = [spec.multipliers.logits], {layer.mixer for layer in spec.layer_specs}
    for rope in (mixer.rope for mixer in mixers if not isinstance(mixer, DeltaNetSpec)):
        numbers += rope.theta, getattr(rope.scaling, "amplitude", 1)
        numbers += msgspec.structs.astuple(rope.scaling) if rope.scaling else ()
    assert all(x is None or math.isfinite(x) for x in numbers), numbers
    sampling_warnings(config)
    (folder / "lora.json").rename(folder / "adapter_config.json")
    assert math.isfinite(
        read_lora(ModelFiles(*[Repository("adapter", folder)] * 2)).scale("layers.0.q")
    )


def check_pooling(seed, folder):
    """Encoders' configs, and sentence-transformers' files."""
    rng = random.Random(seed)
    files = {
        "config.json": rng.choice(task_files.POOLING_CONFIGS),
        "tokenizer.json": {"model": {"vocab": {"no": 3, "yes": 7}}},
        "tokenizer_config.json": {"model_max_length": 256},
    }
    if rng.random() < 0.8:
        files |= task_files.sentence_files(rng.choice(task_files.MODULE_LISTS))
    write_damaged(folder, as_json(files), rng)
    task, home = rng.choice(["auto", "auto", "embed", "score"]), str(folder / "home")
    config = Config(model=str(folder), task=task, weights="random", home=home)
    spec = load_spec(config)
    assert spec.context > 0 and math.isfinite(spec.norm_eps) and fingerprint(config)
    if pooling := spec.pooling:
        assert pooling.modes and 0 < (pooling.dimensions or pooling.size) <= pooling.size
        msgspec.msgpack.encode(pooling)  # a prompt with a lone surrogate would fail to tokenise
    if encoder := spec.encoder:
        assert spec.context + (encoder.pad_token or 0) <= encoder.positions


def check_vision(seed, folder):
    """Whatever is wrong with the settings for images must fail only the rows that have one."""
    rng = random.Random(seed)
    kind = rng.choice(list(task_files.VISION_FILES))
    whole, processor = task_files.VISION_FILES[kind]
    text = SIZES | {"num_attention_heads": 8, "num_key_value_heads": 8}
    whole = whole | {"model_type": kind, "text_config": text}
    write_damaged(
        folder, as_json({"preprocessor_config.json": processor, "config.json": whole}), rng
    )
    spec = load_spec(config := Config(model=str(folder), model_code="native"))
    try:
        vision = load_vision(config)
        assert image_budget(vision, spec, 8192, 2, 0, rng.choice([None, 1 << 34])).reserve > 0
    except RowError as error:
        raise UsageError(str(error)) from None
    for size in [(1, 1), (640, 480), (3, 65535)]:
        with suppress(ValueError):
            assert vision.grid(Image(b"", *size)).tokens > 0


CHECKS = {"config": check_config, "pooling": check_pooling, "vision": check_vision}


def tokenizer_samples(folder, by_transformers=True):
    makers = [styles.llama_2, styles.llama_3, styles.qwen] * 3
    makers += [styles.vocab_and_merges, styles.sentencepiece_model] * by_transformers
    samples = []
    for number, make in enumerate(makers):
        (own := folder / str(number)).mkdir()
        paths = sorted(make(own).iterdir(), key=lambda path: (path.stem != "tokenizer", path))
        files = {path.name: path.read_bytes() for path in paths}
        if number % 2:
            listed = {"added_tokens_decoder": {"900": {"content": "<extra>", "special": True}}}
            settings = json.loads(files["tokenizer_config.json"]) | listed
            files["tokenizer_config.json"] = json.dumps(settings).encode()
        else:
            files["special_tokens_map.json"] = b'{"additional_special_tokens": ["<extra>"]}'
        samples.append(files)
    return samples


def check_tokenizer(seed, folder, samples):
    rng = random.Random(seed)
    write_damaged(folder, rng.choice(samples), rng)
    tokenizer = Tokenizer(folder)
    for prompt in (Text("one <s> café 日本語 \0 12"), Chat([{"role": "user", "content": "x  1"}])):
        with suppress(RowError):
            tokenizer.decode(tokenizer.encode_prompt(prompt, 0))
    if seed % 10 == 0:
        with suppress(RowError):
            digits = Sampling(constraint=Constraint("regex", "[0-9]+", "regex"))
            Grammars(tokenizer, 1000).matcher(Request(Text("a"), digits), [5])


def outcome(check, seed, *arguments):
    try:
        check(seed, *arguments)
    except UsageError:
        return "refused"
    except BaseException as error:
        error.add_note(f"repeat with --seed {seed}")
        raise
    return "read"


def main():
    options = argparse.ArgumentParser(description=__doc__)
    options.add_argument("reader", choices=[*CHECKS, "tokenizer"])
    options.add_argument("--seconds", type=float, default=60)
    options.add_argument("--seed", type=int, default=0)
    arguments, outcomes = options.parse_args(), Counter()
    with tempfile.TemporaryDirectory() as name:
        check, extra = CHECKS.get(arguments.reader), []
        if arguments.reader == "tokenizer":
            check, extra = check_tokenizer, [tokenizer_samples(Path(name))]
        deadline = time.monotonic() + arguments.seconds
        while time.monotonic() < deadline:
            seed = arguments.seed + outcomes.total()
            outcomes[outcome(check, seed, Path(name, "model"), *extra)] += 1
    print(f"{outcomes['read']} read, {outcomes['refused']} refused, no fault")


if __name__ == "__main__":
    main()
