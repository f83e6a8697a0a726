"""Seeded samples of the fuzzer, and faults that it has found."""

import json

import pytest

from protocol.errors import UsageError
from tests.model_specs import fuzz
from tests.tokenization import styles
from tokenization.tokenizer import Tokenizer


def test_a_damaged_config_is_read_or_refused(tmp_path):
    outcomes = {fuzz.outcome(fuzz.check_config, seed, tmp_path / "model") for seed in range(300)}
    assert outcomes == {"read", "refused"}


@pytest.mark.parametrize(
    ("check", "found"), [(fuzz.check_pooling, [51, 256, 2408]), (fuzz.check_vision, [191, 8579])]
)
def test_the_damaged_files_of_other_tasks_are_read_or_refused(tmp_path, check, found):
    """`found` give lone surrogates, a tokenizer without a model, and a tile without tokens."""
    assert {fuzz.outcome(check, seed, tmp_path / "model") for seed in found} == {"refused"}
    assert "read" in {fuzz.outcome(check, seed, tmp_path / "model") for seed in range(100)}


def test_a_damaged_tokenizer_is_read_or_refused(tmp_path):
    arguments = tmp_path / "model", fuzz.tokenizer_samples(tmp_path, by_transformers=False)
    outcomes = {fuzz.outcome(fuzz.check_tokenizer, seed, *arguments) for seed in range(100)}
    assert outcomes == {"read", "refused"}


@pytest.mark.parametrize(
    ("part", "key", "value"),
    [("model", "continuing_subword_prefix", "a"), ("post_processor", "special_tokens", {})],
)
def test_what_makes_tokenizers_panic_is_refused(tmp_path, part, key, value):
    path = styles.llama_3(tmp_path) / "tokenizer.json"
    source = json.loads(path.read_text())
    source[part][key] = value
    path.write_text(json.dumps(source))
    with pytest.raises(UsageError, match="cannot be loaded"):
        Tokenizer(tmp_path)


def test_a_stray_id_is_refused_before_any_table_is_built(tmp_path):
    path = styles.vocab_and_merges(tmp_path) / "vocab.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | {"a": 5_000_000}))
    with pytest.raises(UsageError, match="the id 5,000,000, past the limit"):
        Tokenizer(tmp_path)
