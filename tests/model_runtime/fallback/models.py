"""Small models for transformers' code, described in the test's own process to save a child."""

import json

from benchmarks.models.small_models import small_config, small_model
from model_runtime.models.fallback.describe import describe
from model_specs.fallback import fallback_spec
from protocol.config import Config
from tests.tiny_models import save_tokenizer


def save(folder, kind, **changes):
    small_model(small_config(kind, **changes)).save_pretrained(folder)
    save_tokenizer(folder)
    return folder


def change_config(folder, **changes):
    path = folder / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def settings_for(folder, **settings):
    """With a home folder that already has the model's description."""
    settings |= {"model_code": "transformers", "home": str(folder / "home")}
    fallback_spec(Config(model=str(folder), **settings), folder, describe)
    return {"kv_cache_tokens": 1024} | settings
