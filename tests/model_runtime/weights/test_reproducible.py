"""`reproducible` with block FP8, 4-bit weights and an adapter."""

from functools import partial

import pytest

from tests.model_runtime.four_bit.test_formats import SHAPE
from tests.model_runtime.four_bit.writers import FORMATS, quantize_model
from tests.model_runtime.weights.test_adapter import save_adapter
from tests.model_runtime.weights.test_block_fp8 import save_in_blocks
from tests.stages.rig import Rig
from tests.stages.test_reproducible import other_jobs, requests, run
from tests.tiny_models import save_model


def in_blocks(folder):
    return save_in_blocks(folder)[0], {"quantization": "fp8"}


def with_adapter(folder):
    base, settings = save_model(folder / "base"), {"target_modules": "all-linear", "use_dora": True}
    save_adapter(base, folder / "adapter", **settings)
    return folder / "adapter", {}


def in_four_bits(name, folder):
    source = save_model(folder / "source", **SHAPE)
    return quantize_model(source, folder, *FORMATS[name])[0], {}


CHECKPOINTS = {"block FP8": in_blocks, "LoRA": with_adapter}
CHECKPOINTS |= {name: partial(in_four_bits, name) for name in FORMATS}


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("checkpoint", CHECKPOINTS)
def test_no_bit_depends_on_the_job(tmp_path, checkpoint):
    (model, settings), rows = CHECKPOINTS[checkpoint](tmp_path), requests()
    settings |= {"reproducible": True, "kv_cache_tokens": 2048}
    expected = run(Rig(model, **settings), rows)
    name, found = next(other_jobs(model, rows, expected, **settings))
    assert found == expected, name
