"""`reproducible` on the path that a GPU takes: Triton's kernels, flat copies, tiles and graphs."""

from contextlib import nullcontext
from types import SimpleNamespace

import pytest
import torch

from tests.model_runtime.operands import KERNELS

# isort: split
from model_runtime.kernels.products import plain_product
from model_runtime.kernels.reference import fixed_order
from model_runtime.step import graphs, inputs, invariance, kernel_choice, runner
from protocol.config import Config
from protocol.errors import UsageError
from tests.stages.rig import Node, Rig
from tests.tiny_models import FAMILIES, FULL, LINEAR, save_model

pytestmark = [
    pytest.mark.slow,
    pytest.mark.timeout(900),
    pytest.mark.filterwarnings("ignore::RuntimeWarning"),
]
SETTINGS = {"reproducible": True, "dtype": "float16", "kv_block_size": 16, "kv_cache_tokens": 1024}
SETTINGS |= {"max_sequences": 3, "prefill_chunk": 2}
RECURRENT = {"linear_num_key_heads": 1, "linear_num_value_heads": 1}
RECURRENT |= {"num_hidden_layers": 2, "layer_types": [LINEAR, FULL]}
ONE_HEAD = {"num_attention_heads": 2, "num_key_value_heads": 1, "head_dim": 64}


def capture(step, memory):
    """A graph that runs the step again, on whatever its inputs then hold."""
    hidden = step()
    return SimpleNamespace(replay=lambda: hidden.copy_(step())), hidden


@pytest.fixture
def like_hopper(tensor_cores, monkeypatch):
    """With thresholds that a short prompt reaches."""

    def capture_graphs(self):
        if self.placement.role != "prefill":
            rows = self.sizes.graph_rows
            self._graphs = graphs.DecodeGraphs(self._hidden, self.pools, rows, capture)

    monkeypatch.setattr(kernel_choice, "_fastest", lambda *_: KERNELS)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda *_: (9, 0))
    monkeypatch.setattr(torch.cuda, "graph_pool_handle", lambda: None)
    monkeypatch.setattr(torch.Tensor, "pin_memory", lambda self: self)
    monkeypatch.setattr(plain_product, "multiprocessors", lambda _: 2)
    monkeypatch.setattr(runner.Runner, "_compile_kernels", capture_graphs)
    monkeypatch.setattr(graphs, "side_stream", nullcontext)
    monkeypatch.setattr(graphs, "LEAST_TILED", 2)
    monkeypatch.setattr(inputs, "LEAST_TILED", 2)
    monkeypatch.setattr(inputs, "_WORTH_TILES", 1)
    monkeypatch.setattr(inputs, "WORTH_FLAT", 20)
    monkeypatch.setattr(invariance, "_GPU_LENGTH", 35)


def start(folder, family, role="both", sizes=None, **settings):
    model = save_model(folder, **FAMILIES[family] | ONE_HEAD | (sizes or {}))
    config = Config(model=str(model), coordinator_url="ipc://unused", **SETTINGS | settings)
    return Node(config, role)


@pytest.fixture
def paths(monkeypatch):
    """What the steps have had in them, apart from those that graphs were made from."""
    found, load = set(), runner.Runner._load

    def spy(*args):
        launch = load(*args)
        used = {
            "graph": getattr(launch.run, "__name__", "") == "replay",
            "tile": any(x.tiles and x.tiles.common.any() for x in launch.inputs.kv),
            "flat": any(x.flat for x in launch.inputs.kv),
        }
        found.update(filter(used.get, used))
        return launch

    monkeypatch.setattr(runner.Runner, "_load", spy)
    return found


def test_the_start_up_test_takes_each_path(tmp_path, like_hopper, paths, monkeypatch):
    monkeypatch.setattr(invariance, "_GPU_LENGTH", 71)
    start(tmp_path, "qwen3", sizes={"intermediate_size": 1152}, kv_dtype="fp8")
    assert paths == {"graph", "tile", "flat"}


@pytest.mark.parametrize(
    ("family", "role", "sizes"),
    [
        ("gpt_oss", "decode", {}),
        ("qwen3_5_moe", "prefill", RECURRENT),
    ],
)
def test_windows_experts_and_state_pass_it(tmp_path, like_hopper, paths, family, role, sizes):
    start(tmp_path, family, role, sizes)
    assert ("graph" in paths) == (role == "decode")


def test_it_sees_a_product_that_differs_only_at_the_end_of_a_large_step(tiny_model, monkeypatch):
    def spoilt(kernels):
        return fixed(kernels)._replace(linear=linear)

    def linear(x, *operands):
        product = fixed_order.linear(x, *operands)
        if len(x) == 4:  # which no step of decode rows alone has
            product[-1] *= 1.001
        return product

    fixed = kernel_choice.in_fixed_order
    monkeypatch.setattr(kernel_choice, "in_fixed_order", spoilt)
    with pytest.raises(UsageError, match="other logits in a step of 3 prompt tokens"):
        Rig(tiny_model, reproducible=True)
